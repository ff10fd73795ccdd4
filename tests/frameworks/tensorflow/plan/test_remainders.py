"""Each worker has a last batch, and what drop_remainder drops from it is logged."""

import re

import pytest
import tensorflow as tf

from tests.support.data import listed

Dataset = tf.data.Dataset


def rows():
    """67 of them. The filter keeps workers from taking whole batches."""
    return Dataset.range(101).map(tf.abs).filter(lambda x: x % 3 > 0)


def test_there_is_at_most_one_short_batch_for_each_worker(send):
    sent = send(rows().batch(8))
    batches = listed(sent)
    assert sorted(row for batch in batches for row in batch) == listed(rows())
    assert sum(len(batch) < 8 for batch in batches) <= 2


@pytest.mark.parametrize(
    "batched",
    [
        lambda d: d.batch(8, drop_remainder=True),
        lambda d: d.padded_batch(8, drop_remainder=True),
        lambda d: d.bucket_by_sequence_length(
            lambda x: tf.cast(x % 2, tf.int32), [1], [8, 4], drop_remainder=True
        ),
        lambda d: d.group_by_window(lambda x: x % 2, lambda _, w: w.batch(4, True), 9),
    ],
    ids=["batch", "padded_batch", "buckets", "group_by_window"],
)
def test_the_log_counts_what_was_dropped(send, caplog, batched):
    sent = send(batched(rows()))
    for _ in range(2):
        caplog.clear()
        arrived = [row for batch in listed(sent) for row in batch]
        (dropped,) = re.findall(r"drop_remainder dropped (\d+) example", caplog.text)
        assert len(set(arrived)) == len(arrived) == 67 - int(dropped)


def test_workers_that_take_whole_batches_drop_only_what_is_dropped_locally(send):
    local = Dataset.range(67).map(tf.abs).batch(8, drop_remainder=True)
    sent = send(local)
    assert len(sent) == 8
    assert sorted(listed(sent)) == listed(local)
