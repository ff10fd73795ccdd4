"""Small elements travel in packs, which changes neither the data nor when a slow stream arrives."""

import collections
import itertools
import os
import threading

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.client.inbox import Inbox
from tests.support.data import in_parallel

Dataset = tf.data.Dataset
ROWS = 20_011


@pytest.fixture
def counts(monkeypatch):
    """How many elements each message held."""
    seen, deliver = [], Inbox.deliver

    def noting(self, line, parcel, size_bytes):
        seen.append(parcel.count)
        deliver(self, line, parcel, size_bytes)

    monkeypatch.setattr(Inbox, "deliver", noting)
    return seen


def from_memory():
    ids = np.arange(ROWS)
    return Dataset.from_tensor_slices((ids, np.stack([ids, -ids], 1))).shuffle(99)


def computed():
    return Dataset.range(ROWS // 4).map(lambda i: (i, tf.strings.as_string(i)))


def rows_of(dataset):
    batches = (zip(a.numpy().tolist(), map(str, b.numpy().tolist())) for a, b in dataset.batch(999))
    return list(itertools.chain(*batches))


@pytest.mark.parametrize("make", [from_memory, computed])
def test_packs_hold_the_same_rows(service, counts, make):
    sent = dsrun.send_to_data_service(make(), service.config)
    assert collections.Counter(rows_of(sent)) == collections.Counter(rows_of(make()))
    assert max(counts) > 1


def test_packs_are_cut_so_that_ranks_stay_equal(service):
    shared = {"reuse_dataset": True, "round_robin": True}
    sent = [
        dsrun.send_to_data_service(from_memory(), service.config, r, 3, **shared) for r in range(3)
    ]
    shares = in_parallel(rows_of, sent)
    assert [len(share) for share in shares] == [ROWS // 3] * 3
    assert len({*itertools.chain(*shares)} & {*rows_of(from_memory())}) == ROWS // 3 * 3


def test_nothing_is_packed_without_optimize(service, counts):
    sent = dsrun.send_to_data_service(from_memory().take(300), service.config, optimize=False)
    assert len(rows_of(sent)) == len(counts) == 300


def test_an_element_of_a_slow_stream_does_not_wait_for_the_next(service, tmp_path):
    """Each line is written only once the one before has arrived."""
    os.mkfifo(pipe := tmp_path / "pipe")
    paths = [str(tmp_path / str(number)) for number in range(30)]
    for path in paths:
        os.symlink(pipe, path)

    def release(path):
        threading.Timer(0.02, lambda: os.close(os.open(path, os.O_WRONLY))).start()

    # Opening a pipe waits for its other end. The filter and the skip keep it to one worker.
    local = Dataset.from_tensor_slices(paths).map(lambda path: (path, tf.io.read_file(path)))
    local = local.filter(lambda *_: tf.random.uniform([]) < 2).skip(0).take(30)
    iterator = iter(dsrun.send_to_data_service(local, service.config))
    for path in paths:
        release(path)
        assert next(iterator)[0].numpy().decode() == path
