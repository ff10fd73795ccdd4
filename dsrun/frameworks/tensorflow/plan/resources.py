"""The trainer's variables and mutable tables that a pipeline uses.

TensorFlow writes a copy of each into a dataset's graph. Steps that run in the trainer get the
original back, and workers get a new copy whenever the original has changed.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping

import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import Node, handle_const, parse, rewrite, walk

_FILLS = ("AssignVariableOp", "LookupTableImportV2")


def mutable_inputs(node: Node) -> list[Node]:
    """The copies of variables and mutable tables that a node's functions are given."""
    return [
        other for other in node.inputs if other.op == "Identity" and _is_mutable(other.inputs[0])
    ]


def _is_mutable(handle: Node) -> bool:
    return handle.op == "VarHandleOp" or "MutableHashTable" in handle.op


def originals(dataset: tf.data.Dataset, root: Node) -> dict[str, tf.Tensor]:
    """Their handles, by the names of the copies. Those of datasets inside functions are missing."""
    captured, found = private.captured_by_functions(dataset), dict[str, tf.Tensor]()
    for node in filter(mutable_inputs, walk(root)):
        for function, given in _captures(node):
            pairs = zip(given, captured.get(function, ()))
            found |= {copy.name: handle for copy, handle in pairs if copy in mutable_inputs(node)}
    return found


def _captures(node: Node) -> Iterator[tuple[str, tuple[Node, ...]]]:
    """Each of a node's functions, with the inputs that it captures."""
    definition, start = private.op_definition(node.op), 0
    functions = (attr.name for attr in definition.attr if attr.type == "func")
    for argument in definition.input_arg:
        types = argument.type_list_attr
        size = len(node.attrs[types].list.type) if types else 1
        if types and argument.name.endswith("arguments"):
            yield node.attrs[next(functions)].func.name, node.inputs[start : start + size]
        start += size


def with_originals(root: Node, handles: Mapping[str, tf.Tensor]) -> Node:
    """For a graph that runs in the trainer."""

    def change(node: Node) -> Node:
        if node.name not in handles:
            return node
        return dataclasses.replace(handle_const(handles[node.name]), name=node.name)

    return rewrite(root, change) if handles else root


def holder_of(handles: list[tf.Tensor]) -> tf.data.Dataset:
    """A small dataset whose graph has copies of these, and nothing else."""

    @tf.autograph.experimental.do_not_convert
    def capture(number: tf.Tensor) -> tf.Tensor:
        return tf.identity_n([number, *handles])[0]

    return tf.data.Dataset.range(0).map(capture)


def digest(dataset: tf.data.Dataset) -> bytes:
    """Of the present values of a dataset's variables and tables."""
    total, root = hashlib.sha256(), parse(private.serialized_graph(dataset))[0]
    for node in walk(root):
        for value in node.inputs[1:] if node.op in _FILLS else ():
            total.update(value.attrs["value"].SerializeToString(deterministic=True))
    return total.digest()
