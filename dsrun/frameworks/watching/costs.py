"""Measures how long the user's loading code computes and waits, and in which functions.

It serves `dsrun advise`, and runs where that code does: in the training process, or in one of its
loader's workers.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from dsrun.net.messages.advice import LoadCost
from dsrun.net.messages.status import ProfileEntry
from dsrun.process import threads
from dsrun.worker import sampling

_MEAN_SAMPLE_GAP_S = 0.02
_random = random.Random()  # Its own, since the user's draws come from the global one.


@functools.lru_cache(maxsize=256)
def _scheduler_statistics(thread: int) -> Any:
    """The open file in which the kernel tells how long a thread has run and waited to run."""
    return open(f"/proc/self/task/{thread}/schedstat", "rb", 0)


def queued_s() -> float:
    """How long this thread has so far been ready to run, and had no core."""
    with contextlib.suppress(OSError, IndexError):
        counts = os.pread(_scheduler_statistics(threading.get_native_id()).fileno(), 64, 0)
        return int(counts.split()[1]) / 1e9
    return 0.0


class CostMeter:
    """Times one loader's calls in one process, and profiles them from a sampling thread.

    `key` names the loader in reports. `cpu_clock` measures the time spent computing. The rest of a
    call's time counts as waiting, except while the thread was ready to run and had no core.
    """

    def __init__(self, key: str, cpu_clock: Callable[[], float] = time.thread_time) -> None:
        self._cost, self._cpu_clock = LoadCost(key), cpu_clock
        # For each thread that is inside `call`: its native id, and the frame of that call.
        self._callers: dict[int, tuple[int, FrameType]] = {}
        # How often each place in the code was seen, and whether its thread was running then.
        self._samples: collections.Counter[tuple[sampling.Place, bool]] = collections.Counter()
        threads.start("sampler", self._keep_sampling, lambda _: None)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function`, and counts its time as one batch's. A nested call is not counted."""
        if (ident := threading.get_ident()) in self._callers:
            return function(*arguments)
        self._callers[ident] = threading.get_native_id(), sys._getframe()
        start, cpu_s, queued = time.perf_counter(), self._cpu_clock(), queued_s()
        try:
            result = function(*arguments)
        finally:
            del self._callers[ident]
        computing_s, took_s = self._cpu_clock() - cpu_s, time.perf_counter() - start
        self._cost.batches += 1
        self._cost.computing_s += computing_s
        self._cost.waiting_s += max(0.0, took_s - computing_s - (queued_s() - queued))
        return result

    def cost(self) -> LoadCost:
        """The totals so far, with the time shared out among functions as they were sampled."""
        cost, samples = self._cost, self._samples.copy()
        each_s = (cost.computing_s + cost.waiting_s) / max(sum(samples.values()), 1)
        entries = [
            ProfileEntry(*place, each_s * samples[place, True], each_s * samples[place, False])
            for place in {place for place, _ in samples}
        ]
        return LoadCost(cost.key, cost.batches, cost.computing_s, cost.waiting_s, entries)

    def _keep_sampling(self) -> None:
        """Samples each thread that is inside `call`, for ever, at random intervals."""
        while True:
            time.sleep(_random.uniform(0, 2 * _MEAN_SAMPLE_GAP_S))
            for ident in list(self._callers):
                with contextlib.suppress(OSError, KeyError):
                    self._sample(ident, *self._callers[ident])

    def _sample(self, ident: int, native_id: int, caller: FrameType) -> None:
        """Records where one thread is in the user's code, and whether it is running or waiting."""
        with open(f"/proc/self/task/{native_id}/stat", "rb", 0) as stat:
            # The thread may have left that call while the file was being opened.
            is_in_call = self._callers[ident][1] is caller
            place = is_in_call and sampling.place_of(sys._current_frames()[ident], caller)
            # Reading the file releases the interpreter lock. A thread that was waiting only for
            # that lock therefore shows as running.
            is_running = stat.read(256).rpartition(b") ")[2].startswith(b"R")
        if place:
            self._samples[place, is_running] += 1


os.register_at_fork(after_in_child=_scheduler_statistics.cache_clear)
