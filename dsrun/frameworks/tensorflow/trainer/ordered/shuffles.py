"""Gives an ordered stream's shuffles the seeds that they would have locally, pass after pass.

An *ordered* stream gives a pipeline's elements in their local order. A shuffle *draws* new seeds
from its *generator* whenever an iterator over it is made. An ordered stream builds a new graph for
each *pass* (one iterator's reading of an epoch), so it has to know how many draws each shuffle
would have made by then.

That depends on the operations after the shuffle, and on how far the program has read. For example,
a whole pass over `shuffle(n).repeat(3)` makes three draws, and one that is left after a few
elements makes one. `starts_after_pass` works it out from the graph.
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
_MOST_UNREAD = 100  # IteratorCount looks for fewer than so many unread iterators in a row.

# By a shuffle's generator and the rank: the latest stream that has that shuffle, and its index
# there. If the program sends the shuffle again, the new stream goes on from that count.
_latest_streams: BoundedDict[tuple[bytes, int | None], tuple[Shuffles, int]] = BoundedDict(1000)
_counts_by_seed: weakref.WeakValueDictionary[int, IteratorCount] = weakref.WeakValueDictionary()
_count_seeds = itertools.count(1)

UNKNOWN = -1  # In place of a count of draws. Saved states hold it too.
# A larger count is taken as UNKNOWN, since a generator gets to a draw only by making all before it.
_MOST_DRAWS = 100_000


class PassSeeds(NamedTuple):
    """The values that one pass puts into its graphs, by the names of their nodes."""

    constants: dict[str, int]
    starts: dict[str, Node]  # Only for the trainer's graphs: where repeated shuffles go on.
    holders: list[object]  # The datasets that keep the generators among the `starts` alive.


class Shuffles:
    """Counts the draws of each of a stream's shuffles, and gives each pass its seeds.

    Where a count is UNKNOWN, the epoch's number stands in for it.
    """

    def __init__(self, plan: Plan, rank: int | None) -> None:
        """Begin where the latest stream of the same shuffles has stopped, or else at zero.

        Ranks that share a stream have a `rank`. They must agree, however far each has read.
        """
        self._root, self._is_shared = rewrite(plan.work, _without_data), rank is not None
        # Tells how far the current pass has been read. `counts` is as it was at that pass's start.
        self._read: Callable[[], float] | None = None
        self.counts = [0] * len(plan.seeds)
        found = {seeds.number_of(node): node for node in walk(plan.work)}
        # The shuffles that take a new draw for each iterator within a pass, as under a repeat.
        self._repeated = {n for n, node in found.items() if seeds.changes_each_time(node)}
        segments = plan.skeleton.segments if plan.skeleton else []
        on_workers = {seeds.number_of(member) for segment in segments for member in segment.members}
        for number, generator in enumerate(plan.generators):
            if earlier := _latest_streams.get((generator, rank)):
                self.counts[number] = earlier[0].at_next_pass()[earlier[1]]
            # The draws are not followed for a shuffle that repeats on the workers, for one that the
            # pipeline uses in several places, or where a cache ends the workers' part (a tail).
            is_out_of_reach = number in self._repeated and number in on_workers
            if plan.has_tail or is_out_of_reach or plan.generators.count(generator) > 1:
                self.counts[number] = UNKNOWN
            elif generator:
                _latest_streams[generator, rank] = self, number

    def resume(self, saved: Sequence[int], epoch: int) -> None:
        """Set the counts to those at the start of `epoch`, from what a state has saved.

        `saved` is an epoch's number, and then the counts at its start. The epochs from that one up
        to `epoch` count as read to their end. It is empty in a state of dsrun's release 2.
        """
        first, *self.counts = saved or [epoch, *[UNKNOWN] * len(self.counts)]
        for _ in range(first, epoch):
            self.counts = starts_after_pass(self._root, self.counts, math.inf)

    def at_next_pass(self) -> list[int]:
        """The counts at the start of the next pass, given how far the current one has been read.

        On a shared stream every pass counts as read to its end, so that the ranks agree.
        """
        if not self._read:
            return self.counts
        return starts_after_pass(
            self._root, self.counts, math.inf if self._is_shared else self._read()
        )

    def begin_pass(self, unread: int, read: Callable[[], float]) -> None:
        """Move the counts on to the start of a new pass.

        Since the last pass, the program has made `unread` iterators that it never read. `read`
        returns how many elements it has read of the new pass, or infinity at its end.
        """
        self.counts, self._read = self.at_next_pass(), read
        for _ in range(0 if self._is_shared else unread):
            self.counts = starts_after_pass(self._root, self.counts, 0)

    def for_pass(
        self, epoch: int, counts: Sequence[int], run_seeds: Sequence[Sequence[int]]
    ) -> PassSeeds:
        """The seeds of a pass at whose start the shuffles have made `counts` draws.

        `run_seeds` has the fields of each shuffle's `Seeds`, as the ranks have agreed on them.
        """
        result = PassSeeds({}, {}, [])
        for number, (count, fields) in enumerate(zip(counts, run_seeds)):
            given, is_repeated = seeds.Seeds(*fields), number in self._repeated
            # A repeated one draws within the pass too, so its generator is moved on instead.
            draw = 0 if is_repeated else count
            pair = given.at(epoch if count == UNKNOWN else draw)
            result.constants.update(zip(seeds.node_names(number), pair))
            if is_repeated and count > 0:
                holder, generator = _generator_after(pair, count)
                result.starts.update(zip(seeds.start_names(number), (generator, const(count))))
                result.holders.append(holder)
        return result


def _without_data(node: Node) -> Node:
    """A copy of the node that has only the shapes of its arrays, which is all that counting needs.

    It shares nothing with the original, since any part of a parsed graph keeps all of that alive.
    """
    attrs = node.attrs
    if node.op == "Const" and (shape := attrs["value"].tensor.tensor_shape).dim:
        attrs = {"value": AttrValue(tensor={"tensor_shape": shape})}
    copies = {key: AttrValue.FromString(value.SerializeToString()) for key, value in attrs.items()}
    return dataclasses.replace(node, attrs=copies)


def _generator_after(pair: tuple[int, int], count: int) -> tuple[object, Node]:
    """A seed generator with this pair of seeds that has made `count` draws.

    Returns a dataset that keeps the generator alive, and the node by which a graph can use it. A
    generator can be advanced only by making iterators, so this makes them over a dummy shuffle.
    """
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

    Making an iterator runs no function, but it does draw from a seed generator. So the dataset
    starts with `once`, a random number that is drawn anew for each iterator. When an iterator is
    read, its number goes to `note`, which works out which draw that was, and so how many were
    passed over.
    """

    def __init__(self) -> None:
        self.seed, self._made, self._unread = next(_count_seeds), 0, 0
        _counts_by_seed[self.seed] = self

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
        """The callback that gets an iterator's draw, and finds out how many were passed over."""
        if self := _counts_by_seed.get(int(seed)):
            generator = seeds.Seeds(self.seed, self.seed, self._made, 1)
            for unread in range(_MOST_UNREAD):
                # This is the first number that an iterator with that draw's seeds would give.
                if seeds.Seeds(*generator.at(unread), 0, 0).at(0)[0] == value:
                    self._made, self._unread = self._made + unread + 1, unread
                    break
        return value


