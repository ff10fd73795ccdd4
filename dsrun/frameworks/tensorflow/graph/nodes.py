"""Dataset graphs as immutable nodes: parse one, derive others from it, and write them back.

TensorFlow serializes a dataset as a GraphDef. `parse` turns that into `Node` objects, `make` and
`rewrite` build new ones, and `emit` gives a GraphDef again. The graph functions that steps such as
map call stay FunctionDef protos, in a `Library` by name. `Specs` are the types and shapes of an
element's flat components.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.private import FunctionDef, TensorProto, op_definition

AttrValue: Any = tf.compat.v1.AttrValue
GraphDef: Any = tf.compat.v1.GraphDef

Specs = Sequence[tf.TensorSpec]
Library = Mapping[str, FunctionDef]

# Placeholders that are never written: a function's argument, and one output of another node.
_ARGUMENT = "_Argument"
_OUTPUT = "_Output"
# A function with one of these needs TensorFlow's usual set-up. See `_skip_placement`.
_NEED_PLACEMENT = "StatefulPartitionedCall", "If", "EagerPyFunc"
# The stateful operations that dsrun puts into its own functions. A `Function` that has one is
# marked as stateful.
_STATEFUL = (
    "PyFunc", "StatefulPartitionedCall", "IteratorGetNextSync", "Timestamp", "AssignVariableOp",
    "If", "DatasetFromGraph", "AssignAddVariableOp", "DummySeedGenerator", "EagerPyFunc",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One operation and all that it depends on. Nodes compare by identity."""

    op: str
    inputs: tuple[Node, ...] = ()
    attrs: Mapping[str, AttrValue] = dataclasses.field(default_factory=dict)
    # Control inputs: operations that must run first, although this one reads no value of theirs.
    controls: tuple[Node, ...] = ()
    name: str = ""
    defines: tuple[FunctionDef, ...] = ()  # New functions, which `emit` adds to the library.

    @property
    def specs(self) -> list[tf.TensorSpec]:
        """The flat components of this dataset's elements."""
        key = next(key for key in ("output_types", "Toutput_types") if key in self.attrs)
        shapes = self.attrs["output_shapes"].list.shape
        types = self.attrs[key].list.type
        return [tf.TensorSpec(tf.TensorShape(s), tf.as_dtype(t)) for s, t in zip(shapes, types)]

    @property
    def value(self) -> np.ndarray:
        """The value of a Const node."""
        tensor = self.attrs["value"].tensor
        if tensor.dtype == tf.string.as_datatype_enum:  # make_ndarray can't read packed strings.
            return np.asarray(tf.io.parse_tensor(tensor.SerializeToString(), tf.string), object)
        return tf.make_ndarray(tensor)

    def __getitem__(self, index: int) -> Node:
        """One output of an operation whose output is a list."""
        return make(_OUTPUT, self, index=index)

    def outputs(self, count: int) -> list[Node]:
        """The first `count` outputs of such an operation."""
        return [self[index] for index in range(count)]

    def with_inputs(self, replacements: Mapping[int, Node]) -> Node:
        """A copy that has other inputs at these indices."""
        inputs = tuple(replacements.get(i, node) for i, node in enumerate(self.inputs))
        return dataclasses.replace(self, inputs=inputs)

    def with_attrs(self, **attrs: Any) -> Node:
        """A copy with these attributes added or replaced. Their values are as for `make`."""
        changed = make(self.op, **attrs)
        return dataclasses.replace(
            self, attrs={**self.attrs, **changed.attrs}, defines=self.defines + changed.defines
        )

    def on(self, source: Node, specs: Specs | None = None) -> Node:
        """A copy of this dataset operation that reads from `source` instead of its first input.

        Pass `specs` if the copy's elements have other types or shapes than the original's.
        """
        moved = self.with_inputs({0: source})
        return moved if specs is None else moved.with_attrs(**signature(specs))


def make(op: str, *inputs: Node, **attrs: Any) -> Node:
    """A new node. Each attribute is an AttrValue, a `Function`, or a plain Python value."""
    functions = [value for value in attrs.values() if isinstance(value, Function)]
    return Node(
        op,
        inputs,
        {key: _attribute(value) for key, value in attrs.items()},
        defines=tuple(definition for function in functions for definition in function.definitions),
    )


def const(value: Any, dtype: tf.DType = tf.int64, name: str = "") -> Node:
    """A constant. One that has a `name` can be given another value later, by `set_values`."""
    tensor = AttrValue(tensor=tf.make_tensor_proto(value, dtype))
    return dataclasses.replace(make("Const", dtype=dtype, value=tensor), name=name)


def handle_const(handle: tf.Tensor) -> Node:
    """A constant that stands for a resource of this process."""
    with tf.device("CPU"):
        proto = TensorProto.FromString(tf.io.serialize_tensor(handle).numpy())
    return make("Const", dtype=tf.resource, value=AttrValue(tensor=proto))


