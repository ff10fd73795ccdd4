"""Work that is under way moves to a worker that joins."""

import contextlib
import gc
import itertools
import sys
import time

import pytest
import tensorflow as tf
import torch

import dsrun
import dsrun.torch
from tests.faults.pipelines import numbers, pairs, with_maker
from tests.support import running_service, started, wait_until
from tests.support.faults import worker
from tests.support.processes import own_worker_pid, runners_of

pytestmark = pytest.mark.faults


class Stateful(torch.utils.data.IterableDataset):
    def __init__(self, folder):
        self.folder, self.position = folder, 0

    def __iter__(self):
        while True:
            time.sleep(0.005)
            self.position += 1
            (self.folder / f"{torch.utils.data.get_worker_info().id} {own_worker_pid()}").touch()
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@contextlib.contextmanager
def joining(service):
    """Gives the pid of one more worker."""
    with started([sys.executable, "-m", "dsrun", "join", service.path], service.path) as joiner:
        wait_until(lambda: "joined as" in joiner.log(), 60, joiner.log)
        yield service.status()["workers"][-1]["pid"]
        joiner.process.kill()  # It would wait for its readers.


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("lone"), 1) as running:
        yield running


@pytest.fixture
def lone(shared):
    """Without the last test's reader, which would log the loss of its joiner into this test."""
    gc.collect()
    wait_until(lambda: not runners_of(worker(shared, 0)))
    return shared


@pytest.mark.parametrize(("ordered", "rows"), [(True, 800_000), (False, 16_000)])
@pytest.mark.slow
def test_open_files_move_to_a_worker_that_joins(lone, tmp_path, caplog, ordered, rows):
    def slowly(line):
        row = tf.strings.to_number(line, tf.int64)
        zero = tf.linalg.det(tf.fill([250, 250], tf.cast(row, tf.float32)))
        return tf.concat([with_maker(row + tf.cast(zero, tf.int64)), tf.zeros(5000, tf.int64)], 0)

    files = [tmp_path / f"{number}.txt" for number in range(8)]
    for number, file in enumerate(files):
        file.write_text("".join(f"{row}\n" for row in range(number, rows, 8)))
    names = tf.data.Dataset.from_tensor_slices(list(map(str, files)))
    local = names.interleave(lambda name: tf.data.TextLineDataset(name).map(slowly), 8)
    reader = iter(dsrun.send_to_data_service(local, lone.config, ordered=ordered))
    seen = pairs(reader, 20)
    with joining(lone) as pid:
        wait_until(lambda: seen.extend(pairs(reader, 200)) or pid in dict(seen[-200:]).values(), 60)
        seen += pairs(reader, 2000 if ordered else None)
        assert "Lost" not in caplog.text
    assert ([row for row, _ in seen] if ordered else numbers(seen)) == list(
        range(len(seen) if ordered else rows)
    )


def test_a_stream_with_a_state_moves_to_a_worker_that_joins(lone, tmp_path, caplog):
    def read_on():
        seen.extend(itertools.islice(reader, 20))

    first = worker(lone, 0)
    with dsrun.torch.offload(lone.config, local_workers=0):
        reader = iter(torch.utils.data.DataLoader(Stateful(tmp_path), None, num_workers=2))
    seen = list(itertools.islice(reader, 20))
    with joining(lone) as pid:
        wait_until(
            lambda: read_on() or ((tmp_path / f"1 {pid}").exists() and len(runners_of(first)) == 1),
            60,
        )
        seen += itertools.islice(reader, 200)
        assert "Lost" not in caplog.text
    assert seen == [1 + number // 2 for number in range(len(seen))]
