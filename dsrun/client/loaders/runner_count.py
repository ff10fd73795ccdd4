"""Decides how many runners a loader has on each worker.

One is the rule, since a worker has one core. But samples that mostly wait, as for a remote store,
let several share it. A runner that has mostly waited says so in its answer, with a `Headroom`: how
many like it would fill a core, and how many more would fit in memory.
"""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from dsrun.client.loaders.splits import Runner
from dsrun.net.messages.data import Headroom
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
    """The worker, and for each further runner a copy that passes for another worker."""
    names = (f"{worker.incarnation}+{number}" for number in range(1, count))
    return [worker, *(msgspec.structs.replace(worker, incarnation=name) for name in names)]


def original_of(incarnation: str) -> str:
    """The id of the real worker behind a copy's id."""
    return incarnation.partition("+")[0]


def is_copy(runner: Runner) -> bool:
    """Whether it is one of a worker's further runners."""
    return original_of(runner.worker.incarnation) != runner.worker.incarnation


class _Trial(NamedTuple):
    """The count and the rate before the count was raised."""

    each: int
    per_s: float


class RunnerCount:
    """Tries more runners while the trainer waits, and keeps as many as the gain in rate justifies.

    It measures the rate in rounds. It lasts from pass to pass, and is used under a scheduler's
    lock.
    """

    def __init__(self) -> None:
        self.each = 1  # Runners on each worker.
        self._rooms: collections.deque[Headroom | None] = collections.deque(maxlen=9)
        self._trial: _Trial | None = None
        self._ticked_at = self._changed_at = self._needed_at = self._rests_until = -math.inf
        self._rest_s = _FIRST_REST_S
        self._begin_round(0.0)

    def note(self, elements: float, took_s: float, room: Headroom | None) -> None:
        """Takes in the measures of a split that a worker has made."""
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
        """Ends the round once it is long enough, and then sets `each`.

        `is_starved` says that the trainer is waiting. A round starts anew while runners are
        starting, or while shards are moving between them.
        """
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
        shards = sum(runner.open_chains for runner in runners)
        least = _SPLITS_PER_RUNNER * max(workers * scale, shards if self._trial else 0)
        if is_long and self._splits >= least:
            each = self._next_count(workers, shards, now)
            if each != self.each:
                self.each, self._changed_at, self._needed_at = each, now, now
            self._begin_round(now)

    def _begin_round(self, now: float) -> None:
        self._began_at, self._was_starved = now, False
        self._splits, self._elements, self._work_s = 0, 0.0, 0.0

    def _next_count(self, workers: int, shards: int, now: float) -> int:
        """The next round's count: lower if runners gain nothing, higher if samples wait."""
        round_s, rooms = now - self._began_at, list(filter(None, self._rooms))
        # Splits that end in this round may have begun long before it.
        per_s = self._elements / max(round_s, self._work_s / (workers * self.each))
        if (justified := self._end_trial(per_s)) < self.each:
            self._rests_until = now + self._rest_s
            self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)
            return justified
        if self._work_s > _IDLE_SHARE * round_s * workers * self.each and rooms:
            self._needed_at = now
        fitting = min((room.more for room in rooms), default=0)  # Further runners, by memory.
        if fitting < 0 or now - self._needed_at > _IDLE_S:
            return math.ceil(self.each / 2)
        do_most_wait = 2 * len(rooms) > len(self._rooms)
        if not (self._was_starved and do_most_wait) or now < self._rests_until:
            return self.each
        filling_a_core = statistics.median_low(room.runners for room in rooms)
        added = min(_MOST_ADDED, int(_MEMORY_SHARE * fitting / workers))
        wanted = min(_STEP * self.each, filling_a_core, self.each + added)
        if shards:  # One runner reads each.
            wanted = min(wanted, math.ceil(shards / workers))
        if wanted < _HEADROOM * self.each:
            return self.each
        self._trial = _Trial(self.each, per_s)
        return wanted

    def _end_trial(self, per_s: float) -> int:
        """How many runners the gain in rate justifies, if their number has just been raised."""
        trial, self._trial = self._trial, None
        if not (trial and trial.per_s):
            return self.each
        gain = per_s / trial.per_s
        return trial.each if gain < _LEAST_GAIN else math.ceil(_HEADROOM * gain * trial.each)
