"""Rewrites that take parallelism out of a serialized graph.

`make_sequential` makes the stages run in their reader's thread, one element at a time.

`stop_looking_ahead` avoids a crash in the parallel interleave of TensorFlow 2.15. Its look-ahead
threads report that they are done while each still holds an inner iterator. That iterator can then
outlive the pipeline, and its destructor uses freed memory. So a trainer that left an epoch early
would now and then crash its runner.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const, function_output
from dsrun.frameworks.tensorflow.private import op_definition

# What runs each parallel stage in its reader's thread, and how many of the last inputs that lacks.
_SEQUENTIAL = {
    "ParallelMapDatasetV2": ("MapDataset", slice(-1, None)),
    "ParallelInterleaveDatasetV4": ("InterleaveDataset", slice(-3, None)),
    "ParallelBatchDataset": ("BatchDatasetV2", slice(2, 3)),
}

IS_LOOK_AHEAD_SAFE = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 16)

_NONE = "dsrun_no_look_ahead"
_AFTER_CAPTURED = 4  # The place of prefetch_input_elements, past what the function captures.


def make_sequential(graph: GraphDef) -> None:
    _make_sequential(graph.node, lambda name: name)
    for function in graph.library.function:
        _make_sequential(function.node_def, lambda name: f"{name}:output:0")


def _make_sequential(nodes: Any, refer: Callable[[str], str]) -> None:
    for node in list(nodes):
        if node.op in _SEQUENTIAL:
            node.op, dropped = _SEQUENTIAL[node.op]
            inputs = [name for name in node.input if not name.startswith("^")]
            del inputs[dropped]
            node.input[:] = inputs + [name for name in node.input if name.startswith("^")]
            for key in set(node.attr) - {attr.name for attr in op_definition(node.op).attr}:
                del node.attr[key]
        elif node.op == "PrefetchDataset":
            nodes.add(name=f"{node.name}/dsrun_none", op="Const", attr=const(0).attrs)
            node.input[1] = refer(f"{node.name}/dsrun_none")


def stop_looking_ahead(graph: GraphDef) -> None:
    """Each input is then opened when its turn comes. The elements and their order stay."""
    _stop(graph.node, lambda name, op: name)
    for function in graph.library.function:
        _stop(function.node_def, function_output)


def _stop(nodes: Any, refer: Callable[[str, str], str]) -> None:
    interleaves = [node for node in nodes if node.op == "ParallelInterleaveDatasetV4"]
    for node in interleaves:
        node.input[len(node.attr["Targuments"].list.type) + _AFTER_CAPTURED] = refer(_NONE, "Const")
    if interleaves:
        nodes.add(name=_NONE, op="Const", attr=const(0).attrs)
