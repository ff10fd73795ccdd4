"""What no worker could run is refused at once, with its name and the fix."""

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from tests.support.data import listed

Dataset = tf.data.Dataset


def counting_calls():
    calls = tf.Variable(0)
    return Dataset.range(3).map(lambda _: calls.assign_add(1))


def random_cache():
    return Dataset.range(3).map(lambda _: tf.random.uniform([])).cache()


REFUSED = {
    "windows": (lambda: Dataset.range(3).window(2), "are datasets.* flat_map"),
    "changed variable": (counting_calls, "of map changes a variable"),
    "errors through a cache": (lambda: random_cache().ignore_errors(), "ignore_errors before"),
    "no dataset": (lambda: [1, 2], "not a list"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(send, case):
    build, message = REFUSED[case]
    with pytest.raises(dsrun.PipelineError, match=message):
        send(build(), ordered=False)


def test_ranks_cannot_each_take_from_their_share_of_a_cache(send):
    with pytest.raises(dsrun.PipelineError, match="the take after it would see only one rank's"):
        send(random_cache().take(2), rank=0, size=2, reuse_dataset=True, ordered=False)


def test_a_graph_over_two_gigabytes(send):
    column = tf.zeros([10, 1_000_000], tf.uint8)  # A graph holds one copy for each use.
    with pytest.raises(dsrun.PipelineError, match=r"2\.20 GB \(2,200,000,000 bytes\)"):
        send(Dataset.from_tensor_slices((column,) * 220).batch(2))


def test_an_unordered_stream_sends_a_variable_with_its_present_value_and_a_warning(send, caplog):
    offset = tf.Variable(np.int64(5))
    offset.assign(10)
    sent = send(Dataset.range(3).map(lambda x: x + offset).batch(2).unbatch(), ordered=False)
    offset.assign(20)
    assert "with the value that it has now" in caplog.text
    assert sorted(listed(sent)) == [10, 11, 12]
