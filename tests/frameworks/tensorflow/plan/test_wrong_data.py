"""Pipelines that TensorFlow's own dynamic sharding gets wrong without an error."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import counted, listed

Dataset = tf.data.Dataset
HUNDRED = list(range(100))


@pytest.fixture
def send(send):
    """These are about how an unordered stream is divided."""
    return functools.partial(send, ordered=False)


def test_zip_keeps_its_pairs(send):
    images, labels = Dataset.from_tensor_slices(np.arange(1000) * 7), Dataset.range(1000)
    pairs = listed(send(Dataset.zip(images.map(tf.negative), labels)))
    assert sorted(pairs) == sorted((-7 * label, label) for label in range(1000))


def test_interleave_after_a_shuffle_runs_once(send):
    tens = Dataset.range(10).shuffle(10).interleave(lambda i: Dataset.range(10 * i, 10 * i + 10))
    assert sorted(listed(send(tens))) == HUNDRED


@pytest.mark.parametrize("files", [4, 20])
def test_shuffled_files_are_read_once(send, tmp_path, files):
    for index in range(files):
        (tmp_path / f"{index}.txt").write_text("".join(f"{n}\n" for n in HUNDRED[index::files]))
    lines = Dataset.list_files(str(tmp_path / "*.txt")).interleave(tf.data.TextLineDataset)
    assert sorted(map(int, listed(send(lines)))) == HUNDRED


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        (lambda d: d.take(10), HUNDRED[:10]),
        (lambda d: d.skip(10), HUNDRED[10:]),
        (lambda d: d.repeat().take(150), HUNDRED + HUNDRED[:50]),
        (lambda d: d.shard(2, 0), HUNDRED[::2]),
        (lambda d: d.enumerate(), list(enumerate(HUNDRED))),
    ],
    ids=["take", "skip", "repeat-take", "shard", "enumerate"],
)
def test_positions_are_those_of_the_whole_stream(send, change, wanted):
    assert sorted(listed(send(change(Dataset.range(100))))) == sorted(wanted)


def test_a_seeded_shuffle_has_a_new_order_in_each_epoch(send):
    sent = send(Dataset.from_tensors(HUNDRED).unbatch().shuffle(100, seed=1).batch(100))
    orders = [listed(sent)[0] for _ in range(3)]
    assert len(set(orders)) == 3
    assert all(sorted(order) == HUNDRED for order in orders)


def test_a_cache_in_a_file(send, tmp_path):
    sent = send(Dataset.range(100).cache(str(tmp_path / "cache")))
    assert [sorted(listed(sent)) for _ in range(2)] == [HUNDRED] * 2


def test_a_hint_shards_among_the_workers(send):
    hint = tf.data.experimental.SHARD_HINT
    sent = send(Dataset.range(100).shard(hint, hint).map(tf.abs))
    assert sorted(listed(sent)) == HUNDRED


def test_a_long_chain_of_concatenate(send):
    chain = Dataset.range(0)
    for index in range(600):
        part = Dataset.range(index, index + 1)
        chain = chain.concatenate(part.map(tf.abs) if index > 590 else part)
    assert sorted(listed(send(chain))) == list(range(600))


def test_a_repeat_of_nothing_ends(send):
    nothing = Dataset.range(20).map(tf.abs).filter(lambda x: x < 0).repeat()
    assert listed(send(Dataset.range(3).concatenate(nothing).filter(lambda x: x > 1))) == [2]


def test_an_endless_repeat_goes_on_where_a_worker_has_an_empty_pass(send):
    one = Dataset.range(20).map(tf.abs).filter(lambda x: x == 7).shuffle(5).repeat()
    assert listed(send(one).take(30)) == [7] * 30


def test_an_interleave_of_endless_datasets_never_reaches_the_later_ones(send):
    local = Dataset.range(40).interleave(lambda x: Dataset.from_tensors(x).repeat(), 2)
    assert set(listed(send(local).take(200))) == {0, 1}


@pytest.mark.parametrize("calls", [None, 1, tf.data.AUTOTUNE])
def test_a_nested_interleave_keeps_the_cycle_length_of_the_trainers_host(send, calls):
    def nested(x):
        tens = Dataset.range(x, 40, 10)
        return tens.interleave(lambda i: Dataset.range(i, i + 3), num_parallel_calls=calls)

    local = Dataset.range(2).flat_map(nested).enumerate()
    assert counted(send(local)) == counted(local)


def test_a_map_that_reduces_batches_sees_the_local_ones(send):
    rows = Dataset.range(50).map(lambda x: tf.abs([x, x])).filter(lambda x: x[0] % 3 > 0)
    sums = rows.batch(4).map(lambda batch: tf.reduce_sum(batch, axis=0))
    assert counted(send(sums)) == counted(sums)


@pytest.mark.parametrize(
    "ending",
    [
        lambda d: d.ignore_errors(),
        lambda d: d.ignore_errors().repeat(2).map(tf.abs),
        lambda d: d.repeat(2).ignore_errors().map(tf.abs),
    ],
    ids=["one worker", "before repeat", "after repeat"],
)
def test_an_ignored_error_costs_the_same_batch_as_locally(send, ending):
    local = ending(Dataset.range(40).map(lambda x: x + tf.gather(np.zeros(6, int), x % 7)).batch(4))
    assert counted(send(local)) == counted(local)


def test_an_unknown_operation_runs_on_one_worker(send, tmp_path, caplog):
    sent = send(Dataset.range(100).snapshot(str(tmp_path)))
    assert "on one worker as far as its snapshot, which is slow: snapshot" in caplog.text
    assert sorted(listed(sent)) == HUNDRED


def test_rejection_resample_keeps_its_target(send):
    skewed = Dataset.range(2000).map(lambda x: tf.cast(x % 10 == 0, tf.int32))
    even = skewed.rejection_resample(lambda x: x, [0.5, 0.5], [0.9, 0.1], seed=1)
    assert np.mean([label for label, _ in listed(send(even))]) == pytest.approx(0.5, abs=0.15)
