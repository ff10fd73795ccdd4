"""Small elements travel in packs, which changes neither the data nor when a slow stream arrives."""

import collections
import itertools
import math
import re
import types

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.data.experimental.ops import testing

import dsrun
from dsrun.client.streams import prefetch_buffer
from dsrun.client.streams.prefetch_buffer import PrefetchBuffer
from dsrun.net.arrays import Batch
from tests.support.data import in_parallel, listed

Dataset = tf.data.Dataset
ROWS = 20_011


@pytest.fixture
def counts(monkeypatch):
    """How many elements each message held."""
    seen, deliver = [], PrefetchBuffer.deliver

    def noting(self, inlet, batch, size_bytes):
        seen.append(batch.count)
        return deliver(self, inlet, batch, size_bytes)

    monkeypatch.setattr(PrefetchBuffer, "deliver", noting)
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
    sent = dsrun.send_to_data_service(make(), service.config, ordered=False)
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


def of_open_shape():
    def sentence(i):
        return i, tf.range(i % 9), tf.strings.as_string(i)

    batches = Dataset.range(1600).map(sentence).padded_batch(4)
    return batches.map(lambda i, tokens, text: (i, tokens, text, tf.ragged.range(i % 3), 0.5))


def test_batches_of_open_shape_travel_in_packs(send, counts):
    assert sorted(listed(send(of_open_shape(), ordered=False))) == listed(of_open_shape())
    assert max(counts) > 1


def test_such_packs_are_cut_for_ranks_and_for_a_state(send):
    def ranks():
        shared = {"size": 3, "reuse_dataset": True, "round_robin": True}
        return [send(of_open_shape().take(399), rank=rank, **shared) for rank in range(3)]

    sent, resumed = ranks(), ranks()
    before = in_parallel(lambda one: listed(itertools.islice(one, 77)), sent)
    for old, new in zip(sent, resumed):
        new.load_state_dict(old.state_dict())
    after = in_parallel(listed, resumed)
    assert list(map(len, after)) == [133 - 77] * 3
    assert sorted(itertools.chain(*before, *after)) == listed(of_open_shape().take(399))


def test_cheap_batches_are_made_before_the_gate():
    text = dsrun.explain(Dataset.range(10**9).shuffle(10**4).batch(1000), ordered=False)
    assert re.search(r"^batch +every worker", text, re.MULTILINE)


def test_nothing_is_packed_without_optimize(service, counts):
    sent = dsrun.send_to_data_service(
        from_memory().take(300), service.config, optimize=False, ordered=False
    )
    assert len(rows_of(sent)) == len(counts) == 300


def test_an_element_of_a_slow_stream_does_not_wait_for_the_next(service, counts):
    slow = Dataset.range(60).apply(testing.sleep(20_000))
    sent = dsrun.send_to_data_service(slow, service.config, processing_mode="parallel_epochs")
    assert sorted(listed(sent)) == sorted([*range(60)] * 2)
    assert counts == [1] * 120


@pytest.mark.parametrize(("row_s", "least", "most"), [(0.01, 2, 25), (1e-6, 1000, math.inf)])
def test_a_rank_asks_ahead_for_what_it_takes_in_a_moment(monkeypatch, row_s, least, most):
    clock = types.SimpleNamespace(now=1.0)
    monkeypatch.setattr(prefetch_buffer, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    held = PrefetchBuffer(packed=True)
    inlet = held.open_inlet()
    for _ in range(100):
        credit = held.reserve(inlet)
        held.deliver(inlet, Batch([np.arange(credit)], credit), 8 * credit)
        clock.now += row_s * held.take(0).count
    assert least <= credit <= most
