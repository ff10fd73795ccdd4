"""Builds the graph stages through which an unordered stream calls its runner's Python code.

In an *unordered* stream every worker runs the whole pipeline on its own share of the data. A
*runner* is the process that runs the graph on a worker, and a *task* is one run of that graph. The
functions here only build graph nodes. The callbacks that those name are in
runner.unordered.callbacks. There are three kinds of stage:

- A *gate* (`gated`) lets through the positions that the coordinator has given to this worker.
- A *join* (`with_batches_joined`, `with_windows_joined`) puts the workers' short last batches
  together, so that an epoch has as many batches as it has locally (see coordinator.streams.joins).
- A cache (`cached`) keeps the worker's share of a cache() (see runner.unordered.element_cache).

In a graph that has labels, each element ends with two more components: a *label*, which says what
examples it holds, and a *token*, whose release tells the runner that they have left the pipeline.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import (
    Function,
    Node,
    Specs,
    const,
    make,
    signature,
    types_of,
)
from dsrun.frameworks.tensorflow.graph.transfer import are_stackable, element_bytes
from dsrun.frameworks.tensorflow.runner.unordered import callbacks

# Tells a callback which task is calling. Its value is set each time that the graph is started.
TASK = const(b"", tf.string, name=callbacks.TASK_NODE)
CAPTURED_TASK = [(TASK, tf.string)]

_DATASET = tf.TensorSpec([], tf.variant)

# A cache stacks elements up to this size, since copying them is cheaper than a call to box them.
_STACKED_BYTES = 8192
_MOST_STACKED, _MOST_BOXED = 512, 32  # The most elements in one block of a cache.
_BOX = tf.TensorSpec([], tf.variant)  # A scalar that refers to an element's tensors.
_BOX_BYTES = 256  # The memory that a box takes for each tensor, besides the tensor's values.
_STRING_BYTES = 24  # The memory that a string takes, besides its content.


def gated(head: Node, number: int, sizes: Sequence[int], *, has_labels: bool) -> Node:
    """The elements of the dataset `head` that the gate with this `number` gives to this worker.

    The graph asks the runner for one *mask* after another, each with a flag for each of the next
    positions, and zips the flags with `head`. `sizes` are the fields of GateSizes, by which the
    coordinator decides how many positions to hand out at a time.
    """
    rows = [stages.FLAG, *(labels.SPECS if has_labels else ())]

    def next_mask(call: Node, task: Node, gate: Node) -> list[Node]:
        """Asks the runner for a mask. `call` counts the masks of this reading of `head`.

        Returns whether the reading goes on, and then a column for each component of `rows`.
        """
        arguments = [(call, tf.int64), (task, tf.string), (gate, tf.int64)]
        if not has_labels:
            return stages.callback(callbacks.MASK, arguments, [tf.bool, tf.bool]).outputs(2)
        types = [tf.bool, tf.bool, tf.string, tf.int64]
        answer = stages.callback(callbacks.LABELLED_MASK, arguments, types)
        goes_on, mask, own_labels, token = answer.outputs(4)
        return [goes_on, mask, own_labels, labels.like(mask, tf.bool, labels.token(token))]

    masks = stages.mapped(
        stages.counting(stages.ENDLESS),
        [stages.FLAG, *(tf.TensorSpec([None], spec.dtype) for spec in rows)],
        next_mask,
        [*CAPTURED_TASK, (const([number, *sizes]), tf.int64)],
    )
    return stages.labelled_by(stages.unbatched(stages.while_first(masks), rows), head)


def pass_numbers(times: int, first: Node | int = 0) -> Node:
    """The numbers of a repeat's passes from `first` on, for as long as the task runs.

    A negative `times` means for ever. TensorFlow's own repeat ends at the first empty pass, and a
    worker's pass is empty whenever the other workers have taken all of it.
    """
    return stages.taken_while(
        stages.counting(stages.ENDLESS if times < 0 else times, first),
        lambda _, task: [stages.callback(callbacks.IS_OPEN, [(task, tf.string)], [tf.bool])],
        CAPTURED_TASK,
    )


@dataclasses.dataclass(frozen=True)
class Join:
    """Describes one of a graph's joins. It `is_endless` if it lies inside a repeat without end."""

    number: int
    is_endless: bool
    has_labels: bool


