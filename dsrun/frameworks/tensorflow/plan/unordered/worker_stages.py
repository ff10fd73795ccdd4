"""The stages through which an unordered stream's graph calls its runner.

A *gate* lets through the positions that the coordinator has given to this worker. A *join* puts the
workers' short last batches together (see coordinator.streams.joins). `cached` keeps the worker's
share of a cache() (see runner.unordered.element_cache).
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

EPOCH = const(b"", tf.string, name=callbacks.TASK_NODE)  # Set for each epoch and part.
CAPTURED_EPOCH = [(EPOCH, tf.string)]

_DATASET = tf.TensorSpec([], tf.variant)

_STACKED_BYTES = 8192  # Up to here a copy is cheaper than a function call.
_MOST_STACKED, _MOST_HELD = 512, 32
_HELD = tf.TensorSpec([], tf.variant)
_HOLDER_BYTES = 256  # For each tensor.


def gated(head: Node, number: int, sizes: Sequence[int], *, has_labels: bool) -> Node:
    """The elements of `head` that this worker owns. GateSizes explains the sizes."""
    rows = [stages.FLAG, *(labels.SPECS if has_labels else ())]

    def next_mask(call: Node, epoch: Node, gate: Node) -> list[Node]:
        arguments = [(call, tf.int64), (epoch, tf.string), (gate, tf.int64)]
        if not has_labels:
            answer = stages.callback(callbacks.MASK, arguments, [tf.bool, tf.bool])
            return [answer[0], answer[1]]
        types = [tf.bool, tf.bool, tf.string, tf.int64]
        answer = stages.callback(callbacks.LABELLED_MASK, arguments, types)
        tokens = labels.like(answer[1], tf.bool, labels.token(answer[3]))
        return [answer[0], answer[1], answer[2], tokens]

    masks = stages.mapped(
        stages.counting(stages.ENDLESS),
        [stages.FLAG, *(tf.TensorSpec([None], spec.dtype) for spec in rows)],
        next_mask,
        [*CAPTURED_EPOCH, (const([number, *sizes]), tf.int64)],
    )
    return stages.labelled_by(
        make("UnbatchDataset", stages.while_first(masks), **signature(rows)), head
    )


def passes(times: int, first: Node | int = 0) -> Node:
    """The numbers of a repeat's passes. TensorFlow's would stop at one where others took all."""
    return stages.taken_while(
        stages.counting(stages.ENDLESS if times < 0 else times, first),
        lambda _, epoch: [stages.callback(callbacks.IS_OPEN, [(epoch, tf.string)], [tf.bool])],
        CAPTURED_EPOCH,
    )


@dataclasses.dataclass(frozen=True)
class Join:
    """One of a graph's joins."""

    number: int
    is_endless: bool
    has_labels: bool


def in_whole_batches(source: Node, join: Join, size: int) -> Node:
    """A worker's share, which is now a multiple of `size` on all workers but one."""
    specs, sizes = source.specs, (const(size), const(size), const(1), const(False, tf.bool))
    windows = make("WindowDataset", source, *sizes, **signature([_DATASET] * len(specs)))

    def unless_short(*arguments: Node) -> Node:
        *columns, epoch = arguments
        window = make("ZipDataset", *columns, N=len(columns), **signature(specs))
        return _unless_short(window, const(size), epoch, join)

    whole = stages.flat_mapped(windows, specs, unless_short, CAPTURED_EPOCH)
    return _concatenated(whole, _adopted(specs, join, size))


