"""One rank's side of an ordered stream, which gives a pipeline's elements in their local order.

*Runners*, which are processes on the workers, run the pipeline's *segments*, its runs of costly
steps, a *split* of some inputs at a time. A *pass* goes through a segment's inputs once. The
trainer runs the rest of the pipeline, the *skeleton*. A *program* (see program.py) holds the graphs
of both sides. *Ranks* are the trainers that may share the stream, and then take its elements in
turn.

Each epoch has a skeleton graph of its own, with that epoch's seeds. So what the stream gives to the
user's dataset is that graph, and the dataset then reads the elements that the graph describes. The
graph gets a segment's results from a *feed*, a Python object that it opens by number.

Python code on a worker may turn out to keep state, such as a counter. That `Run` of the graph is
then stopped, and the pipeline is planned again with that step in the trainer. A second run
*replays* the epoch: it makes the elements that were given already once more, for their effect on
the state, and gives the rest.
"""

from __future__ import annotations

import collections
import concurrent.futures
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dsrun.client.loaders.pace import Pace
from dsrun.client.loaders.providers import SelfLoadingRunners
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.service import LoaderService
from dsrun.client.streams.membership import Membership
from dsrun.client.streams.state import State
from dsrun.client.target import Target
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import eager, stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, const, make, with_values
from dsrun.frameworks.tensorflow.graph.stages import Decoding
from dsrun.frameworks.tensorflow.graph.transfer import may_be_packed
from dsrun.frameworks.tensorflow.plan import resuming
from dsrun.frameworks.tensorflow.plan.common import python_functions
from dsrun.frameworks.tensorflow.plan.common.estimates import are_small
from dsrun.frameworks.tensorflow.plan.ordered.segment_graphs import LANES
from dsrun.frameworks.tensorflow.trainer.common.membership import ReadOptions
from dsrun.frameworks.tensorflow.trainer.common.passes import PASSES, ElementError, Reader
from dsrun.frameworks.tensorflow.trainer.ordered.lanes import LaneNumbers, LanePass
from dsrun.frameworks.tensorflow.trainer.ordered.maps import MapPass
from dsrun.frameworks.tensorflow.trainer.ordered.program import (
    CHECK_END,
    EPOCH_NODE,
    MAY_GIVE,
    Graphs,
    OrderedProgram,
    SegmentSetup,
    count_name,
)
from dsrun.frameworks.tensorflow.trainer.ordered.segment_pass import (
    SPLIT_LIMITS,
    CacheMap,
    SegmentPass,
)
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import IteratorCount, PassSeeds, Shuffles
from dsrun.net.messages.segments import Ask, EpochValues, Made
from dsrun.net.messages.trainers import Receipt, Seeds
from dsrun.process import threads
from dsrun.randomness import derive

log = logging.getLogger("dsrun")

_SMALL_ROWS_AHEAD = 1024  # So many small elements are prefetched.
_ERRORS_KEPT = 16  # A run remembers so many errors for `cause_of`.


class GraphDecoding:
    """How an ordered stream's elements arrive: as graphs, whose datasets are then read."""

    def __init__(self, specs: Specs, *, has_shuffles: bool, has_state: bool) -> None:
        """`has_state` says that the pipeline has Python code, variables or steps with state."""
        self.carriers = [tf.string]  # What arrives is one string, the serialized graph.
        self.has_small_rows = not has_state and may_be_packed(specs)
        # How many elements the dataset prefetches. With a short buffer, each small row would wake a
        # thread. But a pipeline with state must not be read far ahead.
        self.depth = _SMALL_ROWS_AHEAD if are_small(specs) and not has_state else 2
        self._specs, self._has_shuffles = specs, has_shuffles
        self._counts: list[IteratorCount] = []

    def receiving(self, graphs: Node, finish: Callable[[Node], Node]) -> Node:
        """Add the stages that read each graph's dataset, and then those of `finish`."""
        once = stages.counting(1)
        # Locally, even an iterator that is never read advances the shuffles, so those are counted.
        if self._has_shuffles:
            self._counts.append(count := IteratorCount())
            once = count.once(const(count.seed))
        # Asking for a further graph ends the last, so the optimizer must add no read-ahead here.
        graphs = stages.once_for_each(once, graphs)
        return finish(
            stages.flat_mapped(graphs, self._specs, lambda g: make("DatasetFromGraph", g))
        )

    def take_unread(self) -> int:
        """How many iterators were made and never read, since this was last asked."""
        return sum(count.take_unread() for count in self._counts)


