"""What each operation of a pipeline is, and what the functions that it calls do.

Each tf.data operation has a `Kind`, which is UNKNOWN if it is not listed here. `Functions` answers
for the graph functions of steps such as map and filter, as far as their operations tell.
`op_modules` finds the modules that define operations which are not TensorFlow's own.

A `Node` is an operation of the pipeline itself, and a NodeDef is one inside a graph function. A
pipeline is *divided* where each worker runs it on its own share of the data. A *resource* is a
variable or a table, and a function *captures* the outer tensors and datasets that it uses.
"""

from __future__ import annotations

import enum
import functools
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Library, Node, walk
from dsrun.frameworks.tensorflow.private import op_definition

STOP_EARLY = ("Take", "TakeWhile", "Zip", "DirectedInterleave")  # They may leave input unread.

# Where what users call an operation does not follow from its name.
_PUBLIC_NAMES = {
    "TensorSlice": "from_tensor_slices",
    "SparseTensorSlice": "from_sparse_tensor_slices",
    "Tensor": "from_tensors",
    "List": "from_list",
    "CSV": "CsvDataset",
    "TFRecord": "TFRecordDataset",
    "TextLine": "TextLineDataset",
    "FixedLengthRecord": "FixedLengthRecordDataset",
    "LegacyParallelInterleave": "interleave",
    "DenseToSparseBatch": "sparse_batch",
    "DirectedInterleave": "sample_from_datasets or choose_from_datasets",
    "Options": "with_options",
    "Generator": "from_generator",
    "PyFunc": "tf.numpy_function",
    "PyFuncStateless": "tf.numpy_function",
    "EagerPyFunc": "tf.py_function",
}

PYTHON_CALLS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
GENERATOR = "GeneratorDataset"

# TensorFlow marks these as stateful, and yet they give the same result on every worker.
_HARMLESS = frozenset({
    "Assert", "Print", "PrintV2", "CheckNumerics", "CheckNumericsV2", "StatefulPartitionedCall",
    "If", "While", "Case", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape",
    "VarIsInitializedOp", "LookupTableFindV2", "LookupTableSizeV2", "ReadFile", "MatchingFiles",
    "DummySeedGenerator", "DummyMemoryCache", "DatasetToSingleElement", "ReduceDataset",
    "AnonymousIteratorV3", "MakeIterator", "IteratorGetNext", "IteratorGetNextSync",
    "IteratorGetNextAsOptional",
})  # fmt: skip
# How the names of the operations that change a variable or a table begin.
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "RngReadAndSkip", "RngSkip",
           "StatefulUniform", "StatefulStandardNormal", "StatefulTruncatedNormal",
           "StatefulRandomBinomial", "LookupTableInsert", "LookupTableRemove")  # fmt: skip
# How the names begin of operations that have side effects, or whose results may differ from run to
# run. One worker may run them for an element, but not all workers for the same element.
_UNREPEATABLE = ("Shuffle", "RandomDataset", "Cache", "Timestamp", "WriteFile", *_WRITES,
                 *PYTHON_CALLS)  # fmt: skip
# These are cheap enough that every worker can run them for every element. All others are "costly".
_LIGHT = frozenset({
    "Const", "Identity", "IdentityN", "NoOp", "Reshape", "StridedSlice", "Pack", "Unpack", "Shape",
    "Size", "Squeeze", "ExpandDims", "Cast", "AddV2", "Sub", "Mul", "FloorDiv", "FloorMod", "Less",
    "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual", "LogicalAnd", "LogicalOr",
    "LogicalNot", "StringLength", "StringJoin", "Add", "Substr", "Assert", "StatelessMultinomial",
    "If", "StatelessIf", "All", "RandomIndexShuffle",
})  # fmt: skip


class Kind(enum.Enum):
    """What a dataset operation does with its input. The value is the text that `explain` shows."""

    SOURCE = "a source"
    MAP = "turns each element into one element"
    ELEMENTWISE = "looks at one element at a time"
    IGNORE_ERRORS = "drops the elements that fail"
    EXPAND = "turns each element into several"
    BATCH = "groups neighbours"
    REGROUP = "forms new batches"
    POSITIONAL = "picks elements by position"
    SHUFFLE = "changes only the order"
    REPEAT = "starts its input again"
    ZIP = "pairs elements by position"
    CONCATENATE = "joins streams"
    CHOOSE = "mixes streams"
    ORDERED = "depends on the elements before"
    CACHE = "stores elements"
    HINT = "changes no element"
    UNKNOWN = "is not known to keep its meaning when divided"