def with_batches_joined(source: Node, join: Join, size: int) -> Node:
    """A worker's share, with a length that is a multiple of `size` on all workers but one.

    The share is cut into windows of `size`. A short last one is handed to the runner, and at the
    end the worker receives whichever of all workers' leftovers the coordinator gives to it.
    """
    specs = source.specs
    length, shift, stride, drops = const(size), const(size), const(1), const(False, tf.bool)
    declared = signature([_DATASET] * len(specs))
    windows = make("WindowDataset", source, length, shift, stride, drops, **declared)

    def unless_short(*arguments: Node) -> Node:
        """Passes a full window on. It comes as one dataset for each component."""
        *columns, task = arguments
        window = make("ZipDataset", *columns, N=len(columns), **signature(specs))
        return _full_or_put_aside(window, const(size), task, join)

    whole = stages.flat_mapped(windows, specs, unless_short, CAPTURED_TASK)
    return stages.concatenated(whole, _received_leftovers(specs, join, size))


def with_windows_joined(buckets: Node, join: Join) -> Node:
    """Makes the group_by_window `buckets` hand its short windows over instead of batching them.

    Its reduce function is wrapped in one that first checks the window's size. At the end, one
    worker receives all workers' leftovers, and groups them with the original operation.
    """
    specs, attrs = buckets.inputs[0].specs, buckets.attrs
    # The types of what each of the user's three functions captures.
    key_types, reduce_types, size_types = (
        [tf.as_dtype(t) for t in attrs[f"T{name}_func_other_arguments"].list.type]
        for name in ("key", "reduce", "window_size")
    )

    def call(name: str, types: list[tf.DType], result: tf.DType, *arguments: Node) -> Node:
        """Calls the user's function in the attribute `{name}_func`."""
        function = attrs[f"{name}_func"]
        return make("StatefulPartitionedCall", *arguments, f=function, Tin=types, Tout=[result])

    def reduce(key: Node, window: Node, *captured: Node) -> list[Node]:
        own, others = captured[: len(reduce_types)], captured[len(reduce_types) : -1]
        size = call("window_size", [tf.int64, *size_types], tf.int64, key, *others)
        window = make("ZipDataset", window, N=1, **signature(specs))
        kept = _full_or_put_aside(window, size, captured[-1], join)
        return [call("reduce", [tf.int64, tf.variant, *reduce_types], tf.variant, key, kept, *own)]

    # The wrapper also captures the size function's inputs and the task, so those come twice.
    passed = [*reduce_types, *size_types, tf.string]
    size_inputs = buckets.inputs[1 + len(key_types) + len(reduce_types) :]
    inputs = (*buckets.inputs, TASK, *size_inputs)
    whole = dataclasses.replace(buckets, inputs=inputs).with_attrs(
        reduce_func=Function([tf.int64, tf.variant, *passed], [tf.variant], reduce),
        Treduce_func_other_arguments=passed,
    )
    return stages.concatenated(whole, buckets.on(_received_leftovers(specs, join, 0)))