class Runners(NamedTuple):
    """A program, the runners that have it, and what is known of each of its segments."""

    program: OrderedProgram
    pool: RunnerPool | None  # None where the trainer runs all of it.
    paces: list[Pace]  # Each sizes a segment's splits by how long the earlier ones took.
    cache_maps: list[CacheMap]  # Each knows which worker has cached which split.


class OrderedStream:
    """Opens the epochs of an ordered stream, and keeps its runners.

    The runners start with the first epoch. They are replaced when the trainer changes a variable or
    a Python object that they have copies of.
    """

    def __init__(
        self,
        target: Target,
        membership: Membership,
        program: OrderedProgram,
        renew: Callable[[], OrderedProgram],
        shuffles: Shuffles,
        reading: ReadOptions,
        start: State,
    ) -> None:
        """Set up a stream that begins at the state `start`.

        `renew` plans the pipeline again, with the trainer's variables and objects as they are then.
        """
        plan = program.plan
        has_state = bool(plan.local or plan.callables or plan.originals)
        self.transfer: Decoding = GraphDecoding(
            plan.sent.specs, has_shuffles=bool(plan.seeds), has_state=has_state
        )
        self.cardinality, self.shuffles = reading.turns(), shuffles
        self.meter, self.rank = membership.session.meter, membership.rank
        # How many ranks take the skeleton's elements in turn. A plan with a tail, whose end the
        # trainer runs after a cache, is not divided among the ranks in that way.
        self.ranks = 1 if plan.has_tail else reading.place.size
        self.latest: weakref.ref[Run] | None = None  # The run that was begun last.
        self._resumed = start if start.is_under_way else None
        self._reading, self._membership, self._renew = reading, membership, renew
        self._service = LoaderService(lambda: target, None, session=membership.session)
        self._numbers = itertools.count(start.epoch_to_read)
        self._lock = threading.RLock()
        self._program = program
        self._runners: Runners | None = None
        self._seeds: concurrent.futures.Future[Seeds] | None = None
        weakref.finalize(self, self._service.close)

    @property
    def seeds(self) -> Seeds:
        return self._membership.seeds

    @property
    def first_length(self) -> int:
        """The cardinality of the next pass, which is smaller if that resumes an epoch."""
        return self._reading.turns_after(self._resumed) if self._resumed else self.cardinality

    def open(self) -> Reader:
        """Begin the next epoch, with new runners if the present ones are outdated.

        The first call has a thread agree on the seeds with the other ranks. If that has failed, the
        next call tries again.
        """
        with self._lock:
            if self._seeds is None or (self._seeds.done() and self._seeds.exception()):
                self._seeds = seeds = concurrent.futures.Future[Seeds]()
                agree = self._membership.agree_on_seeds
                threads.start("seeds", lambda: seeds.set_result(agree()), seeds.set_exception)
            self.meter.epoch = number = next(self._numbers)
            resumed, self._resumed = self._resumed, None
            with private.eager_mode():
                is_outdated = self.has_new_state or self._program.copies.are_outdated()
            return _EpochGraphs(self, number, resumed, self.runners(is_outdated), self._seeds)

    def share_evenly(self) -> int:
        """This rank's number of elements, which is the same in each epoch anyway."""
        return self.cardinality

    @property
    def has_new_state(self) -> bool:
        """Whether a step that workers run has turned out to keep state."""
        return any(
            python_functions.has_new_state(w.python) for w in self._program.plan.works if w.python
        )

    def runners(self, is_outdated: bool = False) -> Runners:
        """The stream's runners, which the first call starts.

        With `is_outdated`, the pipeline is planned again and gets new ones. Those are sent only the
        constants that their hosts lack.
        """
        with self._lock, private.eager_mode():
            former, program = self._runners, self._renew() if is_outdated else self._program
            for warning in program.plan.warnings:
                if warning not in self._program.plan.warnings:
                    log.warning("%s", warning)
            if former and not is_outdated:
                return former
            setups = program.graphs.setups
            paces = [Pace(SPLIT_LIMITS._replace(units=setup.split_limit)) for setup in setups]
            if former and program.is_cut_like(former.program):
                paces = former.paces
            cache_maps = [CacheMap(is_cached=bool(setup.segment.cache)) for setup in setups]
            provider = SelfLoadingRunners(self._service, program.payload)
            pool = RunnerPool(provider) if setups else None
            self._program, self._runners = program, Runners(program, pool, paces, cache_maps)
            return self._runners

    def follow_the_trainer(self, run: Run) -> None:
        """Within an epoch, check whether the trainer has changed what the runners have copies of.

        If so, the run's later splits go to new runners. If a step has to move to the trainer for
        that, the run is stopped instead. Most calls return at once, since the check is made only
        now and then.
        """
        if not self._program.copies.is_due:
            return
        with self._lock, private.eager_mode():
            start = time.monotonic()
            if self._program.copies.seem_outdated():
                if self.has_new_state:
                    run.stop_for_state()
                else:
                    self.runners(is_outdated=True)
            if self._runners and self._runners is not run.runners:
                run.use(self._runners)
            self._program.copies.pause(time.monotonic() - start)


