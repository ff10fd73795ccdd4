"""How large a reader's splits should be, and how many of them should be under way.

A *split* is one request to one *runner*, which is a process that loads data. Each split costs the
trainer about 0.5 ms whatever it holds, so small ones waste its time. Large ones hold memory, and
leave workers idle at the end of a pass. Timing never changes the data.

`Pace` sizes the splits of readers that can ask for any number of elements, such as a shard's.
`BatchPlanner` is for a DataLoader's batches, whose size is fixed. It cuts a slow batch into
*pieces* that several runners make at once, and puts quick batches together in one split, a
*bundle*.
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

# A batch is cut into one piece for each _PIECE_S that it takes to make. One that is to be pinned
# may have more: one for each _PINNED_PIECE_BYTES.
_PIECE_S, _PINNED_PIECE_BYTES = 0.025, 8 << 20
# The depth is the loader's prefetch_factor. For each unit of it, this many bytes of batches may be
# under way even where fewer would keep up with the trainer.
_BYTES_PER_DEPTH = 32 << 20
_BATCHES_PER_DEPTH = 4  # As many as torch has under way with four workers.
_HEADROOM = 1.5  # The margin on the number of batches that just keeps up with the trainer.
# The planner remembers the last _MEASURES batches and the last _STEPS steps of the training loop. A
# wait in the _FIRST_STEPS of a pass is part of its start, and does not count as late.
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
        # These are sums in which earlier splits fade. A round is `width` units made at once.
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
        """Sets `inputs`, given that so many inputs, such as short files, gave so many units in all.

        It aims at as many inputs as fit a split's time and give half of `count` units, and at most
        _GROWTH times as many as were measured.
        """
        share = max(making_s / self.limits.seconds, 2 * units / self.count, 1 / _GROWTH)
        self.inputs = max(1, min(int(inputs / share), self.limits.units))

    @property
    def has_measures(self) -> bool:
        return self._units > 0

    @property
    def unit_bytes(self) -> float:
        """The expected size of one unit in the trainer's memory."""
        return _LEAST_BYTES + self._bytes / max(self._units, 1.0)

    def is_typical(self, units: int) -> bool:
        """Whether so many units take over half of the time that a split should.

        Only the time of such a split is used to judge a runner's speed.
        """
        return units * self._busy_s > self.limits.seconds / 2 * max(self._units, 1.0)


class Plan(NamedTuple):
    """How batches are asked for. At most `limit` of them are under way.

    Either each batch is cut into so many `pieces`, or so many are `bundled` in one split.
    """

    limit: int
    pieces: int = 1
    bundled: int = 1


class Allowed(NamedTuple):
    """What a pass permits a plan to do."""

    depth: int  # Splits under way for each runner.
    least: int = 0  # How many batches torch's own workers would have under way. 0 if unknown.
    most_pieces: int = 1
    bundles: bool = False  # Several batches may share a split.
    is_pinned: bool = False  # Batches arrive in pinned memory.


class BatchPlanner:
    """Plans how a DataLoader's batches map to splits, from measures that last from pass to pass.

    A slow batch is cut in pieces for several runners, and quick ones share a split as a bundle.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.can_divide = self.can_bundle = True  # Each is cleared once that way has failed.
        self._work_s: collections.deque[float] = collections.deque(maxlen=_MEASURES)  # Of batches.
        self._sizes: collections.deque[float] = collections.deque(maxlen=_MEASURES)
        # When the pass began, and when the training loop took each of its latest batches.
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
        """Records that the training loop has taken a batch, while `limit` were under way.

        Once the loop has taken more than were prefetched, or _STEPS, its rate gives an estimate of
        how many it takes while one is made. That uses the quickest batch's time. On busy cores the
        others' times grow with the limit, which would then raise itself.
        """
        steps = self._steps
        steps.append(self._clock())
        if len(steps) >= min(_STEPS, limit + 1) and self._quickest_s < math.inf:
            self._taken_meanwhile = self._quickest_s * (len(steps) - 1) / (steps[-1] - steps[0])

    def plan(self, runners: int, allowed: Allowed) -> Plan:
        """Plans how batches are cut or bundled, and how many are under way.

        Small batches get enough to keep all runners busy. Large ones get only as many as fit a
        budget of memory, unless more are needed to keep up with the trainer.
        """
        busy = max(allowed.depth * runners, allowed.least)  # Batches that keep all runners busy.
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
        # Enough to cover what the trainer takes while one batch is made.
        needed = math.ceil(_HEADROOM * self._taken_meanwhile / pieces) + 1
        # Cut batches come quickly, so few are needed. Each late one adds one, up to twice the
        # depth.
        fewest = allowed.depth + min(self._late, allowed.depth) if pieces > 1 else as_in_torch
        affordable = int(allowed.depth * _BYTES_PER_DEPTH / size)
        return Plan(min(busy, max(fewest, needed, affordable)), pieces, bundled)

    def _pieces(self, runners: int, allowed: Allowed, as_in_torch: int) -> int:
        """Into how many pieces a batch is to be cut."""
        if not self.can_divide or runners == 1:
            return 1
        # Runners join one by one as they start, so a pass's first batches get smaller pieces.
        is_first = len(self._steps) <= 1
        most = min(allowed.most_pieces, 2 * runners if is_first else runners)
        if not self._work_s:
            return most
        # Pieces cost messages. They are not worth that while whole batches for all runners are no
        # more than torch would hold.
        if not (is_first or allowed.is_pinned or allowed.depth * runners > as_in_torch):
            return 1
        worthwhile = min(self._work_s) / _PIECE_S
        # A pinned batch is copied once anyway, and small pieces stay in the processor's cache.
        if allowed.is_pinned:
            worthwhile = max(worthwhile, max(self._sizes) / _PINNED_PIECE_BYTES)
        return max(1, min(int(worthwhile), most))
