"""Rebuilds the user's operations behind an unordered stream's gates, with or without labels.

A *gate* is the filter that picks a worker's share of the data. A *label* is an extra component that
travels with each element from there on, and holds the ids of its examples. After a fault, the ids
tell which examples were delivered and must be left out. A *token* travels with the label. When
TensorFlow frees it, its examples are known to have left the pipeline (see graph.labels). Both come
from Python callbacks in the *runner*, the process that runs the graph on a worker. A *task* is one
run of the graph, and each callback is told which task is calling.

An id is a row of *digits*: the pass over the data, the position at the gate, and one more for each
*expansion* (flat_map, interleave or unbatch) that the example has come out of, which counts the
elements made of one input. So record 7 of file 3 in the first pass is (0, 3, 7).

An expansion's elements are labelled inside its function. The dataset that the function returns is a
*base*, which must give the same elements each time, and then maps, filters and shuffles. The labels
and the filter for what was delivered go between the two.
"""

from __future__ import annotations

import dataclasses
import enum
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
from dsrun.frameworks.tensorflow.plan.unordered.worker_stages import CAPTURED_TASK, TASK
from dsrun.frameworks.tensorflow.private import FunctionDef
from dsrun.frameworks.tensorflow.runner.unordered import callbacks

_FIRST_DIGIT = 2  # After the digits for the pass and the position.
# Operations that keep a batch's rows in place: row i of the result comes from row i of the input.
_ROW_WISE = frozenset({
    "Const", "Identity", "IdentityN", "NoOp", "Assert", "Cast", "Add", "AddV2", "Sub", "Mul",
    "RealDiv", "FloorDiv", "FloorMod", "Neg", "Abs", "Square", "Sqrt", "Exp", "Log", "Log1p",
    "Maximum", "Minimum", "ClipByValue", "Less", "LessEqual", "Greater", "GreaterEqual", "Equal",
    "NotEqual", "LogicalAnd", "LogicalOr", "LogicalNot", "Select", "SelectV2", "BitwiseXor",
    "BitwiseAnd", "BitwiseOr", "OneHot", "ParseExampleV2", "DecodeCSV", "DecodeRaw",
    "StringToNumber", "AsString", "StringLower", "StringToHashBucketFast", "StaticRegexReplace",
    "LookupTableFindV2", "ResizeBilinear", "ResizeNearestNeighbor", "SerializeManySparse",
})  # fmt: skip

_TASK_ARGUMENT = "dsrun_task"


class CannotLabelError(Exception):
    """The pipeline's examples can't be labelled. The text says why."""


class _Labels(enum.Enum):
    """What the ids in an element's label stand for: the whole element, or each of its rows."""

    PER_ELEMENT = enum.auto()
    PER_ROW = enum.auto()  # The element is a batch that was made behind the gate.


class Unlabelled:
    """Puts the user's operations on their divided sources as they are.

    The walk that places the gates calls these methods, and `Labelled` overrides them.
    """

    has_labels = False

    def on(self, node: Node, source: Node, *, lossy: bool = False) -> Node:
        """The operation `node`, reading from `source`. `lossy` says that errors are ignored."""
        return node.on(source)

    def grouped(self, batches: Node) -> Node:
        """Finishes a dataset of batches that were made behind the gate."""
        return batches

    def united(self, node: Node, sources: dict[int, Node]) -> Node:
        """The concatenate or mix `node`, with these inputs in the place of its own."""
        return node.with_inputs(sources)


