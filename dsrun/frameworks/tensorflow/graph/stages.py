"""Builders for the dataset operations that dsrun adds to a graph.

Each function returns a new `Node`, and runs nothing. Most mirror a method of tf.data.Dataset. Where
one takes a `body`, that is called once, with a node for each component of an element and then for
each `captured` tensor, and what it returns becomes a graph function. `specs` are the types and
shapes of an element's components.

Two of the builders have no counterpart there. `for_each` makes a dataset that is built anew for
each of a series of numbers. `arrivals` makes the dataset through which the trainer's graph takes
the workers' elements from Python code (see trainer.common.passes).
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph.nodes import (
    AttrValue,
    Function,
    Node,
    Specs,
    const,
    make,
    signature,
    types_of,
    walk,
)
from dsrun.frameworks.tensorflow.private import op_definition

INDEX = tf.TensorSpec([], tf.int64)
FLAG = tf.TensorSpec([], tf.bool)
TEXT = tf.TensorSpec([], tf.string)
ENDLESS = 2**63 - 1

Body = Callable[..., Sequence[Node]]
Captured = Sequence[tuple[Node, tf.DType]]

# The names under which the trainer registers the two Python callbacks of `arrivals`.
OPEN, NEXT = "dsrun_open", "dsrun_next"


def counting(stop: int, first: Node | int = 0) -> Node:
    """Dataset.range(first, stop)."""
    return make("RangeDataset", _number(first), const(stop), const(1), **signature([INDEX]))


def computed(op: str, *operands: Node | int) -> Node:
    """The operation `op`, such as "AddV2", on int64 operands."""
    return make(op, *map(_number, operands), T=tf.int64)


def _number(value: Node | int) -> Node:
    return value if isinstance(value, Node) else const(value)


def sliced(columns: Sequence[Node], specs: Specs) -> Node:
    """Dataset.from_tensor_slices of these columns. `specs` describe one row."""
    shapes = [spec.shape for spec in specs]
    return make("TensorSliceDataset", *columns, Toutput_types=types_of(specs), output_shapes=shapes)


def single(parts: Sequence[Node], specs: Specs) -> Node:
    """Dataset.from_tensors of these components."""
    shapes = [spec.shape for spec in specs]
    return make("TensorDataset", *parts, Toutput_types=types_of(specs), output_shapes=shapes)


def stacked(specs: Specs, size: int | None = None) -> list[tf.TensorSpec]:
    """The specs of a batch of such elements."""
    return [tf.TensorSpec(tf.TensorShape([size]).concatenate(s.shape), s.dtype) for s in specs]


def batched(source: Node, size: int) -> Node:
    declared = signature(stacked(source.specs))
    return make("BatchDatasetV2", source, const(size), const(False, tf.bool), **declared)


def unbatched(batches: Node, rows: Specs) -> Node:
    return make("UnbatchDataset", batches, **signature(rows))


def concatenated(first: Node, second: Node) -> Node:
    return make("ConcatenateDataset", first, second, **signature(first.specs))


def endlessly(source: Node) -> Node:
    """Dataset.repeat()."""
    return make("RepeatDataset", source, const(-1), **signature(source.specs))


def taken(source: Node, count: Node | int) -> Node:
    return make("TakeDataset", source, _number(count), **signature(source.specs))


def first(source: Node) -> Node:
    return taken(source, 1)


def skipping(source: Node, count: Node) -> Node:
    return make("SkipDataset", source, count, **signature(source.specs))


def prefetched(source: Node, depth: int) -> Node:
    return make("PrefetchDataset", source, const(depth), **signature(source.specs))


def zipped(*sources: Node) -> Node:
    specs = [spec for source in sources for spec in source.specs]
    return make("ZipDataset", *sources, N=len(sources), **signature(specs))


def zero(dtype: tf.DType) -> Node:
    """A scalar constant with the type's default value, which exists even for a variant."""
    return make("Const", dtype=dtype, value=AttrValue(tensor={"dtype": dtype.as_datatype_enum}))


def size_of(tensor: Node, dtype: tf.DType) -> Node:
    """The length of a tensor's first axis."""
    return row_of(make("Shape", tensor, T=dtype, out_type=tf.int64), tf.int64, const(0))


def row_of(tensor: Node, dtype: tf.DType, row: Node) -> Node:
    """A node for `tensor[row]`."""
    return make("GatherV2", tensor, row, const(0), Tparams=dtype, Tindices=tf.int64, Taxis=tf.int64)


def held(parts: Sequence[Node], types: Sequence[tf.DType]) -> Node:
    """A scalar that refers to these tensors. Copying it into a batch does not copy them."""
    return make("OptionalFromValue", *parts, Toutput_types=list(types))


