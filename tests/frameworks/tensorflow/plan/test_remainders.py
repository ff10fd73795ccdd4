"""Workers join their short last batches, so an unordered epoch has the local number of batches."""

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from tests.support import wait_until
from tests.support.data import in_parallel, listed

Dataset = tf.data.Dataset


def rows():
    """67 of them. The filter keeps workers from taking whole batches."""
    return Dataset.range(1, 101).map(tf.abs).filter(lambda x: x % 3 > 0)


def sizes(batches):
    return sorted(map(len, batches))


def members(batches):
    return sorted(row for batch in batches for row in batch)


BATCHES = {
    "batch": lambda d, drop: d.batch(8, drop),
    "shuffled": lambda d, drop: d.shuffle(30).map(tf.abs).padded_batch(8, drop_remainder=drop),
    "larger than a share": lambda d, drop: d.batch(60, drop),
    "repeated first": lambda d, drop: d.repeat(3).batch(8, drop),
    "repeated after": lambda d, drop: d.batch(8, drop).repeat(3),
    "concatenated": lambda d, drop: d.concatenate(d).batch(8, drop),
    "buckets": lambda d, drop: d.bucket_by_sequence_length(
        lambda x: tf.cast(x % 2, tf.int32), [1], [8, 5], drop_remainder=drop
    ),
    "windows": lambda d, drop: d.group_by_window(lambda x: x % 2, lambda _, w: w.batch(4, drop), 9),
}


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("form", BATCHES)
def test_the_batches_have_the_local_sizes(send, form, drop):
    local = BATCHES[form](rows(), drop)
    assert "but other ones than locally" in dsrun.explain(local, ordered=False)
    sent, offered = send(local, ordered=False), members(listed(BATCHES[form](rows(), False)))
    for _ in range(2):
        batches = listed(sent)
        assert sizes(batches) == sizes(listed(local))
        assert all(members(batches).count(row) <= offered.count(row) for row in members(batches))


def test_examples_of_any_type_and_size_pass_through_a_join(send):
    def example(x):
        text = tf.strings.join([tf.strings.as_string(x), "\0"])
        return x, text, tf.ragged.range([x % 3]), tf.fill([200_000], x)

    local = Dataset.range(22).map(example).filter(lambda x, *_: x != 4).batch(16)
    batches = list(send(local, ordered=False))
    assert sorted(len(batch[0]) for batch in batches) == [5, 16]
    for numbers, texts, ranges, large in batches:
        assert list(texts.numpy()) == [b"%d\0" % x for x in numbers]
        assert ranges.to_list() == [[list(range(x % 3))] for x in numbers]
        np.testing.assert_array_equal(large, np.repeat(numbers, 200_000).reshape(-1, 200_000))


@pytest.fixture
def like_tfds(tmp_path):
    for index in range(160):
        (tmp_path / f"{index}.txt").write_text(f"{2 * index}\n{2 * index + 1}\n")
    lines = Dataset.list_files(str(tmp_path / "*.txt")).interleave(tf.data.TextLineDataset)
    return lines.apply(tf.data.experimental.assert_cardinality(320)).map(tf.strings.to_number)


def test_a_known_length_is_kept_where_files_are_divided(send, like_tfds):
    sent = send(like_tfds.shuffle(50).batch(64, drop_remainder=True))
    assert len(sent) == 5
    assert members(listed(sent)) == list(range(320))


def test_ranks_in_step_know_their_length_too(send, like_tfds):
    options = {"size": 2, "reuse_dataset": True, "round_robin": True}
    sent = [send(like_tfds.batch(28), rank=rank, **options) for rank in range(2)]
    first, second = in_parallel(listed, sent)
    assert [*map(len, sent), len(first), len(second)] == [6] * 4
    assert members(first + second) == list(range(320))


def in_step(send, local, size):
    options = {"size": size, "reuse_dataset": True, "round_robin": True, "ordered": False}
    return in_parallel(listed, [send(local, rank=rank, **options) for rank in range(size)])


def said_to_have(count):
    return Dataset.range(23).shuffle(23).apply(tf.data.experimental.assert_cardinality(count))


def test_ranks_in_step_leave_over_what_an_asserted_length_says(send, caplog):
    shares = in_step(send, said_to_have(23), 3)
    assert list(map(len, shares)) == [7] * 3
    assert len(set().union(*shares)) == 21
    assert "2 element(s) left over" in caplog.text


@pytest.mark.parametrize("count", [10, 22])
def test_ranks_in_step_notice_an_asserted_length_that_is_too_low(send, count):
    with pytest.raises(dsrun.PipelineError, match="gave more"):
        in_step(send, said_to_have(count), 2)


def test_an_endless_stream_fills_batches_that_no_share_of_a_pass_could(send):
    sent = send(rows().batch(60, drop_remainder=True).repeat())

    def keeps_passes_apart():
        """It does not while one worker is many passes behind, as one that starts late may stay."""
        stream = iter(sent)
        batches = [next(stream).numpy() for _ in range(5)]
        assert sizes(batches) == [60] * 5
        return [len(set(batch)) for batch in batches] == [60] * 5

    wait_until(keeps_passes_apart)


def test_workers_that_take_whole_batches_give_the_local_ones(send):
    local = Dataset.range(67).map(tf.abs).batch(8, drop_remainder=True)
    assert sorted(listed(send(local, ordered=False))) == listed(local)