class Labelled(Unlabelled):
    """Makes the user's operations carry labels, and labels what an element is expanded into."""

    has_labels = True

    def __init__(self, functions: Functions) -> None:
        self.width = _FIRST_DIGIT  # How many digits an id needs so far.
        self._functions = functions
        self._digits: dict[Node, int] = {}  # The index of the digit that each expansion sets.
        self._batches: set[Node] = set()  # The user's batch operations that are behind a gate.

    def on(self, node: Node, source: Node, *, lossy: bool = False) -> Node:
        """The operation `node`, changed to read labelled elements from `source` and pass labels on.

        It raises CannotLabelError where that can't be done.
        """

        def find(name: str) -> FunctionDef:
            own = {function.signature.name: function for function in node.defines}
            return own.get(name) or self._functions.library[name]

        if is_a(node, "Unbatch"):
            return self._unbatch(node, source)
        if kind_of(node.op) is Kind.EXPAND:
            return self._expand(node, source, find, lossy)
        if is_a(node, "ParseExample"):
            return _parse_one_by_one(node, source)
        if is_a(node, "DenseToSparseBatch"):
            raise CannotLabelError("sparse_batch can't carry labels")
        is_batch = kind_of(node.op) in (Kind.BATCH, Kind.REGROUP)
        if is_batch:
            self._batches.add(node)
        changed, attrs = labels.with_own_attrs(node.on(source))
        labels.widen(attrs, is_batch=is_batch)
        defines, inputs = labels.pass_through(attrs, find), list(changed.inputs)
        if is_a(node, "PaddedBatch"):
            inputs = labels.padded(attrs, inputs, lambda same: same)
        if is_a(node, "GroupByWindow"):
            defines.append(_labelled_reducer(find(attrs["reduce_func"].func.name)))
            attrs["reduce_func"].func.name = defines[-1].signature.name
        return dataclasses.replace(changed, inputs=tuple(inputs), defines=(*node.defines, *defines))

    def grouped(self, batches: Node) -> Node:
        return labels.joined(batches)

    def united(self, node: Node, sources: dict[int, Node]) -> Node:
        changed, attrs = labels.with_own_attrs(node.with_inputs(sources))
        labels.widen(attrs)
        return changed

    def is_batch(self, node: Node) -> bool:
        """Whether the node makes batches behind the gate, whose labels have an id for each row."""
        return node in self._batches

    def _new_digit(self, node: Node) -> int:
        """Gives an expansion the first digit that no expansion before it uses."""
        before = [
            self._digits[other] + 1 for other in walk(node.inputs[0]) if other in self._digits
        ]
        self._digits[node] = digit = max(before, default=_FIRST_DIGIT)
        self.width = max(self.width, digit + 1)
        return digit

    def _ops_before(self, node: Node) -> set[str]:
        """The operations in the functions of all steps before the node."""
        return {op for other in walk(node.inputs[0]) for op in self._functions.ops(other)}

    def _input_may_differ(self, node: Node) -> bool:
        """Whether the node's input may hold other examples in a second reading.

        It may after Python code or tf.random.shuffle. The same examples with other random values,
        as after an augmentation, don't count.
        """
        return bool(self._ops_before(node) & {*PYTHON_CALLS, "RandomShuffle"})

    def _expand(self, node: Node, source: Node, find: labels.Find, lossy: bool) -> Node:
        """A flat_map or interleave whose elements get labels of their own."""
        function = find(node.attrs["f"].func.name)
        if why := determinism.why_base_may_differ(node, function, self._functions):
            raise CannotLabelError(why)
        reads_files = paths.reads_files(node, self._functions)
        how = _InputLabelling(
            digit=self._new_digit(node),
            may_skip=not lossy,
            reads_files=reads_files,
            checks_input=self._input_may_differ(node),
        )
        return _labelled_expansion(node, source, find, how)

    def _unbatch(self, node: Node, source: Node) -> Node:
        """An unbatch whose rows get labels from the runner, which also drops the delivered ones.

        The rows of a batch that was made behind the gate get their own labels back. Other rows get
        a new digit. If those may differ in a second reading, the runner keeps a checksum to
        compare. It covers the number of rows, and also their values where `_input_may_differ`.
        """
        forms = self._label_forms(node.inputs[0])
        if len(forms) > 1:
            raise CannotLabelError("unbatch follows a mix of batches")
        specs = source.specs[:-2]
        # Digit 0 tells the runner that the label already has an id for each row.
        digit, checks, has_checksum = 0, False, False
        if _Labels.PER_ELEMENT in forms:
            digit, checks = self._new_digit(node), self._input_may_differ(node)
            has_checksum = checks or determinism.has_random_op(self._ops_before(node))

        def label(*parts: Node) -> list[Node]:
            """Adds columns to a batch: first whether each row is wanted, last labels and tokens."""
            *columns, own, token, task = parts
            settings = const([digit, int(has_checksum)])
            given = [(task, tf.string), (own, tf.string), (settings, tf.int64)]
            given.append((stages.size_of(columns[0], specs[0].dtype), tf.int64))
            seen = zip(columns, types_of(specs)) if checks else ()
            given += [(column, dtype) for column, dtype in seen if tensors.is_seen(dtype)]
            rows = stages.callback(callbacks.LABEL_ROWS, given, [tf.bool, tf.string])
            return [rows[0], *columns, rows[1], labels.like(rows[0], tf.bool, token)]

        elements = [stages.FLAG, *node.specs, *labels.SPECS]
        stacked = [tf.TensorSpec(None, spec.dtype) for spec in elements]
        batches = stages.mapped(source, stacked, label, CAPTURED_TASK)
        return stages.where_first(stages.unbatched(batches, elements))

    def _label_forms(self, node: Node, mover: Node | None = None) -> set[_Labels]:
        """How the elements of `node` are labelled. A mix of datasets may have both forms.

        `mover` is an operation after `node` that may move rows, and so part them from their labels.
        """
        if node in self._batches:
            if mover:
                why = f"a {public_name(mover.op)} between batch and unbatch may move rows"
                raise CannotLabelError(why)
            return {_Labels.PER_ROW}
        if kind_of(node.op) is Kind.EXPAND or not self._batches.intersection(walk(node)):
            return {_Labels.PER_ELEMENT}
        if not self._is_row_wise(node):
            mover = node
        sources = sources_of(node)
        if is_a(node, "DirectedInterleave"):
            sources = sources[1:]  # The first one only chooses.
        elif not is_a(node, "Concatenate"):
            sources = sources[:1]
        return {form for source in sources for form in self._label_forms(source, mover)}

    def _is_row_wise(self, node: Node) -> bool:
        """Whether the operation surely leaves each row of a batch where it is."""
        for function in self._functions.reached(node) if kind_of(node.op) is Kind.MAP else ():
            constants = {inner.name for inner in function.node_def if inner.op == "Const"}
            for inner in function.node_def:
                # A Reshape of nothing but constants does not touch the batch.
                is_fixed = constants.issuperset(name.partition(":")[0] for name in inner.input)
                if inner.op not in _ROW_WISE and not (inner.op == "Reshape" and is_fixed):
                    return False
        return True


