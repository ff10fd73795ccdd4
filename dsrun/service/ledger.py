"""Hands out the positions of one stream, each to exactly one worker."""

from __future__ import annotations

import dataclasses
import secrets
import time
from typing import Any

# How long a piece should keep a worker busy. Shorter pieces cost more calls, and longer ones leave
# workers idle at the end of an epoch.
_PIECE_S = 0.1
_LARGEST_PIECE = 1 << 16


@dataclasses.dataclass
class _Progress:
    passes: int = 0
    units: int = 0  # In its last piece.
    claimed_at: float = 0.0


class Ledger:
    """One gate of one epoch. Under a repeat, workers pass through the gate again and again."""

    def __init__(self, workers: list[int], unit: int, dealt: int, total: int, largest: int) -> None:
        """Sizes count positions; `total` is negative and `largest` is 0 where unknown."""
        self._workers = workers
        self._unit = unit
        self._total = total
        self._most_units = max(1, (largest or _LARGEST_PIECE) // unit)
        self._dealt = max(1, -(-dealt // unit)) * unit * len(workers)
        self._seed = secrets.randbits(32)
        self._next: list[int] = []  # The first free position of each pass.
        self._progress: dict[int, _Progress] = {}

    def enter(self, worker: int) -> dict[str, Any]:
        """Start a worker's next pass, and tell it its share of the dealt positions."""
        progress = self._progress.setdefault(worker, _Progress())
        if progress.passes == len(self._next):
            self._next.append(self._dealt)
        progress.passes += 1
        progress.units = 0
        return {
            "slot": self._workers.index(worker) if worker in self._workers else -1,
            "slots": len(self._workers),
            "dealt": self._dealt,
            "seed": (self._seed + progress.passes) % 2**32,
        }

    def claim(self, worker: int) -> tuple[int, int]:
        """The next free piece. It may lie past the stream's end, which only the worker sees."""
        progress = self._progress[worker]
        now = time.monotonic()
        fitting = int(progress.units * _PIECE_S / max(now - progress.claimed_at, 1e-6))
        units = min(fitting, 2 * progress.units, self._most_units)
        first = self._next[progress.passes - 1]
        if self._total >= 0:
            units = min(units, (self._total - first) // (2 * len(self._workers) * self._unit))
        progress.units, progress.claimed_at = max(1, units), now
        stop = self._next[progress.passes - 1] = first + progress.units * self._unit
        return first, stop