private.register_callback(_NOTE_ITERATOR, IteratorCount.note)


class _Iterators(NamedTuple):
    """Iterators over one dataset. NaN is a number that only running the pipeline would tell."""

    dataset: Node
    asked: float  # How many elements each is asked for. Infinity is to the end.
    how_many: float = 1


def starts_after_pass(root: Node, before: Sequence[int], read: float) -> list[int]:
    """Each shuffle's count of draws, once a further iterator has given `read` elements.

    `before` has the counts until then. Infinity stands for a pass that was read to its end. `root`
    is from `seeds.make_settable`. This walks from the pipeline's end to its sources, and works out
    at each operation which iterators that makes over its inputs.
    """
    totals = [math.nan if draws == UNKNOWN else float(draws) for draws in before]
    waiting = [_Iterators(root, read + 1 if read else 0)]  # TensorFlow reads one ahead by itself.
    while waiting:
        node, asked, times = waiting.pop()
        if (number := seeds.number_of(node)) is not None:
            totals[number] += times
        waiting += [
            _Iterators(made.dataset, made.asked, times * made.how_many)
            for made in _input_iterators(node, asked)
            if made.how_many and any(map(seeds.is_seeded_op, walk(made.dataset)))
        ]
    # NaN fails this comparison too, and so becomes UNKNOWN.
    return [int(total) if total <= _MOST_DRAWS else UNKNOWN for total in totals]


