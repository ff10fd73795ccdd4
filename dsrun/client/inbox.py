"""Where the threads that read workers meet the one that trains."""

from __future__ import annotations

import collections
import math
import threading

import numpy as np

Element = list[np.ndarray]


class Inbox:
    """Lets readers ask for no more than this rank may take, since nothing can be handed back."""

    def __init__(self, quota: float = math.inf, window: int | None = None) -> None:
        """With a `window`, elements count only once `agree` says that all ranks have as many."""
        self._changed = threading.Condition()
        self._elements: collections.deque[Element] = collections.deque()
        self._quota = quota
        self._window = window
        self._turns: collections.deque[object] = collections.deque()
        self._asked = 0  # Requests in flight.
        self._tasks: int | None = None  # That have not ended.
        self._received = self._taken = self._agreed = 0
        self._final = self._closed = False
        self._error: Exception | None = None

    def add_tasks(self, count: int) -> None:
        with self._changed:
            self._tasks = (self._tasks or 0) + count
            self._changed.notify_all()

    def reserve(self) -> bool:
        """Wait for room for one more element. False means that none will be needed."""
        with self._changed:
            # Readers take turns, or one worker could get all the requests of a slow trainer.
            self._turns.append(turn := object())
            self._changed.wait_for(
                lambda: self._is_over() or (self._turns[0] is turn and self._room())
            )
            self._turns.remove(turn)
            self._changed.notify_all()
            if self._is_over():
                return False
            self._asked += 1
            return True

    def _room(self) -> bool:
        held = self._received + self._asked
        if self._window is not None and held >= self._agreed + self._window:
            return False
        return held < self._quota and held - self._taken <= (self._tasks or 0)

    def _is_over(self) -> bool:
        return self._closed or self._final or bool(self._error) or self._received >= self._quota

    def deliver(self, element: Element | None) -> None:
        """Answer a reservation. None says that its task has ended."""
        with self._changed:
            self._asked -= 1
            if element is None:
                self._tasks = (self._tasks or 0) - 1
            else:
                self._elements.append(element)
                self._received += 1
            self._changed.notify_all()

    def _is_dry(self) -> bool:
        return self._tasks == 0 or self._received >= self._quota

    def progress(self) -> tuple[int, bool, int] | None:
        """Wait for news for the other ranks: received, whether that is all, and agreed so far."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_over() or self._is_dry() or self._received > self._agreed
            )
            return None if self._is_over() else (self._received, self._is_dry(), self._agreed)

    def agree(self, steps: int, final: bool) -> None:
        with self._changed:
            self._agreed, self._final = steps, final
            self._changed.notify_all()

    def take(self, timeout_s: float) -> Element | None:
        """The next element, or None if there is none yet. Raises StopIteration at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready() or self._ended() or self._error, timeout_s)
            if self._ready():
                self._taken += 1
                self._changed.notify_all()
                return self._elements.popleft()
            if self._error:
                raise self._error
            if self._ended():
                raise StopIteration
            return None

    def _ready(self) -> bool:
        return bool(self._elements) and (self._window is None or self._taken < self._agreed)

    def _ended(self) -> bool:
        if self._window is None:
            return self._closed or self._is_dry()
        return self._closed or (self._final and not self._asked)

    @property
    def left_over(self) -> int:
        return self._received - self._taken

    def fail(self, error: Exception) -> None:
        with self._changed:
            if not (self._closed or self._error or self._ended()):
                self._error = error
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._elements.clear()
            self._changed.notify_all()
