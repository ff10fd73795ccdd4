"""Rewrites that reach an element by its position, without computing the elements before it.

`Aligner` separates a pipeline into a *head*, and maps that turn each head element into one element.
A map commutes with whatever picks, pairs or reorders elements by position. So `map(f).take(5)` is
`take(5)` and then `map(f)`, and workers can all run the cheap head and divide only the maps.

`seek` starts a dataset at any position, without reading up to there where its operations allow it.
`skip_taken` uses that to resume an epoch.

A *lookup* is a map that fetches a row of in-memory data by its number. A *pass* is one reading of a
repeat's input. A shuffle takes a new *draw* of seeds for each pass (see common.seeds). A *gate* is
the filter after a head that lets only one worker's share of the positions through.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    Function,
    Node,
    Specs,
    const,
    make,
    signature,
    types_of,
    walk,
)
from dsrun.frameworks.tensorflow.graph.stages import computed, skipping
from dsrun.frameworks.tensorflow.plan.common import seeds
from dsrun.frameworks.tensorflow.plan.common.estimates import Costs, count
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Kind,
    argument,
    drops_remainder,
    first_tuning_input,
    is_a,
    is_dataset,
    kind_of,
    sources_of,
)

# The least length of a *stretch*. An endless shuffle that must be seekable is cut into stretches,
# each of which is shuffled by itself.
_STRETCH = 1 << 20
# The kinds of operation whose number of elements follows from the graph alone.
_COUNTED = (Kind.SOURCE, Kind.POSITIONAL, Kind.SHUFFLE, Kind.REPEAT, Kind.BATCH, Kind.ZIP,
            Kind.CONCATENATE, Kind.HINT)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Aligned:
    """A pipeline as a head that all workers run, and the maps that follow it."""

    head: Node
    maps: tuple[Node, ...] = ()  # Their first inputs are replaced when they are applied.
    only_lookups: bool = True  # The maps only fetch rows by number, so they work on batches too.
    # A batch has been moved into the head, and one map takes each group of head elements through
    # the user's maps and batches the results. That is slower than separate steps, unless it
    # `is_quick`.
    regrouped: bool = False
    # That map runs the user's maps in its own thread, which for small rows is the fastest way.
    is_quick: bool = False

    def applied_to(self, source: Node) -> Node:
        """The maps, applied to `source` in the place of the head."""
        for step in self.maps:
            source = step.on(source)
        return source


class Aligner:
    """Moves maps past the operations that they commute with, and remembers each result."""

    def __init__(self, optimize: bool, costs: Costs | None = None) -> None:
        """`optimize` turns on the rewrites that only add speed, such as lookups.

        `costs` tells whether a batch and the maps before it should run in one thread.
        """
        self._optimize, self._costs = optimize, costs if optimize else None
        self._known: dict[tuple[Node, bool], Aligned] = {}

    def align(self, node: Node, lossy: bool) -> Aligned:
        """Separates the dataset into its head and its maps.

        `lossy` says that errors are ignored further on. A map may then drop elements, and can't be
        moved.
        """
        if (node, lossy) not in self._known:
            self._known[node, lossy] = self._align(node, lossy)
        return self._known[node, lossy]

    def _align(self, node: Node, lossy: bool) -> Aligned:
        """Applies the rule for the node's kind. A node without a rule is all head."""
        kind = kind_of(node.op)
        if is_a(node, "TensorSlice") and self._optimize:
            return by_row_number(node)
        if kind is Kind.MAP and is_one_to_one(node) and not lossy:
            below = self.align(node.inputs[0], lossy)
            return dataclasses.replace(below, maps=(*below.maps, node), only_lookups=False)
        # A prefetch is dropped, since in a head it would only fill a buffer on every worker. It
        # stays where errors are ignored: without it TensorFlow may fuse the map before it with the
        # batch after it, and an error would then cost other elements than it does locally.
        if is_a(node, "Prefetch") and not lossy:
            return self.align(node.inputs[0], lossy)
        if kind in (Kind.POSITIONAL, Kind.SHUFFLE, Kind.REPEAT, Kind.HINT):
            below = self.align(node.inputs[0], lossy)
            return dataclasses.replace(below, head=node.on(below.head, below.head.specs))
        if kind is Kind.BATCH:
            return self._align_batch(node, self.align(node.inputs[0], lossy))
        if kind is Kind.ZIP:
            return zipped(node, [self.align(source, lossy) for source in sources_of(node)])
        return Aligned(node)

    def _align_batch(self, batch: Node, below: Aligned) -> Aligned:
        """Moves the maps past a batch, and into its thread where that is faster.

        `below` is the batch's input. The maps are left as they are if they already build batches,
        or if they are lookups before a plain batch, which fetch all of its rows at once.
        """
        if below.regrouped or (below.only_lookups and is_a(batch, "Batch")):
            return batched(batch, below)
        if not (self._costs and self._costs.is_quick(batch, below.maps)):
            return batched(batch, below)
        inline = dataclasses.replace(below, maps=tuple(map(_inline, below.maps)))
        return dataclasses.replace(batched(batch, inline), is_quick=True)


