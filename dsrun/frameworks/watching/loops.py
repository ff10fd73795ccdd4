"""Times a training loop around its loader.

The time outside `next` is less than a step where steps run asynchronously, as on a GPU. So after
the watched seconds comes a trial: the loop is held until batches have piled up, and is then timed
while it takes those.
"""

from __future__ import annotations

import collections
import contextlib
import resource
import shutil
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from dsrun.frameworks.watching import costs
from dsrun.frameworks.watching.session import SESSION
from dsrun.net.messages.advice import LoopTimes

_FED_SHARE = 0.03
_FEWEST_TRIED, _MOST_TRIED, _TRIALS = 16, 48, 3
_LONGEST_PAUSE_S = 3.0
_SIZED_EVERY = 16


class Loop:
    """All passes over one loader. Each framework has a subclass."""

    prefetched = 0  # How many batches the loader makes ahead by itself.

    def __init__(self, times: LoopTimes) -> None:
        self.times, self.is_tried = times, False
        self._has_begun = self._is_at_start = False
        self._entered_at = 0.0
        self._left: tuple[float, float, float, int] | None = None
        self._sizes: list[tuple[int, int]] = []  # Of some batches: their bytes and their arrays.
        self._trial: list[float] = []
        self._trial_steps = self._trials = 0
        SESSION.add(self)

    def may_read_ahead(self) -> bool:
        """Whether taking batches early leaves them as they are."""
        return False

    def await_device(self) -> None:
        """Until it has done what the steps so far have asked of it."""

    def arrays_of(self, batch: Any) -> list[int]:
        """The bytes in each."""
        raise NotImplementedError

    def examine(self) -> None:
        """Begins to find out whether the service can load it. The loop goes on meanwhile."""
        raise NotImplementedError

    def begin_pass(self, took_s: float = 0.0) -> None:
        self._left, self._is_at_start = None, True
        self._note_wait(took_s)

    def next(self, pull: Callable[[], Any], ahead: collections.deque[Any]) -> Any:
        """`ahead` belongs to the iterator, and holds what was taken from it early."""
        self.enter(pull, ahead)
        try:
            if not ahead:
                batch = pull()
            elif isinstance(batch := ahead.popleft(), _Raised):
                raise batch.error
        except BaseException:
            self.leave(has_batch=False)
            raise
        if SESSION.is_watching and self.times.batches % _SIZED_EVERY == 0:
            self.note_size(self.arrays_of(batch))
        self.leave()
        return batch

    def enter(self, pull: Callable[[], Any] | None = None, ahead: Any = None) -> None:
        """The loop asks for a batch."""
        if self._trial_steps:
            self.await_device()
        self._note_step()
        if SESSION.is_turn_of(self) and not (self._trial_steps or ahead):
            self._begin_trial(pull, ahead)
        self._entered_at = time.perf_counter()

    def leave(self, has_batch: bool = True) -> None:
        """It has one, or its pass has ended."""
        self._note_wait((now := time.perf_counter()) - self._entered_at)
        self.times.batches += has_batch and self._has_begun and SESSION.is_watching
        self._is_at_start, thread = False, threading.get_native_id()
        self._left = (now, SESSION.waited_s, costs.queued_s(), thread) if has_batch else None
        if self._trial_steps and not has_batch:
            self._end_trial()

    def note_size(self, arrays: list[int]) -> None:
        self._sizes = [*self._sizes[-_MOST_TRIED:], (sum(arrays), len(arrays))]
        self.times.batch_bytes = statistics.fmean(size for size, _ in self._sizes)

    def _note_wait(self, waited_s: float) -> None:
        SESSION.waited_s += waited_s
        if self._has_begun and SESSION.is_watching:
            self.times.waiting_s += waited_s
            self.times.starting_s += waited_s * self._is_at_start

    def _note_step(self) -> None:
        """The first step of all may compile a model, and does not count."""
        if not self._left:
            return
        left_at, waited_s, queued_s, thread = self._left
        step_s = (
            time.perf_counter() - left_at - (SESSION.waited_s - waited_s)
        )  # Less other loaders.
        is_same_thread = thread == threading.get_native_id()
        queued_s = costs.queued_s() - queued_s if is_same_thread else 0.0
        if self._has_begun and SESSION.is_watching:
            self.times.steps += 1
            self.times.stepping_s += step_s
            self.times.queued_s += queued_s
        self._has_begun = True
        SESSION.note_step()
        if self._trial_steps:
            self._trial.append(step_s - queued_s)
            if len(self._trial) >= self._trial_steps:
                self._end_trial()

    def _begin_trial(self, pull: Callable[[], Any] | None, ahead: Any) -> None:
        times = self.times
        if times.lost_s <= _FED_SHARE * (times.waiting_s + times.stepping_s):
            self.is_tried = True
            return
        batch_s = (times.waiting_s + times.stepping_s) / max(times.batches, 1)
        if pull and self.may_read_ahead():
            wanted = min(max(SESSION.seconds / 4 / batch_s, _FEWEST_TRIED), self._room())
            deadline = time.monotonic() + max(SESSION.seconds / 2, 2 * _LONGEST_PAUSE_S)
            try:
                while len(ahead) < int(wanted) and time.monotonic() < deadline:
                    ahead.append(pull())
            except Exception as error:
                ahead.append(_Raised(error))
        time.sleep(min(self.prefetched * batch_s, _LONGEST_PAUSE_S))  # Its workers are then idle.
        self._trial, self._trials = [], self._trials + 1
        self._trial_steps = len(ahead or ()) or max(self.prefetched, 2)

    def _room(self) -> float:
        """For so many batches. Each of torch's arrays holds shared memory, and a descriptor."""
        size, arrays = max(self._sizes, default=(1, 1))
        free = psutil.virtual_memory().available
        with contextlib.suppress(OSError):
            free = min(free, shutil.disk_usage("/dev/shm").free)
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return min(_MOST_TRIED, free / 4 / max(size, 1), descriptors / 4 / max(arrays, 1))

    def _end_trial(self) -> None:
        """A device's queue fills in the first half. One that a pass's end cut short is repeated."""
        is_whole = len(self._trial) >= min(self._trial_steps, _FEWEST_TRIED // 2)
        if self._trial:
            step_s = statistics.fmean(self._trial[len(self._trial) // 2 :])
            self.times.fed_step_s = step_s if is_whole else max(step_s, self.times.fed_step_s)
        self.is_tried, self._trial_steps = is_whole or self._trials >= _TRIALS, 0


class _Raised:
    """In place of a batch that was taken early."""

    def __init__(self, error: Exception) -> None:
        self.error = error
