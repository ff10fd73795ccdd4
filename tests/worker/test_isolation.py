"""Each job has runners of its own: its crash is its own, and what it held goes with it."""

import collections
import gc
import itertools
import os
import signal
import socket
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

import dsrun.torch
from tests.support import is_running, started, wait_until
from tests.support.data import in_parallel, listed
from tests.support.processes import runners_of

Dataset = tf.data.Dataset


def in_python(dataset, function):
    return dataset.map(lambda x: tf.numpy_function(function, [x], tf.int64))


@pytest.mark.parametrize(
    ("crash", "cause", "ordered"),
    [
        (lambda: os._exit(7), "exited with status 7", False),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "was killed by SIGSEGV", False),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL", False),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "was killed by SIGSEGV", None),
    ],
    ids=["exit", "segfault", "out of memory", "segfault, ordered"],
)
def test_a_job_that_crashes_fails_alone_on_every_rank(service, crash, cause, ordered):
    def decode(value):
        time.sleep(0.002)
        return crash() if value % 100 == 57 else value

    before = service.status()["workers"]
    innocent = iter(
        dsrun.send_to_data_service(in_python(Dataset.range(600), np.int64), service.config)
    )
    loader = iter(dsrun.torch.DataLoader(range(40), None, compute_config=service.config))
    seen = listed(itertools.islice(innocent, 10))
    # Not even ignore_errors() on the workers may hide it.
    guilty = in_python(Dataset.range(100_000), decode).ignore_errors()
    shared = {"size": 2, "reuse_dataset": True, "ordered": ordered}
    ranks = [dsrun.send_to_data_service(guilty, service.config, n, **shared) for n in (0, 1)]

    def train(sent):
        with pytest.raises(dsrun.PipelineError, match=rf" {socket.gethostname()} .* {cause}"):
            collections.deque(sent, 0)

    in_parallel(train, ranks)
    assert sorted(seen + listed(innocent)) == list(range(600))
    assert list(loader) == list(range(40))
    assert service.status()["workers"] == before


def test_a_crash_at_the_last_element_is_not_taken_for_the_end(service, tmp_path):
    def decode(value):
        if value == 9 and not (tmp_path / "crashed").exists():
            (tmp_path / "crashed").touch()
            os.abort()
        return value

    sent = dsrun.send_to_data_service(
        in_python(Dataset.range(10), decode), service.config, ordered=False
    )
    assert sorted(listed(sent)) == list(range(10))
    wait_until(lambda: "in decode" in service.log(), what="the crash's Python line in the log")


def test_a_job_keeps_its_runners_between_epochs_and_frees_them_at_its_end(service):
    pids = in_python(Dataset.range(1), lambda _: np.int64(os.getpid()))
    send = dsrun.send_to_data_service
    first, second = (
        send(pids, service.config, processing_mode="parallel_epochs") for _ in range(2)
    )
    own, others = set(listed(first)), set(listed(second))
    assert (len(own | others), set(listed(first))) == (4, own)
    del first
    gc.collect()
    wait_until(lambda: not any(map(is_running, own)))
    assert set(listed(second)) == others


@pytest.mark.parametrize("mode", ["distributed_epoch", "parallel_epochs"])
def test_an_unfinished_generator_has_time_to_tidy_up(service, tmp_path, mode):
    def endless():
        try:
            yield from itertools.repeat(os.getpid())
        finally:
            time.sleep(0.3)  # As flushing a file may take.
            (tmp_path / str(os.getpid())).touch()

    dataset = Dataset.from_generator(endless, tf.int64)
    unfinished = iter(dsrun.send_to_data_service(dataset, service.config, processing_mode=mode))
    pid = int(next(unfinished))
    del unfinished
    gc.collect()
    wait_until(lambda: not is_running(pid))
    assert (tmp_path / str(pid)).exists()


FORKING_TRAINER = """
import multiprocessing, os, pathlib, sys, time
import dsrun.torch

class Pids:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index, os.getpid()

def whole_pass():
    assert [index for index, _ in loader] == list(range(100))

loader = dsrun.torch.DataLoader(Pids(), None, persistent_workers=True, compute_config=sys.argv[1])
batches = iter(loader)
seen = [next(batches)]
child = multiprocessing.get_context("fork").Process(target=whole_pass)
child.start()
child.join()
if not os.fork():
    sys.exit()  # Which runs the finalizers.
os.wait()
seen += batches
assert (child.exitcode, [index for index, _ in seen]) == (0, list(range(100)))
if not os.fork():  # As a checkpoint writer would.
    time.sleep(100)
print("runners:", *{pid for _, pid in seen}, flush=True)
time.sleep(100)
"""


def test_a_dead_trainer_is_freed_although_its_forked_child_lives(service):
    with started([sys.executable, "-c", FORKING_TRAINER, service.path], "") as trainer:
        wait_until(lambda: "runners:" in trainer.log(), 60, trainer.log)
        runners = {int(pid) for pid in trainer.log().partition("runners:")[2].split()}
        assert runners <= {runner.pid for runner in runners_of(*service.status()["workers"])}
        trainer.processes()
        trainer.process.kill()
        wait_until(lambda: not any(map(is_running, runners)), 10)