def _inline(step: Node) -> Node:
    """The map as a sequential one, which runs in the thread that reads it."""
    inputs = step.inputs[: first_tuning_input(step)]
    keys = "f", "Targuments", "output_types", "output_shapes", "preserve_cardinality"
    attrs = {key: step.attrs[key] for key in keys}
    inline = dataclasses.replace(step, op="MapDataset", inputs=inputs, attrs=attrs)
    return inline.with_attrs(use_inter_op_parallelism=False)


def is_one_to_one(step: Node) -> bool:
    """Whether a map surely gives one element for each input.

    A map without preserve_cardinality ends the dataset when its function raises OutOfRangeError.
    """
    return step.attrs["preserve_cardinality"].b


def by_row_number(slices: Node) -> Aligned:
    """from_tensor_slices as a range of row numbers, and a map that looks each row up.

    So only the worker that owns a row touches its data.
    """
    head = dataclasses.replace(stages.counting(int(count(slices) or 0)), name=slices.name)
    lookup = stages.mapped(
        head,
        slices.specs,
        lambda row, *columns: [
            stages.row_of(column, dtype, row)
            for column, dtype in zip(columns, types_of(slices.specs))
        ],
        list(zip(slices.inputs, types_of(slices.specs))),
    )
    return Aligned(head, (lookup,))


def as_constant(single: Node) -> Aligned:
    """from_tensors as range(1) and a map that returns the value.

    The value is then part of the workers' graph, and is not sent again each time that it is
    repeated.
    """
    head = dataclasses.replace(stages.counting(1), name=single.name)
    captured = list(zip(single.inputs, types_of(single.specs)))
    value = stages.mapped(head, single.specs, lambda _, *parts: parts, captured)
    return Aligned(head, (value,), only_lookups=False)


def batched(batch: Node, below: Aligned) -> Aligned:
    """Moves maps past a batch: the head is batched, and the maps then work on whole groups.

    Lookups do that as they are. Other maps become one map, which takes a group through all of them
    and batches it. If the head's elements can't be stacked, the maps stay in the head.
    """
    if not below.maps:
        return Aligned(batch.on(below.head))
    if not all(spec.shape.is_fully_defined() for spec in below.head.specs):
        return Aligned(batch)
    size, drop = argument(batch, 1), drops_remainder(batch)

    def declared(rows: Node) -> dict[str, Any]:
        return signature(stages.stacked(rows.specs, size if drop else None))

    inputs = below.head, const(size), const(drop, tf.bool)
    groups = make("BatchDatasetV2", *inputs, **declared(below.head))
    if below.only_lookups and is_a(batch, "Batch", "ParallelBatch"):
        maps = (step.with_attrs(**declared(step)) for step in below.maps)
        return Aligned(dataclasses.replace(groups, name=batch.name), tuple(maps))
    step = _batch_of_group(groups, below.head.specs, [*below.maps, batch])
    return Aligned(groups, (step,), only_lookups=False, regrouped=True)


