"""The stages through which workers join their short last batches. See coordinator.streams.joins."""

from __future__ import annotations

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Function, Node, Specs, const, make, signature
from dsrun.frameworks.tensorflow.plan.gate import CAPTURED_EPOCH, EPOCH
from dsrun.frameworks.tensorflow.runner import callbacks

_DATASET = tf.TensorSpec([], tf.variant)


def in_whole_batches(source: Node, number: int, size: int, is_endless: bool) -> Node:
    """A worker's share, which is now a multiple of `size` on all workers but one."""
    specs, sizes = source.specs, (const(size), const(size), const(1), const(False, tf.bool))
    windows = make("WindowDataset", source, *sizes, **signature([_DATASET] * len(specs)))

    def unless_short(*arguments: Node) -> Node:
        *columns, epoch = arguments
        window = make("ZipDataset", *columns, N=len(columns), **signature(specs))
        return _unless_short(window, const(size), epoch, number)

    whole = stages.flat_mapped(windows, specs, unless_short, CAPTURED_EPOCH)
    return _concatenated(whole, _adopted(specs, number, size, is_endless))


def in_whole_windows(buckets: Node, number: int, is_endless: bool) -> Node:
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
        kept = _unless_short(window, size, captured[-1], number)
        return [call("reduce", [tf.int64, tf.variant, *reducing], tf.variant, key, kept, *own)]

    end, passed = 1 + len(keyed) + len(reducing), [*reducing, *sizing, tf.string]
    inputs = (*buckets.inputs, EPOCH, *buckets.inputs[end:])
    whole = Node(buckets.op, inputs, attrs, name=buckets.name).with_attrs(
        reduce_func=Function([tf.int64, tf.variant, *passed], [tf.variant], reduce),
        Treduce_func_other_arguments=passed,
    )
    return _concatenated(whole, buckets.on(_adopted(specs, number, 0, is_endless)))


def _concatenated(first: Node, second: Node) -> Node:
    return make("ConcatenateDataset", first, second, **signature(first.specs))


def _unless_short(window: Node, size: Node, epoch: Node, number: int) -> Node:
    """All of a window that is full. A short one is put aside, and gives nothing."""
    specs = window.specs

    def put_aside(*arguments: Node) -> list[Node]:
        parts = [tensors.serialized(part, spec.dtype) for part, spec in zip(arguments, specs)]
        given = [(const(number), tf.int64), *((n, tf.string) for n in [arguments[-1], *parts])]
        return [stages.callback(callbacks.PUT_ASIDE, given, [tf.bool])]

    def if_so(comparison: str) -> Node:
        holds = make(comparison, make("DatasetCardinality", window), size, T=tf.int64)
        count = make("Mul", make("Cast", holds, SrcT=tf.bool, DstT=tf.int64), size, T=tf.int64)
        return make("TakeDataset", window, count, **signature(specs))

    short = stages.filtered(if_so("Less"), put_aside, [(epoch, tf.string)])
    return _concatenated(if_so("GreaterEqual"), short)


def _adopted(specs: Specs, number: int, unit: int, is_endless: bool) -> Node:
    """What this worker gets from the pool, in return for what it has put aside."""
    rows = [stages.TEXT] * len(specs)

    def exchange(_: Node, epoch: Node) -> Node:
        given = [(const([number, unit, int(is_endless), len(specs)]), tf.int64), (epoch, tf.string)]
        columns = stages.callback(callbacks.EXCHANGE, given, [tf.string] * len(specs))
        return stages.sliced([columns[index] for index in range(len(specs))], rows)

    def parse(*parts: Node) -> list[Node]:
        return [tensors.parsed(part, spec.dtype) for part, spec in zip(parts, specs)]

    serialized = stages.flat_mapped(stages.counting(1), rows, exchange, CAPTURED_EPOCH)
    return stages.mapped(serialized, specs, parse)