def taken_out(holder: Node, types: Sequence[tf.DType]) -> list[Node]:
    """The tensors that a scalar made by `held` refers to."""
    values = make("OptionalGetValue", holder, **signature([tf.TensorSpec(None, t) for t in types]))
    return values.outputs(len(types))


def callback(
    token: str, arguments: Sequence[tuple[Node, tf.DType]], results: Sequence[tf.DType]
) -> Node:
    """A call of the Python function that the running process has registered as `token`."""
    nodes = [node for node, _ in arguments]
    return make("PyFunc", *nodes, token=token, Tin=[t for _, t in arguments], Tout=list(results))


def eager_callback(token: str, arguments: Captured, results: Sequence[tf.DType]) -> Node:
    """As `callback`, for a function that takes and gives tensors, which are never copied."""
    return dataclasses.replace(callback(token, arguments, results), op="EagerPyFunc")


def after(effect: Node, tensor: Node, dtype: tf.DType) -> Node:
    """The tensor, which is available only once the operation `effect` has run."""
    return dataclasses.replace(make("Identity", tensor, T=dtype), controls=(effect,))


def or_else(condition: Node, body: Callable[..., Node], arguments: Captured) -> Node:
    """A node for `condition or body(*arguments)`. `body` runs only if the condition is false."""
    types = [dtype for _, dtype in arguments]
    return make(
        "If",
        condition,
        *(node for node, _ in arguments),
        then_branch=Function(types, [tf.bool], lambda *_: [const(True, tf.bool)]),
        else_branch=Function(types, [tf.bool], lambda *given: [body(*given)]),
        Tcond=tf.bool,
        Tin=types,
        Tout=[tf.bool],
    )


def with_function(
    op: str, key: str, source: Node, results: Sequence[tf.DType], body: Body, captured: Captured
) -> Node:
    """The operation `op` on `source`, with `body` as the graph function in its attribute `key`."""
    types = [dtype for _, dtype in captured]
    function = Function(types_of(source.specs) + types, results, body)
    nodes = [node for node, _ in captured]
    return make(op, source, *nodes, Targuments=types, **{key: function})


def mapped(source: Node, specs: Specs, body: Body, captured: Captured = ()) -> Node:
    """A map that runs in the thread which reads it.

    So a `body` that blocks, as a Python callback may, holds up none of TensorFlow's pooled threads.
    """
    node = with_function("MapDataset", "f", source, types_of(specs), body, captured)
    if any(attr.name == "force_synchronous" for attr in op_definition("MapDataset").attr):
        node = node.with_attrs(force_synchronous=True)  # Keeps the optimizer from adding threads.
    return node.with_attrs(
        use_inter_op_parallelism=False, preserve_cardinality=True, **signature(specs)
    )


def filtered(source: Node, body: Body, captured: Captured = ()) -> Node:
    node = with_function("FilterDataset", "predicate", source, [tf.bool], body, captured)
    return node.with_attrs(**signature(source.specs))


def taken_while(source: Node, body: Body, captured: Captured = ()) -> Node:
    node = with_function("TakeWhileDataset", "predicate", source, [tf.bool], body, captured)
    return node.with_attrs(**signature(source.specs))


def once_for_each(source: Node, dataset: Node) -> Node:
    """All of `dataset`, once for each element of `source`.

    It is a flat_map whose function captures `dataset`, and TensorFlow does not optimize a captured
    dataset.
    """
    return flat_mapped(source, dataset.specs, lambda *a: a[-1], [(dataset, tf.variant)])


def flat_mapped(
    source: Node, specs: Specs, body: Callable[..., Node], captured: Captured = ()
) -> Node:
    """A flat_map, whose `body` returns a dataset with these specs."""
    node = with_function(
        "FlatMapDataset", "f", source, [tf.variant], lambda *a: [body(*a)], captured
    )
    return node.with_attrs(**signature(specs))


def if_any(source: Node, dataset: Node) -> Node:
    """All of `dataset` if `source` has an element. Otherwise it is never read.

    It is a choose_from_datasets with one choice. Its selector is an endless series of zeros if
    `source` has an element, and is empty otherwise.
    """
    zeros = endlessly(counting(1))
    choice = make("DirectedInterleaveDataset", once_for_each(source, zeros), dataset, N=1)
    return choice.with_attrs(stop_on_empty_dataset=True, **signature(dataset.specs))


def where_first(source: Node) -> Node:
    """The elements whose first component is true, without that component.

    TensorFlow runs a function that only returns its arguments without an executor, which makes
    this about ten times cheaper per element than any filter that computes something.
    """
    kept = filtered(source, lambda keep, *_: [keep])
    return mapped(kept, source.specs[1:], lambda _, *rest: rest)


