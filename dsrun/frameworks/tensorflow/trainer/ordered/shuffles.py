"""Gives an ordered stream's shuffles the seeds that they would have locally, pass after pass.

A shuffle draws new seeds whenever an iterator over it is made. When that happens depends on the
operations after it, and on how far the program reads. `starts_after_pass` counts how often.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dsrun.bounded import BoundedDict
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    AttrValue,
    Node,
    const,
    make,
    parse,
    rewrite,
    signature,
    walk,
)
from dsrun.frameworks.tensorflow.plan.common import estimates, seeds
from dsrun.frameworks.tensorflow.plan.common.operations import (
    Kind,
    argument,
    is_a,
    kind_of,
    sources_of,
)
from dsrun.frameworks.tensorflow.plan.common.plan import Plan

_NOTE_ITERATOR = "dsrun_note_iterator"
_MOST_UNREAD = 100

# The latest stream of each of the program's shuffles, which another one of it goes on from.
_latest: BoundedDict[tuple[bytes, int | None], tuple[Shuffles, int]] = BoundedDict(1000)
_counts: weakref.WeakValueDictionary[int, IteratorCount] = weakref.WeakValueDictionary()
_count_seeds = itertools.count(1)

UNKNOWN = -1
_MOST = 100_000  # To get to a draw, a generator has to make all those before it.


class PassSeeds(NamedTuple):
    """Values for a pass's graphs, by their nodes' names. Only the trainer's have the `starts`."""

    constants: dict[str, int]
    starts: dict[str, Node]
    holders: list[object]  # The generators among the `starts` live in these.


class Shuffles:
    """Counts each shuffle's draws. Where a count is unknown, the epoch's number stands for it."""

    def __init__(self, plan: Plan, rank: int | None) -> None:
        """Ranks that share a stream have a `rank`. They must agree, however far each has read."""
        self._root, self._is_shared = rewrite(plan.work, _without_data), rank is not None
        self._read: Callable[[], float] | None = None  # Of the pass that `counts` leaves out.
        self.counts = [0] * len(plan.seeds)
        found = {seeds.number_of(node): node for node in walk(plan.work)}
        self._repeated = {n for n, node in found.items() if seeds.changes_each_time(node)}
        segments = plan.skeleton.segments if plan.skeleton else []
        on_workers = {seeds.number_of(member) for segment in segments for member in segment.members}
        for number, generator in enumerate(plan.generators):
            if earlier := _latest.get((generator, rank)):
                self.counts[number] = earlier[0].at_next_pass()[earlier[1]]
            is_out_of_reach = number in self._repeated and number in on_workers
            if plan.has_tail or is_out_of_reach or plan.generators.count(generator) > 1:
                self.counts[number] = UNKNOWN
            elif generator:
                _latest[generator, rank] = self, number

    def resume(self, saved: Sequence[int], epoch: int) -> None:
        """`saved` is an epoch's number, and then the counts at its start. Release 2 saved none."""
        first, *self.counts = saved or [epoch, *[UNKNOWN] * len(self.counts)]
        for _ in range(first, epoch):
            self.counts = starts_after_pass(self._root, self.counts, math.inf)

    def at_next_pass(self) -> list[int]:
        if not self._read:
            return self.counts
        return starts_after_pass(
            self._root, self.counts, math.inf if self._is_shared else self._read()
        )

    def begin_pass(self, unread: int, read: Callable[[], float]) -> None:
        """`unread` iterators were made since the last one. `read` tells how far this one gets."""
        self.counts, self._read = self.at_next_pass(), read
        for _ in range(0 if self._is_shared else unread):
            self.counts = starts_after_pass(self._root, self.counts, 0)

    def for_pass(
        self, epoch: int, counts: Sequence[int], run_seeds: Sequence[Sequence[int]]
    ) -> PassSeeds:
        values, own, held = dict[str, int](), dict[str, Node](), list[object]()
        for number, (count, fields) in enumerate(zip(counts, run_seeds)):
            given, is_repeated = seeds.Seeds(*fields), number in self._repeated
            pair = given.at(epoch if count == UNKNOWN else 0 if is_repeated else count)
            values |= dict(zip(seeds.node_names(number), pair))
            if is_repeated and count > 0:
                holder, generator = _generator_after(pair, count)
                own |= dict(zip(seeds.start_names(number), (generator, const(count))))
                held.append(holder)
        return PassSeeds(values, own, held)


def _without_data(node: Node) -> Node:
    """Counting needs only arrays' shapes. Any part of a parsed graph would keep all of it alive."""
    attrs = node.attrs
    if node.op == "Const" and (shape := attrs["value"].tensor.tensor_shape).dim:
        attrs = {"value": AttrValue(tensor={"tensor_shape": shape})}
    copies = {key: AttrValue.FromString(value.SerializeToString()) for key, value in attrs.items()}
    return dataclasses.replace(node, attrs=copies)


def _generator_after(pair: tuple[int, int], count: int) -> tuple[object, Node]:
    """A seed generator that has made so many draws, and the dataset that it lives in."""
    with private.eager_mode(), tf.device(private.local_cpu()):
        declared, generator = signature([stages.INDEX]), tf.raw_ops.DummySeedGenerator()
        shuffle = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=tf.data.experimental.to_variant(tf.data.Dataset.range(1)),
            buffer_size=1,
            seed=pair[0],
            seed2=pair[1],
            seed_generator=generator,
            **declared,
        )
        iterator = tf.raw_ops.AnonymousIteratorV3(**declared)
        for _ in range(count):
            tf.raw_ops.MakeIterator(dataset=shuffle, iterator=iterator)
        graph = tf.raw_ops.DatasetToGraphV2(input_dataset=shuffle).numpy()
    return shuffle, parse(graph)[0].inputs[-1]