def _input_iterators(node: Node, asked: float) -> list[_Iterators]:
    """The iterators that one iterator over `node` makes, if it is asked for so many elements."""
    kind, sources = kind_of(node.op), sources_of(node)
    if kind is Kind.ZIP:
        lengths = [_length(source) for source in sources]
        # A zip finds its end by asking for one element more than its shortest input has.
        shortest = math.nan if any(map(math.isnan, lengths)) else min(lengths) + 1
        return [_Iterators(source, _least(asked, shortest)) for source in sources]
    if kind is Kind.CHOOSE:
        return [_Iterators(source, _asked_of_input(node, asked)) for source in sources]
    if kind is Kind.CONCATENATE:
        rest = asked if asked in (0, math.inf) else asked - _length(sources[0])
        # The second input gets an iterator only once the first has run out.
        second = [] if rest <= 0 else [_Iterators(sources[1], rest)]
        return [_Iterators(sources[0], asked), *second]
    # A source's inputs are datasets that it holds as elements, and that may be read in any way.
    if kind is Kind.SOURCE:
        return [_Iterators(source, math.nan, math.nan) for source in sources]
    source, *captured = sources
    if kind is Kind.REPEAT:
        return _iterators_of_repeat(source, argument(node, 1), asked)
    if is_a(node, "Take"):
        size = argument(node, 1)
        return [_Iterators(source, asked if size < 0 else _least(asked, size))] if size else []
    if kind is Kind.SHUFFLE:
        # A shuffle opens its input only when it is read, and then fills its buffer.
        return [_Iterators(source, asked + _size_argument(node))] if asked else []
    # Nothing tells how a function reads the datasets that it has captured.
    unknown = [_Iterators(other, math.nan, math.nan) for other in captured]
    return [_Iterators(source, _asked_of_input(node, asked)), *unknown]


def _asked_of_input(node: Node, asked: float) -> float:
    """How many elements a node takes from its input, in order to give `asked` of its own."""
    kind = kind_of(node.op)
    if asked == 0 or kind in (Kind.MAP, Kind.HINT, Kind.CACHE):
        return asked
    if is_a(node, "Skip"):
        return asked + _size_argument(node)
    if kind is Kind.BATCH or is_a(node, "Shard"):
        return asked * argument(node, 1)
    if is_a(node, "TakeWhile") or (kind is Kind.CHOOSE and node.attrs["stop_on_empty_dataset"].b):
        return math.nan
    return asked if asked == math.inf else math.nan


def _iterators_of_repeat(source: Node, times: int, asked: float) -> list[_Iterators]:
    """The iterators over `source` that repeat(times) makes, if it is asked for so many elements."""
    if times == 0:
        return []
    if times == 1 or asked == 0:  # TensorFlow removes repeat(1).
        return [_Iterators(source, asked)]
    length = _length(source)
    if times > 0 and (asked == math.inf or asked > times * length):
        # After its last pass it starts a spare one, unless it is fused with a shuffle.
        spare = [] if is_a(source, "Shuffle") else [_Iterators(source, 0)]
        return [_Iterators(source, math.inf, times), *spare]
    if length == math.inf:
        return [_Iterators(source, asked)]
    # It stops within some pass: after so many whole ones, a last one gives the rest.
    whole = (asked - 1) // length if length else math.nan
    return [_Iterators(source, math.inf, whole), _Iterators(source, asked - whole * length)]


def _length(node: Node) -> float:
    """The dataset's number of elements, or NaN if that is not known."""
    return math.nan if (length := estimates.count(node)) is None else length


def _size_argument(node: Node) -> float:
    """The count of a skip or the buffer of a shuffle, where a negative one means all elements."""
    return size if (size := argument(node, 1)) >= 0 else _length(node.inputs[0])


def _least(asked: float, limit: float) -> float:
    """The smaller of the two, which is unknown (NaN) if either is, unless nothing is asked."""
    return asked and (math.nan if math.isnan(asked + limit) else min(asked, limit))
