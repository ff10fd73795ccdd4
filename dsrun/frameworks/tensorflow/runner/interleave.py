"""Avoids a crash in the parallel interleave of TensorFlow 2.15.

Its look-ahead threads report that they are done while each still holds an inner iterator. That
iterator can then outlive the pipeline, and its destructor uses freed memory. So a trainer that
left an epoch early would now and then crash its runner.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const, function_output

IS_LOOK_AHEAD_SAFE = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 16)

_NONE = "dsrun_no_look_ahead"
_AFTER_CAPTURED = 4  # The place of prefetch_input_elements, past what the function captures.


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