# Names are without "Dataset" and the version suffix.
_NAMES = {
    Kind.SOURCE: "Range TensorSlice Tensor SparseTensorSlice List Random CSV TFRecord TextLine "
    "FixedLengthRecord Load MatchingFiles SnapshotChunk ListSnapshotChunks Generator",
    Kind.MAP: "Map ParallelMap",
    Kind.ELEMENTWISE: "Filter ParallelFilter ParseExample",
    Kind.IGNORE_ERRORS: "IgnoreErrors",
    Kind.EXPAND: "FlatMap Interleave ParallelInterleave LegacyParallelInterleave Unbatch",
    Kind.BATCH: "Batch ParallelBatch PaddedBatch DenseToSparseBatch",
    Kind.REGROUP: "Rebatch GroupByWindow",
    Kind.POSITIONAL: "Take Skip Shard",
    Kind.SHUFFLE: "Shuffle",
    Kind.REPEAT: "Repeat",
    Kind.ZIP: "Zip",
    Kind.CONCATENATE: "Concatenate",
    Kind.CHOOSE: "DirectedInterleave",
    Kind.ORDERED: "Scan TakeWhile Unique Window SlidingWindow GroupByReducer ShuffleAndRepeat "
    "MapAndBatch",
    Kind.CACHE: "Cache",
    Kind.HINT: "Prefetch Options AssertCardinality",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


@functools.cache
def stem(op: str) -> str | None:
    """An operation's name without "Dataset" and its version, or None if it makes no dataset.

    For "ParallelMapDatasetV2" that is "ParallelMap".
    """
    match = re.fullmatch(r"(\w+)Dataset(V\d+)?", op)
    return match[1] if match and op not in ("ReduceDataset", "SaveDataset") else None


def kind_of(op: str) -> Kind:
    """The kind of a dataset operation, given by its full name, such as "BatchDatasetV2"."""
    if op == "ShuffleDatasetV2":  # It has no seed inputs, so workers can't be made to agree.
        return Kind.UNKNOWN
    return _KINDS.get(stem(op) or "", Kind.UNKNOWN)


def is_dataset(node: Node) -> bool:
    return stem(node.op) is not None


def is_a(node: Node, *stems: str) -> bool:
    """Whether the node is one of these dataset operations, each given by its `stem`."""
    return stem(node.op) in stems


def sources_of(node: Node) -> list[Node]:
    """The datasets that a node reads, those that it captures or holds as elements included.

    A list of datasets, as in `from_tensor_slices([first, second])`, is a Pack node in the graph.
    """
    found = []
    for other in node.inputs:
        found += sources_of(other) if other.op == "Pack" else [other]
    return list(filter(is_dataset, found))


def listed_datasets(root: Node) -> list[Node]:
    """The datasets that the pipeline's sources hold as their elements."""
    lists = [node for node in walk(root) if kind_of(node.op) is Kind.SOURCE]
    return [dataset for node in lists for dataset in sources_of(node)]


def has_function(node: Node) -> bool:
    """Whether the operation calls one function, as map and filter do.

    Its inputs are then its dataset, the tensors that the function captures, and any settings.
    """
    return "Targuments" in node.attrs


def first_tuning_input(node: Node) -> int:
    """The index of the first input after the captured ones, such as a cycle length."""
    return 1 + len(node.attrs["Targuments"].list.type)


def public_name(op: str) -> str:
    """What users call the operation."""
    name = stem(op) or op
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.removeprefix("Parallel")).lower()
    return _PUBLIC_NAMES.get(name, words if stem(op) else op)


def step_name(node: Node, functions: Functions) -> str:
    """What users call this step of their pipeline."""
    return "from_generator" if functions.is_generator(node) else public_name(node.op)


def argument(node: Node, index: int) -> int:
    """The value of the node's input at `index`, which must be a constant integer."""
    return int(node.inputs[index].value)


def drops_remainder(batch: Node) -> bool:
    """Whether a batch operation leaves a short last batch out."""
    has_flag = batch.op not in ("BatchDataset", "PaddedBatchDataset", "DenseToSparseBatchDataset")
    return has_flag and bool(argument(batch, -1))


def named_in(attrs: Mapping[str, AttrValue]) -> Iterator[str]:
    """The functions that a node's attributes name."""
    for _, value in sorted(attrs.items()):
        if value.HasField("func"):
            yield value.func.name
        yield from (function.name for function in value.list.func)


