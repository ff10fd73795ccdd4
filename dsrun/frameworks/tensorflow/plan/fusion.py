"""Which elements an error costs a batch, where errors are ignored.

A plain batch loses the elements that it has collected, and starts again with the next one. Where
TensorFlow fuses a batch with the parallel map before it, the whole batch is lost. That rewrite does
not see the graphs of an ordered stream, so its effect is written into them.
"""

from __future__ import annotations

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, signature, types_of
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import (
    argument,
    drop_remainder_index,
    is_a,
    is_dataset,
)

_WITHOUT_EFFECT = {"Take": -1, "Skip": 0, "Repeat": 1, "Prefetch": 0, "Shard": 1}


def fused_batches(root: Node, functions: Functions, options: tf.data.Options) -> set[str]:
    """The names of the batches that TensorFlow fuses, and whose errors are ignored."""
    wishes = options.experimental_optimization

    def is_on(wish: bool | None) -> bool:
        return wishes.apply_default_optimizations is not False if wish is None else wish

    def is_parallel(node: Node) -> bool:
        while is_on(wishes.noop_elimination) and _has_no_effect(node, functions):
            node = node.inputs[0]
        if is_a(node, "Map"):
            is_tuned = options.autotune.enabled is not False
            return (
                is_tuned and is_on(wishes.map_parallelization) and not functions.are_stateful(node)
            )
        return is_a(node, "ParallelMap")

    found, waiting = set(), [(root, False)] if is_on(wishes.map_and_batch_fusion) else []
    while waiting:
        node, lossy = waiting.pop()
        if lossy and is_a(node, "Batch") and is_parallel(node.inputs[0]):
            found.add(node.name)
        read = node.inputs[:1] if "Targuments" in node.attrs else node.inputs  # Not the captured.
        waiting += [(n, lossy or is_a(node, "IgnoreErrors")) for n in read if is_dataset(n)]
    return found


def _has_no_effect(node: Node, functions: Functions) -> bool:
    if is_a(node, "Map", "ParallelMap"):
        return functions.is_identity(node)
    return any(is_a(node, name) and argument(node, 1) == n for name, n in _WITHOUT_EFFECT.items())


def as_fused(batch: Node) -> Node:
    """The batch, which now loses all of its positions to an error."""
    source = batch.inputs[0]
    fused = stages.with_function(
        "MapAndBatchDataset", "f", source, types_of(source.specs), lambda *parts: parts, ()
    )
    drops = const(drop_remainder_index(batch) is not None, tf.bool)
    inputs = (source, batch.inputs[1], const(1), drops)
    fused = Node(fused.op, inputs, fused.attrs, name=batch.name, defines=fused.defines)
    return fused.with_attrs(preserve_cardinality=True, **signature(batch.specs))
