"""Hands out the positions of a stream's input, each to exactly one of an epoch's parts.

A *part* is one worker's share of an epoch. Every part runs the same input up to a *gate*, which
lets only that part's positions through. In `list_files(...).interleave(read)`, for example, a
position is a file. A *pass* is one round of a repeated input. The first positions of a pass are
*dealt* evenly, so that each part has work however late it starts. The rest are *claimed* as parts
need them, in ranges called *splits*. A *unit* is as many positions as make a whole batch.

In an *exact* stream, a part that is lost gets a *replacement*, which takes over its positions.
Positions are *settled* once the trainers have consumed them for good, so that no replacement will
need them. Where the pipeline has a cache() after the gate, each worker is given the same splits in
every pass, since it has cached what comes of them.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import heapq
import random
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence

from dsrun.net.messages.workers import Deal, EnterGate, GateSizes

# How long a split should keep a worker busy. Shorter splits cost more calls, and longer ones leave
# workers idle at the end of an epoch.
_SPLIT_S = 0.1
_MOST_CLAIMS_PER_S = 2000  # Over all parts. With many parts, splits grow to keep to this.
_LARGEST_SPLIT = 1 << 16
_BEYOND_THE_END = 1 << 62  # A position that no stream reaches. A part that gets it ends its pass.
_NO_PASS = -1  # Comes before the first.
_CACHED_SPLITS_EACH = 16  # About so many are dealt to each part, where a cache follows the gate.
_MOST_CACHED_SPLITS = 100_000
# Under a repeat, a worker that is this many passes behind gets none of its cached splits. Otherwise
# the other workers' examples would come more often than its own, for as long as the stream is read.
_MOST_LAG = 5


@dataclasses.dataclass
class _PartProgress:
    """How far one part has got at the gate."""

    passes: int = 0  # How many it has entered.
    units: int = 0  # The size of its last split.
    claimed_at: float = 0.0


class SplitAllocator:
    """Hands out the positions of one gate in one epoch.

    Under a repeat, parts pass through the gate again and again. A part leaves a pass only at the
    stream's end, and by then all of that pass has been claimed. So only the newest pass has free
    positions. Of earlier ones, it is enough to know to whom their first positions were dealt, which
    changes only when parts come or go.
    """

    def __init__(
        self, sizes: GateSizes, floor: tuple[int, int] | None = None, *, is_exact: bool = False
    ) -> None:
        """`floor` is the pass and the position up to which a former coordinator has handed out.

        If it `is_exact`, it remembers each part's positions until they are settled.
        """
        self._unit, self._total = sizes.unit, sizes.total
        # The planner limits a split's size where a position expands into many examples, as a file
        # does.
        self._positions_are_files = sizes.largest > 0
        self._most_units = max(1, (sizes.largest or _LARGEST_SPLIT) // sizes.unit)
        # Rounded up to units.
        self._dealt_each = max(1, -(-sizes.dealt // sizes.unit)) * sizes.unit
        self._seed = secrets.randbits(32)
        self._newest, self._next = floor or (_NO_PASS, 0)  # A pass, and its first free position.
        # From each of these passes on, until the next, the first positions go to these parts.
        self._first_passes: list[int] = [0]
        self._dealt_to: list[list[int]] = [[]]
        self._progress: dict[int, _PartProgress] = {}
        self._is_exact = is_exact
        # The pass and the position before which no split will have to be made again.
        self._settled = (0, 0) if is_exact else (_BEYOND_THE_END, 0)
        # For each pass, how many positions were delivered before the epoch was resumed or started
        # over. The positions that are handed out here skip those.
        self._left_out: dict[int, int] = {}
        # Each part's splits, as their pass, first position and stop.
        self._splits: dict[int, collections.deque[tuple[int, int, int]]] = {}
        self._cache: tuple[CachedSplits, Callable[[int], int | None]] | None = None

    def follow_cache(self, cached: CachedSplits, rank_of: Callable[[int], int | None]) -> None:
        """Begin each pass by giving the workers the splits that they have cached.

        `rank_of` gives the rank of a part's worker, if it has one.
        """
        self._cache = cached, rank_of

    def first_of(self, part: int) -> tuple[int, int]:
        """The pass and the position before which a part that has not begun will get nothing."""
        deals = zip(self._first_passes, self._dealt_to)
        firsts = [(number, 0) for number, parts in deals if part in parts]
        firsts += [split[:2] for split in self._splits.get(part, ())]
        return min([*firsts, (max(self._newest, 0), self._next)])

    def enter(
        self, part: int, call: EnterGate, available: list[int], *, is_draining: bool = False
    ) -> Deal | None:
        """Start a part's pass, and tell it its share of the dealt positions.

        The first part to enter a pass has it dealt to the `available` parts. A part that
        `is_draining`, because its worker is leaving, ends its passes early. So its coming does not
        show that the newest pass is used up, and it gets None where it would be the first in a
        later one.
        """
        progress, number = self._progress.setdefault(part, _PartProgress()), call.number
        if number > self._newest:
            if is_draining and self._newest != _NO_PASS:
                return None
            self._newest, self._next = number, self._dealt_each * len(available)
            # Cached splits take the place of the even deal. They don't fit a pass that skips
            # positions.
            if not call.left_out and self._deal_cached(available):
                available = []
            if available != self._dealt_to[-1]:
                self._first_passes.append(number)
                self._dealt_to.append(available)
        if call.left_out:
            self._left_out[number] = call.left_out
        progress.passes, progress.units = number + 1, 0
        parts = self._dealt_to[self._deal_index(number)]
        return Deal(
            own=[slot for slot, owner in enumerate(parts) if owner == part],
            slots=max(1, len(parts)),
            dealt=self._dealt_each * len(parts),
            seed=(self._seed + number) % 2**32,
            splits=[split[1:] for split in self._splits.get(part, ()) if split[0] == number],
            free=self._next if number == self._newest else _BEYOND_THE_END,
        )

    def _deal_cached(self, available: list[int]) -> bool:
        """Give each part the newest pass's splits that its worker has cached.

        Returns False if it has dealt nothing, because there is no cache or no part has a worker.
        """
        if not self._cache:
            return False
        (cached, rank_of), number = self._cache, self._newest
        parts = {rank: part for part in available if (rank := rank_of(part)) is not None}
        if not parts:
            return False
        # A part that has yet to enter its first pass may only be slow to start, but counts as
        # behind.
        begun = {rank: self._progress.get(part, _PartProgress()) for rank, part in parts.items()}
        lags = {rank: number - progress.passes for rank, progress in begun.items()}
        # Later passes keep the first pass's shares, so which worker starts first must not decide
        # them alone. Each part is therefore dealt half of its even share, up to a limit, in `count`
        # splits of `size` positions.
        wanted = max(
            self._dealt_each,
            min(self._total // (2 * len(parts)), _CACHED_SPLITS_EACH * 8 * self._unit),
        )
        units = min(-(-wanted // (_CACHED_SPLITS_EACH * self._unit)), self._most_units)
        size = units * self._unit
        count = min(wanted // size, 4 * _CACHED_SPLITS_EACH)
        for rank, splits in cached.deal(lags, size, count).items():
            own = self._splits.setdefault(parts[rank], collections.deque())
            own.extend((number, *split) for split in splits)
        self._next = cached.stop
        return True

    def _deal_index(self, number: int) -> int:
        """The index of the entry in `_dealt_to` that holds for a pass."""
        return bisect.bisect_right(self._first_passes, number) - 1

    def is_owed_by(self, part: int) -> bool:
        """Whether positions were given to a part in a pass that it has not begun."""
        begun = self._progress.get(part, _PartProgress()).passes
        later = self._dealt_to[self._deal_index(begun) :]
        is_dealt = begun <= self._newest and any(part in parts for parts in later)
        return is_dealt or any(split[0] >= begun for split in self._splits.get(part, ()))

    def claim(self, part: int, now: float, *, will_cache: bool = False) -> tuple[int, int]:
        """Give a part the next free split, as its first position and its stop.

        The split may lie past the stream's end, which only the worker sees. `will_cache` says that
        the worker has room to cache what comes of it.
        """
        progress = self._progress[part]
        if progress.passes - 1 < self._newest:  # The part is in an earlier pass, which is used up.
            return _BEYOND_THE_END, _BEYOND_THE_END + self._unit
        # A split should take `split_s` at the pace of the last one, and at most doubles in size.
        # The wait for a claim's answer counts as work here. So without _MOST_CLAIMS_PER_S, a busy
        # coordinator would shrink the splits, and get busier still.
        split_s = max(_SPLIT_S, len(self._progress) / _MOST_CLAIMS_PER_S)
        fitting = int(progress.units * split_s / max(now - progress.claimed_at, 1e-6))
        units, first = min(fitting, 2 * progress.units, self._most_units), self._next
        if self._total >= 0:  # Splits shrink towards a known end, so that parts finish together.
            sharing = len(self._dealt_to[-1]) or len(self._progress)
            units = min(units, (self._total - first) // (2 * sharing * self._unit))
        progress.units, progress.claimed_at = max(1, units), now
        self._next += progress.units * self._unit
        if self._is_exact:
            splits = self._splits.setdefault(part, collections.deque())
            splits.append((self._newest, first, self._next))
        if will_cache and self._cache:
            cached, rank_of = self._cache
            if (rank := rank_of(part)) is not None:
                cached.note(first, self._next, rank)
        return first, self._next

    @property
    def open_files(self) -> int:
        """An upper bound on how many files are still being read. It is 0 for any other input."""
        given = self._next if self._total < 0 else min(self._next, self._total)
        return given - self._settled[1] if self._positions_are_files else 0

    def transfer(self, part: int, replacement: int) -> None:
        """Give all of a part's positions to its replacement, which has not begun."""
        self._dealt_to = [
            [replacement if p == part else p for p in parts] for parts in self._dealt_to
        ]
        splits = [*self._splits.pop(part, ()), *self._splits.get(replacement, ())]
        self._splits[replacement] = collections.deque(sorted(splits))
        self._progress.pop(part, None)

    def settle(self, low: tuple[int, int]) -> None:
        """Forget the splits before `low`, a pass and a position, since they are settled.

        That position also counts those that the pass leaves out, which the splits' positions don't.
        """
        self._settled = low = max(low, self._settled)
        position = low[0], low[1] - self._left_out.get(low[0], 0)
        for splits in self._splits.values():
            while splits and (splits[0][0], splits[0][2]) <= position:
                splits.popleft()

    def keep_only(self, parts: Collection[int]) -> None:
        """Forget all other parts, and the old deals that neither these nor replacements need."""
        self._progress = {part: p for part, p in self._progress.items() if part in parts}
        self._splits = {part: splits for part, splits in self._splits.items() if part in parts}

        # A deal is needed while one of its parts has yet to finish its passes, or those are not
        # settled.
        def is_needed(index: int) -> bool:
            end = self._first_passes[index + 1]
            return any(
                part in parts
                and min(self._progress.get(part, _PartProgress()).passes, self._settled[0]) < end
                for part in self._dealt_to[index]
            )

        # Entry 0, which deals to nobody, then covers the dropped passes. That is right for a part
        # that comes later, which gets nothing in them.
        needed = next(filter(is_needed, range(1, len(self._dealt_to) - 1)), len(self._dealt_to) - 1)
        del self._first_passes[1:needed], self._dealt_to[1:needed]


