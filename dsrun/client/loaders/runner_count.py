"""How many runners a loader has on each worker: more than one while samples wait, and that pays."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from dsrun.client.loaders.splits import Runner
from dsrun.net.messages.data import Room
from dsrun.net.messages.status import WorkerInfo

_ROUND_S, _SPLITS_PER_RUNNER = 0.25, 2
_LONGEST_GAP_S = 1.0  # Between two ticks of one pass.
_START_S = 3.0  # For new runners to have answered.
_STEP, _MOST_ADDED = 4, 32  # Starting many at once takes the cores from those that work.
_LEAST_GAIN = 1.2
_HEADROOM = 1.5
_FIRST_REST_S, _LONGEST_REST_S = 5.0, 300.0
_IDLE_SHARE, _IDLE_S = 0.3, 10.0
_MEMORY_SHARE = 0.25  # Of what is free. A runner grows as it touches the dataset's objects.


def copies_of(worker: WorkerInfo, count: int) -> list[WorkerInfo]:
    """The worker, and for each further runner a copy that the scheduler takes for another."""
    names = (f"{worker.incarnation}+{number}" for number in range(1, count))
    return [worker, *(msgspec.structs.replace(worker, incarnation=name) for name in names)]


def original_of(incarnation: str) -> str:
    return incarnation.partition("+")[0]


def is_copy(runner: Runner) -> bool:
    return original_of(runner.worker.incarnation) != runner.worker.incarnation


class _Trial(NamedTuple):
    """What held before the count was raised."""

    each: int
    per_s: float


class RunnerCount:
    """Measures the rate in rounds. It tries more runners, and keeps those that the gain explains.

    It lasts from pass to pass, and is used under a scheduler's lock.
    """

    def __init__(self) -> None:
        self.each = 1
        self._rooms: collections.deque[Room | None] = collections.deque(maxlen=9)
        self._trial: _Trial | None = None
        self._ticked_at = self._changed_at = self._needed_at = self._rests_until = -math.inf
        self._rest_s = _FIRST_REST_S
        self._begin_round(0.0)

    def note(self, elements: float, took_s: float, room: Room | None) -> None:
        """A worker has answered."""
        self._rooms.append(room)
        self._splits += 1
        self._elements += elements
        self._work_s += took_s

    def tick(
        self,
        runners: Sequence[Runner],
        workers: int,
        now: float,
        *,
        is_starved: bool,
        is_moving: bool = False,
    ) -> None:
        """Sets `each` at the end of a round. Rounds start anew while shards are moving."""
        if now - self._ticked_at > _LONGEST_GAP_S:
            self._changed_at = self._needed_at = now
        self._ticked_at = now
        is_starting = len(runners) < workers * self.each or not all(r.times_s for r in runners)
        if is_moving or (is_starting and now - self._changed_at < _START_S):
            return self._begin_round(now)
        self._was_starved |= is_starved
        scale = math.sqrt(self.each)  # A round among many runners needs longer to show their rate.
        is_long = now - self._began_at >= _ROUND_S * max(1, scale / 2)
        # Shards take turns, so a trial's rate shows only once each of them has had some.
        shards = sum(not chain.is_released for runner in runners for chain in runner.chains)
        least = _SPLITS_PER_RUNNER * max(workers * scale, shards if self._trial else 0)
        if is_long and self._splits >= least:
            each = self._judged(workers, shards, now)
            if each != self.each:
                self.each, self._changed_at, self._needed_at = each, now, now
            self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._began_at, self._was_starved = now, False
        self._splits, self._elements, self._work_s = 0, 0.0, 0.0

    def _judged(self, workers: int, shards: int, now: float) -> int:
        round_s, rooms = now - self._began_at, list(filter(None, self._rooms))
        # Splits that end in this round may have begun long before it.
        per_s = self._elements / max(round_s, self._work_s / (workers * self.each))
        trial, self._trial = self._trial, None
        if trial and trial.per_s:
            gain = per_s / trial.per_s
            explained = (
                trial.each if gain < _LEAST_GAIN else math.ceil(_HEADROOM * gain * trial.each)
            )
            if explained < self.each:
                self._rests_until = now + self._rest_s
                self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)
                return explained
        if self._work_s > _IDLE_SHARE * round_s * workers * self.each and rooms:
            self._needed_at = now
        fitting = min((room.more for room in rooms), default=0)
        if fitting < 0 or now - self._needed_at > _IDLE_S:
            return math.ceil(self.each / 2)
        if not self._was_starved or now < self._rests_until or 2 * len(rooms) <= len(self._rooms):
            return self.each
        busy = statistics.median_low(room.runners for room in rooms)
        added = min(_MOST_ADDED, int(_MEMORY_SHARE * fitting / workers))
        wanted = min(_STEP * self.each, busy, self.each + added)
        if shards:  # One runner reads each.
            wanted = min(wanted, math.ceil(shards / workers))
        if wanted < _HEADROOM * self.each:
            return self.each
        self._trial = _Trial(self.each, per_s)
        return wanted
