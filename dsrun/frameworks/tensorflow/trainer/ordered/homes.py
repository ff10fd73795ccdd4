"""Where a cached segment's splits were made, so that later passes ask that worker for the same."""

from __future__ import annotations

_MOST_SPLITS = 100_000
_REFUSALS = 64  # After so many, the workers' caches are taken to be full.

Place = tuple[int, int]  # A split's first input, and its offset in that input's lane.
LANE = -1  # As an offset, it stands for how many inputs the lane has.


class SplitHomes:
    """For one segment, over all of its passes. One that is not cached remembers nothing."""

    def __init__(self, *, is_cached: bool) -> None:
        self._refusals = 0 if is_cached else _REFUSALS
        self._counts: dict[Place, int] = {}
        self.ranks: dict[Place, int] = {}

    def count(self, place: Place, usual: int) -> int:
        """How large the split is to be."""
        if self._refusals < _REFUSALS and len(self._counts) < _MOST_SPLITS:
            return self._counts.setdefault(place, usual)
        return self._counts.get(place, usual)

    def is_known(self, place: Place) -> bool:
        return place in self._counts

    def note(self, place: Place, rank: int, *, is_kept: bool) -> None:
        """Which worker has answered, and whether it keeps that answer."""
        if is_kept:
            self.ranks[place], self._refusals = rank, 0
        elif self.is_known(place):
            self.ranks.pop(place, None)
            self._refusals += 1