class _EpochGraphs:
    """The reader of one epoch. What it gives is not elements, but the graph of the skeleton.

    It is asked again when that graph has ended. Then it raises the run's failure, or ends, or gives
    another graph that goes on with a stateful step in the trainer.
    """

    def __init__(
        self,
        stream: OrderedStream,
        number: int,
        resumed: State | None,
        runners: Runners,
        seeds: concurrent.futures.Future[Seeds],
    ) -> None:
        """Begin epoch `number`, from its start or from the state `resumed`.

        `seeds` is done once the ranks have agreed on their seeds.
        """
        self.number, self._counts = number, stream.shuffles.counts
        self._stream, self._runners, self._agreement = stream, runners, seeds
        self._resumed, self._taken = resumed, resumed.taken if resumed else 0
        self._run: Run | None = None
        self._is_closed = False
        self._is_whole = False  # All elements have been given, so a replay is to give none.

    def receipt(self, consumed: int) -> Receipt:
        """An empty receipt, since a count says all about an ordered stream's place."""
        return Receipt()

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        """The next run's graph, or None while the last run or the ranks' seeds are awaited."""
        stream = self._stream
        if run := self._run:
            self._end_run(run)
        earlier = stream.latest and stream.latest()
        if earlier and not earlier.threads_have_ended(timeout_s):
            return None
        if not concurrent.futures.wait([self._agreement], timeout_s).done:
            return None
        program, seeds, resumed = self._runners.program, self._agreement.result(), self._resumed
        graphs = program.graphs
        if resumed or self._taken or self._is_whole:
            taken = [*(resumed.earlier if resumed else ()), [self._taken] * stream.ranks]
            first = (resumed.before if resumed else 0) + self._taken
            graphs = program.graphs_after(taken, first, silent=self._is_whole)
        values = stream.shuffles.for_pass(self.number, self._counts, seeds)
        self._run = run = Run(stream, self.number, self._runners, graphs, seeds, values)
        stream.latest = weakref.ref(run)
        if self._is_closed:
            run.close()
        return [tensors.boxed(run.graph())]

    def _end_run(self, run: Run) -> None:
        """Raise the run's failure or StopIteration, unless another run has to follow it.

        In that case, note how many elements it has given, and get the runners for the replay.
        """
        run.close()
        if run.failure or not run.is_to_be_replayed:
            raise run.failure or StopIteration
        self._taken, self._is_whole = self._taken + run.given, not run.is_stopped
        plan = self._runners.program.plan
        if run.is_stopped and run.given and (doubt := resuming.assumption(plan)):
            log.warning("This epoch goes on in the trainer, which is right only if %s.", doubt)
        self._run, self._runners = None, self._stream.runners(self._stream.has_new_state)

    def close(self) -> None:
        self._is_closed = True
        if run := self._run:
            run.close()


