"""What the functions of a pipeline do, as far as their operations tell."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Library, Node
from dsrun.frameworks.tensorflow.plan.operations import Kind, is_a, kind_of, stem
from dsrun.frameworks.tensorflow.private import op_definition

PYTHON_CALLS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
GENERATOR = "GeneratorDataset"

# Marked stateful, and yet they give the same result on every worker.
_HARMLESS = frozenset({
    "Assert", "Print", "PrintV2", "CheckNumerics", "CheckNumericsV2", "StatefulPartitionedCall",
    "If", "While", "Case", "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape",
    "VarIsInitializedOp", "LookupTableFindV2", "LookupTableSizeV2", "ReadFile", "MatchingFiles",
    "DummySeedGenerator", "DummyMemoryCache", "DatasetToSingleElement", "ReduceDataset",
    "AnonymousIteratorV3", "MakeIterator", "IteratorGetNext", "IteratorGetNextSync",
    "IteratorGetNextAsOptional",
})  # fmt: skip
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign", "RngReadAndSkip", "RngSkip",
           "StatefulUniform", "StatefulStandardNormal", "StatefulTruncatedNormal",
           "StatefulRandomBinomial", "LookupTableInsert", "LookupTableRemove")  # fmt: skip
# Right where one worker runs them for an element, wrong where all workers do.
_UNREPEATABLE = ("Shuffle", "RandomDataset", "Cache", "Timestamp", "WriteFile", *_WRITES,
                 *PYTHON_CALLS)  # fmt: skip
# Cheap enough that every worker can run them for every element.
_LIGHT = frozenset({
    "Const", "Identity", "IdentityN", "NoOp", "Reshape", "StridedSlice", "Pack", "Unpack", "Shape",
    "Size", "Squeeze", "ExpandDims", "Cast", "AddV2", "Sub", "Mul", "FloorDiv", "FloorMod", "Less",
    "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual", "LogicalAnd", "LogicalOr",
    "LogicalNot", "StringLength", "StringJoin", "Add", "Substr", "Assert", "StatelessMultinomial",
    "If", "StatelessIf", "All", "RandomIndexShuffle",
})  # fmt: skip


def named_in(attrs: Mapping[str, AttrValue]) -> Iterator[str]:
    """The functions that a node's attributes name."""
    for _, value in sorted(attrs.items()):
        if value.HasField("func"):
            yield value.func.name
        yield from (function.name for function in value.list.func)


def constant_value(node: Any) -> int | None:
    """The value of a NodeDef, if it is a constant."""
    is_constant = node is not None and node.op == "Const"
    return int(tf.make_ndarray(node.attr["value"].tensor)) if is_constant else None


def draws_random_numbers(op: str) -> bool:
    definition = op_definition(op)
    return (
        bool(definition)
        and definition.is_stateful
        and any(attr.name == "seed" for attr in definition.attr)
    )


def _is_unrepeatable(op: str) -> bool:
    return op.startswith(_UNREPEATABLE) or draws_random_numbers(op)


def is_from_a_library(op: str) -> bool:
    return not (op.startswith("_") or hasattr(tf.raw_ops, op))


def _only_reads_a_resource(op: str) -> bool:
    """TensorFlow marks any operation that takes a resource as stateful, such as a tokenizer.

    A library's resource travels with the graph as a value, as a vocabulary does. An operation that
    takes one and gives only values is taken for a look-up in it.
    """
    definition = op_definition(op)
    takes = {argument.type for argument in definition.input_arg}
    gives = {argument.type for argument in definition.output_arg}
    resource = tf.resource.as_datatype_enum
    return is_from_a_library(op) and resource in takes and bool(gives) and resource not in gives


class Functions:
    """Answers questions about the functions in one graph's library."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._bodies: dict[str, list[Any]] = {}

    def named(self, name: str) -> Any:
        return self.library[name]

    def _callees(self, node: Any) -> list[str]:
        """`node` is a Node or a NodeDef. Functions that dsrun made are not looked into."""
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
        ops = {inner.op for function in self.reached(node) for inner in function.node_def}
        return ops - set(self.library)

    def unknown_op(self, node: Node) -> str | None:
        """An operation in the node's functions whose effect on other elements is not known."""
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
        """Whether a second run may give other elements. stateful=False promises that it won't."""
        return any(map(_is_unrepeatable, self.ops(node) - {"PyFuncStateless"}))

    def is_generator(self, node: Node) -> bool:
        """from_generator is a flat_map of one dummy element, whose function makes the generator."""
        return (
            is_a(node, "FlatMap")
            and is_a(node.inputs[0], "Tensor")
            and any(i.op == GENERATOR for f in self.reached(node)[:1] for i in f.node_def)
        )

    def costly_ops(self, node: Node) -> set[str]:
        return {op for op in self.ops(node) - _LIGHT if not stem(op)}

    def are_light(self, node: Node) -> bool:
        return not self.costly_ops(node)

    def are_stateful(self, node: Node) -> bool:
        """As TensorFlow's optimizer sees it."""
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
        """Whether all that a function does to its dataset is to batch it."""
        function = self.library[name]
        stages = [
            (kind_of(inner.op), *inner.input[:1])
            for inner in function.node_def
            if "Dataset" in inner.op or inner.op.endswith("PartitionedCall")
        ]
        return stages == [(Kind.BATCH, function.signature.input_arg[1].name)]

    def repeat_for_ever(self, node: Node) -> bool:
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
        """Which of the resources that a caller passes are changed, by their order."""
        written: set[int] = set()
        for name in self._callees(caller):
            function = self.library[name]
            handles = [a.name for a in function.signature.input_arg if a.type == tf.resource]
            order = {handle: index for index, handle in enumerate(handles)}
            for inner in function.node_def:
                if inner.op == "Identity" and inner.input[0] in order:
                    order[f"{inner.name}:output:0"] = order[inner.input[0]]
            changed = set()
            for inner in function.node_def:
                given = [order[name] for name in inner.input if name in order]
                if inner.op.startswith(_WRITES):
                    changed |= set(given[:1] or range(len(handles)))
                changed |= {given[index] for index in self._written(inner, len(given))}
            # Where an operation has several functions, each takes only some of the resources.
            written |= changed if len(handles) == passed or not changed else set(range(passed))
        return written


def _resource(node: Node) -> Node | None:
    while node.op == "Identity":
        node = node.inputs[0]
    return node if node.op == "VarHandleOp" or "Table" in node.op else None
