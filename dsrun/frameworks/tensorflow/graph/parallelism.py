"""Rewrites that take parallelism out of a serialized dataset graph, in place."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const, node_lists
from dsrun.frameworks.tensorflow.private import op_definition

# For each parallel operation: its sequential form, and the slice of inputs that only the parallel
# one takes, such as num_parallel_calls.
_SEQUENTIAL = {
    "ParallelMapDatasetV2": ("MapDataset", slice(-1, None)),
    "ParallelInterleaveDatasetV4": ("InterleaveDataset", slice(-3, None)),
    "ParallelBatchDataset": ("BatchDatasetV2", slice(2, 3)),
}

# Where this is false, graphs need `stop_looking_ahead`.
IS_LOOK_AHEAD_SAFE = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 16)

_NONE = "dsrun_no_look_ahead"
# The index of a parallel interleave's input prefetch_input_elements, if its function captures
# nothing. Captured tensors come before that input.
_AFTER_CAPTURED = 4


def make_sequential(graph: GraphDef) -> None:
    """Makes maps, interleaves and batches work on one element at a time, without threads.

    Each then runs in the thread that asks for its next element. A prefetch gets a buffer of 0.
    """
    for nodes, refer in node_lists(graph):
        for node in list(nodes):
            if node.op in _SEQUENTIAL:
                _to_sequential_op(node)
            elif node.op == "PrefetchDataset":
                nodes.add(name=f"{node.name}/dsrun_none", op="Const", attr=const(0).attrs)
                node.input[1] = refer(f"{node.name}/dsrun_none", "Const")


def _to_sequential_op(node: Any) -> None:
    """Changes a parallel NodeDef into its plain form, without what only the parallel one takes."""
    node.op, dropped = _SEQUENTIAL[node.op]
    inputs = [name for name in node.input if not name.startswith("^")]
    del inputs[dropped]
    node.input[:] = inputs + [name for name in node.input if name.startswith("^")]
    for key in set(node.attr) - {attr.name for attr in op_definition(node.op).attr}:
        del node.attr[key]


def stop_looking_ahead(graph: GraphDef) -> None:
    """Makes each parallel interleave open an input only when its turn comes.

    The elements and their order stay. This avoids a crash in TensorFlow 2.15, whose look-ahead
    threads report that they are done while each still holds an inner iterator. That iterator can
    then outlive the pipeline, and its destructor uses freed memory. So a trainer that left an epoch
    early would now and then crash the worker's process.
    """
    for nodes, refer in node_lists(graph):
        interleaves = [node for node in nodes if node.op == "ParallelInterleaveDatasetV4"]
        for node in interleaves:
            index = len(node.attr["Targuments"].list.type) + _AFTER_CAPTURED
            node.input[index] = refer(_NONE, "Const")
        if interleaves:
            nodes.add(name=_NONE, op="Const", attr=const(0).attrs)