def signature(specs: Specs) -> dict[str, Any]:
    """The attributes by which a dataset operation declares its elements."""
    return {"output_types": types_of(specs), "output_shapes": [spec.shape for spec in specs]}


def types_of(specs: Specs) -> list[tf.DType]:
    return [spec.dtype for spec in specs]


def _attribute(value: Any) -> AttrValue:
    """Converts a Python value to an AttrValue. A list must hold shapes or types."""
    if isinstance(value, AttrValue):
        return value
    if isinstance(value, Function):
        return AttrValue(func={"name": value.definitions[-1].signature.name})
    if isinstance(value, bool):
        return AttrValue(b=value)
    if isinstance(value, int):
        return AttrValue(i=value)
    if isinstance(value, str):
        return AttrValue(s=value.encode())
    if isinstance(value, tf.DType):
        return AttrValue(type=value.as_datatype_enum)
    if value and isinstance(value[0], tf.TensorShape):
        return AttrValue(list={"shape": [shape.as_proto() for shape in value]})
    return AttrValue(list={"type": [dtype.as_datatype_enum for dtype in value]})


def walk(*roots: Node) -> list[Node]:
    """Every node that the roots depend on, each once, inputs first."""
    order: dict[Node, None] = {}
    entered = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, leaving = stack.pop()
        if leaving:
            order[node] = None
        elif node not in entered:
            entered.add(node)
            stack.append((node, True))
            stack.extend((other, False) for other in reversed(node.inputs + node.controls))
    return list(order)


def rewrite(root: Node, change: Callable[[Node], Node]) -> Node:
    """Rebuilds a graph from its sources to `root`, with each node replaced by `change(node)`.

    The node that `change` is given already has the rebuilt inputs.
    """
    rebuilt: dict[Node, Node] = {}
    for node in walk(root):
        inputs = tuple(rebuilt[other] for other in node.inputs)
        controls = tuple(rebuilt[other] for other in node.controls)
        same = inputs == node.inputs and controls == node.controls
        rebuilt[node] = change(
            node if same else dataclasses.replace(node, inputs=inputs, controls=controls)
        )
    return rebuilt[root]


def parse(serialized: bytes) -> tuple[Node, Library]:
    """Parses a graph that TensorFlow wrote. Returns its final dataset and its functions."""
    graph = GraphDef.FromString(serialized)
    nodes: dict[str, Node] = {}
    for definition in graph.node:  # TensorFlow writes inputs first.
        names = list(definition.input)
        nodes[definition.name] = Node(
            definition.op,
            tuple(nodes[name] for name in names if not name.startswith("^")),
            dict(definition.attr),
            tuple(nodes[name[1:]] for name in names if name.startswith("^")),
            definition.name,
        )
    result = next(node for node in nodes.values() if node.op == "_Retval")
    return result.inputs[0], {f.signature.name: f for f in graph.library.function}


def emit(root: Node, library: Library) -> GraphDef:
    """The GraphDef of a dataset, as TensorFlow's workers and DatasetFromGraph read it."""
    result = dataclasses.replace(make("_Retval", root, T=tf.variant, index=0), name="dataset")
    return emit_steps([result], library)


def emit_steps(steps: Sequence[Node], library: Library | None = None) -> GraphDef:
    """The GraphDef of these nodes and all that they depend on, with its functions."""
    graph = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    nodes = walk(*steps)
    _write(nodes, graph.node, {}, _graph_output)
    added = {f.signature.name: f for node in nodes for f in node.defines}
    graph.library.function.extend({**(library or {}), **added}.values())
    _skip_placement(graph)
    return graph


def _skip_placement(graph: GraphDef) -> None:
    """Marks dsrun's own small functions, so that TensorFlow neither places nor rewrites them.

    Choosing a device for each operation and optimizing the function would take 5 to 50 ms for each
    iterator. tf.data does neither for a function with the attribute experimental_ints_on_device. A
    function can't have that mark if it holds an operation of _NEED_PLACEMENT, or is called by one.
    """
    functions = graph.library.function
    calls = [node for f in functions for node in f.node_def if node.op in _NEED_PLACEMENT]
    called = {attr.func.name for node in calls for attr in node.attr.values()}
    for function in functions:
        name, ops = function.signature.name, {node.op for node in function.node_def}
        if name.startswith("dsrun_") and name not in called and ops.isdisjoint(_NEED_PLACEMENT):
            function.attr["experimental_ints_on_device"].b = True


def with_values(graph: GraphDef, values: Mapping[str, Node]) -> bytes:
    """The graph, serialized, with these values for the constants of these names."""
    copy = GraphDef()
    copy.CopyFrom(graph)
    set_values(copy, values)
    return copy.SerializeToString()


