"""One run of an ordered stream's skeleton graph, and the passes over its segments."""

from __future__ import annotations

import collections
import functools
import itertools
import logging
import threading
import weakref
from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from dsrun.client.loaders.pace import Pace
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.frameworks.tensorflow.graph import eager
from dsrun.frameworks.tensorflow.graph.nodes import const, with_values
from dsrun.frameworks.tensorflow.plan.common import python_functions
from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import LANES
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.frameworks.tensorflow.trainer.common.passes import PASSES, ElementError, Feed, Reader
from dsrun.frameworks.tensorflow.trainer.ordered import program
from dsrun.frameworks.tensorflow.trainer.ordered.homes import SplitHomes
from dsrun.frameworks.tensorflow.trainer.ordered.lanes import LaneNumbers, LanePass
from dsrun.frameworks.tensorflow.trainer.ordered.maps import MapPass
from dsrun.frameworks.tensorflow.trainer.ordered.program import Graphs, OrderedProgram, Stage
from dsrun.frameworks.tensorflow.trainer.ordered.segment_pass import SegmentPass
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import IteratorCount, PassSeeds
from dsrun.net.messages.segments import Ask, EpochValues, Made
from dsrun.net.messages.trainers import Meter, Seeds
from dsrun.randomness import derive

log = logging.getLogger("dsrun")

_ERRORS_KEPT = 16


class Runners(NamedTuple):
    """A program, the runners that have it, and what is known of each of its segments."""

    program: OrderedProgram
    pool: RunnerPool | None  # None where the trainer runs all of it.
    paces: list[Pace]
    homes: list[SplitHomes]


class Stream(Feed, Protocol):
    """What a run needs of the stream that it belongs to."""

    rank: int
    meter: Meter

    def follow_the_trainer(self, run: Run) -> None: ...


