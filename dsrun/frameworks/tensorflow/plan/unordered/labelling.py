"""Builds the part of a graph that lies behind its gates, with or without labels.

A *label* travels with an element and says which examples it holds, so that what was delivered can
be left out after a fault.

What a flat_map or an interleave makes of each input is labelled inside that operation's function.
The dataset that the function returns is a *base*, which must give the same elements each time, and
then maps, filters and shuffles. Labels and the filter for what was delivered go between the two.
"""

from __future__ import annotations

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
    types_of,
    walk,
)
from dsrun.frameworks.tensorflow.plan.common import determinism, paths
from dsrun.frameworks.tensorflow.plan.common.determinism import after_base
from dsrun.frameworks.tensorflow.plan.common.operations import (
    PYTHON_CALLS,
    Functions,
    Kind,
    is_a,
    kind_of,
    public_name,
    sources_of,
    stem,
)
from dsrun.frameworks.tensorflow.plan.common.positions import type_of
from dsrun.frameworks.tensorflow.plan.unordered.worker_stages import CAPTURED_EPOCH, EPOCH
from dsrun.frameworks.tensorflow.private import FunctionDef
from dsrun.frameworks.tensorflow.runner.unordered import callbacks

_FIRST_PLACE = 2  # After the digits for the pass and the position.
# Row i of their result comes from row i of their input.
_ROW_WISE = frozenset({
    "Const", "Identity", "IdentityN", "NoOp", "Assert", "Cast", "Add", "AddV2", "Sub", "Mul",
    "RealDiv", "FloorDiv", "FloorMod", "Neg", "Abs", "Square", "Sqrt", "Exp", "Log", "Log1p",
    "Maximum", "Minimum", "ClipByValue", "Less", "LessEqual", "Greater", "GreaterEqual", "Equal",
    "NotEqual", "LogicalAnd", "LogicalOr", "LogicalNot", "Select", "SelectV2", "BitwiseXor",
    "BitwiseAnd", "BitwiseOr", "OneHot", "ParseExampleV2", "DecodeCSV", "DecodeRaw",
    "StringToNumber", "AsString", "StringLower", "StringToHashBucketFast", "StaticRegexReplace",
    "LookupTableFindV2", "ResizeBilinear", "ResizeNearestNeighbor", "SerializeManySparse",
})  # fmt: skip

_TASK = "dsrun_task"


class Untraceable(Exception):
    """The examples can't be labelled. Where that `is_structural`, an ordered stream is exact."""

    def __init__(self, why: str, *, is_structural: bool) -> None:
        super().__init__(why)
        self.is_structural = is_structural


class Unlabelled:
    """Puts the user's operations on their divided sources as they are."""

    has_labels = False
    width = 0

    def on(self, node: Node, source: Node, *, lossy: bool = False) -> Node:
        return node.on(source)

    def grouped(self, batches: Node) -> Node:
        """To be applied to whatever has made batches."""
        return batches

    def united(self, node: Node, sources: dict[int, Node]) -> Node:
        return node.with_inputs(sources)


