"""The cross-trainer cache: the newest elements of an endless stream, and each trainer's place."""

from __future__ import annotations

import threading
from collections.abc import Callable

from dsrun.net.codec import Parcel

_OVERHEAD_BYTES = 512  # What Python spends on an element, however small it is.


class Window:
    def __init__(self, make: Callable[[], Parcel | None], size_bytes: int) -> None:
        self._make = make
        self._most_bytes = size_bytes
        self._making = threading.Lock()
        self._lock = threading.Lock()
        self._parcels: dict[int, tuple[Parcel, int]] = {}
        self._first = self._end = self._size_bytes = 0
        self._places: dict[str, int] = {}

    def next(self, trainer_id: str) -> Parcel | None:
        """The fastest trainer moves the window on, and one that has fallen behind skips ahead."""
        while not (parcel := self._take(trainer_id)):
            with self._making:
                if parcel := self._take(trainer_id):  # Another trainer has just made it.
                    break
                if not (parcel := self._make()):
                    return None
                self._add(parcel)
        return parcel

    def _take(self, trainer_id: str) -> Parcel | None:
        with self._lock:
            place = max(self._places.get(trainer_id, 0), self._first)
            if place == self._end:
                return None
            self._places[trainer_id] = place + 1
            return self._parcels[place][0]

    def _add(self, parcel: Parcel) -> None:
        size_bytes = parcel.size_bytes + _OVERHEAD_BYTES
        with self._lock:
            while self._parcels and self._size_bytes + size_bytes > self._most_bytes:
                self._size_bytes -= self._parcels.pop(self._first)[1]
                self._first += 1
            self._parcels[self._end] = parcel, size_bytes
            self._size_bytes += size_bytes
            self._end += 1