def labelled_by(flags: Node, source: Node) -> Node:
    """Filters `source` by a second dataset, which has an element for each of its own.

    An element is kept if the first component of its `flags` is true. The other components of those,
    such as a label, are appended to it.
    """
    both, width = zipped(flags, source), len(flags.specs)
    kept = filtered(both, lambda keep, *_: [keep])
    specs = [*source.specs, *flags.specs[1:]]
    return mapped(kept, specs, lambda *parts: [*parts[width:], *parts[1:width]])


def while_first(source: Node) -> Node:
    """The elements before the first whose first component is false, without that component."""
    kept = taken_while(source, lambda keep, *_: [keep])
    return mapped(kept, source.specs[1:], lambda _, *rest: rest)


def for_each(numbers: Node, body: Callable[[Node], Node]) -> Node:
    """Concatenates the datasets that `body` makes of each number, as a flat_map.

    Only the nodes that depend on the number go into the flat_map's function. The others are
    captured, so they are built once.
    """
    number = make("Placeholder", dtype=tf.int64)
    # `inside` collects the nodes that depend on the number, inputs first.
    result, inside = body(number), {number: None}
    for node in walk(result):
        if any(other in inside for other in node.inputs):
            inside[node] = None
    if result not in inside:
        return once_for_each(numbers, result)
    used = dict.fromkeys(other for node in inside for other in node.inputs if other not in inside)
    captured = [node for node in used if not _is_copied(node)]

    def build(*arguments: Node) -> Node:
        """Builds those nodes again, on the function's arguments."""
        moved = dict(zip([number, *captured], arguments))
        moved |= {node: _moved(node, ()) for node in used if _is_copied(node)}
        for node in list(inside)[1:]:
            moved[node] = _moved(node, tuple(moved[other] for other in node.inputs))
        return moved[result]

    each = flat_mapped(numbers, result.specs, build, [(n, type_of(n)) for n in captured])
    controls = dict.fromkeys(control for node in inside for control in node.controls)
    return dataclasses.replace(each, controls=tuple(controls))


def _moved(node: Node, inputs: tuple[Node, ...]) -> Node:
    """A copy of a node for use inside a function."""
    return dataclasses.replace(node, inputs=inputs, controls=(), name="")


def _is_copied(node: Node) -> bool:
    """Whether `for_each` copies a node into its function, instead of capturing it.

    It copies scalar int64 and bool constants, and the placeholder for a shuffle's seed generator.
    Constants that dsrun has named are captured, since they get their values later, and `set_values`
    does not look inside functions.
    """
    if node.op != "Const":
        return node.op == "DummySeedGenerator"
    is_scalar = not node.attrs["value"].tensor.tensor_shape.dim
    return is_scalar and type_of(node) in (tf.int64, tf.bool) and "dsrun" not in node.name


def type_of(node: Node) -> tf.DType:
    """The type of a node's first output."""
    output = op_definition(node.op).output_arg[0]
    return tf.as_dtype(node.attrs[output.type_attr].type if output.type_attr else output.type)


class Decoding(Protocol):
    """How the arrays that a Python reader gives become a dataset's elements. See graph.transfer."""

    # The types of the arrays that the reader gives in one call.
    @property
    def carriers(self) -> list[tf.DType]: ...

    # Turns a dataset of such arrays into the dataset of the elements. `finish` is as in `arrivals`.
    def receiving(self, carried: Node, finish: Callable[[Node], Node], /) -> Node: ...


def arrivals(
    feed: Node, transfer: Decoding, finish: Callable[[Node], Node] = lambda node: node
) -> Node:
    """A dataset whose elements come from a Python reader in the trainer.

    `feed` is the number under which the trainer has registered an object that opens such readers.
    Each iterator calls OPEN once, which returns the number of a new reader, and then NEXT with that
    number again and again. NEXT returns two flags and then the arrays. The dataset ends when the
    first flag is false, and an answer whose second flag is false has no data and is skipped.

    `finish` lets the caller add stages that change no element, such as a prefetch.
    """
    captured = [(feed, tf.int64)]

    def start(_: Node, feed: Node) -> Node:
        once = single([callback(OPEN, [(feed, tf.int64)], [tf.int64])], [INDEX])
        return endlessly(once)

    numbers = flat_mapped(counting(1), [INDEX], start, captured)
    types = [tf.bool, tf.bool, *transfer.carriers]

    def poll(*arguments: Node) -> list[Node]:
        carriers = const([dtype.as_datatype_enum for dtype in transfer.carriers])
        answer = callback(NEXT, [(node, tf.int64) for node in (*arguments, carriers)], types)
        return answer.outputs(len(types))

    answers = mapped(numbers, [tf.TensorSpec(None, t) for t in types], poll, captured)
    return transfer.receiving(where_first(while_first(answers)), finish)