class Labelled(Unlabelled):
    """Makes them carry labels, and gives new ones to what an element turns into."""

    has_labels = True

    def __init__(self, functions: Functions) -> None:
        self.width = _FIRST_PLACE
        self._functions = functions
        self._places: dict[Node, int] = {}  # Of the digit that each expansion sets.
        self._batches: set[Node] = set()

    def on(self, node: Node, source: Node, *, lossy: bool = False) -> Node:
        def find(name: str) -> FunctionDef:
            own = {function.signature.name: function for function in node.defines}
            return own.get(name) or self._functions.named(name)

        if is_a(node, "Unbatch"):
            return self._unbatch(node, source)
        if kind_of(node.op) is Kind.EXPAND:
            return self._expand(node, source, find, lossy)
        if is_a(node, "ParseExample"):
            return _one_by_one(node, source)
        if is_a(node, "DenseToSparseBatch"):
            raise Untraceable("sparse_batch can't carry labels", is_structural=True)
        is_batch = kind_of(node.op) in (Kind.BATCH, Kind.REGROUP)
        self._batches |= {node} if is_batch else set()
        changed, attrs = labels.with_own_attrs(node.on(source))
        labels.widen(attrs, is_batch=is_batch)
        defines, inputs = labels.pass_through(attrs, find), list(changed.inputs)
        if is_a(node, "PaddedBatch"):
            inputs = labels.padded(attrs, inputs, lambda same: same)
        if is_a(node, "GroupByWindow"):
            defines.append(_reducing(find(attrs["reduce_func"].func.name)))
            attrs["reduce_func"].func.name = defines[-1].signature.name
        return dataclasses.replace(changed, inputs=tuple(inputs), defines=(*node.defines, *defines))

    def grouped(self, batches: Node) -> Node:
        return labels.joined(batches)

    def united(self, node: Node, sources: dict[int, Node]) -> Node:
        changed, attrs = labels.with_own_attrs(node.with_inputs(sources))
        labels.widen(attrs)
        return changed

    def is_batch(self, node: Node) -> bool:
        """Whether it makes batches behind the gate, which then have a label for each row."""
        return node in self._batches

    def _new_place(self, node: Node) -> int:
        before = [
            self._places[other] + 1 for other in walk(node.inputs[0]) if other in self._places
        ]
        self._places[node] = place = max(before, default=_FIRST_PLACE)
        self.width = max(self.width, place + 1)
        return place

    def _ops_before(self, node: Node) -> set[str]:
        return {op for other in walk(node.inputs[0]) for op in self._functions.ops(other)}

    def _may_differ(self, node: Node) -> bool:
        """Whether its input may hold other examples next time. Other random values don't count."""
        return bool(self._ops_before(node) & {*PYTHON_CALLS, "RandomShuffle"})

    def _expand(self, node: Node, source: Node, find: labels.Find, lossy: bool) -> Node:
        function = find(node.attrs["f"].func.name)
        if why := determinism.why_base_may_differ(node, function, self._functions):
            raise Untraceable(why, is_structural=False)
        reads_files = bool(paths.READERS.keys() & self._functions.ops(node))
        lane = InputLabelling(self._new_place(node), not lossy, reads_files, self._may_differ(node))
        return labelled_expansion(node, source, find, lane)

    def _unbatch(self, node: Node, source: Node) -> Node:
        """The rows of a batch that was made behind the gate get their own labels back."""
        forms = self._are_grouped(node.inputs[0])
        if len(forms) > 1:
            raise Untraceable("unbatch follows a mix of batches", is_structural=True)
        place = 0 if True in forms else self._new_place(node)
        specs, checks = source.specs[:-2], self._may_differ(node) and place
        is_stamped = bool(checks or (place and determinism.has_random_op(self._ops_before(node))))

        def label(*parts: Node) -> list[Node]:
            *columns, own, token, task = parts
            given = [
                (task, tf.string),
                (own, tf.string),
                (const([place, int(is_stamped)]), tf.int64),
            ]
            given.append((stages.size_of(columns[0], specs[0].dtype), tf.int64))
            seen = zip(columns, types_of(specs)) if checks else ()
            given += [(column, dtype) for column, dtype in seen if tensors.is_seen(dtype)]
            rows = stages.callback(callbacks.LABEL_ROWS, given, [tf.bool, tf.string])
            return [rows[0], *columns, rows[1], labels.like(rows[0], tf.bool, token)]

        elements = [stages.FLAG, *node.specs, *labels.SPECS]
        stacked = [tf.TensorSpec(None, spec.dtype) for spec in elements]
        batches = stages.mapped(source, stacked, label, CAPTURED_EPOCH)
        rows = make("UnbatchDataset", batches, **signature(elements))
        return stages.where_first(rows)

    def _are_grouped(self, node: Node, mover: Node | None = None) -> set[bool]:
        """Whether its elements are batches with a label for each row. A union may give both."""
        if node in self._batches:
            if mover:
                why = f"a {public_name(mover.op)} between batch and unbatch may move rows"
                raise Untraceable(why, is_structural=True)
            return {True}
        if kind_of(node.op) is Kind.EXPAND or not self._batches.intersection(walk(node)):
            return {False}
        if not self._is_row_wise(node):
            mover = node
        sources = sources_of(node)[is_a(node, "DirectedInterleave") :]
        sources = sources if kind_of(node.op) in (Kind.CONCATENATE, Kind.CHOOSE) else sources[:1]
        return {form for source in sources for form in self._are_grouped(source, mover)}

    def _is_row_wise(self, node: Node) -> bool:
        for function in self._functions.reached(node) if kind_of(node.op) is Kind.MAP else ():
            constants = {inner.name for inner in function.node_def if inner.op == "Const"}
            for inner in function.node_def:
                is_fixed = constants.issuperset(name.partition(":")[0] for name in inner.input)
                if inner.op not in _ROW_WISE and not (inner.op == "Reshape" and is_fixed):
                    return False
        return True


