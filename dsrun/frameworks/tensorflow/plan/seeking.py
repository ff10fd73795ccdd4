"""Starts a dataset at any position, without reading up to there where its operations allow that."""

from __future__ import annotations

import math

from dsrun.frameworks.tensorflow.graph import closures, stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, make, signature, walk
from dsrun.frameworks.tensorflow.graph.stages import computed
from dsrun.frameworks.tensorflow.plan import seeds
from dsrun.frameworks.tensorflow.plan.align import is_one_to_one
from dsrun.frameworks.tensorflow.plan.counts import count
from dsrun.frameworks.tensorflow.plan.operations import Kind, argument, is_a, is_dataset, kind_of

# An endless shuffle empties its buffer after so many elements, and at least 64 buffers' worth.
_STRETCH = 1 << 20
_COUNTED = (Kind.SOURCE, Kind.POSITIONAL, Kind.SHUFFLE, Kind.REPEAT, Kind.BATCH, Kind.ZIP,
            Kind.CONCATENATE, Kind.HINT)  # fmt: skip


def seek(node: Node, start: Node, *, in_stretches: bool = False) -> Node:
    """The dataset from position `start` on.

    Nothing tells what a shuffle's buffer holds at some position. With `in_stretches` an endless one
    starts afresh now and then, which changes its order from there on, and bounds what must be read.
    """

    def below(source: Node, position: Node) -> Node:
        return seek(source, position, in_stretches=in_stretches and not is_a(node, "Take", "Zip"))

    kind = kind_of(node.op)
    if is_a(node, "Range"):
        steps = computed("Minimum", start, int(count(node) or 0))
        first = computed("AddV2", node.inputs[0], computed("Mul", steps, node.inputs[2]))
        return node.with_inputs({0: first})
    if (kind is Kind.MAP and is_one_to_one(node)) or is_a(node, "Prefetch"):
        return node.on(below(node.inputs[0], start))
    if kind is Kind.ZIP:
        return node.with_inputs({i: below(source, start) for i, source in enumerate(node.inputs)})
    size = argument(node, 1) if _has_size(node) else -1
    if in_stretches and size > 0 and is_a(node, "Batch") and (quick := _row_numbers(node, start)):
        return quick
    if size >= 0 and (kind is Kind.BATCH or is_a(node, "Shard")):
        return node.on(below(node.inputs[0], computed("Mul", start, size)))
    if size >= 0 and is_a(node, "Skip"):
        return below(node.inputs[0], computed("AddV2", start, size))
    if size >= 0 and is_a(node, "Take"):
        passed = computed("Minimum", start, size)
        rest = computed("Sub", size, passed)
        return node.with_inputs({0: below(node.inputs[0], passed), 1: rest})
    if is_a(node, "Repeat") and _has_like_passes(node):
        return _repeat(node, start)
    if in_stretches and size > 0 and is_a(node, "Shuffle") and _is_endless(node.inputs[0]):
        return _stretches(node, start, _stretch_of(node))
    return stages.skipping(node, start)


def _has_size(node: Node) -> bool:
    kinds = Kind.BATCH, Kind.POSITIONAL, Kind.SHUFFLE
    return kind_of(node.op) in kinds and node.inputs[1].op == "Const"


def _has_like_passes(repeat: Node) -> bool:
    """Whether each has one known length, and draws the seeds of each of its shuffles once."""
    source = repeat.inputs[0]
    is_counted = all(
        kind_of(node.op) in _COUNTED or (kind_of(node.op) is Kind.MAP and is_one_to_one(node))
        for node in filter(is_dataset, walk(source))
    )
    is_finite = is_counted and 0 < (count(source) or 0) < math.inf
    return is_finite and argument(repeat, 1) != 0 and not seeds.redraws(source)


def _is_endless(node: Node) -> bool:
    """And can seek."""
    while kind_of(node.op) is Kind.BATCH or is_a(node, "Shard", "Skip"):
        node = node.inputs[0]
    return is_a(node, "Repeat") and argument(node, 1) < 0 and _has_like_passes(node)


def _repeat(node: Node, start: Node) -> Node:
    source, times = node.inputs[0], argument(node, 1)
    length, stop = int(count(source) or 0), stages.ENDLESS if times < 0 else times
    first = computed("Minimum", computed("FloorDiv", start, length), stop - 1)

    def rest_of(dataset: Node, number: Node) -> Node:
        return seek(dataset, _within(start, number, length))

    if any(map(seeds.changes_each_time, walk(source))):
        passes = stages.counting(stop, first)
        return closures.for_each(passes, lambda n: rest_of(seeds.in_pass(source, n), n))
    # A repeat starts a pass many times faster than a flat_map does.
    later = node if times < 0 else node.with_inputs({1: computed("Sub", stop - 1, first)})
    return make("ConcatenateDataset", rest_of(source, first), later, **signature(node.specs))


def _stretch_of(shuffle: Node) -> int:
    return max(_STRETCH, 64 * argument(shuffle, 1))


def _row_numbers(batch: Node, start: Node) -> Node | None:
    """Batches of endlessly repeated row numbers, where seeking adds no stage for each row.

    The rows are counted on through all passes, and each batch is brought back into range.
    """
    shuffle = batch.inputs[0] if is_a(batch.inputs[0], "Shuffle") else None
    repeat, size = (shuffle or batch).inputs[0], argument(batch, 1)
    if not (is_a(repeat, "Repeat") and _is_endless(repeat) and is_a(repeat.inputs[0], "Range")):
        return None
    rows = repeat.inputs[0]
    if rows.specs != [stages.INDEX] or (argument(rows, 0), argument(rows, 2)) != (0, 1):
        return None
    if shuffle is None:
        batches = batch.on(stages.counting(stages.ENDLESS, computed("Mul", start, size)))
    elif _has_size(shuffle) and argument(shuffle, 1) > 0:
        length = -(-_stretch_of(shuffle) // size)

        def stretch(number: Node) -> Node:
            first = computed("Mul", number, length * size)
            source = rows.with_inputs({0: first, 1: computed("AddV2", first, length * size)})
            mixed = seeds.drawn(shuffle.on(source), computed("Sub", number, 1))
            return stages.skipping(batch.on(mixed), _within(start, number, length))

        numbers = stages.counting(stages.ENDLESS, computed("FloorDiv", start, length))
        batches = closures.for_each(numbers, stretch)
    else:
        return None
    return stages.mapped(
        batches, batch.specs, lambda n: [computed("FloorMod", n, argument(rows, 1))]
    )


def _stretches(shuffle: Node, start: Node, length: int) -> Node:
    def stretch(number: Node) -> Node:
        source = seek(shuffle.inputs[0], computed("Mul", number, length))
        source = make("TakeDataset", source, const(length), **signature(shuffle.specs))
        mixed = seeds.drawn(shuffle.on(source), computed("Sub", number, 1))
        return stages.skipping(mixed, _within(start, number, length))

    numbers = stages.counting(stages.ENDLESS, computed("FloorDiv", start, length))
    return closures.for_each(numbers, stretch)


def _within(start: Node, number: Node, length: int) -> Node:
    return computed("Maximum", computed("Sub", start, computed("Mul", number, length)), 0)
