"""Lets a program look at the start of a stream that can be read only once, as Keras does."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow.trainer.passes import Reader
from dsrun.net.arrays import aligned_copy

# A look takes an element or two, and what its iterator prefetches. More would hide a loop that
# means to get new elements from each iterator.
_ELEMENTS_KEPT = 16
_MOST_ITERATORS = 4
_ONLY_ONCE = (
    "A dataset with trainer_id is one endless stream, and can be iterated only once, after a look "
    "at its first elements. Keep the iterator, or send the dataset again to go on from where it is."
)


class Peeks:
    """Each reader starts at the first element. The first to pass those kept owns the stream."""

    def __init__(self, open_stream: Callable[[], Reader]) -> None:
        self._open_stream = open_stream
        self._lock = threading.Lock()
        self._stream: Reader | None = None
        self._kept: list[Sequence[np.ndarray]] = []
        self._opened = 0
        self._owner: int | None = None

    def open(self) -> Reader:
        with self._lock:
            if self._owner is not None or self._opened == _MOST_ITERATORS:
                raise ConfigError(_ONLY_ONCE)
            if self._stream is None:
                self._stream = self._open_stream()
                weakref.finalize(self, self._stream.close)
            self._opened += 1
            return _Cursor(self, self._opened)

    def poll(self, reader: int, position: int, timeout_s: float) -> Sequence[np.ndarray] | None:
        with self._lock:
            assert self._stream
            if position == _ELEMENTS_KEPT and self._owner is None:
                self._owner, self._kept = reader, []
            if self._owner == reader:
                return self._stream.poll(timeout_s)
            if self._owner is not None:
                raise ConfigError(_ONLY_ONCE)
            if position == len(self._kept):
                if (arrays := self._stream.poll(timeout_s)) is None:
                    return None
                self._kept.append(arrays)
            # TensorFlow may change a tensor in place.
            return [a if a.dtype == object else aligned_copy(a) for a in self._kept[position]]

    def close(self, reader: int) -> None:
        if self._stream and self._owner == reader:
            self._stream.close()


class _Cursor:
    """One iterator's place in the stream."""

    def __init__(self, peeks: Peeks, number: int) -> None:
        self._peeks, self._number, self._position = peeks, number, 0

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        arrays = self._peeks.poll(self._number, self._position, timeout_s)
        self._position += arrays is not None
        return arrays

    def close(self) -> None:
        self._peeks.close(self._number)