def constant_value(node: Any) -> int | None:
    """The value of a NodeDef that is an integer constant. None if it is no constant, or None."""
    is_constant = node is not None and node.op == "Const"
    return int(tf.make_ndarray(node.attr["value"].tensor)) if is_constant else None


def draws_random_numbers(op: str) -> bool:
    """Whether it is a stateful random operation, such as RandomUniform."""
    definition = op_definition(op)
    is_stateful = bool(definition) and definition.is_stateful
    return is_stateful and any(attr.name == "seed" for attr in definition.attr)


def _is_unrepeatable(op: str) -> bool:
    return op.startswith(_UNREPEATABLE) or draws_random_numbers(op)


def is_from_a_library(op: str) -> bool:
    """Whether the operation comes from an add-on library, such as tensorflow_text."""
    return not (op.startswith("_") or hasattr(tf.raw_ops, op))


def _only_reads_a_resource(op: str) -> bool:
    """Whether a library's operation seems only to look values up, as a tokenizer does.

    TensorFlow marks any operation that takes a resource as stateful. A library's resource travels
    with the graph as a value, as a vocabulary does. An operation that takes one and gives only
    values is taken for a look-up in it.
    """
    definition = op_definition(op)
    takes = {argument.type for argument in definition.input_arg}
    gives = {argument.type for argument in definition.output_arg}
    resource = tf.resource.as_datatype_enum
    return is_from_a_library(op) and resource in takes and bool(gives) and resource not in gives