def _batch_of_group(groups: Node, specs: Specs, steps: list[Node]) -> Node:
    """A parallel map that takes each batch of head elements in `groups` through `steps`.

    Its function slices the group into a small dataset of elements with these `specs`, and applies
    the steps to that. The last step batches, so the dataset has one element, which is the result.
    """
    outer = [(node, stages.type_of(node)) for step in steps for node in step.inputs[1:]]
    result = steps[-1].specs

    def body(*arguments: Node) -> list[Node]:
        passed = iter(arguments[len(specs) :])
        dataset = stages.sliced(arguments[: len(specs)], specs)
        for step in steps:
            inputs = (dataset, *(next(passed) for _ in step.inputs[1:]))
            dataset = dataclasses.replace(step, inputs=inputs, name="")
        # The shapes are left unknown, since sparse_batch declares a wrong one.
        unchecked = [tf.TensorSpec(None, spec.dtype) for spec in result]
        batch = make("DatasetToSingleElement", dataset, **signature(unchecked))
        return batch.outputs(len(result))

    step = stages.with_function("ParallelMapDatasetV2", "f", groups, types_of(result), body, outer)
    step = dataclasses.replace(step, inputs=(*step.inputs, const(tf.data.AUTOTUNE)))
    return step.with_attrs(deterministic="true", preserve_cardinality=True, **signature(result))


def zipped(node: Node, branches: list[Aligned]) -> Aligned:
    """Moves maps past a zip: the heads are zipped, and each map works on its own components."""
    head = dataclasses.replace(stages.zipped(*(b.head for b in branches)), name=node.name)
    parts = [list(branch.head.specs) for branch in branches]
    maps = []
    for index, branch in enumerate(branches):
        for step in branch.maps:
            before = [spec for part in parts[:index] for spec in part]
            after = [spec for part in parts[index + 1 :] for spec in part]
            maps.append(_widened(step, before, parts[index], after))
            parts[index] = step.specs
    only_lookups = all(branch.only_lookups for branch in branches)
    return Aligned(head, tuple(maps), only_lookups, any(b.regrouped for b in branches))


def _widened(step: Node, before: Specs, own: Specs, after: Specs) -> Node:
    """A map that applies `step` to one branch of a zip, and passes the other branches through.

    `own` are that branch's components, and `before` and `after` are those on either side of them.
    """
    captured = [tf.as_dtype(dtype) for dtype in step.attrs["Targuments"].list.type]
    first, stop, width = len(before), len(before) + len(own), len([*before, *own, *after])
    specs = [*before, *step.specs, *after]

    def body(*arguments: Node) -> list[Node]:
        call = make(
            "StatefulPartitionedCall",
            *arguments[first:stop],
            *arguments[width:],
            f=step.attrs["f"],
            Tin=types_of(own) + captured,
            Tout=types_of(step.specs),
        )
        return [*arguments[:first], *call.outputs(len(step.specs)), *arguments[stop:width]]

    function = Function(types_of([*before, *own, *after]) + captured, types_of(specs), body)
    return step.with_attrs(f=function, use_inter_op_parallelism=True, **signature(specs))