class IteratorCount:
    """Counts the iterators of one dataset that were never read, and so never reached Python.

    Making an iterator runs no function. But it draws from a seed generator, and the next one that
    is read tells by its own draw how many came before it.
    """

    def __init__(self) -> None:
        self.seed, self._made, self._unread = next(_count_seeds), 0, 0
        _counts[self.seed] = self

    @staticmethod
    def once(seed: Node) -> Node:
        """A dataset of one element, whose iterators the count with this seed counts."""
        declared = signature([stages.INDEX])
        drawn = make("RandomDatasetV2", seed, seed, make("DummySeedGenerator"), **declared)
        first = stages.first(drawn.with_attrs(rerandomize_each_iteration=True))

        def note(value: Node, seed: Node) -> list[Node]:
            given = [(seed, tf.int64), (value, tf.int64)]
            return [stages.callback(_NOTE_ITERATOR, given, [tf.int64])]

        return stages.mapped(first, [stages.INDEX], note, [(seed, tf.int64)])

    def take_unread(self) -> int:
        """How many iterators were made and never read, before the one that is being opened."""
        unread, self._unread = self._unread, 0
        return unread

    @staticmethod
    def note(seed: np.ndarray, value: np.ndarray) -> np.ndarray:
        if self := _counts.get(int(seed)):
            generator = seeds.Seeds(self.seed, self.seed, self._made, 1)
            for unread in range(_MOST_UNREAD):
                if seeds.Seeds(*generator.at(unread), 0, 0).at(0)[0] == value:
                    self._made, self._unread = self._made + unread + 1, unread
                    break
        return value


private.register_callback(_NOTE_ITERATOR, IteratorCount.note)


def starts_after_pass(root: Node, before: Sequence[int], read: float) -> list[int]:
    """Each shuffle's count of draws, once a further iterator has given `read` elements.

    Infinity stands for a pass that was read to its end. `root` is from `seeds.make_settable`.
    """
    totals = [math.nan if draws == UNKNOWN else float(draws) for draws in before]
    waiting = [(root, read + bool(read), 1.0)]  # TensorFlow reads ahead by itself.
    while waiting:
        node, asked, times = waiting.pop()
        if (number := seeds.number_of(node)) is not None:
            totals[number] += times
        waiting += [
            (source, more, times * often)
            for source, more, often in _iterators(node, asked)
            if often and any(map(seeds.is_seeded_op, walk(source)))
        ]
    return [int(total) if total <= _MOST else UNKNOWN for total in totals]


def _iterators(node: Node, asked: float) -> list[tuple[Node, float, float]]:
    """Those that a node makes of its inputs, each with how far it is read and how many there are.

    NaN stands for a number that only running the pipeline would tell.
    """
    kind, sources = kind_of(node.op), sources_of(node)
    some = asked if asked in (0, math.inf) else math.nan
    if kind is Kind.ZIP:
        lengths = [_length(source) for source in sources]
        shortest = math.nan if any(map(math.isnan, lengths)) else min(lengths) + 1
        return [(source, _least(asked, shortest), 1) for source in sources]
    if kind is Kind.CHOOSE:
        stops = node.attrs["stop_on_empty_dataset"].b
        return [(source, asked and (math.nan if stops else some), 1) for source in sources]
    if kind is Kind.CONCATENATE:
        rest = asked if asked == math.inf else asked and asked - _length(sources[0])
        return [(sources[0], asked, 1), (sources[1], rest, not rest <= 0)]
    if kind is Kind.SOURCE:
        return [(source, math.nan, math.nan) for source in sources]
    source, *captured = sources
    if kind is Kind.REPEAT:
        return _passes(source, argument(node, 1), asked)
    if is_a(node, "Take"):
        size = argument(node, 1)
        return [(source, asked if size < 0 else _least(asked, size), size != 0)]
    if kind is Kind.SHUFFLE:
        return [(source, asked + _size(node), asked != 0)]
    if is_a(node, "Skip"):
        some = asked and asked + _size(node)
    elif kind is Kind.BATCH or is_a(node, "Shard"):
        some = asked * argument(node, 1)
    elif kind in (Kind.MAP, Kind.HINT, Kind.CACHE):
        some = asked
    elif is_a(node, "TakeWhile"):
        some = asked and math.nan
    return [(source, some, 1), *((other, math.nan, math.nan) for other in captured)]


def _passes(source: Node, times: int, asked: float) -> list[tuple[Node, float, float]]:
    """TensorFlow removes repeat(1). Others start a spare pass, unless fused with a shuffle."""
    if times in (0, 1) or asked == 0:
        return [(source, asked, times != 0)]
    length, is_fused = _length(source), is_a(source, "Shuffle")
    if times > 0 and (asked == math.inf or asked > times * length):
        return [(source, math.inf, times), (source, 0, not is_fused)]
    if length == math.inf:
        return [(source, asked, 1)]
    whole = (asked - 1) // length if length else math.nan
    return [(source, math.inf, whole), (source, asked - whole * length, 1)]


def _length(node: Node) -> float:
    return math.nan if (length := estimates.count(node)) is None else length


def _size(node: Node) -> float:
    return size if (size := argument(node, 1)) >= 0 else _length(node.inputs[0])


def _least(asked: float, limit: float) -> float:
    return asked and (math.nan if math.isnan(asked + limit) else min(asked, limit))
