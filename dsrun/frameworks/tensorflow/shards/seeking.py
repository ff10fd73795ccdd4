"""Starts a shard at some record without running the maps for those before it."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, replace_in, walk
from dsrun.frameworks.tensorflow.plan import keyed, repeatability
from dsrun.frameworks.tensorflow.plan.align import Aligner, is_one_to_one
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import Kind, is_dataset, kind_of

_POSITION = "dsrun_position"
# Each of these moves its Philox counter on by 256 for each value, so a twin can jump to any call.
_TWINS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_COUNTS_PER_VALUE = 256


def after(root: Node, functions: Functions, offset: int) -> Node | None:
    """None where the records would then be other ones, or have other random values."""
    last = []
    while kind_of(root.op) is Kind.HINT or (kind_of(root.op) is Kind.MAP and is_one_to_one(root)):
        last.append(root)
        root = root.inputs[0]
    aligned = Aligner(optimize=False).align(root, lossy=False)
    head = list(filter(is_dataset, walk(aligned.head)))
    if any(kind_of(node.op) is Kind.UNKNOWN or functions.unrepeatable_op(node) for node in head):
        return None
    if any(repeatability.draws(functions.ops(node)) for node in walk(root)):
        return None
    rest: Node | None = aligned.applied_to(stages.skipping(aligned.head, const(offset)))
    for step in reversed(last):
        if rest and repeatability.draws(functions.ops(step)):
            rest = _drawing_from(offset, step, rest, functions)
        elif rest:
            rest = step.on(rest)
    return rest


def _drawing_from(offset: int, step: Node, source: Node, functions: Functions) -> Node | None:
    """The map, with the draws that it makes after `offset` calls."""
    original, captured = functions.named(step.attrs["f"].func.name), step.attrs["Targuments"]
    function, _ = labels.given(original, len(captured.list.type), "sought", {_POSITION: tf.int64})
    constants = {node.name: node for node in function.node_def if node.op == "Const"}
    for node in list(function.node_def):
        if repeatability.draws([node.op, *functions.ops(node)]):
            shape = constants.get(node.input[0].partition(":")[0]) if node.op in _TWINS else None
            if shape is None:
                return None
            size = math.prod(tf.make_ndarray(shape.attr["value"].tensor).tolist())
            twin = functools.partial(_twin, keyed.as_node(node), size)
            node.input.insert(0, _POSITION)
            replace_in(function, node, twin)
    numbered = stages.zipped(source, stages.counting(stages.ENDLESS, offset))
    changed, attrs = labels.with_own_attrs(step.on(numbered))
    attrs["f"].func.name = function.signature.name
    return dataclasses.replace(changed, defines=(*step.defines, function))


def _twin(random: Node, size: int, position: Node, shape: Node, *bounds: Node) -> Node:
    seed, seed2 = np.array([random.attrs[name].i for name in ("seed", "seed2")]).astype(np.uint64)
    low = stages.computed("Mul", position, size * _COUNTS_PER_VALUE)
    counter = make("Pack", low, const(int(seed2.astype(np.int64))), N=2, T=tf.int64)
    counter = make("Bitcast", counter, T=tf.int64, type=tf.uint64)
    types: dict[str, Any] = {"dtype": random.attrs["Tout" if bounds else "dtype"]}
    state = const([seed], tf.uint64), counter, const(keyed.PHILOX, tf.int32)
    return make(_TWINS[random.op], shape, *state, *bounds, Tshape=random.attrs["T"], **types)
