"""The stages through which a worker keeps its share of a cache(). See runner.element_cache."""

from __future__ import annotations

import functools

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, const, make, signature, types_of
from dsrun.frameworks.tensorflow.graph.transfer import are_stackable, element_bytes
from dsrun.frameworks.tensorflow.plan.gate import CAPTURED_EPOCH
from dsrun.frameworks.tensorflow.runner import callbacks

_STACKED_BYTES = 8192  # Up to here a copy is cheaper than a function call.
_MOST_STACKED, _MOST_HELD = 512, 32
_HELD = tf.TensorSpec([], tf.variant)
_HOLDER_BYTES = 256  # For each tensor.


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
