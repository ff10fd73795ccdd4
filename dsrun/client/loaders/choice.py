"""Which workers a rank uses, and which of them makes the next piece."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from dsrun.client.loaders.link import Link

_FEWEST_WORKERS = 2  # So that one can take over at once.
_DEPTH = 2  # One piece being made and one waiting, so that a worker never waits for a request.
_LATE_S, _LATE_FACTOR = 2.0, 5
_FORGET_S, _FORGET_FACTOR = 1.0, 10


def workers_for(rank: int, size: int, known: Collection[int], up: Collection[int]) -> list[int]:
    """A rank's part of the workers. Each rank on each worker would be a process for every pair.

    Parts are cut from all workers that were ever `known`, so one worker's loss moves no others.
    """
    ring = sorted(known)
    first, stop = rank * len(ring) // size, math.ceil((rank + 1) * len(ring) / size)
    in_turn = [worker for worker in ring[first:] + ring[:first] if worker in up]
    return in_turn[: max(stop - first, _FEWEST_WORKERS)]


def quickest(links: Sequence[Link], now: float) -> Link | None:
    """The link that would have a new piece first, or None if it is better to ask later.

    Pieces are taken in order, so each one that a slow worker gets holds up all that follow.
    """
    best_s = _best_pace_s(links) or 1.0

    def done_in_s(link: Link) -> float:
        pace_s = min(link.times_s, default=best_s)
        if not link.owed and now - link.since > max(_FORGET_S, _FORGET_FACTOR * pace_s):
            return 0.0  # It may have recovered.
        return (len(link.owed) + 1) * pace_s

    best = min(links, key=done_in_s, default=None)
    if best and len(best.owed) >= _DEPTH:
        # A worker about as quick as the full one is better than none.
        spare = [link for link in links if len(link.owed) < _DEPTH]
        near = [link for link in spare if done_in_s(link) <= 1.25 * done_in_s(best)]
        return min(near, key=done_in_s, default=None)
    return best


def late(links: Sequence[Link], now: float) -> list[Link]:
    """The links whose piece takes far longer than pieces do."""
    best_s = _best_pace_s(links)
    limit_s = max(_LATE_S, _LATE_FACTOR * best_s) if best_s else math.inf
    return [link for link in links if link.owed and now - link.since > limit_s]


def _best_pace_s(links: Sequence[Link]) -> float:
    return min((min(link.times_s) for link in links if link.times_s), default=0.0)
