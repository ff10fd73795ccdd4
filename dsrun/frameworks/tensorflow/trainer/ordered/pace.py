"""How much one split of a segment should hold."""

from __future__ import annotations

import math

# Shorter splits cost more messages, and longer ones leave workers idle at the end of an epoch.
SPLIT_S = 0.1
_SPLIT_BYTES = 8 << 20
_SPLITS_IN_A_CACHE = 16  # It keeps whole splits, so larger ones would leave much of it empty.
_GROWTH = 4
_KEPT = 0.7  # The weight of earlier splits.
_LEAST_BYTES = 64  # What Python spends on an element, however small it is.


class Pace:
    """Follows the time and the size of a segment's splits, over all of its epochs."""

    def __init__(self, most: int) -> None:
        self.count = self.inputs_each = 1
        self._most = most
        self._rounds = self._busy_s = self._units = self._bytes = 0.0

    def note(
        self, units: int, width: int, making_s: float, size_bytes: int, cache_bytes: int = 0
    ) -> None:
        """A runner works on `width` units at once, so fewer would take just as long."""
        if not units:
            return
        self._rounds = _KEPT * self._rounds + math.ceil(units / width)
        self._busy_s = _KEPT * self._busy_s + making_s
        self._units = _KEPT * self._units + units
        self._bytes = _KEPT * self._bytes + size_bytes
        rounds = max(1, int(SPLIT_S * self._rounds / max(self._busy_s, 1e-9)))
        most_bytes = min(_SPLIT_BYTES, cache_bytes // _SPLITS_IN_A_CACHE or _SPLIT_BYTES)
        by_size = max(int(most_bytes / self.unit_bytes), 1)
        by_trust = max(self.count, _GROWTH * units, width)
        self.count = min(
            rounds * width, max(by_size, min(width, 8 * by_size)), by_trust, self._most
        )

    def note_lane(self, inputs: int, units: int, making_s: float) -> None:
        """Short inputs share a lane, as many as one split can take."""
        share = max(making_s / SPLIT_S, 2 * units / self.count, 1 / _GROWTH)
        self.inputs_each = max(1, min(int(inputs / share), self._most))

    @property
    def is_new(self) -> bool:
        return not self._units

    @property
    def unit_bytes(self) -> float:
        return _LEAST_BYTES + self._bytes / max(self._units, 1.0)

    def is_typical(self, units: int) -> bool:
        """Whether so many take about as long as a split should."""
        return units * self._busy_s > SPLIT_S / 2 * max(self._units, 1.0)