def set_values(graph: GraphDef, values: Mapping[str, Node]) -> None:
    """Replaces, in place, the operation and attributes of each node that `values` names.

    That is how a named constant gets its value. Nodes inside functions are not searched.
    """
    for node in graph.node:
        if node.name in values:
            node.op = values[node.name].op
            for key, value in values[node.name].attrs.items():
                node.attr[key].CopyFrom(value)


def node_lists(graph: GraphDef) -> Iterator[tuple[Any, Callable[[str, str], str]]]:
    """The graph's own NodeDefs, and then those of each of its functions.

    With each list comes the function that turns a node's name and operation into an input there.
    """
    yield graph.node, _graph_output
    for function in graph.library.function:
        yield function.node_def, function_output


def _graph_output(name: str, op: str, index: int = 0) -> str:
    """How a graph refers to the output of one of its nodes, outside of functions."""
    return f"{name}:{index}" if index else name


def function_output(name: str, op: str, index: int = 0) -> str:
    """How a function's body refers to the output of one of its nodes."""
    outputs = op_definition(op).output_arg
    return f"{name}:{outputs[0].name}:{index}" if outputs else name


def _write(
    nodes: Iterable[Node],
    into: Any,
    references: dict[Node, str],
    refer: Callable[[str, str, int], str],
    prefix: str = "dsrun",
) -> None:
    """Appends nodes, which come inputs first, to the NodeDef list `into`.

    `references` maps each node to the text by which other NodeDefs name it as an input. The caller
    enters the function's arguments, if there are any, and `refer` makes the text for each new node.
    A node whose name is empty or taken is named by `prefix` and a number.
    """
    names: dict[Node, str] = {}
    taken: set[str] = set()
    for node in nodes:
        if node.op == _OUTPUT:
            source = node.inputs[0]
            references[node] = refer(names[source], source.op, node.attrs["index"].i)
        elif node.op != _ARGUMENT:
            # Lookup tables are shared by node name, so names are kept where they can be.
            name = node.name if node.name and node.name not in taken else f"{prefix}_{len(taken)}"
            taken.add(name)
            names[node], references[node] = name, refer(name, node.op, 0)
            inputs = [references[other] for other in node.inputs]
            inputs += [f"^{names[other]}" for other in node.controls]
            into.add(name=name, op=node.op, input=inputs, attr=node.attrs)


def replace_in(function: FunctionDef, old: Any, body: Callable[..., Node]) -> None:
    """Replaces the NodeDef `old` in a function by the nodes that `body` builds.

    `body` is called with a node for each of the old one's inputs. Its result takes over the old
    name and control inputs, so the rest of the function needs no change.
    """
    references = {Node(_ARGUMENT): name for name in old.input if not name.startswith("^")}
    controls, name = [name for name in old.input if name.startswith("^")], old.name
    nodes = walk(body(*references))
    nodes[-1] = dataclasses.replace(nodes[-1], name=name)
    function.node_def.remove(old)
    _write(nodes, function.node_def, references, function_output, f"{name}/dsrun")
    function.node_def[-1].input.extend(controls)


def add_to(
    function: FunctionDef, names: Sequence[str], body: Callable[..., Node]
) -> tuple[str, list[FunctionDef]]:
    """Adds to a function the nodes that `body` builds from the tensors with these `names`.

    Returns the text by which the function can refer to `body`'s result, and the new graph functions
    that the added nodes call.
    """
    references = {Node(_ARGUMENT): name for name in names}
    nodes = walk(body(*references))
    _write(nodes, function.node_def, references, function_output, f"dsrun{len(function.node_def)}")
    return references[nodes[-1]], [each for node in nodes for each in node.defines]


class Function:
    """A graph function, made by calling `body` with one node for each argument.

    It is named by a digest of its content, so equal functions share a name. `definitions` has the
    FunctionDefs of the new functions that it calls, and last its own.
    """

    def __init__(
        self,
        arguments: Sequence[tf.DType],
        results: Sequence[tf.DType],
        body: Callable[..., Sequence[Node]],
    ) -> None:
        definition = FunctionDef()
        references = {}
        for index, dtype in enumerate(arguments):
            definition.signature.input_arg.add(name=f"arg{index}", type=dtype.as_datatype_enum)
            references[Node(_ARGUMENT)] = f"arg{index}"
        outputs = body(*references)
        nodes = walk(*outputs)
        _write(nodes, definition.node_def, references, function_output)
        for index, (output, dtype) in enumerate(zip(outputs, results)):
            definition.signature.output_arg.add(name=f"out{index}", type=dtype.as_datatype_enum)
            definition.ret[f"out{index}"] = references[output]
        definition.signature.is_stateful = any(node.op in _STATEFUL for node in nodes)
        digest = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()
        definition.signature.name = f"dsrun_{digest[:20]}"
        self.definitions = (*(f for node in nodes for f in node.defines), definition)