class Run:
    """`given` counts its elements, where its workers run Python or read variables."""

    def __init__(
        self,
        stream: Stream,
        epoch: int,
        runners: Runners,
        graphs: Graphs,
        seeds: Seeds,
        shuffles: PassSeeds,
    ) -> None:
        self.runners, self.paces, self.homes = runners, runners.paces, runners.homes
        self.failure: Exception | None = None
        self.given = 0
        self.is_stopped = self.is_to_be_replayed = False
        self._stream, self._epoch, self._graphs = stream, epoch, graphs
        self._program, self._seeds, self._shuffles = runners.program, seeds, shuffles
        self._chain = runners.pool.new_chain() if runners.pool else None
        self._lock = threading.RLock()
        self._passes: weakref.WeakSet[SegmentPass] = weakref.WeakSet()
        self._feeders: list[threading.Thread] = []
        self._inputs: dict[int, tf.Tensor] = {}
        self._raised: collections.deque[Exception] = collections.deque(maxlen=_ERRORS_KEPT)
        self._is_closed = self._has_warned = False
        self._feeds = [_SegmentFeed(self, stage) for stage in graphs.stages]
        numbers = {feed.node_name: PASSES.number_of(feed) for feed in self._feeds}
        numbers |= {feed.count_name: feed.count.seed for feed in self._feeds}
        numbers |= {**shuffles.constants, program.EPOCH_NODE: id(self)}
        self._values = {name: const(number) for name, number in numbers.items()} | shuffles.starts
        _runs[id(self)] = self

    @property
    def pool(self) -> RunnerPool:
        assert self.runners.pool
        return self.runners.pool

    def graph(self) -> bytes:
        return with_values(self._graphs.root, self._values)

    def use(self, runners: Runners) -> None:
        """From the next split on, if they have the same segments."""
        if runners.program.is_cut_like(self._program):
            self.runners, self._chain = runners, runners.pool.new_chain() if runners.pool else None

    def begin(self, stage: Stage, number: int, unread: int) -> Reader:
        """The segment's pass with this number. `unread` iterators were made since the last."""
        rank = self._stream.rank if stage.segment.is_own else 0
        key = derive(self._salts(stage)[0], self._epoch, stage.number, number, rank) >> 1
        owner = (LanePass if stage.segment.has_lanes else MapPass)(self, stage, key)
        with self._lock:
            self._passes.add(owner)
            owner.close() if self._is_closed else owner.start(unread)
        return LaneNumbers(owner) if isinstance(owner, LanePass) else owner

    def _salts(self, stage: Stage) -> list[int]:
        """A later plan may have other segments than the one whose seeds the ranks agreed on."""
        if len(self._seeds) == len(self._program.seeds):
            return [seed for seed, *_ in self._seeds[stage.salts]]
        agreed = list(map(list, self._seeds))
        return [derive(agreed, place) for place in range(stage.salts.start, stage.salts.stop)]

    def inputs_of(self, stage: Stage) -> tf.Tensor:
        """All passes read one dataset, so that a shuffle in it changes from each to the next."""
        with self._lock:
            if stage.number not in self._inputs:
                self._inputs[stage.number] = eager.build(with_values(stage.inputs, self._values))
            return self._inputs[stage.number]

    def ask_for(self, stage: Stage, key: int) -> Ask:
        assert self._chain
        epoch = EpochValues(self._chain.number, self._shuffles.constants)
        return Ask(stage.number, epoch, key, self._salts(stage)[1:])

    def note_changes(self, stage: Stage, made: Made) -> None:
        """Python code has changed its copy. The elements before this answer's are right."""
        for number, names in made.changes.items():
            python_functions.note_state(stage.steps[number], names)
        self.stop_for_state(is_at_end=stage.is_read_once and made.ended and not made.items)

    def stop_for_state(self, *, is_at_end: bool = False) -> None:
        """The trainer is to run the epoch up to here again, for its effects, and then go on."""
        if not self._program.has_state_here:
            self.is_to_be_replayed, self.is_stopped = True, self.is_stopped or not is_at_end
        elif not self._has_warned:
            self._has_warned = True
            log.error(
                "Another step of this pipeline has turned out to keep state. Each worker has its "
                "own for the rest of this epoch, and from the next one on it runs in the trainer."
            )

    def may_give(self) -> bool:
        if self._program.copies and not (self._is_closed or self.is_to_be_replayed):
            self._stream.follow_the_trainer(self)
        self.given += (may := not (self.failure or self.is_stopped))
        return may

    def check_end(self) -> bool:
        if self.failure or self._is_closed:
            raise InterruptedError("The epoch has ended before its cache was full.")
        return False

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error

    def raised(self, stage: Stage, error: Exception) -> ElementError:
        """What to raise inside a graph, from where the error comes out as mere text."""
        self._raised.append(error)
        if stage.is_last and not stage.segment.lossy:
            PASSES.note_error(self._stream, error)
        return ElementError(error)

    def cause_of(self, error: tf.errors.OpError) -> Exception:
        """The error that `raised` has sent through a graph, if this is one."""
        found = (cause for cause in reversed(self._raised.copy()) if str(cause) in error.message)
        # Their frames hold the iterator, which holds a cache's lock file until it is freed.
        error.__traceback__ = error.__context__ = None
        return next(found, error)

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._feeds, self._inputs = [], {}
            self._raised.clear()
            for owner in list(self._passes):
                owner.close()
                self._feeders += [owner.feeder] * bool(self._program.plan.local)
            if self._chain:
                self.pool.release_everywhere(self._chain)

    def has_let_go(self, timeout_s: float) -> bool:
        """Once it is closed: whether its threads have left the trainer's caches and state alone."""
        for feeder in self._feeders[:1]:
            feeder.join(timeout_s)
        self._feeders = [feeder for feeder in self._feeders if feeder.is_alive()]
        return not self._feeders


class _SegmentFeed:
    """One segment in one run. Under a repeat, it is opened for each pass."""

    def __init__(self, run: Run, stage: Stage) -> None:
        segment, passes = stage.segment, itertools.count()
        self.transfer = LANES if segment.has_lanes else segment.transfer
        self.node_name, self.count_name = segment.feed.name, program.count_name(segment)
        self.count = IteratorCount()
        self._begin, self._passes = functools.partial(run.begin, stage), passes

    def open(self) -> Reader:
        return self._begin(next(self._passes), self.count.take_unread())


_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()


def _may_give(number: np.ndarray) -> bool:
    run = _runs.get(int(number))
    return run is not None and run.may_give()


register_callback(program.MAY_GIVE, _may_give)
register_callback(program.CHECK_END, lambda number: _runs[int(number)].check_end())