def _full_or_put_aside(window: Node, size: Node, task: Node, join: Join) -> Node:
    """The window's elements if it has `size` of them. Otherwise they go to the runner instead.

    Both branches are always in the graph, and the one that does not apply takes 0 elements. The
    short branch is a filter whose callback keeps each element and returns false.
    """
    specs = window.specs

    def put_aside(*arguments: Node) -> list[Node]:
        """Gives the runner one element, serialized. The last argument is the task."""
        own = specs[:-2] if join.has_labels else specs
        parts = [tensors.serialized(part, spec.dtype) for part, spec in zip(arguments, own)]
        parts += arguments[len(own) : len(specs) - 1]  # The label, without its token.
        given = [(const(join.number), tf.int64), *((n, tf.string) for n in [arguments[-1], *parts])]
        return [stages.callback(callbacks.PUT_ASIDE, given, [tf.bool])]

    def if_so(comparison: str) -> Node:
        """The whole window if its length compares like this with `size`, or else nothing."""
        holds = make(comparison, make("DatasetCardinality", window), size, T=tf.int64)
        count = make("Mul", make("Cast", holds, SrcT=tf.bool, DstT=tf.int64), size, T=tf.int64)
        return stages.taken(window, count)

    short = stages.filtered(if_so("Less"), put_aside, [(task, tf.string)])
    return stages.concatenated(if_so("GreaterEqual"), short)


def _received_leftovers(specs: Specs, join: Join, unit: int) -> Node:
    """The leftover elements that this worker is given, once it has handed in its own.

    `unit` is the batch size, of which the coordinator gives whole multiples to all workers but the
    last. With 0, the last worker gets everything.
    """
    own = specs[:-2] if join.has_labels else specs
    rows = [*[stages.TEXT] * len(own), *specs[len(own) :]]  # The components travel serialized.
    width = len(specs) - 1 if join.has_labels else len(specs)  # The token does not travel.

    def exchange(_: Node, task: Node) -> Node:
        sizes = const([join.number, unit, int(join.is_endless), width])
        types = [*[tf.string] * width, tf.int64]
        taken = stages.callback(callbacks.EXCHANGE, [(sizes, tf.int64), (task, tf.string)], types)
        columns = taken.outputs(width)
        if join.has_labels:
            columns.append(labels.like(columns[0], tf.string, labels.token(taken[width])))
        return stages.sliced(columns, rows)

    def parse(*parts: Node) -> list[Node]:
        parsed = [tensors.parsed(part, spec.dtype) for part, spec in zip(parts, own)]
        return [*parsed, *parts[len(own) :]]

    serialized = stages.flat_mapped(stages.counting(1), rows, exchange, CAPTURED_TASK)
    return stages.mapped(serialized, specs, parse)


def cached(source: Node, number: int, most_rows: int, *, is_repeated: bool) -> Node:
    """One pass over a worker's cache: the elements that it holds, and then the rest from `source`.

    `source` must have labels, and what it gives is stored on the way. The runner handles whole
    blocks of at most `most_rows` elements. Small elements are stacked in those. Others are *boxed*
    in a scalar that refers to their tensors, so that they are not copied.

    `number` says which of the graph's caches it is. It `is_repeated` if a repeat follows it.
    """
    specs = source.specs[:-2]
    is_stacked = are_stackable(specs) and element_bytes(specs) <= _STACKED_BYTES
    if is_stacked:
        rows, size_bytes, limit = source, element_bytes(specs), _MOST_STACKED
    else:
        boxed = [_BOX, stages.INDEX, *labels.SPECS]
        rows = stages.mapped(source, boxed, functools.partial(_boxed_with_size, specs))
        size_bytes, limit = None, _MOST_BOXED
    blocks = stages.batched(rows, min(most_rows, limit))
    misses = stages.unbatched(_stored_in_cache(blocks, number, size_bytes), rows.specs)
    # The runner answers 0 if its cache has all that this task needs, and -1 (take all) if not. With
    # 0, TensorFlow does not even set the user's functions up. The count is fixed when the graph
    # starts, so it can't serve the several passes of a repeat.
    if not is_repeated:
        given = [*CAPTURED_TASK, (const(number), tf.int64)]
        wanted = stages.callback(callbacks.MISSES, given, [tf.int64])
        misses = stages.taken(misses, wanted)
    both = stages.concatenated(_cached_rows(rows.specs, number), misses)
    if is_stacked:
        return both
    return stages.mapped(
        both,
        source.specs,
        lambda holder, _, *rest: [*stages.taken_out(holder, types_of(specs)), *rest],
    )


