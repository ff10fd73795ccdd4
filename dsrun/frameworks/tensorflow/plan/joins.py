"""The stages through which workers join their short last batches. See coordinator.streams.joins."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Function, Node, Specs, const, make, signature
from dsrun.frameworks.tensorflow.plan.gate import CAPTURED_EPOCH, EPOCH
from dsrun.frameworks.tensorflow.runner import callbacks

_DATASET = tf.TensorSpec([], tf.variant)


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