class Run:
    """One run of the skeleton's graph, with the passes over its segments.

    Most epochs have one. Where a step on the workers turns out to keep state, the run
    `is_to_be_replayed` by another one, and `is_stopped` unless it was at its end anyway. `given`
    counts its elements, if its workers run Python or read variables.
    """

    def __init__(
        self,
        stream: OrderedStream,
        epoch: int,
        runners: Runners,
        graphs: Graphs,
        seeds: Seeds,
        shuffles: PassSeeds,
    ) -> None:
        self.runners, self.paces, self.cache_maps = runners, runners.paces, runners.cache_maps
        self.failure: Exception | None = None
        self.given = 0
        self.is_stopped = self.is_to_be_replayed = False
        self._stream, self._epoch, self._graphs = stream, epoch, graphs
        self._program, self._seeds, self._pass_seeds = runners.program, seeds, shuffles
        # The chain's number stands for this run in each request. Releasing it makes the runners
        # drop the graphs that they have built for the epoch.
        self._chain = runners.pool.new_chain() if runners.pool else None
        self._lock = threading.RLock()
        self._passes: weakref.WeakSet[SegmentPass] = weakref.WeakSet()
        self._input_threads: list[threading.Thread] = []
        self._inputs: dict[int, tf.Tensor] = {}
        self._errors: collections.deque[Exception] = collections.deque(maxlen=_ERRORS_KEPT)
        self._is_closed = self._has_warned = False
        self._feeds = [_SegmentFeed(self, setup) for setup in graphs.setups]
        # The values of the graphs' named constants. By these the graphs find this run and its
        # feeds.
        numbers = {feed.node_name: PASSES.number_of(feed) for feed in self._feeds}
        numbers |= {feed.count_name: feed.count.seed for feed in self._feeds}
        numbers |= {**shuffles.constants, EPOCH_NODE: id(self)}
        self._values = {name: const(number) for name, number in numbers.items()} | shuffles.starts
        _runs[id(self)] = self

    @property
    def pool(self) -> RunnerPool:
        assert self.runners.pool
        return self.runners.pool

    def graph(self) -> bytes:
        """The skeleton's serialized graph, with this run's seeds and feeds."""
        return with_values(self._graphs.root, self._values)

    def use(self, runners: Runners) -> None:
        """Send later splits to these runners, if they have the same segments."""
        if runners.program.is_cut_like(self._program):
            self.runners, self._chain = runners, runners.pool.new_chain() if runners.pool else None

    def begin(self, setup: SegmentSetup, number: int, unread: int) -> Reader:
        """Begin pass `number` over a segment. `unread` iterators were made since the last one."""
        # Where each rank has other inputs for the segment, it must draw other random numbers too.
        # Otherwise all ranks must draw the same.
        rank = self._stream.rank if setup.segment.is_own else 0
        key = derive(self._salts(setup)[0], self._epoch, setup.number, number, rank) >> 1
        owner = (LanePass if setup.segment.has_lanes else MapPass)(self, setup, key)
        with self._lock:
            self._passes.add(owner)
            if self._is_closed:
                owner.close()
            else:
                owner.start(unread)
        return LaneNumbers(owner) if isinstance(owner, LanePass) else owner

    def _salts(self, setup: SegmentSetup) -> list[int]:
        """A segment's seeds, which all ranks that share the stream have alike.

        The first is for the keys from which random draws are derived, and each of the others is for
        one of Python's generators. A later plan may have other segments than the one whose seeds
        the ranks agreed on. Its seeds are then derived from all of the agreed ones.
        """
        if len(self._seeds) == len(self._program.seeds):
            return [seed for seed, *_ in self._seeds[setup.salts]]
        agreed = list(map(list, self._seeds))
        return [derive(agreed, place) for place in range(setup.salts.start, setup.salts.stop)]

    def inputs_of(self, setup: SegmentSetup) -> tf.Tensor:
        """The dataset of a segment's inputs.

        All passes read the same one, so that a shuffle in it changes from each to the next.
        """
        with self._lock:
            if setup.number not in self._inputs:
                self._inputs[setup.number] = eager.build(with_values(setup.inputs, self._values))
            return self._inputs[setup.number]

    def ask_for(self, setup: SegmentSetup, key: int) -> Ask:
        """A request for a split of this segment, whose random draws start from `key`."""
        assert self._chain
        epoch = EpochValues(self._chain.number, self._pass_seeds.constants)
        return Ask(setup.number, epoch, key, self._salts(setup)[1:])

    def note_changes(self, setup: SegmentSetup, made: Made) -> None:
        """Stop the run, since the answer `made` reports that Python code keeps state.

        The elements before that answer are right. If it is the empty last answer of a segment that
        is read only once, nothing is left to give, and the run may reach its end.
        """
        for number, names in made.changes.items():
            python_functions.note_state(setup.steps[number], names)
        self.stop_for_state(is_at_end=setup.is_read_once and made.ended and not made.items)

    def stop_for_state(self, *, is_at_end: bool = False) -> None:
        """Have this run followed by a replay, and stop it now unless it `is_at_end` anyway.

        A replay is impossible if the skeleton has a step with state already, since that would be
        advanced twice. The run then goes on as it is, and logs an error.
        """
        if not self._program.has_state_in_trainer:
            self.is_to_be_replayed, self.is_stopped = True, self.is_stopped or not is_at_end
        elif not self._has_warned:
            self._has_warned = True
            log.error(
                "Another step of this pipeline has turned out to keep state. Each worker has its "
                "own for the rest of this epoch, and from the next one on it runs in the trainer."
            )

    def may_give(self) -> bool:
        """Whether the graph may give another element, which is then counted."""
        if self._program.copies and not (self._is_closed or self.is_to_be_replayed):
            self._stream.follow_the_trainer(self)
        if self.failure or self.is_stopped:
            return False
        self.given += 1
        return True

    def check_end(self) -> bool:
        """Raise if a cache's input has ended only because this run has.

        The graph calls this as a filter that is to let nothing through, so the result is False.
        """
        if self.failure or self._is_closed:
            raise InterruptedError("The epoch has ended before its cache was full.")
        return False

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error

    def error_for_graph(self, setup: SegmentSetup, error: Exception) -> ElementError:
        """Remember an error, and return what to raise for it inside a graph.

        Only its text comes out of the graph. So an error that is going to reach the program is also
        left for the dataset's iterator, which raises the original.
        """
        self._errors.append(error)
        if setup.is_last and not setup.segment.lossy:
            PASSES.note_error(self._stream, error)
        return ElementError(error)

    def cause_of(self, error: tf.errors.OpError) -> Exception:
        """The original of an error that `error_for_graph` sent through a graph, or else `error`."""
        found = (cause for cause in reversed(self._errors.copy()) if str(cause) in error.message)
        # The frames of these hold the iterator, which holds a cache's lock file until it is freed.
        error.__traceback__ = error.__context__ = None
        return next(found, error)

    def close(self) -> None:
        """Close all passes, and have the runners drop what they hold for this run."""
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._feeds, self._inputs = [], {}
            self._errors.clear()
            for owner in list(self._passes):
                owner.close()
                # The thread may be in a step with state, so the next run has to wait for it.
                if self._program.plan.local:
                    self._input_threads.append(owner.input_thread)
            if self._chain:
                self.pool.release_everywhere(self._chain)

    def threads_have_ended(self, timeout_s: float) -> bool:
        """Whether a closed run's threads have ended, and so leave the trainer's state alone.

        It waits up to `timeout_s` for the first of them.
        """
        for thread in self._input_threads[:1]:
            thread.join(timeout_s)
        self._input_threads = [thread for thread in self._input_threads if thread.is_alive()]
        return not self._input_threads


class _SegmentFeed:
    """Opens the passes over one segment in one run. Under a repeat there are several."""

    def __init__(self, run: Run, setup: SegmentSetup) -> None:
        segment = setup.segment
        self.transfer = LANES if segment.has_lanes else segment.transfer
        self.node_name, self.count_name = segment.feed.name, count_name(segment)
        self.count = IteratorCount()
        self._run, self._setup, self._passes = run, setup, itertools.count()

    def open(self) -> Reader:
        return self._run.begin(self._setup, next(self._passes), self.count.take_unread())


# The runs by their id(), by which their graphs name them in callbacks.
_runs: weakref.WeakValueDictionary[int, Run] = weakref.WeakValueDictionary()


def _may_give(number: np.ndarray) -> bool:
    run = _runs.get(int(number))
    return run is not None and run.may_give()


private.register_callback(MAY_GIVE, _may_give)
private.register_callback(CHECK_END, lambda number: _runs[int(number)].check_end())