class Functions:
    """Answers questions about the functions in one graph's library."""

    def __init__(self, library: Library) -> None:
        """`library` has the graph's FunctionDefs, by their names."""
        self.library = library
        self._bodies: dict[str, list[Any]] = {}  # For each function: itself and all that it calls.

    def named(self, name: str) -> Any:
        """The FunctionDef of this name."""
        return self.library[name]

    def _callees(self, node: Any) -> list[str]:
        """The names of the functions that a Node or a NodeDef calls directly.

        Functions that dsrun made are not in the library, and so are left out.
        """
        attrs = node.attrs if isinstance(node, Node) else node.attr
        return [name for name in (node.op, *named_in(attrs)) if name in self.library]

    def reached(self, node: Any) -> list[Any]:
        """The functions that a node calls, directly or not."""
        names = self._callees(node)
        for name in names:
            if name not in self._bodies:
                function = self.library[name]
                below = [f for inner in function.node_def for f in self.reached(inner)]
                self._bodies[name] = list({id(f): f for f in [function, *below]}.values())
        return [function for name in names for function in self._bodies[name]]

    def ops(self, node: Any) -> set[str]:
        """All operations in the functions that a node calls, directly or not."""
        ops = {inner.op for function in self.reached(node) for inner in function.node_def}
        return ops - set(self.library)

    def ignores_errors(self, node: Node) -> bool:
        """Whether the node is an ignore_errors, or has one in its functions."""
        return is_a(node, "IgnoreErrors") or "IgnoreErrorsDataset" in self.ops(node)

    def unknown_op(self, node: Node) -> str | None:
        """An operation in the node's functions whose effect on other elements is not known.

        That is a dataset operation of kind UNKNOWN, or a stateful operation that no list or rule of
        this module covers. The result is None if there is none.
        """
        for op in sorted(self.ops(node)):
            if stem(op):
                if kind_of(op) is Kind.UNKNOWN:
                    return op
            elif op_definition(op).is_stateful and not (
                op in _HARMLESS
                or op.startswith("TensorArray")
                or _is_unrepeatable(op)
                or _only_reads_a_resource(op)
            ):
                return op
        return None

    def unrepeatable_op(self, node: Node) -> str | None:
        """An operation in the node's functions that two workers would not run alike."""
        ops = self.ops(node)
        return GENERATOR if GENERATOR in ops else min(filter(_is_unrepeatable, ops), default=None)

    def may_vary(self, node: Node) -> bool:
        """Whether a second run of the node's functions may give other elements.

        A tf.numpy_function with stateful=False, which is a PyFuncStateless, promises that it won't.
        """
        return any(map(_is_unrepeatable, self.ops(node) - {"PyFuncStateless"}))

    def is_generator(self, node: Node) -> bool:
        """Whether the node is a from_generator.

        That is a flat_map of one dummy element, whose function makes the generator.
        """
        return (
            is_a(node, "FlatMap")
            and is_a(node.inputs[0], "Tensor")
            and any(i.op == GENERATOR for f in self.reached(node)[:1] for i in f.node_def)
        )

    def costly_ops(self, node: Node) -> set[str]:
        """The operations in the node's functions that are too slow for every worker to repeat."""
        return {op for op in self.ops(node) - _LIGHT if not stem(op)}

    def are_light(self, node: Node) -> bool:
        """Whether the node's functions have no costly operation."""
        return not self.costly_ops(node)

    def are_stateful(self, node: Node) -> bool:
        """Whether TensorFlow's optimizer takes the node's functions for stateful."""
        ops = self.ops(node) - {"Assert", "If", "While"}
        return any(op_definition(op).is_stateful for op in ops)

    def is_identity(self, step: Node) -> bool:
        """Whether a map returns its arguments."""
        function = self.library.get(step.attrs["f"].func.name)
        if function is None or self.ops(step) - {"Identity"} or self.are_stateful(step):
            return False
        sources = {f"{node.name}:output:0": node.input[0] for node in function.node_def}

        def origin(name: str) -> str:
            return origin(sources[name]) if name in sources else name

        given = [origin(function.ret[result.name]) for result in function.signature.output_arg]
        return given == [argument.name for argument in function.signature.input_arg]

    def only_batch(self, name: str) -> bool:
        """Whether a group_by_window's reduce function does nothing to its window but batch it.

        The window is the function's second argument. A call of another function counts as more.
        """
        function = self.library[name]
        stages = [
            (kind_of(inner.op), *inner.input[:1])
            for inner in function.node_def
            if "Dataset" in inner.op or inner.op.endswith("PartitionedCall")
        ]
        return stages == [(Kind.BATCH, function.signature.input_arg[1].name)]

    def repeat_for_ever(self, node: Node) -> bool:
        """Whether one of the node's functions makes an endless dataset."""
        for function in self.reached(node):
            by_name = {inner.name: inner for inner in function.node_def}
            for inner in function.node_def:
                if stem(inner.op) == "Random":
                    return True
                if inner.op == "RepeatDataset":
                    times = by_name.get(inner.input[1].partition(":")[0])
                    if (constant_value(times) or 0) < 0:
                        return True
        return False

    def written_resources(self, node: Node) -> list[Node]:
        """The variables and tables that the node's functions change."""
        handles = [handle for other in node.inputs if (handle := _resource(other))]
        return [handles[index] for index in self._written(node, len(handles))]

    def _written(self, caller: Any, passed: int) -> set[int]:
        """Which resources the functions of `caller`, a Node or a NodeDef, may change.

        The caller has `passed` resources among its inputs, and the result has indices into those.
        Where it can't be told which one is changed, all count as changed.
        """
        written: set[int] = set()
        for name in self._callees(caller):
            function = self.library[name]
            handles = [a.name for a in function.signature.input_arg if a.type == tf.resource]
            # Maps each tensor that is a resource to its index. An Identity of one is the same one.
            order = {handle: index for index, handle in enumerate(handles)}
            for inner in function.node_def:
                if inner.op == "Identity" and inner.input[0] in order:
                    order[f"{inner.name}:output:0"] = order[inner.input[0]]
            changed = set()
            for inner in function.node_def:
                given = [order[name] for name in inner.input if name in order]
                if inner.op.startswith(_WRITES):
                    # It writes to its first resource. If that was not traced, it may be any.
                    changed |= set(given[:1] or range(len(handles)))
                changed |= {given[index] for index in self._written(inner, len(given))}
            # Where an operation has several functions, each takes only some of the resources. The
            # function's indices are then not the caller's.
            written |= changed if len(handles) == passed or not changed else set(range(passed))
        return written


def _resource(node: Node) -> Node | None:
    """The variable or table that a node stands for, if any."""
    while node.op == "Identity":
        node = node.inputs[0]
    return node if node.op == "VarHandleOp" or "Table" in node.op else None


def op_modules(root: Node, library: Library) -> dict[str, str]:
    """Maps each operation that is not TensorFlow's own to a module whose import loads it.

    Workers import those modules before they run the graph. The user's own modules don't count, and
    the name is "" if no installed one is found.
    """
    ops = {node.op for node in walk(root)}
    ops |= {node.op for function in library.values() for node in function.node_def}
    found = dict.fromkeys(sorted(filter(is_from_a_library, ops - set(library))), "")
    for name, module in list(sys.modules.items()) if found else []:
        for value in list(getattr(module, "__dict__", {}).values()):
            # What tf.load_op_library returns has this mark, and a function for each operation.
            if type(value) is types.ModuleType and "_IS_TENSORFLOW_PLUGIN" in vars(value):
                found |= {op: name for op in found if op in vars(value) and not is_own(name)}
    return found
