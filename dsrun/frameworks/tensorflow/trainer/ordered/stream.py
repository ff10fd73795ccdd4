"""One rank's side of an ordered stream, over all of its epochs.

Each epoch has a skeleton graph of its own, with that epoch's seeds. The dataset that the user gets
takes this graph from a feed, and then reads the dataset that it describes. Where Python code on a
worker turns out to keep state, that graph is stopped, and a second one goes on from there.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence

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
from dsrun.frameworks.tensorflow.graph import stages, tensors
from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, const, make
from dsrun.frameworks.tensorflow.graph.stages import Decoding
from dsrun.frameworks.tensorflow.graph.transfer import may_be_packed
from dsrun.frameworks.tensorflow.plan import resuming
from dsrun.frameworks.tensorflow.plan.common import python_functions
from dsrun.frameworks.tensorflow.plan.common.estimates import are_small
from dsrun.frameworks.tensorflow.trainer.common.membership import ReadOptions
from dsrun.frameworks.tensorflow.trainer.common.passes import Reader
from dsrun.frameworks.tensorflow.trainer.ordered.homes import SplitHomes
from dsrun.frameworks.tensorflow.trainer.ordered.program import OrderedProgram
from dsrun.frameworks.tensorflow.trainer.ordered.run import Run, Runners
from dsrun.frameworks.tensorflow.trainer.ordered.segment_pass import SPLIT_LIMITS
from dsrun.frameworks.tensorflow.trainer.ordered.shuffles import IteratorCount, Shuffles
from dsrun.net.messages.trainers import Receipt, Seeds
from dsrun.process import threads

log = logging.getLogger("dsrun")

_SMALL_ROWS_AHEAD = 1024


class AsGraph:
    """A feed whose elements are graphs, each of which stands for its dataset's elements."""

    def __init__(self, specs: Specs, *, has_shuffles: bool, has_state: bool) -> None:
        self.carriers = [tf.string]
        self.has_small_rows = not has_state and may_be_packed(specs)
        # Through a short buffer, each row would wake a thread. State must not be read far ahead.
        self.depth = _SMALL_ROWS_AHEAD if are_small(specs) and not has_state else 2
        self._specs, self._has_shuffles = specs, has_shuffles
        self._counts: list[IteratorCount] = []

    def receiving(self, graphs: Node, finish: Callable[[Node], Node]) -> Node:
        once = stages.counting(1)
        if self._has_shuffles:
            self._counts.append(count := IteratorCount())
            once = count.once(const(count.seed))
        # Asking for a further graph ends the last, so the optimizer must add no read-ahead here.
        graphs = stages.once_for_each(once, graphs)
        return finish(
            stages.flat_mapped(graphs, self._specs, lambda g: make("DatasetFromGraph", g))
        )

    def take_unread(self) -> int:
        return sum(count.take_unread() for count in self._counts)