def in_whole_windows(buckets: Node, join: Join) -> Node:
    """A group_by_window that gives up its short windows. One worker groups them all again."""
    specs, attrs = buckets.inputs[0].specs, buckets.attrs
    keyed, reducing, sizing = (
        [tf.as_dtype(t) for t in attrs[f"T{name}_func_other_arguments"].list.type]
        for name in ("key", "reduce", "window_size")
    )

    def call(name: str, types: list[tf.DType], result: tf.DType, *arguments: Node) -> Node:
        function = attrs[f"{name}_func"]
        return make("StatefulPartitionedCall", *arguments, f=function, Tin=types, Tout=[result])

    def reduce(key: Node, window: Node, *captured: Node) -> list[Node]:
        own, others = captured[: len(reducing)], captured[len(reducing) : -1]
        size = call("window_size", [tf.int64, *sizing], tf.int64, key, *others)
        window = make("ZipDataset", window, N=1, **signature(specs))
        kept = _unless_short(window, size, captured[-1], join)
        return [call("reduce", [tf.int64, tf.variant, *reducing], tf.variant, key, kept, *own)]

    end, passed = 1 + len(keyed) + len(reducing), [*reducing, *sizing, tf.string]
    inputs = (*buckets.inputs, EPOCH, *buckets.inputs[end:])
    whole = dataclasses.replace(buckets, inputs=inputs).with_attrs(
        reduce_func=Function([tf.int64, tf.variant, *passed], [tf.variant], reduce),
        Treduce_func_other_arguments=passed,
    )
    return _concatenated(whole, buckets.on(_adopted(specs, join, 0)))


def _concatenated(first: Node, second: Node) -> Node:
    return make("ConcatenateDataset", first, second, **signature(first.specs))


def _unless_short(window: Node, size: Node, epoch: Node, join: Join) -> Node:
    """All of a window that is full. A short one is put aside, and gives nothing."""
    specs = window.specs

    def put_aside(*arguments: Node) -> list[Node]:
        own = specs[:-2] if join.has_labels else specs
        parts = [tensors.serialized(part, spec.dtype) for part, spec in zip(arguments, own)]
        parts += arguments[len(own) : len(specs) - 1]  # The label, without its token.
        given = [(const(join.number), tf.int64), *((n, tf.string) for n in [arguments[-1], *parts])]
        return [stages.callback(callbacks.PUT_ASIDE, given, [tf.bool])]

    def if_so(comparison: str) -> Node:
        holds = make(comparison, make("DatasetCardinality", window), size, T=tf.int64)
        count = make("Mul", make("Cast", holds, SrcT=tf.bool, DstT=tf.int64), size, T=tf.int64)
        return make("TakeDataset", window, count, **signature(specs))

    short = stages.filtered(if_so("Less"), put_aside, [(epoch, tf.string)])
    return _concatenated(if_so("GreaterEqual"), short)


def _adopted(specs: Specs, join: Join, unit: int) -> Node:
    """What this worker gets from the pool, in return for what it has put aside."""
    own = specs[:-2] if join.has_labels else specs
    rows, width = [*[stages.TEXT] * len(own), *specs[len(own) :]], len(specs) - join.has_labels

    def exchange(_: Node, epoch: Node) -> Node:
        sizes = const([join.number, unit, int(join.is_endless), width])
        types = [*[tf.string] * width, tf.int64]
        taken = stages.callback(callbacks.EXCHANGE, [(sizes, tf.int64), (epoch, tf.string)], types)
        columns = [taken[index] for index in range(width)]
        if join.has_labels:
            columns.append(labels.like(columns[0], tf.string, labels.token(taken[width])))
        return stages.sliced(columns, rows)

    def parse(*parts: Node) -> list[Node]:
        parsed = [tensors.parsed(part, spec.dtype) for part, spec in zip(parts, own)]
        return [*parsed, *parts[len(own) :]]

    serialized = stages.flat_mapped(stages.counting(1), rows, exchange, CAPTURED_EPOCH)
    return stages.mapped(serialized, specs, parse)


