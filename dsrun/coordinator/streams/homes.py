"""Remembers which worker has cached each split of a gate, so that later passes give it the same."""

from __future__ import annotations

import collections
import dataclasses
import heapq
import random
from collections.abc import Mapping, Sequence

_MOST_SPLITS = 100_000
# Under a repeat, a worker that is this many passes behind gets nothing. Or the examples of the
# others would come more often than its own, for as long as the stream is read.
_MOST_LAG = 5


@dataclasses.dataclass
class _Split:
    first: int
    stop: int
    rank: int

    @property
    def size(self) -> int:
        return self.stop - self.first


class Homes:
    """The splits before `stop`, over all of a run's epochs. Those after it are claimed anew."""

    def __init__(self) -> None:
        self._splits: list[_Split] = []

    @property
    def stop(self) -> int:
        return self._splits[-1].stop if self._splits else 0

    def note(self, first: int, stop: int, rank: int) -> None:
        """A worker with room in its cache has claimed a split."""
        if first == self.stop and len(self._splits) < _MOST_SPLITS:
            self._splits.append(_Split(first, stop, rank))

    def deal(
        self, lags: Mapping[int, int], size: int, count: int
    ) -> dict[int, list[tuple[int, int]]]:
        """Each worker's splits for a pass. `lags` says how many passes each rank is behind.

        The first pass deals each `count` splits of this `size`, however late it starts.
        """
        ranks = list(lags)
        for _ in range(0 if self._splits else count):
            for rank in random.sample(ranks, len(ranks)):
                self.note(self.stop, self.stop + size, rank)
        shares = self._shares(ranks)
        least = min(lags.values())
        ahead = [rank for rank in ranks if lags[rank] == least]
        for rank in set(ranks) - set(ahead):
            lent = len(shares[rank]) * min(max(lags[rank] - 1, 0), _MOST_LAG - 1) / (_MOST_LAG - 1)
            for _ in range(round(lent)):  # Always the same ones, which then are cached twice.
                shares[ahead[len(shares[rank]) % len(ahead)]].append(shares[rank].pop())
        return {rank: sorted((s.first, s.stop) for s in own) for rank, own in shares.items()}

    def _shares(self, ranks: Sequence[int]) -> dict[int, list[_Split]]:
        """Splits move for good from workers that are gone, and to those that are new."""
        shares: dict[int, list[_Split]] = collections.defaultdict(list)
        for split in self._splits:
            shares[split.rank].append(split)
        fair, loads = self.stop / len(ranks), {r: sum(s.size for s in shares[r]) for r in ranks}
        free = [split for rank in set(shares) - set(ranks) for split in shares.pop(rank)]
        for rank in ranks if 0 in loads.values() else []:
            while len(shares[rank]) > 1 and loads[rank] - shares[rank][-1].size / 2 > fair:
                free.append(shares[rank].pop())
                loads[rank] -= free[-1].size
        lightest = sorted((load, rank) for rank, load in loads.items())
        for split in sorted(free, key=lambda split: -split.size):
            load, split.rank = lightest[0]
            heapq.heapreplace(lightest, (load + split.size, split.rank))
            shares[split.rank].append(split)
        return shares
