"""Python inside tf.data, where it takes more processes or more time."""

import json
import os
import sys
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan.common.plan import Setting
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.trainer.unordered import UnorderedProgram
from tests.support import running_service
from tests.support.data import in_parallel, listed
from tests.support.jobs import ROOT, succeeded
from tests.support.waiting import wait_until

Dataset = tf.data.Dataset

RANK = """
import argparse, json, sys
import numpy as np, tensorflow as tf
import dsrun
from beside import shifted

options = argparse.Namespace(rank=int(sys.argv[2]), rows=10, skipped={"1", "2", "3"})

def rows(shard):
    kept = [n for n in range(options.rows) if str(n) not in options.skipped]
    yield from (shifted(10 * shard + n) for n in kept)

def read(shard):
    numbers = tf.data.Dataset.from_generator(rows, tf.int64, [], args=[shard])
    return numbers.map(lambda x: tf.py_function(lambda n: -n if n > 0 else n, [x], tf.int64))

dataset = tf.data.Dataset.range(4).flat_map(read)
if options.rank:  # Its tokens then differ, and its generator has been used.
    dataset = tf.data.Dataset.range(4).flat_map(read)
    next(iter(dataset))
sent = dsrun.send_to_data_service(dataset, sys.argv[1], options.rank, 2, job_name="python")
print("\\n" + json.dumps([int(x) for x in sent]))
"""


@pytest.mark.slow
@pytest.mark.faults
def test_two_ranks_share_a_script_and_the_module_beside_it(service, tmp_path):
    (tmp_path / "beside.py").write_text("def shifted(n): return n + 100")
    (tmp_path / "train.py").write_text(RANK)
    command = [sys.executable, tmp_path / "train.py", service.path]
    outputs = in_parallel(lambda rank: succeeded([*command, rank]), "01")
    shares = [json.loads(line) for o in outputs for line in o.splitlines() if line[:1] == "["]
    assert sorted(-n for share in shares for n in share) == [
        n for n in range(100, 140) if n % 10 not in (1, 2, 3)
    ]


@pytest.mark.faults
def test_an_abandoned_epoch_closes_its_generator_and_frees_its_copy(service, tmp_path):
    table = np.arange(10)

    def endless():
        weakref.finalize(table, (tmp_path / "freed").touch)
        try:
            while True:
                yield from table
        finally:
            (tmp_path / "closed").touch()

    sent = dsrun.send_to_data_service(Dataset.from_generator(endless, tf.int64), service.config)
    iterator = iter(sent)
    assert [int(next(iterator)) for _ in range(3)] == [0, 1, 2]
    assert not os.listdir(tmp_path)
    del iterator
    wait_until(lambda: sorted(os.listdir(tmp_path)) == ["closed", "freed"], 60)


@pytest.mark.faults
@pytest.mark.parametrize("ordered", [True, False])
def test_a_finished_epoch_frees_its_copy_on_every_worker(service, tmp_path, ordered):
    table = np.arange(40)

    def look_up(index):
        weakref.finalize(table, (tmp_path / str(os.getpid())).touch)
        time.sleep(0.02)
        return np.int64(os.getpid())

    local = Dataset.range(len(table)).map(lambda x: tf.numpy_function(look_up, [x], tf.int64))
    sent = dsrun.send_to_data_service(local, service.config, ordered=ordered)
    pids = {str(int(pid)) for pid in sent}
    wait_until(lambda: set(os.listdir(tmp_path)) == pids, what=lambda: os.listdir(tmp_path))


def test_a_large_closure_is_not_part_of_each_epochs_graph():
    table = np.arange(1 << 17)
    dataset = Dataset.range(3).map(lambda x: tf.numpy_function(table.take, [x], tf.int64))
    plan = make_plan(dataset, Setting(2))
    program = UnorderedProgram(plan, Transfer(tuple(plan.sent.specs)))
    (stored,) = program.constants.values()
    assert len(program.for_epoch("epoch", 0, [])) < 50_000 < table.nbytes == len(stored.content)


@pytest.mark.triton
def test_code_that_imports_torch_and_triton(tmp_path):
    def train(value):
        import torch
        import triton

        torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.01)
        return triton.__file__

    triton = ROOT / ".venv-triton"
    path = os.pathsep.join([str(triton), *sys.path])
    dataset = Dataset.range(1).map(lambda x: tf.numpy_function(train, [x], tf.string))
    with running_service(tmp_path, 1, env={**os.environ, "PYTHONPATH": path}) as service:
        (found,) = listed(dsrun.send_to_data_service(dataset, service.config))
    assert found.startswith(bytes(triton))
