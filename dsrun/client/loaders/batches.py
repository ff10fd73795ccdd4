"""One pass over a DataLoader."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import reprlib
import time
import weakref
from collections.abc import Iterator
from typing import Any

from dsrun import randomness
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.loaders.splits import Split
from dsrun.client.loaders.steps import Step
from dsrun.errors import PipelineError
from dsrun.net.payload import WHOLE


@dataclasses.dataclass
class EpochPosition:
    """`position` is how much of the epoch's order the ranks have consumed together."""

    epoch: int
    position: int = 0


class LateError(PipelineError, RuntimeError):
    """torch's loader raises RuntimeError at its timeout."""


class Batches:
    """Keeps `depth` batches for each worker under way, and no more while one of them is late."""

    def __init__(
        self,
        stream: SplitStream,
        steps: Iterator[Step],
        progress: EpochPosition,
        seed: tuple[int, ...],
        depth: int,
        timeout_s: float,
    ) -> None:
        self._stream, self._steps, self._progress = stream, steps, progress
        self._seed, self._depth, self._timeout_s = seed, depth, timeout_s or math.inf
        self._epoch, self._asked = progress.epoch, progress.position
        self._window: collections.deque[tuple[Split, int]] = collections.deque()
        self._broken: BaseException | None = None
        weakref.finalize(self, _cancel, self._window)
        self._fill()

    def __iter__(self) -> Batches:
        return self

    def __next__(self) -> Any:
        start = time.monotonic()
        try:
            return self._next()
        finally:
            self._stream.meter.blocked_s += time.monotonic() - start

    def _next(self) -> Any:
        self._fill()
        if not self._window:
            if self._broken:
                raise self._broken
            self._progress.epoch, self._progress.position = self._epoch + 1, 0
            raise StopIteration
        split, position = self._window[0]
        if not self._stream.wait(split, self._timeout_s):
            raise LateError(
                f"{split.name(WHOLE)} has not come from {self._stream.whereabouts(split)} within "
                f"the timeout of {self._timeout_s} s."
            )
        self._window.popleft()
        batch = split.take()  # After an error the next batch follows, as with torch's loader.
        self._fill()
        self._progress.position = position
        self._stream.meter.elements += 1
        return batch

    def _fill(self) -> None:
        try:
            while not self._broken and len(self._window) < self._depth * self._stream.workers:
                count, indices = next(self._steps)
                request = randomness.derive(*self._seed, self._epoch, self._asked), indices
                split = self._stream.ask(request, functools.partial(_name, indices))
                self._asked += count
                self._window.append((split, self._asked))
        except StopIteration:
            pass
        except BaseException as error:
            # The steps can't go on, and their silence must not pass for the end of the epoch.
            self._broken = error
            if not isinstance(error, Exception):
                raise


def _name(indices: list[Any], position: int) -> str:
    if position != WHOLE or len(indices) == 1:
        return f"Sample {_shown(indices[max(position, 0)])}"
    more = f" and {len(indices) - 64} more" if len(indices) > 64 else ""
    return f"The batch of samples {', '.join(map(_shown, indices[:64]))}{more}"


def _shown(index: Any) -> str:
    index = index.tolist() if hasattr(index, "tolist") else index
    return repr(index) if isinstance(index, str) else reprlib.repr(index)


def _cancel(window: collections.deque[tuple[Split, int]]) -> None:
    for split, _ in window:
        split.cancel()