def seek(node: Node, start: Node, *, in_stretches: bool = False) -> Node:
    """The dataset from position `start` on, where `start` is a node whose value may be set later.

    The position is passed back towards the source as far as the operations allow, and a plain skip
    is used from there. So `range(100).batch(10)` from position 3 on is `range(30, 100).batch(10)`.

    What a shuffle's buffer holds at some position can only be found by reading up to there. With
    `in_stretches`, the shuffle in `repeat().shuffle(n)` empties its buffer at the end of each
    stretch. That changes its order from the first such end on, but at most one stretch has to be
    read.
    """

    def below(source: Node, position: Node) -> Node:
        """Seeks in one of the node's inputs. Stretches are not used before a take or a zip."""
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
    if is_a(node, "Repeat") and _has_equal_passes(node):
        return _seek_repeat(node, start)
    if not _has_size(node) or (size := argument(node, 1)) < 0:
        return skipping(node, start)
    if in_stretches and size > 0:
        if is_a(node, "Batch") and (quick := _seek_row_batches(node, start)):
            return quick
        if is_a(node, "Shuffle") and _is_endless_and_seekable(node.inputs[0]):
            return _seek_in_stretches(node, start, _stretch_length(node))
    if kind is Kind.BATCH or is_a(node, "Shard"):
        return node.on(below(node.inputs[0], computed("Mul", start, size)))
    if is_a(node, "Skip"):
        return below(node.inputs[0], computed("AddV2", start, size))
    if is_a(node, "Take"):
        passed = computed("Minimum", start, size)
        rest = computed("Sub", size, passed)
        return node.with_inputs({0: below(node.inputs[0], passed), 1: rest})
    return skipping(node, start)


def _has_size(node: Node) -> bool:
    """Whether the node's second input is a constant count, such as a batch size."""
    kinds = Kind.BATCH, Kind.POSITIONAL, Kind.SHUFFLE
    return kind_of(node.op) in kinds and node.inputs[1].op == "Const"


def _has_equal_passes(repeat: Node) -> bool:
    """Whether each pass of a repeat has one known length, and starts each of its shuffles once.

    A position then tells the number of its pass, and that number tells the seeds of the shuffles.
    """
    source = repeat.inputs[0]
    is_counted = all(
        kind_of(node.op) in _COUNTED or (kind_of(node.op) is Kind.MAP and is_one_to_one(node))
        for node in filter(is_dataset, walk(source))
    )
    is_finite = is_counted and 0 < (count(source) or 0) < math.inf
    return is_finite and argument(repeat, 1) != 0 and not seeds.redraws(source)


def _is_endless_and_seekable(node: Node) -> bool:
    """Whether it is an endless repeat of equal passes, maybe batched, sharded or skipped."""
    while kind_of(node.op) is Kind.BATCH or is_a(node, "Shard", "Skip"):
        node = node.inputs[0]
    return is_a(node, "Repeat") and argument(node, 1) < 0 and _has_equal_passes(node)


def _seek_repeat(node: Node, start: Node) -> Node:
    """A repeat from position `start` on: the rest of that position's pass, and the later passes."""
    source, times = node.inputs[0], argument(node, 1)
    length, stop = int(count(source) or 0), stages.ENDLESS if times < 0 else times
    first = computed("Minimum", computed("FloorDiv", start, length), stop - 1)

    def rest_of(dataset: Node, number: Node) -> Node:
        return seek(dataset, _offset_in(start, number, length))

    if any(map(seeds.changes_each_time, walk(source))):
        passes = stages.counting(stop, first)
        return stages.for_each(passes, lambda n: rest_of(seeds.in_pass(source, n), n))
    # All passes are alike, so the later ones stay a repeat, which starts a pass many times faster
    # than the flat_map above does.
    later = node if times < 0 else node.with_inputs({1: computed("Sub", stop - 1, first)})
    return make("ConcatenateDataset", rest_of(source, first), later, **signature(node.specs))


def _stretch_length(shuffle: Node) -> int:
    """The elements in one stretch: at least 64 buffers' worth, so the buffer seldom runs empty."""
    return max(_STRETCH, 64 * argument(shuffle, 1))


