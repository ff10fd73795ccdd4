"""Labels what a flat_map or an interleave makes of each input, inside that operation's function.

The dataset that the function returns is a *base*, which must give the same elements each time, and
then maps, filters and shuffles. Labels and the filter for what was delivered go between the two.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import (
    Node,
    add_to,
    const,
    function_output,
    make,
    signature,
)
from dsrun.frameworks.tensorflow.plan import paths
from dsrun.frameworks.tensorflow.plan.functions import PYTHON_CALLS
from dsrun.frameworks.tensorflow.plan.gate import EPOCH
from dsrun.frameworks.tensorflow.plan.operations import stem
from dsrun.frameworks.tensorflow.private import FunctionDef
from dsrun.frameworks.tensorflow.runner import callbacks

_AFTER_BASE = ("Map", "ParallelMap", "Filter", "Shuffle", "Prefetch", "IgnoreErrors", "Options")
_TASK = "dsrun_task"


@dataclasses.dataclass(frozen=True)
class Lane:
    """How to treat each input."""

    place: int  # Of the digit that counts its elements.
    may_skip: bool  # TensorFlow's skip loses count at an error, so not where those are ignored.
    reads_files: bool
    checks_input: bool  # The input itself may be another one next time.


def after_base(function: FunctionDef) -> list[Any]:
    """The nodes from the function's result back to its base."""
    by_name = {node.name: node for node in function.node_def}
    used = [name for node in function.node_def for name in node.input if name[0] != "^"]
    uses = collections.Counter(name.partition(":")[0] for name in [*used, *function.ret.values()])
    found, (reference,) = [], function.ret.values()
    while (node := by_name.get(reference.partition(":")[0])) and uses[node.name] == 1:
        is_map, kept = stem(node.op) in _AFTER_BASE[:2], node.attr.get("preserve_cardinality")
        stops = is_map and not (kept and kept.b)
        if stops or not (node.op == "Identity" or stem(node.op) in _AFTER_BASE):
            break
        found.append(node)
        reference = node.input[0]
    return found


def labelled(node: Node, source: Node, find: labels.Find, lane: Lane) -> Node:
    """`node` on a source that has labels."""
    specs, captured = node.specs, len(node.attrs["Targuments"].list.type)
    purpose = "_".join(str(int(field)) for field in dataclasses.astuple(lane))
    function, at = labels.given_labels(find(node.attrs["f"].func.name), captured, purpose)
    function.signature.input_arg.add(name=_TASK, type=tf.string.as_datatype_enum)
    function.signature.is_stateful = True
    labels.forget_types(function)
    chain, defines = after_base(function), []
    steps = [step for step in chain if step.op != "Identity"]
    if steps:
        specs = _input_specs(steps[-1], find)
    for step in steps:
        labels.widen(step.attr)
        defines += labels.pass_through(step.attr, find)

    (result,) = function.ret
    files, evidence = _files(function) if lane.reads_files else [], _evidence(function, at, lane)
    lane = dataclasses.replace(
        lane, may_skip=lane.may_skip and all(s.op != "IgnoreErrorsDataset" for s in steps)
    )
    names = [chain[-1].input[0] if chain else function.ret[result], labels.LABEL, _TASK]
    types = [dtype for _, dtype in files + evidence]

    def body(base: Node, label: Node, task: Node, *seen: Node) -> Node:
        settings = const([lane.place, int(lane.may_skip), len(files)])
        given = [(task, tf.string), (label, tf.string), (settings, tf.int64), *zip(seen, types)]
        opened = stages.callback(callbacks.OPEN_LANE, given, [tf.int64] * 3)
        # TensorFlow's optimizer crashes on a count that is not the only output of its node.
        first, count = (stages.computed("Identity", opened[index]) for index in range(2))
        rest = make("SkipDataset", base, first, **signature(specs))
        rest = make("TakeDataset", rest, count, **signature(specs))
        held = [(first, tf.int64), (labels.token(opened[2]), tf.variant)]
        return stages.labelled_by(_blocks([*given[:3], *held]), rest)

    reference, added = add_to(function, [*names, *(name for name, _ in files + evidence)], body)
    if chain:
        chain[-1].input[0] = reference
    else:
        function.ret[result] = reference

    changed, attrs = labels.with_own_attrs(node)
    labels.widen(attrs)
    attrs["f"].func.name = function.signature.name
    attrs["Targuments"].list.type.append(tf.string.as_datatype_enum)
    inputs = (source, *node.inputs[1 : 1 + captured], EPOCH, *node.inputs[1 + captured :])
    return dataclasses.replace(
        changed, inputs=inputs, defines=(*node.defines, *defines, *added, function)
    )


def _blocks(captured: Sequence[tuple[Node, tf.DType]]) -> Node:
    """Flags, labels and tokens without end. The lane's own token lasts as long as this does."""

    def block(call: Node, *arguments: Node) -> list[Node]:
        given = [(call, tf.int64), *zip(arguments[:-1], (dtype for _, dtype in captured))]
        made = stages.callback(callbacks.LANE_BLOCK, given, [tf.bool, tf.string, tf.int64])
        return [made[0], made[1], labels.like(made[0], tf.bool, labels.token(made[2]))]

    rows = [stages.FLAG, *labels.SPECS]
    columns = [tf.TensorSpec([None], spec.dtype) for spec in rows]
    blocks = stages.mapped(stages.counting(stages.ENDLESS), columns, block, captured)
    return make("UnbatchDataset", blocks, **signature(rows))


def _input_specs(step: Any, find: labels.Find) -> list[tf.TensorSpec]:
    types = step.attr["output_types"].list.type
    if "f" in step.attr:
        arguments = find(step.attr["f"].func.name).signature.input_arg
        types = [
            a.type for a in arguments[: len(arguments) - len(step.attr["Targuments"].list.type)]
        ]
    return [tf.TensorSpec(None, tf.as_dtype(dtype)) for dtype in types]


def _files(function: FunctionDef) -> list[tuple[str, tf.DType]]:
    """The tensors that may name files. Readers in Python's API slice their list of names."""
    found = []
    for node in function.node_def:
        if node.op in paths.READERS:
            found.append(node.input[paths.READERS[node.op]])
        elif node.op == "TensorSliceDataset" and node.attr["Toutput_types"].list.type == [
            tf.string
        ]:
            found.append(node.input[0])
    return [(name, tf.string) for name in found]


def _evidence(function: FunctionDef, width: int, lane: Lane) -> list[tuple[str, tf.DType]]:
    """Values by which to tell whether Python code has given the same as last time."""
    found = [(a.name, a.type) for a in function.signature.input_arg[: width * lane.checks_input]]
    for node in function.node_def:
        if node.op in PYTHON_CALLS:
            types = enumerate(node.attr["Tout"].list.type)
            found += [(function_output(node.name, node.op, i), dtype) for i, dtype in types]
    return [
        (name, tf.as_dtype(dtype)) for name, dtype in found if tensors.is_seen(tf.as_dtype(dtype))
    ]