def _labelled_reducer(original: FunctionDef) -> FunctionDef:
    """A copy of a group_by_window function that only batches, which batches the labels too."""
    function = FunctionDef()
    function.CopyFrom(original)
    function.signature.name += f"{labels.COPY}_reduce"
    labels.forget_types(function)
    (batch,) = [node for node in function.node_def if stem(node.op)]
    if stem(batch.op) == "DenseToSparseBatch":
        raise CannotLabelError("sparse_batch can't carry labels")
    labels.widen(batch.attr, is_batch=True)
    if stem(batch.op) == "PaddedBatch":

        def add(node: Node) -> str:
            return add_to(function, [], lambda: node)[0]

        batch.input[:] = labels.padded(batch.attr, list(batch.input), add)
    return function


def _parse_one_by_one(node: Node, source: Node) -> Node:
    """Rewrites a parse_example as a parallel map that passes labels on.

    The dataset operation takes elements of only one component, so it can't carry labels itself. The
    map's function runs it on a dataset of the one element.
    """
    captured = [(other, stages.type_of(other)) for other in node.inputs[1:]]
    (spec,), specs = node.inputs[0].specs, [*node.specs, *labels.SPECS]

    def body(element: Node, label: Node, token: Node, *arguments: Node) -> list[Node]:
        # The first captured input is num_parallel_calls. It is 1 here, and the map takes it over.
        inputs = (stages.single([element], [spec]), const(1), *arguments[1:])
        alone = dataclasses.replace(node, inputs=inputs, name="")
        result = make("DatasetToSingleElement", alone, **signature(node.specs))
        return [*result.outputs(len(node.specs)), label, token]

    step = stages.with_function(
        "ParallelMapDatasetV2", "f", source, types_of(specs), body, captured
    )
    step = dataclasses.replace(step, inputs=(*step.inputs, node.inputs[1]))
    return step.with_attrs(deterministic="true", preserve_cardinality=True, **signature(specs))


@dataclasses.dataclass(frozen=True)
class _InputLabelling:
    """How an expansion labels the elements that it makes of each input."""

    digit: int  # The index of the digit that counts them.
    # Delivered elements at the start may be passed over with skip(). That is not allowed where
    # errors are ignored, since TensorFlow's skip loses count at an error.
    may_skip: bool
    reads_files: bool  # The runner is then shown their names, to notice if one has changed.
    checks_input: bool  # The input may differ next time, so the runner keeps a checksum of it.


