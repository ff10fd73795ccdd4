"""Makes a graph's stages run in their reader's thread, one element at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const
from dsrun.frameworks.tensorflow.private import op_definition

# What runs each parallel stage in its reader's thread, and how many of the last inputs that lacks.
_SEQUENTIAL = {
    "ParallelMapDatasetV2": ("MapDataset", slice(-1, None)),
    "ParallelInterleaveDatasetV4": ("InterleaveDataset", slice(-3, None)),
    "ParallelBatchDataset": ("BatchDatasetV2", slice(2, 3)),
}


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
