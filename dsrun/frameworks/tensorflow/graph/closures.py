"""Datasets that are built anew for each of a series of numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, make, walk
from dsrun.frameworks.tensorflow.private import op_definition


def for_each(numbers: Node, body: Callable[[Node], Node]) -> Node:
    """All of the dataset that `body` makes of each number. What does not depend on it is shared."""
    number = make("Placeholder", dtype=tf.int64)
    result, inside = body(number), {number: None}
    for node in walk(result):
        if any(other in inside for other in node.inputs):
            inside[node] = None
    if result not in inside:
        return stages.once_for_each(numbers, result)
    used = dict.fromkeys(other for node in inside for other in node.inputs if other not in inside)
    captured = [node for node in used if not _is_copied(node)]

    def build(*arguments: Node) -> Node:
        moved = dict(zip([number, *captured], arguments))
        moved |= {node: _moved(node, ()) for node in used if _is_copied(node)}
        for node in list(inside)[1:]:
            moved[node] = _moved(node, tuple(moved[other] for other in node.inputs))
        return moved[result]

    each = stages.flat_mapped(numbers, result.specs, build, [(n, _type_of(n)) for n in captured])
    controls = dict.fromkeys(control for node in inside for control in node.controls)
    return dataclasses.replace(each, controls=tuple(controls))


def _moved(node: Node, inputs: tuple[Node, ...]) -> Node:
    return dataclasses.replace(node, inputs=inputs, controls=(), name="")


def _is_copied(node: Node) -> bool:
    """Constants that dsrun has named are set later, by that name, outside of functions."""
    if node.op != "Const":
        return node.op == "DummySeedGenerator"
    is_scalar = not node.attrs["value"].tensor.tensor_shape.dim
    return is_scalar and _type_of(node) in (tf.int64, tf.bool) and "dsrun" not in node.name


def _type_of(node: Node) -> tf.DType:
    output = op_definition(node.op).output_arg[0]
    return tf.as_dtype(node.attrs[output.type_attr].type if output.type_attr else output.type)
