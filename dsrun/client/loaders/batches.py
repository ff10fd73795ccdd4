"""One pass over a DataLoader."""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import reprlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dsrun import randomness
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.skipping import SkipBudget
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.loaders.splits import DeadlyError, Split
from dsrun.client.loaders.steps import Step
from dsrun.net import failures
from dsrun.net.messages.data import Failure
from dsrun.net.payload import WHOLE

log = logging.getLogger("dsrun")

_LOST = object()  # In place of a batch of which no sample could be loaded.


@dataclasses.dataclass
class EpochPosition:
    """`position` is how much of the epoch's order the ranks have consumed together."""

    epoch: int
    position: int = 0


class BatchRequest(NamedTuple):
    """If it `is_partial`, it has a few of a batch's samples, which its collation may refuse."""

    seed: int
    indices: list[Any]
    is_partial: bool = False


class Incomplete(NamedTuple):
    """A batch without the samples that failed."""

    batch: Any
    failures: list[Failure]
    is_empty: bool = False


@dataclasses.dataclass(frozen=True)
class PassOptions:
    """`depth` batches are under way for each worker. `prepare` is applied to each as it arrives."""

    depth: int
    timeout_s: float
    skip_errors: int = 0
    prepare: Callable[[Any], Any] | None = None
    is_in_order: bool = True
    is_persistent: bool = False


class Batches:
    """Keeps a window of batches under way, and asks for no more while one of them is late."""

    def __init__(
        self,
        stream: SplitStream,
        steps: Iterator[Step],
        progress: EpochPosition,
        seed: tuple[int, int, int],
        options: PassOptions,
        on_step: Callable[[int, bool], None],
    ) -> None:
        """`seed` is the user's, the rank and the size.

        `on_step` is told each count of steps that have been taken, and whether that is all.
        """
        self._stream, self._steps, self._progress = stream, steps, progress
        self._seed, self._options, self._on_step = seed, options, on_step
        self._epoch, self._asked, self._taken = progress.epoch, progress.position, 0
        self._window: collections.deque[tuple[Split, BatchRequest, int]] = collections.deque()
        self._broken: BaseException | None = None
        self._budget = SkipBudget(options.skip_errors)
        self._spare: list[Any] = []  # Samples that have made a batch.
        weakref.finalize(self, _cancel, self._window)
        self._fill()
        stream.source.check_with(
            [Probe(few) for few in few_samples([r for _, r, _ in self._window])]
        )

    @property
    def is_done(self) -> bool:
        return not (self._window or self._broken)

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        with self._stream.in_next():
            while (batch := self._next()) is _LOST:
                pass
            return batch

    def _next(self) -> Any:
        self._fill()
        if not self._window:
            if self._broken:
                raise self._broken
            self._progress.epoch, self._progress.position = self._epoch + 1, 0
            raise StopIteration
        split, request, position = self._window[0]
        self._stream.insist([split], self._options.timeout_s)
        self._window.popleft()
        batch = self._take(split, request)  # After an error the next batch follows, as in torch.
        if batch is _LOST and self._seed[2] > 1:
            batch = self._stand_in(request)
        self._fill()
        # Lightning keeps an iterator that is done until the next has begun.
        if not (self._window or self._options.is_persistent):
            self._stream.close()
        self._progress.position = position
        self._taken += 1
        self._on_step(self._taken, self.is_done)
        return batch

    def _take(self, split: Split, request: BatchRequest) -> Any:
        indices = request.indices
        if isinstance(split.error, DeadlyError) and (at := split.error.position) != WHOLE:
            self._budget.spend(split.error)
            return self._make_now(request._replace(indices=indices[:at] + indices[at + 1 :]))
        batch, failed = split.take(), set()
        if type(batch) is Incomplete:
            for failure in batch.failures:
                failed.add(failure.position)
                error = failures.rebuild(failure, split.name(failure.position), split.where)
                self._budget.spend(error)
            batch = _LOST if batch.is_empty else batch.batch
        if batch is not _LOST:
            self._spare = [index for at, index in enumerate(indices) if at not in failed]
        return batch

    def _stand_in(self, request: BatchRequest) -> Any:
        """Ranks must take the same number of steps, so another sample is repeated."""
        known = [*self._spare, *(index for _, later, _ in self._window for index in later.indices)]
        for indices in ([index] for index in known):
            if (batch := self._make_now(request._replace(indices=indices))) is not _LOST:
                log.warning("%s stands in for a batch that was left out.", name(indices, 0))
                return batch
        return _LOST

    def _make_now(self, request: BatchRequest) -> Any:
        if not request.indices:
            return _LOST
        split = self._ask(request)
        self._stream.insist([split], self._options.timeout_s)
        return self._take(split, request)

    def _ask(self, request: BatchRequest) -> Split:
        named = functools.partial(name, request.indices)
        probe = functools.partial(Probe, request)
        return self._stream.ask(request, named, prepare=self._options.prepare, probe=probe)

    def _fill(self) -> None:
        most = self._options.depth * self._stream.workers
        try:
            while not self._broken and len(self._window) < most:
                count, indices = next(self._steps)
                seed = randomness.derive(*self._seed, self._epoch, self._asked)
                request = BatchRequest(seed, indices)
                self._window.append((self._ask(request), request, self._asked + count))
                self._asked += count
        except StopIteration:
            pass
        except BaseException as error:
            # The steps can't go on, and their silence must not pass for the end of the epoch.
            self._broken = error
            if not isinstance(error, Exception):
                raise


def few_samples(requests: Sequence[BatchRequest]) -> list[BatchRequest]:
    """About four samples of these batches, for a probe. Mixup needs them in pairs."""
    spread = [*requests[:1], *requests[:0:-1]]
    few = [one._replace(indices=one.indices[:2], is_partial=True) for one in spread]
    return few[: 2 if few and len(few[0].indices) > 1 else 4]


def name(indices: list[Any], position: int) -> str:
    if 0 <= position < len(indices) or len(indices) == 1:
        return f"Sample {_shown(indices[max(position, 0) % len(indices)])}"
    more = f" and {len(indices) - 64} more" if len(indices) > 64 else ""
    return f"The batch of samples {', '.join(map(_shown, indices[:64]))}{more}"


def _shown(index: Any) -> str:
    index = index.tolist() if hasattr(index, "tolist") else index
    return repr(index) if isinstance(index, str) else reprlib.repr(index)


def _cancel(window: collections.deque[tuple[Split, BatchRequest, int]]) -> None:
    for split, _, _ in window:
        split.cancel()
