"""How many batches a loader keeps under way, and how those are cut into splits."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from dsrun.net.bundles import BUNDLE_BYTES, BUNDLE_S

# A split costs the trainer about 0.5 ms, whatever it holds.
_PIECE_S, _PINNED_PIECE_BYTES = 0.025, 8 << 20
_MOST_BUNDLED = 64
_BYTES_PER_DEPTH = 32 << 20
_BATCHES_PER_DEPTH = 4  # As torch has with four workers.
_HEADROOM = 1.5
_MEASURES, _STEPS, _FIRST_STEPS = 8, 32, 8


class Plan(NamedTuple):
    """At most `limit` batches are under way. Each is cut in `pieces`, or `bundled` with others."""

    limit: int
    pieces: int = 1
    bundled: int = 1


class Allowed(NamedTuple):
    """What a pass permits. `depth` splits are under way for each runner, and `least` batches."""

    depth: int
    least: int = 0
    most_pieces: int = 1
    bundles: bool = False
    is_pinned: bool = False


class Pace:
    """One loader's measurements. They last from pass to pass."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.can_divide = self.can_bundle = True  # Until that has failed.
        self._work_s: collections.deque[float] = collections.deque(maxlen=_MEASURES)
        self._sizes: collections.deque[float] = collections.deque(maxlen=_MEASURES)
        self._steps: collections.deque[float] = collections.deque(maxlen=_STEPS)
        self._quickest_s = math.inf
        self._late = 0  # Batches that the trainer has waited for, once a pass had got going.
        self._taken_meanwhile = 0.0  # Batches that the trainer takes while one runner makes one.

    def begin_pass(self) -> None:
        self._quickest_s = math.inf
        self._steps.clear()
        self._steps.append(self._clock())

    def note_made(self, work_s: float, size_bytes: float) -> None:
        """Of one whole batch."""
        self._work_s.append(max(work_s, 1e-6))
        self._sizes.append(max(size_bytes, 1))
        self._quickest_s = min(self._quickest_s, work_s)

    def note_late(self) -> None:
        self._late += len(self._steps) > _FIRST_STEPS

    def note_taken(self, limit: int) -> None:
        """Uses the quickest batch, since on busy cores the others' times grow with the limit."""
        steps = self._steps
        steps.append(self._clock())
        if len(steps) >= min(_STEPS, limit + 1) and self._quickest_s < math.inf:
            self._taken_meanwhile = self._quickest_s * (len(steps) - 1) / (steps[-1] - steps[0])

    def plan(self, runners: int, allowed: Allowed) -> Plan:
        """Enough to keep the runners busy. Large batches are only as many as hide their latency."""
        is_first = len(self._steps) <= 1  # Runners join as they start, so its pieces are smaller.
        most_pieces = min(allowed.most_pieces, 2 * runners if is_first else runners)
        if not self.can_divide or runners == 1:
            most_pieces = 1
        busy = max(allowed.depth * runners, allowed.least)
        as_in_torch = allowed.least or _BATCHES_PER_DEPTH * allowed.depth
        if not self._work_s:
            return Plan(min(busy, allowed.depth if most_pieces > 1 else as_in_torch), most_pieces)
        work_s, size = sum(self._work_s) / len(self._work_s), max(self._sizes)
        # What is pinned is copied once anyway, and small blocks stay in the processor's cache.
        worthwhile = max(
            min(self._work_s) / _PIECE_S, allowed.is_pinned * size / _PINNED_PIECE_BYTES
        )
        # A few runners hold no more whole batches than torch would, and pieces cost messages.
        is_needed = is_first or allowed.is_pinned or allowed.depth * runners > as_in_torch
        pieces = max(1, min(int(worthwhile), most_pieces)) if is_needed else 1
        bundled = 1
        if allowed.bundles and self.can_bundle:
            bundled = max(1, int(min(BUNDLE_S / work_s, BUNDLE_BYTES / size, _MOST_BUNDLED)))
        if bundled > 1:
            busy = max(busy, (allowed.depth * runners + 1) * bundled)
        elif pieces > 1:
            busy = max(busy // pieces + 2 * allowed.depth, allowed.least)
        needed = math.ceil(_HEADROOM * self._taken_meanwhile / pieces) + 1
        fewest = allowed.depth + min(self._late, allowed.depth) if pieces > 1 else as_in_torch
        affordable = int(allowed.depth * _BYTES_PER_DEPTH / size)
        return Plan(min(busy, max(fewest, needed, affordable)), pieces, bundled)
