"""Hands out the positions of one stream, each to exactly one of an epoch's parts."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import secrets
from collections.abc import Callable, Collection

from dsrun.coordinator.streams.homes import Homes
from dsrun.net.messages.workers import Deal, EnterGate, GateSizes

# How long a split should keep a worker busy. Shorter splits cost more calls, and longer ones leave
# workers idle at the end of an epoch.
_SPLIT_S = 0.1
_MOST_CLAIMS_PER_S = 2000
_LARGEST_SPLIT = 1 << 16
_DEALT_HOMES = 16  # Splits for each part.
_BEYOND_THE_END = 1 << 62


@dataclasses.dataclass
class _PartProgress:
    """How far one part has got at the gate."""

    passes: int = 0  # That it has entered.
    units: int = 0  # In its last split.
    claimed_at: float = 0.0


class SplitAllocator:
    """One gate of one epoch. Under a repeat, parts pass through the gate again and again.

    A part leaves a pass only at the stream's end, and by then all of that pass has been claimed.
    So only the newest pass has free positions. Of earlier ones, it is enough to know to whom their
    first positions were dealt, which changes only when parts come or go.
    """

    def __init__(
        self, sizes: GateSizes, floor: tuple[int, int] | None = None, *, is_exact: bool = False
    ) -> None:
        """All before `floor`, a pass and a position, was handed out by a former coordinator.

        If it `is_exact`, it remembers each part's positions until the ranks have settled them.
        """
        self._unit, self._total = sizes.unit, sizes.total
        self._fans_out = sizes.largest > 0
        self._most_units = max(1, (sizes.largest or _LARGEST_SPLIT) // sizes.unit)
        self._dealt_each = max(1, -(-sizes.dealt // sizes.unit)) * sizes.unit
        self._seed = secrets.randbits(32)
        self._newest, self._next = floor or (-1, 0)  # A pass, and its first free position.
        # From each of these passes on, until the next, the first positions go to these parts.
        self._first_passes: list[int] = [0]
        self._dealt_to: list[list[int]] = [[]]
        self._progress: dict[int, _PartProgress] = {}
        self._is_exact = is_exact
        self._low = (0, 0) if is_exact else (_BEYOND_THE_END, 0)
        self._left_out: dict[int, int] = {}  # By pass.
        self._splits: dict[int, collections.deque[tuple[int, int, int]]] = {}  # With their passes.
        self._homes: tuple[Homes, Callable[[int], int | None]] | None = None

    def send_home(self, homes: Homes, rank_of: Callable[[int], int | None]) -> None:
        """For a gate before a cache: each pass begins with the splits that the workers have."""
        self._homes = homes, rank_of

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

        One that `is_draining` leaves its passes early, so it can't be the first in a later one.
        """
        progress, number = self._progress.setdefault(part, _PartProgress()), call.number
        if number > self._newest:
            if is_draining and self._newest >= 0:
                return None
            self._newest, self._next = number, self._dealt_each * len(available)
            if not call.left_out and self._deal_homes(available):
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

    def _deal_homes(self, available: list[int]) -> bool:
        if not self._homes:
            return False
        (homes, rank_of), number = self._homes, self._newest
        parts = {rank: part for part in available if (rank := rank_of(part)) is not None}
        if not parts:
            return False
        # One that has yet to enter its first pass may be slow to start, but is behind all the same.
        begun = {rank: self._progress.get(part, _PartProgress()) for rank, part in parts.items()}
        lags = {rank: number - progress.passes for rank, progress in begun.items()}
        # Later passes keep these shares, so the luck of the start must not decide them alone.
        wanted = max(
            self._dealt_each, min(self._total // (2 * len(parts)), _DEALT_HOMES * 8 * self._unit)
        )
        units = min(-(-wanted // (_DEALT_HOMES * self._unit)), self._most_units)
        size = units * self._unit
        for rank, splits in homes.deal(lags, size, min(wanted // size, 4 * _DEALT_HOMES)).items():
            own = self._splits.setdefault(parts[rank], collections.deque())
            own.extend((number, *split) for split in splits)
        self._next = homes.stop
        return True

    def _deal_index(self, number: int) -> int:
        return bisect.bisect_right(self._first_passes, number) - 1

    def is_owed_by(self, part: int) -> bool:
        """Whether positions were given to a part in a pass that it has not begun."""
        begun = self._progress.get(part, _PartProgress()).passes
        later = self._dealt_to[self._deal_index(begun) :]
        is_dealt = begun <= self._newest and any(part in parts for parts in later)
        return is_dealt or any(split[0] >= begun for split in self._splits.get(part, ()))

    def claim(self, part: int, now: float, *, keeps: bool = False) -> tuple[int, int]:
        """The next free split. It may lie past the stream's end, which only the runner sees."""
        progress = self._progress[part]
        if progress.passes - 1 < self._newest:
            return _BEYOND_THE_END, _BEYOND_THE_END + self._unit
        # A claim's wait counts as work here, so a busy coordinator would shrink the splits, and
        # get busier still.
        split_s = max(_SPLIT_S, len(self._progress) / _MOST_CLAIMS_PER_S)
        fitting = int(progress.units * split_s / max(now - progress.claimed_at, 1e-6))
        units, first = min(fitting, 2 * progress.units, self._most_units), self._next
        if self._total >= 0:
            sharing = len(self._dealt_to[-1]) or len(self._progress)
            units = min(units, (self._total - first) // (2 * sharing * self._unit))
        progress.units, progress.claimed_at = max(1, units), now
        self._next += progress.units * self._unit
        if self._is_exact:
            splits = self._splits.setdefault(part, collections.deque())
            splits.append((self._newest, first, self._next))
        if keeps and self._homes and (rank := self._homes[1](part)) is not None:
            self._homes[0].note(first, self._next, rank)
        return first, self._next

    @property
    def open_files(self) -> int:
        """At most so many of the positions that were given out are files still being read."""
        given = self._next if self._total < 0 else min(self._next, self._total)
        return given - self._low[1] if self._fans_out else 0

    def bequeath(self, part: int, heir: int) -> None:
        """All that a part was given goes to one that has not begun."""
        self._dealt_to = [[heir if p == part else p for p in parts] for parts in self._dealt_to]
        splits = [*self._splits.pop(part, ()), *self._splits.get(heir, ())]
        self._splits[heir] = collections.deque(sorted(splits))
        self._progress.pop(part, None)

    def settle(self, low: tuple[int, int]) -> None:
        """Forget the splits before a pass and a position, which counts those left out too."""
        self._low = low = max(low, self._low)
        position = low[0], low[1] - self._left_out.get(low[0], 0)
        for splits in self._splits.values():
            while splits and (splits[0][0], splits[0][2]) <= position:
                splits.popleft()

    def keep_only(self, parts: Collection[int]) -> None:
        """Forget the other parts, and the old deals that neither these nor heirs will take up."""
        self._progress = {part: p for part, p in self._progress.items() if part in parts}
        self._splits = {part: splits for part, splits in self._splits.items() if part in parts}

        def is_needed(index: int) -> bool:
            end = self._first_passes[index + 1]
            return any(
                part in parts
                and min(self._progress.get(part, _PartProgress()).passes, self._low[0]) < end
                for part in self._dealt_to[index]
            )

        # A newcomer gets nothing in those passes, whoever they were dealt to.
        needed = next(filter(is_needed, range(1, len(self._dealt_to) - 1)), len(self._dealt_to) - 1)
        del self._first_passes[1:needed], self._dealt_to[1:needed]
