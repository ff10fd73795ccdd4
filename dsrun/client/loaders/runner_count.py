"""Decides how many runners a loader has on each worker.

A *runner* is a process that makes *splits*, which are pieces of a loader's work. A worker normally
has one for each loader, since it has one core. But where samples mostly wait, as for a remote
store, several can share that core. A runner that has mostly waited says so in its answer, with a
`Headroom`: how many like it would fill a core, and how many more would fit in memory.

The rate of elements is measured in *rounds*. A *trial* raises the count, and the next round shows
how much of the raise is worth keeping. The scheduler knows only one runner for each worker, so it
is given a *copy* of the worker's record for each further runner.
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

_ROUND_S, _SPLITS_PER_RUNNER = 0.25, 2  # The least time and the least work of a round.
_LONGEST_GAP_S = 1.0  # A longer gap between two ticks is a pause, as between two passes.
_START_S = 3.0  # How long a round is put off for new runners that have not answered yet.
# A trial multiplies the count by at most _STEP, and adds at most _MOST_ADDED. Starting many runners
# at once takes the cores from those that work.
_STEP, _MOST_ADDED = 4, 32
_LEAST_GAIN = 1.2  # A trial that multiplies the rate by less is undone.
# A trial keeps this many times the runners that its gain explains. So a raise by a smaller factor
# is not tried.
_HEADROOM = 1.5
# The pause after a trial that was cut back. It doubles each time.
_FIRST_REST_S, _LONGEST_REST_S = 5.0, 300.0
# The count is halved once runners have worked less than this share of their time for this long.
_IDLE_SHARE, _IDLE_S = 0.3, 10.0
# The share of the free memory that new runners may take. It is small, since a runner grows as it
# touches the dataset's objects.
_MEMORY_SHARE = 0.25


def copies_of(worker: WorkerInfo, count: int) -> list[WorkerInfo]:
    """Returns `count` records: the worker's, and copies that pass for other workers.

    A copy's `incarnation`, which is the worker's id, has "+1", "+2" and so on appended.
    """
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
        # From the latest answers. None stands for a runner that has not mostly waited.
        self._rooms: collections.deque[Headroom | None] = collections.deque(maxlen=9)
        self._trial: _Trial | None = None
        # `_changed_at` is when the count last changed, and `_needed_at` when it was last justified.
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

        `runners` are those on this rank's `workers`. `is_starved` says that the trainer is waiting.
        The round starts anew while runners are starting, or while open shards are moving between
        them (`is_moving`), since the rate says little then.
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
        """Decides the next round's count.

        It is cut back if a trial has gained too little. It is halved if memory is short, or the
        runners have long been idle or no longer mostly wait. It is raised, as a trial, if the
        trainer has waited and most answers say that their samples wait.
        """
        round_s, rooms = now - self._began_at, list(filter(None, self._rooms))
        # Splits that end in this round may have begun long before it, so the round counts as at
        # least as long as each runner's share of their work.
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
        if shards:  # Each open shard is read by one runner, so more would have no work.
            wanted = min(wanted, math.ceil(shards / workers))
        if wanted < _HEADROOM * self.each:
            return self.each
        self._trial = _Trial(self.each, per_s)
        return wanted

    def _end_trial(self, per_s: float) -> int:
        """Ends the trial, and returns how many runners its gain in rate justifies.

        Without a trial, that is the present count.
        """
        trial, self._trial = self._trial, None
        if not (trial and trial.per_s):
            return self.each
        gain = per_s / trial.per_s
        return trial.each if gain < _LEAST_GAIN else math.ceil(_HEADROOM * gain * trial.each)
