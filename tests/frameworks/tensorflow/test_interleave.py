"""A runner's interleave opens inputs ahead only where TensorFlow does not crash on that."""

import pytest
import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import parallelism
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef
from dsrun.frameworks.tensorflow.runner.unordered.pipeline import Pipeline
from tests.support import wait_until
from tests.support.data import listed

Dataset = tf.data.Dataset
CYCLE = 2


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("is_safe", [False, True])
def test_inputs_are_opened_ahead_only_where_that_is_safe(monkeypatch, is_safe, nested):
    monkeypatch.setattr(parallelism, "IS_LOOK_AHEAD_SAFE", is_safe)
    opened, length = set(), tf.constant(50, tf.int64)

    def read(number):
        noted = tf.numpy_function(lambda n: opened.add(int(n)) or n, [number], tf.int64)
        return Dataset.range(noted * length, (noted + 1) * length)

    def make(_=None):
        return Dataset.range(8).interleave(read, CYCLE, num_parallel_calls=2)

    dataset = Dataset.range(1).flat_map(make) if nested else make()
    graph = GraphDef.FromString(private.serialized_graph(dataset))
    pipeline = Pipeline(graph, [tf.int64.as_datatype_enum], "")
    values = [pipeline.next(1).arrays[0] for _ in range(40)]
    if is_safe:
        wait_until(lambda: len(opened) > CYCLE)
    else:
        assert opened == set(range(CYCLE))
    values += [batch.arrays[0] for batch in iter(lambda: pipeline.next(1), None)]
    pipeline.close()
    assert values == listed(dataset)