def _boxed_with_size(specs: Specs, *parts: Node) -> list[Node]:
    """Turns a labelled element into a box, its size in bytes, its label and its token."""
    total = const(_BOX_BYTES * len(specs))
    for part, spec in zip(parts, specs):
        total = stages.computed("AddV2", total, _tensor_bytes(part, spec.dtype))
    return [stages.held(parts[:-2], types_of(specs)), total, *parts[-2:]]


def _tensor_bytes(tensor: Node, dtype: tf.DType) -> Node:
    """A node that computes about how much memory a tensor takes."""
    if dtype == tf.variant:
        tensor, dtype = tensors.serialized(tensor, dtype), tf.string
    count = make("Size", tensor, T=dtype, out_type=tf.int64)
    if dtype != tf.string:
        return stages.computed("Mul", count, dtype.size)
    lengths = make("Cast", make("StringLength", tensor), SrcT=tf.int32, DstT=tf.int64)
    lengths = make("Reshape", lengths, const([-1]), T=tf.int64, Tshape=tf.int64)
    content = make("Sum", lengths, const(0), T=tf.int64, Tidx=tf.int64)
    return stages.computed("AddV2", content, stages.computed("Mul", count, _STRING_BYTES))


def _cached_rows(rows: Specs, number: int) -> Node:
    """The elements that the runner holds in this cache, fetched a block at a time.

    A first callback tells whether a block follows, and gives its labels and token. A second one
    gives its tensors, and is of the eager kind so that they are not copied.
    """
    types = [tf.bool, tf.string, tf.int64]

    def announce(call: Node, task: Node) -> list[Node]:
        given = [(task, tf.string), (const(number), tf.int64), (call, tf.int64)]
        answer = stages.callback(callbacks.NEXT_HITS, given, types)
        return [*answer.outputs(len(types)), call]

    def block(own_labels: Node, token: Node, call: Node, task: Node) -> Node:
        given = [(task, tf.string), (const(number), tf.int64), (call, tf.int64)]
        columns = stages.eager_callback(callbacks.HITS, given, types_of(rows[:-2]))
        tokens = labels.like(own_labels, tf.string, labels.token(token))
        return stages.sliced([*columns.outputs(len(rows) - 2), own_labels, tokens], rows)

    declared = [tf.TensorSpec(None, dtype) for dtype in [*types, tf.int64]]
    blocks = stages.mapped(stages.counting(stages.ENDLESS), declared, announce, CAPTURED_TASK)
    return stages.flat_mapped(stages.while_first(blocks), rows, block, CAPTURED_TASK)


def _stored_in_cache(blocks: Node, number: int, size_bytes: int | None) -> Node:
    """Passes the blocks on, gives each to the runner's cache, and tells the runner when they end.

    `size_bytes` is the size of each element. Where it is None, each element has its own size as its
    second component.
    """
    specs = blocks.specs

    def keep(*arguments: Node) -> list[Node]:
        *columns, own_labels, tokens, task = arguments
        sizes = columns[1] if size_bytes is None else const(size_bytes)
        given = [(task, tf.string), (const(number), tf.int64), (own_labels, tf.string)]
        given += [(sizes, tf.int64), *zip(columns, types_of(specs))]
        kept = stages.eager_callback(callbacks.KEEP, given, [])
        return [*columns, stages.after(kept, own_labels, tf.string), tokens]

    def seal(_: Node, task: Node) -> list[Node]:
        given = [(task, tf.string), (const(number), tf.int64)]
        return [stages.callback(callbacks.SEAL, given, [tf.bool])]

    # An empty dataset, whose only effect is to call `seal`.
    nothing = stages.filtered(stages.counting(1), seal, CAPTURED_TASK)
    nothing = stages.mapped(nothing, specs, lambda _: [stages.zero(spec.dtype) for spec in specs])
    kept = stages.mapped(blocks, specs, keep, CAPTURED_TASK)
    return stages.concatenated(kept, nothing)