def cached(source: Node, number: int, most_rows: int, *, is_repeated: bool) -> Node:
    """What the cache holds of a pass, and then `source`, which has labels and gives the rest.

    Python sees whole blocks, of at most `most_rows`. Their rows are small, or refer to the tensors.
    """
    specs = source.specs[:-2]
    is_stacked = are_stackable(specs) and element_bytes(specs) <= _STACKED_BYTES
    if is_stacked:
        rows = source
    else:
        held = [_HELD, stages.INDEX, *labels.SPECS]
        rows = stages.mapped(source, held, functools.partial(_hold, specs))
    size_bytes = element_bytes(specs) if is_stacked else None
    most_rows = min(most_rows, _MOST_STACKED if is_stacked else _MOST_HELD)
    misses = _misses(stages.batched(rows, most_rows), number, size_bytes)
    misses = make("UnbatchDataset", misses, **signature(rows.specs))
    if not is_repeated:  # With a count of 0, TensorFlow does not set the user's functions up.
        given = [*CAPTURED_EPOCH, (const(number), tf.int64)]
        wanted = stages.callback(callbacks.MISSES, given, [tf.int64])
        misses = make("TakeDataset", misses, wanted, **signature(rows.specs))
    both = make("ConcatenateDataset", _hits(rows.specs, number), misses, **signature(rows.specs))
    if is_stacked:
        return both
    return stages.mapped(
        both,
        source.specs,
        lambda holder, _, *rest: [*stages.taken_out(holder, types_of(specs)), *rest],
    )


def _hold(specs: Specs, *parts: Node) -> list[Node]:
    total = const(_HOLDER_BYTES * len(specs))
    for part, spec in zip(parts, specs):
        total = stages.computed("AddV2", total, _size_bytes(part, spec.dtype))
    return [stages.held(parts[:-2], types_of(specs)), total, *parts[-2:]]


def _size_bytes(tensor: Node, dtype: tf.DType) -> Node:
    if dtype == tf.variant:
        tensor, dtype = tensors.serialized(tensor, dtype), tf.string
    count = make("Size", tensor, T=dtype, out_type=tf.int64)
    if dtype != tf.string:
        return stages.computed("Mul", count, dtype.size)
    lengths = make("Cast", make("StringLength", tensor), SrcT=tf.int32, DstT=tf.int64)
    lengths = make("Reshape", lengths, const([-1]), T=tf.int64, Tshape=tf.int64)
    content = make("Sum", lengths, const(0), T=tf.int64, Tidx=tf.int64)
    return stages.computed("AddV2", content, stages.computed("Mul", count, 24))


def _hits(rows: Specs, number: int) -> Node:
    types = [tf.bool, tf.string, tf.int64]

    def announce(call: Node, task: Node) -> list[Node]:
        given = [(task, tf.string), (const(number), tf.int64), (call, tf.int64)]
        answer = stages.callback(callbacks.NEXT_HITS, given, types)
        return [*(answer[index] for index in range(len(types))), call]

    def block(own_labels: Node, token: Node, call: Node, task: Node) -> Node:
        given = [(task, tf.string), (const(number), tf.int64), (call, tf.int64)]
        columns = stages.eager_callback(callbacks.HITS, given, types_of(rows[:-2]))
        tokens = labels.like(own_labels, tf.string, labels.token(token))
        return stages.sliced(
            [*(columns[i] for i in range(len(rows) - 2)), own_labels, tokens], rows
        )

    declared = [tf.TensorSpec(None, dtype) for dtype in [*types, tf.int64]]
    blocks = stages.mapped(stages.counting(stages.ENDLESS), declared, announce, CAPTURED_EPOCH)
    return stages.flat_mapped(stages.while_first(blocks), rows, block, CAPTURED_EPOCH)


def _misses(blocks: Node, number: int, size_bytes: int | None) -> Node:
    """Without `size_bytes`, each row's size is its second component."""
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

    nothing = stages.filtered(stages.counting(1), seal, CAPTURED_EPOCH)
    nothing = stages.mapped(nothing, specs, lambda _: [stages.zero(spec.dtype) for spec in specs])
    kept = stages.mapped(blocks, specs, keep, CAPTURED_EPOCH)
    return make("ConcatenateDataset", kept, nothing, **signature(specs))