def _labelled_expansion(node: Node, source: Node, find: labels.Find, how: _InputLabelling) -> Node:
    """The flat_map or interleave `node`, on a source that has labels.

    Its function is copied. In the copy, the runner is asked which range of the base's elements is
    still wanted, those are zipped with new labels, and the steps after the base pass the labels on.
    """
    specs, captured = node.specs, len(node.attrs["Targuments"].list.type)
    # The settings go into the copy's name, so that copies which differ have different names.
    purpose = "_".join(str(int(field)) for field in dataclasses.astuple(how))
    function, width = labels.given_labels(find(node.attrs["f"].func.name), captured, purpose)
    function.signature.input_arg.add(name=_TASK_ARGUMENT, type=tf.string.as_datatype_enum)
    function.signature.is_stateful = True
    labels.forget_types(function)
    # `chain` has the NodeDefs after the base, the last one first. So chain[-1] reads the base.
    chain, defines = determinism.after_base(function), []
    steps = [step for step in chain if step.op != "Identity"]
    if steps:
        specs = _input_specs(steps[-1], find)
    for step in steps:
        labels.widen(step.attr)
        defines += labels.pass_through(step.attr, find)

    (result,) = function.ret
    files = _file_tensors(function) if how.reads_files else []
    evidence = _tensors_to_check(function, width if how.checks_input else 0)
    may_skip = how.may_skip and all(step.op != "IgnoreErrorsDataset" for step in steps)
    names = [chain[-1].input[0] if chain else function.ret[result], labels.LABEL, _TASK_ARGUMENT]
    types = [dtype for _, dtype in files + evidence]

    def body(base: Node, label: Node, task: Node, *seen: Node) -> Node:
        """Builds what takes the base's place. `seen` has the file names and values to check."""
        settings = const([how.digit, int(may_skip), len(files)])
        given = [(task, tf.string), (label, tf.string), (settings, tf.int64), *zip(seen, types)]
        # The runner answers with how many elements to skip, how many to take, and a token.
        opened = stages.callback(callbacks.OPEN_INNER_DATASET, given, [tf.int64] * 3)
        # TensorFlow's optimizer crashes on a count that is not the only output of its node.
        first, count = (stages.computed("Identity", opened[index]) for index in range(2))
        rest = make("SkipDataset", base, first, **signature(specs))
        rest = make("TakeDataset", rest, count, **signature(specs))
        held = [(first, tf.int64), (labels.token(opened[2]), tf.variant)]
        return stages.labelled_by(_label_source([*given[:3], *held]), rest)

    reference, added = add_to(function, [*names, *(name for name, _ in files + evidence)], body)
    if chain:
        chain[-1].input[0] = reference
    else:
        function.ret[result] = reference

    changed, attrs = labels.with_own_attrs(node)
    labels.widen(attrs)
    attrs["f"].func.name = function.signature.name
    attrs["Targuments"].list.type.append(tf.string.as_datatype_enum)
    inputs = (source, *node.inputs[1 : 1 + captured], TASK, *node.inputs[1 + captured :])
    return dataclasses.replace(
        changed, inputs=inputs, defines=(*node.defines, *defines, *added, function)
    )


def _label_source(captured: Sequence[tuple[Node, tf.DType]]) -> Node:
    """An endless dataset of (is wanted, label, token) for the elements made of one input.

    It asks the runner for a block of those at a time. `captured` has the callback's arguments, and
    last the token of the whole input. That is not passed on, but stays alive as long as this
    dataset.
    """

    def block(call: Node, *arguments: Node) -> list[Node]:
        given = [(call, tf.int64), *zip(arguments[:-1], (dtype for _, dtype in captured))]
        made = stages.callback(callbacks.INNER_BLOCK, given, [tf.bool, tf.string, tf.int64])
        return [made[0], made[1], labels.like(made[0], tf.bool, labels.token(made[2]))]

    rows = [stages.FLAG, *labels.SPECS]
    columns = [tf.TensorSpec([None], spec.dtype) for spec in rows]
    blocks = stages.mapped(stages.counting(stages.ENDLESS), columns, block, captured)
    return stages.unbatched(blocks, rows)


def _input_specs(step: Any, find: labels.Find) -> list[tf.TensorSpec]:
    """The types of the elements that a step inside a function reads, without their shapes."""
    types = step.attr["output_types"].list.type
    if "f" in step.attr:
        arguments = find(step.attr["f"].func.name).signature.input_arg
        captured = len(step.attr["Targuments"].list.type)
        types = [argument.type for argument in arguments[: len(arguments) - captured]]
    return [tf.TensorSpec(None, tf.as_dtype(dtype)) for dtype in types]


def _file_tensors(function: FunctionDef) -> list[tuple[str, tf.DType]]:
    """The tensors in a function that may name files, each with its type.

    Those are the paths given to reading operations, and any list of strings that is sliced into a
    dataset. Python's TFRecordDataset and the like do that with their file names.
    """
    found = []
    for node in function.node_def:
        if node.op in paths.READERS:
            found.append(node.input[paths.READERS[node.op]])
        elif node.op == "TensorSliceDataset":
            types = node.attr["Toutput_types"].list.type
            if types == [tf.string]:
                found.append(node.input[0])
    return [(name, tf.string) for name in found]


def _tensors_to_check(function: FunctionDef, arguments: int) -> list[tuple[str, tf.DType]]:
    """The tensors by which the runner tells whether a second reading has the same data.

    They are the function's first few arguments, as many as `arguments` says, and the results of its
    Python calls. Those of a type that a Python callback can't take are left out.
    """
    found = [(a.name, a.type) for a in function.signature.input_arg[:arguments]]
    for node in function.node_def:
        if node.op in PYTHON_CALLS:
            types = enumerate(node.attr["Tout"].list.type)
            found += [(function_output(node.name, node.op, i), dtype) for i, dtype in types]
    return [
        (name, tf.as_dtype(dtype)) for name, dtype in found if tensors.is_seen(tf.as_dtype(dtype))
    ]
