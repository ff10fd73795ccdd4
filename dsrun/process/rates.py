"""Turns running totals that arrive about once a second into rates.

The totals are named, such as a trainer's "elements" and "bytes". A *window* is the stretch of time
that a rate is averaged over.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

WINDOW_S = 5.0
# A total moves only when an element is done, so a few elements in a short window give a jumpy rate.
# A stream with fewer than _FEW_ELEMENTS in the long window is averaged over all of that.
_LONG_WINDOW_S = 20.0
_FEW_ELEMENTS = 40
_LEAST_STEP_S = 0.5  # Samples that are closer together than this are thinned out.
_LEAST_SPAN_S = 1.5  # There is no rate until the samples span this long.
_STALE_S = 5.0

Totals = Mapping[str, float]


def window_s(elements_per_s: float) -> float:
    """How far back the figures reach for a stream of this rate."""
    return _LONG_WINDOW_S if elements_per_s * _LONG_WINDOW_S < _FEW_ELEMENTS else WINDOW_S


class RateWindow:
    """Keeps the recent samples of some running totals, and works out their rates."""

    def __init__(self) -> None:
        self.since: float | None = None  # When the first totals came.
        self._samples: collections.deque[tuple[float, Totals]] = collections.deque()

    def add(self, now: float, totals: Totals) -> None:
        """Records the totals as they stand at the time `now`."""
        samples = self._samples
        if self.since is None:
            self.since = now
        if samples and any(totals.get(name, 0) < value for name, value in samples[-1][1].items()):
            samples.clear()  # Whatever counted them has started again.
        if len(samples) > 1 and samples[-1][0] - samples[-2][0] < _LEAST_STEP_S:
            samples.pop()
        samples.append((now, totals))
        # One sample from before the long window stays, so that the samples span all of it.
        while len(samples) > 2 and now - samples[1][0] >= _LONG_WINDOW_S:
            samples.popleft()

    @property
    def latest(self) -> Totals:
        return self._samples[-1][1] if self._samples else {}

    def is_stale(self, now: float) -> bool:
        """Whether totals have stopped arriving."""
        return bool(self._samples) and now - self._samples[-1][0] > _STALE_S

    def rates(self, now: float) -> dict[str, float] | None:
        """Each total's recent growth in a second. None if it is too early, or they are stale."""
        if not self._samples or self.is_stale(now):
            return None
        (start, first), (end, last) = self._samples[0], self._samples[-1]
        if end - start < _LEAST_SPAN_S:
            return None
        # A slow stream uses all the samples. One that is fast, or has stopped, uses the short
        # window, less half a second because samples don't come exactly on time.
        if not 0 < last.get("elements", 0) - first.get("elements", 0) < _FEW_ELEMENTS:
            old_enough = (s for s in reversed(self._samples) if end - s[0] > WINDOW_S - 0.5)
            start, first = next(old_enough, (start, first))
        return {name: (last[name] - first.get(name, 0)) / (end - start) for name in last}
