"""Shuffles, seeds and augmentations."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from tests.frameworks.tensorflow.plan.witness import process_id
from tests.support.data import counted, listed

Dataset = tf.data.Dataset
ROWS, LABELS, BATCH = 4000, 10, 40


@pytest.fixture
def send(send):
    """These are about how an unordered stream is divided."""
    return functools.partial(send, ordered=False)


def variety(batches):
    """The mean number of different labels in a full batch."""
    labels = [batch.numpy() * LABELS // ROWS for batch in batches]
    return np.mean([len(set(batch)) for batch in labels if len(batch) == BATCH])


@pytest.fixture(scope="module")
def sorted_files(tmp_path_factory):
    """Rows sorted by label, in 200 files and in 4."""
    found = {}
    for count in (200, 4):
        folder = tmp_path_factory.mktemp("sorted")
        for index, rows in enumerate(np.split(np.arange(ROWS), count)):
            (folder / f"{index:03}").write_text("".join(f"{row}\n" for row in rows))
        lines = tf.data.TextLineDataset(sorted(map(str, folder.iterdir())))
        found[count] = lines.map(lambda line: tf.strings.to_number(line, tf.int64))
    return found


@pytest.mark.parametrize("buffer", [400, ROWS])
@pytest.mark.parametrize("source", ["slices", "filter", 200, 4])
def test_a_shuffle_of_sorted_data_mixes_as_well_as_the_local_one(
    send, sorted_files, source, buffer
):
    rows = sorted_files.get(source, Dataset.from_tensor_slices(np.arange(ROWS)).map(tf.abs))
    if source == "filter":
        rows = rows.filter(lambda row: row % 7 > 0)
    local = rows.shuffle(buffer).batch(BATCH)
    sent = send(local)
    next(iter(sent))  # Or one worker may take much of this short epoch while the other starts.
    assert variety(sent) > 0.9 * variety(local)


@pytest.mark.parametrize(
    "order",
    [
        lambda d: d.shuffle(50, seed=1),
        lambda d: d.shuffle(7, seed=0).map(tf.abs).shuffle(9, seed=2),
        lambda d: d.shuffle(50, seed=1, reshuffle_each_iteration=False),
        lambda d: d.shuffle(50, seed=1).cache().shuffle(5, seed=2).map(tf.abs),
        lambda d: Dataset.zip((d.shuffle(50, seed=1),) * 2),
        lambda d: Dataset.sample_from_datasets([d, d.skip(9)], None, 3, False, True),
    ],
    ids=["one", "two", "fixed", "cached", "used twice", "sample"],
)
def test_seeded_orders_are_the_local_ones_epoch_by_epoch(send, order):
    local, sent = order(Dataset.range(50)).enumerate(), send(order(Dataset.range(50)).enumerate())
    for _ in range(4):
        assert counted(sent) == counted(local)


def test_a_repeated_shuffle_changes_with_each_pass_and_epoch(send):
    sent = send(Dataset.range(30).shuffle(30, seed=1).repeat(2).batch(30))
    orders = [order for _ in range(3) for order in listed(sent)]
    assert len(set(orders)) == 6
    assert all(sorted(order) == list(range(30)) for order in orders)


def test_two_uses_of_a_repeated_shuffle_have_different_orders(send):
    shuffled = Dataset.range(30).shuffle(30, seed=1)
    pairs = listed(send(Dataset.zip(shuffled, shuffled).repeat(2)))
    assert sum(left == right for left, right in pairs) < 15


READS_A_FEW = {
    "take": lambda cache: cache.take(5),
    "captured": lambda cache: Dataset.range(2).flat_map(lambda _: cache.take(5)),
    "listed": lambda cache: Dataset.from_tensors(cache).flat_map(lambda given: given.take(5)),
}


@pytest.mark.parametrize("reader", READS_A_FEW)
def test_a_cache_that_is_never_completed_does_not_freeze_its_shuffle(send, reader):
    def build():
        return READS_A_FEW[reader](Dataset.range(50).shuffle(50, seed=1).cache())

    local, sent = build(), send(build())
    for _ in range(3):
        assert counted(sent) == counted(local)


def test_take_and_skip_of_an_unseeded_order_stay_disjoint(send):
    rows = Dataset.range(100).shuffle(100, reshuffle_each_iteration=False).map(tf.abs)
    training = send(rows.skip(30))
    for validation in send(rows.take(30)), rows.take(30):
        assert sorted(listed(training) + listed(validation)) == list(range(100))


def seeded_op():
    return lambda: tf.random.uniform([4], seed=1)


def generator():
    numbers = tf.random.Generator.from_seed(1)
    return lambda: numbers.uniform([4])


def keras_layer():
    layer = tf.keras.layers.RandomBrightness(0.4, (0, 1), seed=1)
    layer.build([1, 1, 1])
    return lambda: tf.concat([layer(tf.fill([1, 1, 1], 0.5), training=True)[0, 0] for _ in "ab"], 0)


@pytest.mark.parametrize("source", [seeded_op, generator, keras_layer])
def test_augmentations_repeat_neither_across_workers_nor_across_epochs(send, source, caplog):
    draw = source()
    sent = send(Dataset.range(20).map(lambda _: (process_id(), draw())))
    workers, draws = zip(*listed(sent), *listed(sent))
    assert len(set(workers)) == 2
    assert len(set(draws)) == 40
    assert "tf.Variable" not in caplog.text


def noisy():
    return Dataset.range(20).map(lambda x: (x, tf.random.uniform([])))


@pytest.mark.parametrize("in_file", [False, True])
def test_a_cache_keeps_the_first_epochs_random_values(send, tmp_path, in_file):
    sent = send(noisy().cache(str(tmp_path / "cache") if in_file else "").shuffle(20).repeat(2))
    first = counted(sent)
    assert sorted(row for row, _ in first) == list(range(20))
    assert set(first.values()) == {2}
    assert counted(sent) == first


def test_two_uses_of_a_cache_share_its_random_values(send):
    cached = noisy().cache()
    assert set(counted(send(cached.concatenate(cached))).values()) == {2}