@dataclasses.dataclass
class _CachedSplit:
    """A range of positions, and the rank of the worker that has cached what comes of them."""

    first: int
    stop: int
    rank: int

    @property
    def size(self) -> int:
        return self.stop - self.first


class CachedSplits:
    """Remembers which worker has cached each split of a gate, to give it the same in later passes.

    It lasts over all epochs of a stream, and covers the positions before `stop`. Those after it are
    claimed anew in each pass.
    """

    def __init__(self) -> None:
        self._splits: list[_CachedSplit] = []

    @property
    def stop(self) -> int:
        return self._splits[-1].stop if self._splits else 0

    def note(self, first: int, stop: int, rank: int) -> None:
        """Record that a worker with room in its cache has claimed a split.

        The split is ignored if it would leave a gap, or if too many are recorded.
        """
        if first == self.stop and len(self._splits) < _MOST_CACHED_SPLITS:
            self._splits.append(_CachedSplit(first, stop, rank))

    def deal(
        self, lags: Mapping[int, int], size: int, count: int
    ) -> dict[int, list[tuple[int, int]]]:
        """Each worker's splits for a pass, by its rank.

        `lags` says how many passes each worker is behind. One that is over a pass behind lends some
        of its splits to those that are furthest ahead, and all of them from _MOST_LAG on. The first
        pass deals each worker `count` splits of this `size`, however late it starts.
        """
        ranks = list(lags)
        if not self._splits:
            for _ in range(count):
                for rank in random.sample(ranks, len(ranks)):
                    self.note(self.stop, self.stop + size, rank)
        shares = self._shares(ranks)
        least = min(lags.values())
        ahead = [rank for rank in ranks if lags[rank] == least]
        for rank in set(ranks) - set(ahead):
            excess_lag = min(max(lags[rank] - 1, 0), _MOST_LAG - 1)
            lent = len(shares[rank]) * excess_lag / (_MOST_LAG - 1)
            # It always lends the same splits to the same workers, which then have them cached too.
            for _ in range(round(lent)):
                shares[ahead[len(shares[rank]) % len(ahead)]].append(shares[rank].pop())
        return {rank: sorted((s.first, s.stop) for s in own) for rank, own in shares.items()}

    def _shares(self, ranks: Sequence[int]) -> dict[int, list[_CachedSplit]]:
        """The splits of each of these workers, after moving some for good to even out their loads.

        Splits move only from workers that are gone, and to those that are new.
        """
        shares: dict[int, list[_CachedSplit]] = collections.defaultdict(list)
        for split in self._splits:
            shares[split.rank].append(split)
        fair, loads = self.stop / len(ranks), {r: sum(s.size for s in shares[r]) for r in ranks}
        free = [split for rank in set(shares) - set(ranks) for split in shares.pop(rank)]
        if 0 in loads.values():  # A worker is new, so the others give up their excess.
            for rank in ranks:
                while len(shares[rank]) > 1 and loads[rank] - shares[rank][-1].size / 2 > fair:
                    free.append(shares[rank].pop())
                    loads[rank] -= free[-1].size
        # The largest free split goes to the worker with the least load, and so on.
        lightest = sorted((load, rank) for rank, load in loads.items())
        for split in sorted(free, key=lambda split: -split.size):
            load, split.rank = lightest[0]
            heapq.heapreplace(lightest, (load + split.size, split.rank))
            shares[split.rank].append(split)
        return shares