def _seek_row_batches(batch: Node, start: Node) -> Node | None:
    """Seeks in `range(n).repeat().batch(size)`, with or without a shuffle before the batch.

    It returns None for any other pipeline. The general way would add stages that cost time for each
    row. Here one range counts on through all passes, and each whole batch is taken modulo n.
    """
    shuffle = batch.inputs[0] if is_a(batch.inputs[0], "Shuffle") else None
    repeat, size = (shuffle or batch).inputs[0], argument(batch, 1)
    if not (
        is_a(repeat, "Repeat")
        and _is_endless_and_seekable(repeat)
        and is_a(repeat.inputs[0], "Range")
    ):
        return None
    rows = repeat.inputs[0]
    if rows.specs != [stages.INDEX] or (argument(rows, 0), argument(rows, 2)) != (0, 1):
        return None
    if shuffle is None:
        batches = batch.on(stages.counting(stages.ENDLESS, computed("Mul", start, size)))
    elif _has_size(shuffle) and argument(shuffle, 1) > 0:
        length = -(-_stretch_length(shuffle) // size)  # In batches, rounded up.

        def stretch(number: Node) -> Node:
            first = computed("Mul", number, length * size)
            source = rows.with_inputs({0: first, 1: computed("AddV2", first, length * size)})
            mixed = seeds.drawn(shuffle.on(source), computed("Sub", number, 1))
            return batch.on(mixed)

        batches = _chained_from(start, length, stretch)
    else:
        return None
    row_count = argument(rows, 1)
    return stages.mapped(batches, batch.specs, lambda n: [computed("FloorMod", n, row_count)])


def _seek_in_stretches(shuffle: Node, start: Node, length: int) -> Node:
    """An endless shuffle from `start` on, as one shuffle for each stretch of `length` elements.

    Stretch k takes draw k - 1. Draw -1 is the shuffle's own seeds, so stretch 0 begins as the uncut
    shuffle does.
    """

    def stretch(number: Node) -> Node:
        source = seek(shuffle.inputs[0], computed("Mul", number, length))
        source = make("TakeDataset", source, const(length), **signature(shuffle.specs))
        return seeds.drawn(shuffle.on(source), computed("Sub", number, 1))

    return _chained_from(start, length, stretch)


def _chained_from(start: Node, length: int, stretch: Callable[[Node], Node]) -> Node:
    """The datasets stretch(0), stretch(1) and so on, concatenated, from position `start` on.

    Each of them has `length` elements.
    """
    numbers = stages.counting(stages.ENDLESS, computed("FloorDiv", start, length))
    return stages.for_each(numbers, lambda n: skipping(stretch(n), _offset_in(start, n, length)))


def _offset_in(start: Node, number: Node, length: int) -> Node:
    """How far `start` lies into the pass or stretch of this number. For later ones that is 0."""
    return computed("Maximum", computed("Sub", start, computed("Mul", number, length)), 0)


def skip_taken(dataset: Node, taken: Sequence[Sequence[int]]) -> Node:
    """The dataset without the elements that were consumed before a position was saved.

    The trainer processes (*ranks*) that share a dataset take its elements in turn, and may have got
    unequally far. `taken` has a list for each earlier run, with the number of elements that each
    rank took of what was left by then. With [[2, 1]], rank 0 took the elements 0 and 2 and rank 1
    took element 1, so the result starts at element 3.
    """
    start = 0
    for counts in taken:
        # Rounds that all ranks finished are skipped by seeking. In the later ones, `left` has a
        # flag for each element, which is true if its rank did not get that far.
        start += min(counts) * len(counts)
        if left := [row >= count for row in range(min(counts), max(counts)) for count in counts]:
            dataset, start = _without_flagged_off(seek(dataset, const(start)), left), 0
    return seek(dataset, const(start))


def _without_flagged_off(dataset: Node, flags: Sequence[bool]) -> Node:
    """Drops those of the dataset's first elements whose flag is false."""
    always = stages.endlessly(stages.single([const(True, tf.bool)], [stages.FLAG]))
    first = stages.sliced([const(flags, tf.bool)], [stages.FLAG])
    return stages.labelled_by(stages.concatenated(first, always), dataset)