class OrderedStream:
    """Its runners start with the first epoch, and last until the trainer's state changes."""

    def __init__(
        self,
        target: Target,
        membership: Membership,
        ordered: OrderedProgram,
        renew: Callable[[], OrderedProgram],
        shuffles: Shuffles,
        reading: ReadOptions,
        start: State,
    ) -> None:
        """`renew` plans the pipeline again, for the trainer as it is then."""
        plan = ordered.plan
        has_state = bool(plan.local or plan.callables or plan.originals)
        self.transfer: Decoding = AsGraph(
            plan.sent.specs, has_shuffles=bool(plan.seeds), has_state=has_state
        )
        self.cardinality, self.shuffles = reading.turns(), shuffles
        self.meter, self.rank = membership.session.meter, membership.rank
        self.turns = 1 if plan.has_tail else reading.place.size  # Ranks that divide the skeleton.
        self.latest: weakref.ref[Run] | None = None
        self._begun = start if start.is_under_way else None
        self._reading, self._membership, self._renew = reading, membership, renew
        self._service = LoaderService(lambda: target, None, session=membership.session)
        self._numbers = itertools.count(start.epoch + start.has_ended)
        self._lock = threading.RLock()
        self._program = ordered
        self._runners: Runners | None = None
        self._seeds: concurrent.futures.Future[Seeds] | None = None
        weakref.finalize(self, self._service.close)

    @property
    def seeds(self) -> Seeds:
        return self._membership.seeds

    @property
    def first_length(self) -> int:
        return self._reading.turns_after(self._begun) if self._begun else self.cardinality

    def open(self) -> Reader:
        with self._lock:
            if self._seeds is None or (self._seeds.done() and self._seeds.exception()):
                self._seeds = seeds = concurrent.futures.Future[Seeds]()
                agree = self._membership.agree_on_seeds
                threads.start("seeds", lambda: seeds.set_result(agree()), seeds.set_exception)
            self.meter.epoch = number = next(self._numbers)
            begun, self._begun = self._begun, None
            with private.eager_mode():
                is_outdated = self.has_new_state or self._program.copies.are_outdated()
            return _Epoch(self, number, begun, self.runners(is_outdated), self._seeds)

    def share_evenly(self) -> int:
        return self.cardinality

    @property
    def has_new_state(self) -> bool:
        """Whether a step that workers run has turned out to keep state."""
        return any(
            python_functions.has_new_state(w.python) for w in self._program.plan.works if w.python
        )

    def runners(self, is_outdated: bool = False) -> Runners:
        """New ones get only the constants that their hosts lack."""
        with self._lock, private.eager_mode():
            former, program = self._runners, self._renew() if is_outdated else self._program
            for warning in program.plan.warnings:
                if warning not in self._program.plan.warnings:
                    log.warning("%s", warning)
            if former and not is_outdated:
                return former
            graphs = program.graphs
            paces = [Pace(SPLIT_LIMITS._replace(units=stage.most)) for stage in graphs.stages]
            if former and program.is_cut_like(former.program):
                paces = former.paces
            homes = [SplitHomes(is_cached=bool(stage.segment.cache)) for stage in graphs.stages]
            provider = SelfLoadingRunners(self._service, program.payload)
            pool = RunnerPool(provider) if graphs.stages else None
            self._program, self._runners = program, Runners(program, pool, paces, homes)
            return self._runners

    def follow_the_trainer(self, run: Run) -> None:
        """Within an epoch, later splits go to runners that have the trainer's present state."""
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


class _Epoch:
    """Gives a graph, and when it is asked again, another one or else whether all went well."""

    def __init__(
        self,
        stream: OrderedStream,
        number: int,
        begun: State | None,
        runners: Runners,
        seeds: concurrent.futures.Future[Seeds],
    ) -> None:
        self.number, self._counts = number, stream.shuffles.counts
        self._stream, self._runners, self._agreement = stream, runners, seeds
        self._begun, self._taken = begun, begun.taken if begun else 0
        self._run: Run | None = None
        self._is_closed = False
        self._is_whole = False  # All of its elements have been given.

    def receipt(self, consumed: int) -> Receipt:
        """The count says all."""
        return Receipt()

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        stream, run = self._stream, self._run
        if run:
            run.close()
            if run.failure or not run.is_to_be_replayed:
                raise run.failure or StopIteration
            self._taken, self._is_whole = self._taken + run.given, not run.is_stopped
            if (
                run.is_stopped
                and run.given
                and (doubt := resuming.assumption(self._runners.program.plan))
            ):
                log.warning("This epoch goes on in the trainer, which is right only if %s.", doubt)
            self._run, self._runners = None, stream.runners(stream.has_new_state)
        earlier = stream.latest and stream.latest()
        if earlier and not earlier.has_let_go(timeout_s):
            return None
        if not concurrent.futures.wait([self._agreement], timeout_s).done:
            return None
        program, seeds, begun = self._runners.program, self._agreement.result(), self._begun
        graphs = program.graphs
        if begun or self._taken or self._is_whole:
            taken = [*(begun.earlier if begun else ()), [self._taken] * stream.turns]
            first = (begun.before if begun else 0) + self._taken
            graphs = program.graphs_after(taken, first, silent=self._is_whole)
        values = stream.shuffles.for_pass(self.number, self._counts, seeds)
        self._run = run = Run(stream, self.number, self._runners, graphs, seeds, values)
        stream.latest = weakref.ref(run)
        if self._is_closed:
            run.close()
        return [tensors.boxed(run.graph())]

    def close(self) -> None:
        self._is_closed = True
        if run := self._run:
            run.close()
