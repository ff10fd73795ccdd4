"""The iterator of dsrun's own map-style DataLoaders, for one pass over the data.

An epoch is read in steps. In each step, every trainer rank gets one batch from the next stretch of
the epoch's order of samples. Runners, which are processes on the service's workers or forks of the
trainer, make the batches, and a `BatchWindow` keeps some of them under way.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dsrun import randomness
from dsrun.client.loaders.batch_requests import (
    BatchRequest,
    Incomplete,
    PassOptions,
    SkipBudget,
    few_samples,
    name,
)
from dsrun.client.loaders.batch_window import BatchWindow, Made, Slot
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.splits import DeadlyError
from dsrun.client.loaders.steps import Step
from dsrun.net import failures
from dsrun.net.payload import WHOLE

log = logging.getLogger("dsrun")

_LOST = object()  # In place of a batch of which no sample could be loaded.


@dataclasses.dataclass
class EpochPosition:
    """A place in a loader's data.

    `position` is how many entries of the epoch's order all ranks together have consumed.
    """

    epoch: int
    position: int = 0


class Batches:
    """Gives one rank's batches in their order, and keeps `progress` up to date.

    It leaves out failing samples as far as skip_errors allows.
    """

    def __init__(
        self,
        pool: RunnerPool,
        steps: Iterator[Step],
        progress: EpochPosition,
        seed: tuple[int, int, int],
        options: PassOptions,
        on_step: Callable[[int, bool], None],
    ) -> None:
        """Asks for the first batches, and names a few of their samples for the hosts' checks.

        `seed` is the user's seed, the rank and the number of ranks. `on_step` is called after each
        step, with the number of steps taken so far and whether that was the last.
        """
        self._pool, self._steps, self._progress = pool, steps, progress
        self._seed, self._options, self._on_step = seed, options, on_step
        # `_asked` is the position in the epoch's order up to which batches have been asked for.
        self._epoch, self._asked, self._taken = progress.epoch, progress.position, 0
        self._window = BatchWindow(pool, options, checks_splits=False)
        # The batches that are asked for and not taken, each with the position after its step.
        self._read: collections.deque[tuple[Slot, int]] = collections.deque()
        self._broken: BaseException | None = None  # What reading the next step has raised.
        self._budget = SkipBudget(options.skip_errors)
        self._spare: list[Any] = []  # The indices of the good samples of the latest batch.
        weakref.finalize(self, self._window.cancel)
        self._fill()
        pool.provider.check_with(
            [Probe(few) for few in few_samples([slot.request for slot, _ in self._read])]
        )

    @property
    def is_done(self) -> bool:
        return not (self._read or self._broken)

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        with self._pool.in_next():
            while (batch := self._next()) is _LOST:
                pass
            return batch

    def _next(self) -> Any:
        """Takes the next step's batch, or _LOST if none of its samples could be loaded."""
        self._fill()
        if not self._read:
            if self._broken:
                raise self._broken
            self._progress.epoch, self._progress.position = self._epoch + 1, 0
            raise StopIteration
        slot, position = self._read[0]
        made = self._window.take([slot])
        self._read.popleft()
        batch = self._take(made)  # After an error the next batch follows, as in torch.
        if batch is _LOST and self._seed[2] > 1:  # There are other ranks.
            batch = self._stand_in(slot.request)
        self._fill()
        # The runners end with the last batch, and not with this object, since Lightning keeps an
        # iterator that is done until the next one has begun.
        if not (self._read or self._options.is_persistent):
            self._pool.close()
        self._progress.position = position
        self._taken += 1
        self._on_step(self._taken, self.is_done)
        return batch

    def _take(self, made: Made) -> Any:
        """Unwraps a batch, and counts its failed samples against skip_errors.

        It returns _LOST if no sample is left, and raises the batch's error if it has one. A batch
        with a sample that kills its runner is made again without that sample.
        """
        request, indices = made.slot.request, made.slot.request.indices
        if isinstance(made.error, DeadlyError) and (at := made.error.position) != WHOLE:
            self._budget.spend(made.error)
            return self._make_now(request._replace(indices=indices[:at] + indices[at + 1 :]))
        batch, failed = made.result(), set()
        if type(batch) is Incomplete:
            for failure in batch.failures:
                failed.add(failure.position)
                error = failures.rebuild(failure, name(indices, failure.position), made.split.where)
                self._budget.spend(error)
            batch = _LOST if batch.is_empty else batch.batch
        if batch is not _LOST:
            self._spare = [index for at, index in enumerate(indices) if at not in failed]
        return batch

    def _stand_in(self, request: BatchRequest) -> Any:
        """Makes a batch of one other sample, in place of a batch whose samples have all failed.

        Ranks must take the same number of steps, so the step can't be skipped. It tries the samples
        of the last good batch, and then those of the coming ones. It returns _LOST if none of them
        loads.
        """
        known = [
            *self._spare,
            *(index for later, _ in self._read for index in later.request.indices),
        ]
        for indices in ([index] for index in known):
            if (batch := self._make_now(request._replace(indices=indices))) is not _LOST:
                log.warning("%s stands in for a batch that was left out.", name(indices, 0))
                return batch
        return _LOST

    def _make_now(self, request: BatchRequest) -> Any:
        return self._take(self._window.make_now(request)) if request.indices else _LOST

    def _fill(self) -> None:
        """Reads steps as far ahead as the window can use, and asks for their batches."""
        try:
            while not self._broken and len(self._read) < self._window.read_ahead:
                count, indices = next(self._steps)
                seed = randomness.derive(*self._seed, self._epoch, self._asked)
                self._window.add(slot := Slot(BatchRequest(seed, indices)))
                self._asked += count
                self._read.append((slot, self._asked))
        except StopIteration:
            pass
        except BaseException as error:
            # An iterator that has raised looks exhausted, which would pass for the end of the
            # epoch. So the error is kept, and raised after the batches before it.
            self._broken = error
            if not isinstance(error, Exception):
                raise
        self._window.send()
