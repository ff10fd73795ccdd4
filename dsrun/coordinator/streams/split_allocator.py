"""Hands out the positions of one stream, each to exactly one of an epoch's parts."""

from __future__ import annotations

import dataclasses
import secrets
import time
from collections.abc import Sequence
from typing import Any

# How long a piece should keep a worker busy. Shorter pieces cost more calls, and longer ones leave
# workers idle at the end of an epoch.
_PIECE_S = 0.1
_MOST_CLAIMS_PER_S = 2000
_LARGEST_PIECE = 1 << 16
_BEYOND_THE_END = 1 << 62


@dataclasses.dataclass
class _Progress:
    passes: int = 0
    units: int = 0  # In its last piece.
    claimed_at: float = 0.0
    claimed: int = 0  # Units within the stream, in all of its pieces.


@dataclasses.dataclass
class _Pass:
    workers: list[int]  # Those that its first positions are dealt to.
    dealt: int
    next: int  # The first free position.


class Ledger:
    """One gate of one epoch. Under a repeat, workers pass through the gate again and again."""

    def __init__(
        self, unit: int, dealt: int, total: int, largest: int, floor: Sequence[int] | None = None
    ) -> None:
        """Sizes count positions; `total` is negative and `largest` is 0 where unknown.

        All before `floor`, a pass and a position, was handed out by a former coordinator.
        """
        self.units = -(-total // unit) if total >= 0 else None
        self._floor = floor or (-1, 0)
        self._unit = unit
        self._total = total
        self._most_units = max(1, (largest or _LARGEST_PIECE) // unit)
        self._dealt_each = max(1, -(-dealt // unit)) * unit
        self._seed = secrets.randbits(32)
        self._passes: list[_Pass] = []
        self._progress: dict[int, _Progress] = {}

    def enter(self, worker: int, available: list[int]) -> dict[str, Any]:
        """Start a worker's next pass, and tell it its share of the dealt positions."""
        progress = self._progress.setdefault(worker, _Progress())
        if progress.passes == len(self._passes):
            if self._passes and self._passes[-1].workers == available:
                available = self._passes[-1].workers  # An endless stream has many passes.
            dealt = self._dealt_each * len(available)
            current, (last, position) = _Pass(available, dealt, dealt), self._floor
            if progress.passes <= last:
                current = _Pass(
                    available, 0, position if progress.passes == last else _BEYOND_THE_END
                )
            self._passes.append(current)
        current = self._passes[progress.passes]
        progress.passes += 1
        progress.units = 0
        return {
            "number": progress.passes - 1,
            "slot": current.workers.index(worker) if worker in current.workers else -1,
            "slots": len(current.workers),
            "dealt": current.dealt,
            "seed": (self._seed + progress.passes) % 2**32,
        }

    def is_owed_by(self, worker: int) -> bool:
        """Whether positions were dealt to a worker in a pass that it has not begun."""
        begun = self._progress.get(worker, _Progress()).passes
        return any(worker in later.workers for later in self._passes[begun:])

    def claim(self, worker: int) -> tuple[int, int]:
        """The next free piece. It may lie past the stream's end, which only the worker sees."""
        progress = self._progress[worker]
        now = time.monotonic()
        # A claim's wait counts as work here, so a busy coordinator would shrink the pieces, and
        # get busier still.
        piece_s = max(_PIECE_S, len(self._progress) / _MOST_CLAIMS_PER_S)
        fitting = int(progress.units * piece_s / max(now - progress.claimed_at, 1e-6))
        units = min(fitting, 2 * progress.units, self._most_units)
        current = self._passes[progress.passes - 1]
        first = current.next
        if self._total >= 0:
            units = min(units, (self._total - first) // (2 * len(current.workers) * self._unit))
        progress.units, progress.claimed_at = max(1, units), now
        current.next += progress.units * self._unit
        if self.units is not None:
            progress.claimed += max(0, min(progress.units, self.units - first // self._unit))
        return first, current.next

    def units_of(self, worker: int) -> int | None:
        """How many units a worker has been given, where that is certain."""
        if len(self._passes) != 1 or self._passes[0].dealt > self._total:
            return None
        dealt = self._dealt_each // self._unit if worker in self._passes[0].workers else 0
        return dealt + self._progress.get(worker, _Progress()).claimed
