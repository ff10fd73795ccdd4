"""What this worker process has done so far. `dsrun status` shows the rates."""

from __future__ import annotations

import threading


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = {"elements": 0.0, "bytes": 0.0, "making_s": 0.0, "sending_s": 0.0}

    def add(self, **amounts: float) -> None:
        """`making_s` is time in which a trainer had asked and the pipeline had nothing ready."""
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def totals(self) -> dict[str, float]:
        with self._lock:
            return dict(self._totals)


COUNTERS = Counters()
