"""The scheduler's policy: which workers a rank uses, and which runner makes the next split.

A split is a piece of a loader's work, such as a batch, and a runner is a process that makes splits.
`remote` runners are on the service's workers, and `local` ones are forks of the trainer. A runner
*owes* the splits that it was asked for and has not answered. Its *pace* is the shortest of its
latest times for one batch, and its `since` is when it began its present split or fell idle.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from dsrun.client.loaders.splits import Runner

_FEWEST_WORKERS = 2  # So that one can take over at once.
_DEPTH = 2  # One split being made and one waiting, so that a worker never waits for a request.
# Each of these pairs is a least time and a multiple of a pace, and both must be exceeded. This one
# says when a split is late, against the quickest runner's pace.
_LATE_S, _LATE_FACTOR = 2.0, 5
_FORGET_S, _FORGET_FACTOR = 1.0, 10  # When an idle runner's own pace is out of date.
_BEHIND_S, _BEHIND_FACTOR = 0.05, 2  # When a worker is behind, against a fork's pace.
_AS_QUICK = 0.9  # This share of a rate counts as equal, since paces are not known more exactly.


def workers_for(rank: int, size: int, known: Collection[int], up: Collection[int]) -> list[int]:
    """The ranks of the workers that trainer `rank` of `size` uses: its share, and at least two.

    If every rank used every worker, each pair would cost a runner. Shares are cut from all `known`
    workers, including those that are being restarted, so that a restart moves no other share. In
    place of a worker that is not `up`, a rank takes the next one after its share.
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
            # It has long been passed over as slow, and may have recovered, so it gets a try.
            return 0.0
        return (len(runner.owed) + 1) * pace_s

    best = min(runners, key=done_in_s, default=None)
    if best and len(best.owed) >= _DEPTH:
        # The best runner has a full queue. One with room is used if it is at most 25% later.
        spare = [runner for runner in runners if len(runner.owed) < _DEPTH]
        near = [runner for runner in spare if done_in_s(runner) <= 1.25 * done_in_s(best)]
        return min(near, key=done_in_s, default=None)
    return best


def late(runners: Sequence[Runner], now: float) -> list[Runner]:
    """The runners whose present split takes far longer than the quickest runner's pace."""
    return _slower(runners, _LATE_S, _LATE_FACTOR * _best_pace_s(runners), now)


def _slower(runners: Sequence[Runner], least_s: float, pace_s: float, now: float) -> list[Runner]:
    """The runners whose present split has taken over `least_s`, and over `pace_s` for each batch.

    There are none while `pace_s` is 0, which means unknown.
    """
    busy = [runner for runner in runners if runner.owed and pace_s]
    return [one for one in busy if now - one.since > max(least_s, pace_s * one.owed[0].batches)]


def keeps_up(remote: Sequence[Runner], local: Sequence[Runner], helpers: int) -> bool:
    """Whether the workers together are about as quick as `helpers` forks would be."""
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
