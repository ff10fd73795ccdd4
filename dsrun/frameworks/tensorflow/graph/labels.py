"""Makes dataset operations carry two more components past the user's functions.

The two come last in each element. The *label* is a string that holds the ids of the element's
examples (see net.ids), so that after a fault none is lost or delivered twice. The *token* refers to
an array of the process that runs the graph, which a block of examples shares. When TensorFlow frees
that array, all of those examples have left the pipeline, even if a filter or an ignored error has
dropped them (see runner.unordered.labeller).

The user's functions know nothing of either, so they are replaced by copies with two more arguments.
`map(f)`, for example, becomes `map(lambda x, label, token: (f(x), label, token))`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import AttrValue, Node, const, make
from dsrun.frameworks.tensorflow.private import FunctionDef

LABEL = "dsrun_label"  # The name of the argument, in each function that is given one.
TYPES = (tf.string, tf.variant)
SPECS = tuple(tf.TensorSpec([], dtype) for dtype in TYPES)
COPY = "__dsrun"  # Follows the original's name in that of a changed function.

Find = Callable[[str], FunctionDef]  # Looks a graph function up by its name.
_T = TypeVar("_T")

# The functions that are given an element. Each row has the attribute that names the function, the
# attribute with the types of the tensors that it captures, and whether its result is the next
# element, which must then carry the label and the token too.
_FUNCTIONS = (
    ("f", "Targuments", True),
    ("predicate", "Targuments", False),
    ("key_func", "Tkey_func_other_arguments", False),
)


def token(held: Node, dtype: tf.DType = tf.int64) -> Node:
    """Wraps the tensor `held` in a scalar variant, which serves as a token.

    Copying a variant into a batch copies only the reference, so the tensor stays alive.
    """
    return stages.held([held], [dtype])


def like(column: Node, dtype: tf.DType, value: Node) -> Node:
    """A vector that has the token `value` once for each row of `column`."""
    rows = make("Shape", column, T=dtype, out_type=tf.int64)
    return make("Fill", rows, value, T=tf.variant, index_type=tf.int64)


def given_labels(original: FunctionDef, captured: int, purpose: str) -> tuple[FunctionDef, int]:
    """A copy of a function that also takes a label and a token. See `given`."""
    return given(original, captured, purpose, dict(zip((LABEL, "dsrun_token"), TYPES)))


def given(
    original: FunctionDef, captured: int, purpose: str, more: Mapping[str, tf.DType]
) -> tuple[FunctionDef, int]:
    """A copy of a function with `more` arguments, and the index of the first of those.

    They go after the element's components, and before the `captured` last arguments. `purpose`
    becomes part of the copy's name.
    """
    function = FunctionDef()
    function.CopyFrom(original)
    function.signature.name += f"{COPY}_{purpose}"
    at = len(function.signature.input_arg) - captured
    for offset, (name, dtype) in enumerate(more.items()):
        argument = type(function.signature.input_arg[0])(name=name, type=dtype.as_datatype_enum)
        function.signature.input_arg.insert(at + offset, argument)
    # Two of these fields go by the arguments' indices, and are filled in again below. The attribute
    # _input_shapes has a shape for each of the original's arguments, so it is dropped.
    for field in "arg_attr", "resource_arg_unique_id", "attr":
        function.ClearField(field)
    for key in original.attr.keys() - {"_input_shapes"}:
        function.attr[key].CopyFrom(original.attr[key])

    def moved(index: int) -> int:
        """The index that an argument of the original has in the copy."""
        return index if index < at else index + len(more)

    for index, attributes in original.arg_attr.items():
        function.arg_attr[moved(index)].CopyFrom(attributes)
    for index, number in original.resource_arg_unique_id.items():
        function.resource_arg_unique_id[moved(index)] = number
    return function, at


def forget_types(function: FunctionDef) -> None:
    """Clears what TensorFlow has inferred of a function's datasets, whose elements will change."""
    for node in function.node_def:
        node.ClearField("experimental_type")
    for argument in (*function.signature.input_arg, *function.signature.output_arg):
        argument.ClearField("experimental_full_type")


def widen(attrs: MutableMapping[str, AttrValue], *, is_batch: bool = False) -> None:
    """Adds the label and the token to the types and shapes that an operation declares.

    They are scalars, unless the operation `is_batch` and so stacks them into vectors.
    """
    for key in "output_types", "Toutput_types":
        if key in attrs:
            attrs[key].list.type.extend(dtype.as_datatype_enum for dtype in TYPES)
    shape = tf.TensorShape([None] if is_batch else []).as_proto()
    attrs["output_shapes"].list.shape.extend([shape, shape])


def pass_through(attrs: MutableMapping[str, AttrValue], find: Find) -> list[FunctionDef]:
    """Points an operation at copies of its functions that let label and token pass.

    Returns those copies, which the graph must define.
    """
    copies = []
    for key, captured, returns in _FUNCTIONS:
        if key in attrs:
            original, count = find(attrs[key].func.name), len(attrs[captured].list.type)
            function, at = given_labels(original, count, key)
            for argument in function.signature.input_arg[at : at + 2] if returns else ():
                function.signature.output_arg.add(name=f"{argument.name}_out", type=argument.type)
                function.ret[f"{argument.name}_out"] = argument.name
            attrs[key].func.name = function.signature.name
            copies.append(function)
    return copies


def padded(attrs: Any, inputs: Sequence[_T], add: Callable[[Node], _T]) -> list[_T]:
    """The inputs of a padded batch, with a shape and a padding value for label and token.

    It also updates the count in `attrs`. `add` turns a new node into an input.

    A padded batch's inputs are its dataset, the batch size, N padded shapes, N padding values, and
    then any others. N is the number of components.
    """
    count = attrs["N"].i
    attrs["N"].i += 2
    shapes = [add(const([])), add(const([]))]
    values = [add(const(b"", tf.string)), add(make("OptionalNone"))]
    middle = 2 + count
    rest = inputs[middle + count :]
    return [*inputs[:middle], *shapes, *inputs[middle : middle + count], *values, *rest]


def with_own_attrs(node: Node) -> tuple[Node, dict[str, AttrValue]]:
    """Returns a copy of the node, and the copy's attributes, which the caller may edit.

    Nodes count as immutable, so the edits must be done before the copy is used in a graph.
    """
    attrs = {key: AttrValue.FromString(v.SerializeToString()) for key, v in node.attrs.items()}
    return dataclasses.replace(node, attrs=attrs), attrs


def joined(batches: Node) -> Node:
    """Gives each batch a single label and a single token, made of those of its rows."""

    def join(*parts: Node) -> list[Node]:
        label = make("ReduceJoin", parts[-2], const(0, tf.int32))
        return [*parts[:-2], label, token(parts[-1], tf.variant)]

    return stages.mapped(batches, [*batches.specs[:-2], *SPECS], join)
