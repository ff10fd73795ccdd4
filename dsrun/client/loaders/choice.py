"""The scheduler's policy: which workers a rank uses, and which runner makes the next split.

A runner's pace is the shortest of its latest times for one batch. `remote` runners are on the
service's workers, and `local` ones are forks of the trainer.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from dsrun.client.loaders.splits import Runner

_FEWEST_WORKERS = 2  # So that one can take over at once.
_DEPTH = 2  # One split being made and one waiting, so that a worker never waits for a request.
_LATE_S, _LATE_FACTOR = 2.0, 5
_FORGET_S, _FORGET_FACTOR = 1.0, 10
_BEHIND_S, _BEHIND_FACTOR = 0.05, 2
_AS_QUICK = 0.9  # Paces are not known more exactly.


def workers_for(rank: int, size: int, known: Collection[int], up: Collection[int]) -> list[int]:
    """The ranks of the workers that one trainer rank uses: its share of them, and at least two.

    If every rank used every worker, each pair would cost a runner. Shares are cut from all `known`
    workers, those being restarted too, so a restart moves no others.
    """
    ring = sorted(known)
    first, stop = rank * len(ring) // size, math.ceil((rank + 1) * len(ring) / size)
    in_turn = [worker for worker in ring[first:] + ring[:first] if worker in up]
    return in_turn[: max(stop - first, _FEWEST_WORKERS)]


def quickest(runners: Sequence[Runner], now: float) -> Runner | None:
    """The runner that would have a new split first, or None if it is better to ask later.

    Splits are taken in order, so each one that a slow worker gets holds up all that follow.
    """
    best_s = _best_pace_s(runners) or 1.0

    def done_in_s(runner: Runner) -> float:
        pace_s = min(runner.times_s, default=best_s)
        if not runner.owed and now - runner.since > max(_FORGET_S, _FORGET_FACTOR * pace_s):
            return 0.0  # It may have recovered.
        return (len(runner.owed) + 1) * pace_s

    best = min(runners, key=done_in_s, default=None)
    if best and len(best.owed) >= _DEPTH:
        # A worker about as quick as the full one is better than none.
        spare = [runner for runner in runners if len(runner.owed) < _DEPTH]
        near = [runner for runner in spare if done_in_s(runner) <= 1.25 * done_in_s(best)]
        return min(near, key=done_in_s, default=None)
    return best


def late(runners: Sequence[Runner], now: float) -> list[Runner]:
    """The runners whose split takes far longer than splits do."""
    return _slower(runners, _LATE_S, _LATE_FACTOR * _best_pace_s(runners), now)


def _slower(runners: Sequence[Runner], least_s: float, pace_s: float, now: float) -> list[Runner]:
    """The runners that have been at a split for over `pace_s` a batch, and over `least_s`."""
    busy = [runner for runner in runners if runner.owed and pace_s]
    return [one for one in busy if now - one.since > max(least_s, pace_s * one.owed[0].batches)]


def keeps_up(remote: Sequence[Runner], local: Sequence[Runner], helpers: int) -> bool:
    """Whether these workers alone are as quick as so many forks of the trainer would be."""
    rate = sum(1 / max(min(runner.times_s), 1e-6) for runner in remote if runner.times_s)
    return rate * _best_pace_s(local) >= _AS_QUICK * helpers


def behind(remote: Sequence[Runner], local: Sequence[Runner], now: float) -> list[Runner]:
    """The workers' runners that are still on a split which a fork would long have made."""
    return _slower(remote, _BEHIND_S, _BEHIND_FACTOR * _best_pace_s(local), now)


def idle(remote: Sequence[Runner], local: Sequence[Runner]) -> Runner | None:
    """A worker that has nothing to do, and is not known to be far slower than a fork."""
    limit_s = _BEHIND_FACTOR * _best_pace_s(local) or math.inf
    return next((r for r in remote if not r.owed and min(r.times_s, default=0) <= limit_s), None)


def stuck_after_s(runners: Sequence[Runner], timeout_s: float) -> float:
    """How long a runner may go without progress before it counts as stuck."""
    return max(timeout_s / 2, _LATE_S, _LATE_FACTOR * _best_pace_s(runners))


def _best_pace_s(runners: Sequence[Runner]) -> float:
    """The quickest runner's pace, or 0 while none has answered."""
    return min((min(runner.times_s) for runner in runners if runner.times_s), default=0.0)