def _reducing(original: FunctionDef) -> FunctionDef:
    """For a function of group_by_window that only batches its window."""
    function = FunctionDef()
    function.CopyFrom(original)
    function.signature.name += f"{labels.COPY}_reduce"
    labels.forget_types(function)
    (batch,) = [node for node in function.node_def if stem(node.op)]
    if stem(batch.op) == "DenseToSparseBatch":
        raise Untraceable("sparse_batch can't carry labels", is_structural=True)
    labels.widen(batch.attr, is_batch=True)
    if stem(batch.op) == "PaddedBatch":

        def add(node: Node) -> str:
            return add_to(function, [], lambda: node)[0]

        batch.input[:] = labels.padded(batch.attr, list(batch.input), add)
    return function


def _one_by_one(node: Node, source: Node) -> Node:
    """For a one-to-one operation that takes only elements of one component."""
    captured = [(other, type_of(other)) for other in node.inputs[1:]]
    (spec,), specs = node.inputs[0].specs, [*node.specs, *labels.SPECS]

    def body(element: Node, label: Node, token: Node, *arguments: Node) -> list[Node]:
        inputs = (stages.single([element], [spec]), const(1), *arguments[1:])
        alone = dataclasses.replace(node, inputs=inputs, name="")
        result = make("DatasetToSingleElement", alone, **signature(node.specs))
        return [*(result[index] for index in range(len(node.specs))), label, token]

    step = stages.with_function(
        "ParallelMapDatasetV2", "f", source, types_of(specs), body, captured
    )
    step = dataclasses.replace(step, inputs=(*step.inputs, node.inputs[1]))
    return step.with_attrs(deterministic="true", preserve_cardinality=True, **signature(specs))


@dataclasses.dataclass(frozen=True)
class InputLabelling:
    """How to treat each input."""

    place: int  # Of the digit that counts its elements.
    may_skip: bool  # TensorFlow's skip loses count at an error, so not where those are ignored.
    reads_files: bool
    checks_input: bool  # The input itself may be another one next time.


def labelled_expansion(node: Node, source: Node, find: labels.Find, lane: InputLabelling) -> Node:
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


def _evidence(
    function: FunctionDef, width: int, lane: InputLabelling
) -> list[tuple[str, tf.DType]]:
    """Values by which to tell whether Python code has given the same as last time."""
    found = [(a.name, a.type) for a in function.signature.input_arg[: width * lane.checks_input]]
    for node in function.node_def:
        if node.op in PYTHON_CALLS:
            types = enumerate(node.attr["Tout"].list.type)
            found += [(function_output(node.name, node.op, i), dtype) for i, dtype in types]
    return [
        (name, tf.as_dtype(dtype)) for name, dtype in found if tensors.is_seen(tf.as_dtype(dtype))
    ]
