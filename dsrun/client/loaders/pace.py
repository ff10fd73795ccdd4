"""How large a reader's splits should be, and how many of them should be under way.

Each split costs the trainer about 0.5 ms whatever it holds, so small ones waste its time. Large
ones hold memory, and leave workers idle at the end of a pass. Timing never changes the data.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from dsrun.net.bundles import BUNDLE_BYTES, BUNDLE_S

_GROWTH = 4  # A split is at most so many times as large as one that has been measured.
_KEPT = 0.7  # The weight of earlier splits in the averages.
_LEAST_BYTES = 64  # What Python spends on an element, however small it is.
_WIDE_OVERRUN = 8  # To use all of a runner's cores, a split may exceed its bytes by this factor.

_PIECE_S, _PINNED_PIECE_BYTES = 0.025, 8 << 20
_BYTES_PER_DEPTH = 32 << 20
_BATCHES_PER_DEPTH = 4  # As torch has with four workers.
_HEADROOM = 1.5
_MEASURES, _STEPS, _FIRST_STEPS = 8, 32, 8


class SplitLimits(NamedTuple):
    """The most that one split should take and hold. A unit is an element, a record or a batch."""

    seconds: float
    size_bytes: int
    units: int

    def units_that_fit(self, unit_s: float, unit_bytes: float, width: int = 1) -> int:
        """How many units stay within the limits, and at least one.

        A runner works on `width` units at once, in `unit_s`, so fewer would take just as long.
        """
        by_time = max(1, int(self.seconds / max(unit_s, 1e-9))) * width
        by_size = max(1, int(self.size_bytes / unit_bytes))
        by_size = max(by_size, min(width, _WIDE_OVERRUN * by_size))
        return min(by_time, by_size, self.units)


_BUNDLE_LIMITS = SplitLimits(BUNDLE_S, BUNDLE_BYTES, 64)


class Pace:
    """Sizes a reader's splits by the time and the bytes that its earlier ones have taken."""

    def __init__(self, limits: SplitLimits) -> None:
        self.limits = limits
        self.count = 1  # How many units the next split should hold.
        self.inputs = 1  # How many inputs would fill a split, where each gives several units.
        self._rounds = self._busy_s = self._units = self._bytes = 0.0

    def note(self, units: int, making_s: float, size_bytes: int, width: int = 1) -> None:
        """Takes in the measures of a split, whose runner worked on `width` units at once."""
        if not units:
            return
        self._rounds = _KEPT * self._rounds + math.ceil(units / width)
        self._busy_s = _KEPT * self._busy_s + making_s
        self._units = _KEPT * self._units + units
        self._bytes = _KEPT * self._bytes + size_bytes
        fitting = self.limits.units_that_fit(self._busy_s / self._rounds, self.unit_bytes, width)
        self.count = min(fitting, max(self.count, _GROWTH * units, width))

    def note_inputs(self, inputs: int, units: int, making_s: float) -> None:
        """Takes in that so many inputs, such as short files, have given so many units in all."""
        share = max(making_s / self.limits.seconds, 2 * units / self.count, 1 / _GROWTH)
        self.inputs = max(1, min(int(inputs / share), self.limits.units))

    @property
    def has_measures(self) -> bool:
        return self._units > 0

    @property
    def unit_bytes(self) -> float:
        return _LEAST_BYTES + self._bytes / max(self._units, 1.0)

    def is_typical(self, units: int) -> bool:
        """Whether so many units take about as long as a split should."""
        return units * self._busy_s > self.limits.seconds / 2 * max(self._units, 1.0)


class Plan(NamedTuple):
    """At most `limit` batches are under way. Each is cut in `pieces`, or `bundled` with others."""

    limit: int
    pieces: int = 1
    bundled: int = 1


class Allowed(NamedTuple):
    """What a pass permits a plan to do."""

    depth: int  # Splits under way for each runner.
    least: int = 0  # Batches under way, however few the runners are.
    most_pieces: int = 1
    bundles: bool = False
    is_pinned: bool = False  # Batches arrive in pinned memory.


class BatchPlanner:
    """Plans how a DataLoader's batches map to splits, from measures that last from pass to pass.

    A slow batch is cut in pieces for several runners, and quick ones share a split as a bundle.
    """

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
        """Takes in the time and the size of one whole batch."""
        self._work_s.append(max(work_s, 1e-6))
        self._sizes.append(max(size_bytes, 1))
        self._quickest_s = min(self._quickest_s, work_s)

    def note_late(self) -> None:
        """Counts a batch that the trainer has had to wait for."""
        if len(self._steps) > _FIRST_STEPS:
            self._late += 1

    def note_taken(self, limit: int) -> None:
        """Times the training loop, which has taken a batch while `limit` were under way.

        It compares that with the quickest batch, since on busy cores the others' times grow with
        the limit.
        """
        steps = self._steps
        steps.append(self._clock())
        if len(steps) >= min(_STEPS, limit + 1) and self._quickest_s < math.inf:
            self._taken_meanwhile = self._quickest_s * (len(steps) - 1) / (steps[-1] - steps[0])

    def plan(self, runners: int, allowed: Allowed) -> Plan:
        """Plans enough batches to keep the runners busy, or if they are large, to hide latency."""
        busy = max(allowed.depth * runners, allowed.least)
        as_in_torch = allowed.least or _BATCHES_PER_DEPTH * allowed.depth
        pieces = self._pieces(runners, allowed, as_in_torch)
        if not self._work_s:
            return Plan(min(busy, allowed.depth if pieces > 1 else as_in_torch), pieces)
        work_s, size = sum(self._work_s) / len(self._work_s), max(self._sizes)
        may_bundle = allowed.bundles and self.can_bundle
        bundled = _BUNDLE_LIMITS.units_that_fit(work_s, size) if may_bundle else 1
        if bundled > 1:
            busy = max(busy, (allowed.depth * runners + 1) * bundled)
        elif pieces > 1:
            busy = max(busy // pieces + 2 * allowed.depth, allowed.least)
        needed = math.ceil(_HEADROOM * self._taken_meanwhile / pieces) + 1
        fewest = allowed.depth + min(self._late, allowed.depth) if pieces > 1 else as_in_torch
        affordable = int(allowed.depth * _BYTES_PER_DEPTH / size)
        return Plan(min(busy, max(fewest, needed, affordable)), pieces, bundled)

    def _pieces(self, runners: int, allowed: Allowed, as_in_torch: int) -> int:
        """Into how many pieces a batch is to be cut."""
        if not self.can_divide or runners == 1:
            return 1
        is_first = len(self._steps) <= 1  # Runners join as they start, so its pieces are smaller.
        most = min(allowed.most_pieces, 2 * runners if is_first else runners)
        if not self._work_s:
            return most
        # A few runners hold no more whole batches than torch would, and pieces cost messages.
        if not (is_first or allowed.is_pinned or allowed.depth * runners > as_in_torch):
            return 1
        worthwhile = min(self._work_s) / _PIECE_S
        # What is pinned is copied once anyway, and small blocks stay in the processor's cache.
        if allowed.is_pinned:
            worthwhile = max(worthwhile, max(self._sizes) / _PINNED_PIECE_BYTES)
        return max(1, min(int(worthwhile), most))
