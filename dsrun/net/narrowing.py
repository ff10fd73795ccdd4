"""Shorter forms of arrays that give back the same bits: tables for floats, and narrow integers.

Floats that were made from bytes, as normalised photos are, have at most 256 evenly spaced values in
each channel. One multiplication finds a value's byte again, and a table turns that into the value.
The spacing is only a guess from a sample. Each value is looked up again before it is sent, and one
that comes out otherwise travels whole, as a patch.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

Parts = Sequence[np.ndarray]  # The bytes of one array, in pieces that hold whole samples.

_LEVELS = 256
_MOST_CHANNELS = 16
_MOST_PATCHED = 0.2  # A patch takes twice the bytes of a float.
_SAMPLED_VALUES = 1 << 15
_BLOCK_VALUES = 1 << 15  # So many and their temporaries fit in a core's cache.
_WIDEST_ROW = 1 << 14
_ABOVE_ZERO = 1024.5  # A cast then rounds to the nearest level, also below the lowest one seen.
_TABLE_HEADER = struct.Struct("<5I")  # Bytes in a float, the three of `_Channels`, and patches.
_NARROW_HEADER = struct.Struct("<BBQ")  # Bytes in an integer before and after, and the lowest.


class _Channels(NamedTuple):
    """Value i of an array is in channel `i // run % number`. It is worked on in rows of `width`."""

    number: int
    run: int
    width: int

    def blocks(self, values: int, start: int = 0) -> Iterator[tuple[slice, Any]]:
        """Spans of so many values, each with its rows' channels in a form that broadcasts."""
        step = max(1, _BLOCK_VALUES // self.width) * self.width
        by_column = np.arange(self.width) // self.run % self.number
        for first in range(0, values, step):
            span, channels = slice(first, min(first + step, values)), by_column
            if self.number > 1 and self.width <= self.run:
                rows = np.arange(start + span.start, start + span.stop, self.width)
                channels = (rows // self.run % self.number)[:, None]
            yield span, channels


def _arrangements(shape: Sequence[int]) -> Iterator[_Channels]:
    """A single channel, and then each short axis but the batch's."""
    yield _Channels(1, 1, 1)
    tails = [math.prod(shape[axis:]) for axis in range(1, len(shape))]
    width = next((tail for tail in tails if tail <= _WIDEST_ROW), shape[-1])
    for axis, length in enumerate(shape):
        if 1 < length <= _MOST_CHANNELS and (axis or len(shape) == 3):
            yield _Channels(length, math.prod(shape[axis + 1 :]), width)


def _spacing(values: np.ndarray) -> tuple[float, float] | None:
    """The factor and the summand that give one channel's values whole numbers, if any do."""
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    levels = levels[counts > 1].astype(np.float64)
    if len(levels) > _LEVELS + 2 or counts[counts > 1].sum() < (1 - _MOST_PATCHED) * len(values):
        return None
    if len(levels) == 1:
        return 0.0, _ABOVE_ZERO
    gaps = np.diff(levels)
    factor = np.rint(gaps / np.quantile(gaps, 0.25)).sum() / (levels[-1] - levels[0])
    return factor, _ABOVE_ZERO - factor * levels[0]


class Table:
    """Turns arrays of one kind into bytes. It learns each byte's value when that first occurs."""

    def __init__(self, dtype: np.dtype, channels: _Channels, spacings: Any) -> None:
        self._dtype, self._bits, self._channels = dtype, np.dtype(f"u{dtype.itemsize}"), channels
        self._factors, self._summands = np.array(spacings, np.result_type(dtype, np.float32)).T
        self._values = np.zeros(channels.number * _LEVELS, self._bits)
        self._is_known = np.zeros(len(self._values), bool)

    @classmethod
    def fitting(cls, parts: Parts, dtype: np.dtype, shape: Sequence[int]) -> Table | None:
        """None unless a sample of these floats looks as if it was made from bytes."""
        values = parts[0].view(dtype)
        places = np.arange(0, len(values), len(values) // _SAMPLED_VALUES // 6 * 6 + 1)
        sample = values[places]
        for channels in _arrangements(shape):
            each = (
                _spacing(sample[places // channels.run % channels.number == number])
                for number in range(channels.number)
            )
            spacings = list(itertools.takewhile(bool, each))
            if len(spacings) == channels.number:
                table = cls(dtype, channels, spacings)
                if table.encode([parts[0][: channels.width * dtype.itemsize * 4096]]):
                    return table
        return None

    def encode(self, parts: Parts) -> list[Any] | None:
        """None where too many values are not in the table."""
        arrays = [part.view(self._dtype) for part in parts]
        if any(len(array) % self._channels.width for array in arrays):
            return None
        codes = np.empty(sum(map(len, arrays)), np.uint8)
        places, patches, start, patched = [], [], 0, 0
        for array in arrays:
            for span, channels in self._channels.blocks(len(array), start):
                first, values = start + span.start, array[span]
                wrong = self._code(values, channels, codes[first : first + len(values)])
                if len(wrong):
                    places.append((wrong + first).astype("<u4"))
                    patches.append(values[wrong])
                    if (patched := patched + len(wrong)) > _MOST_PATCHED * len(codes):
                        return None
            start += len(array)
        header = _TABLE_HEADER.pack(self._bits.itemsize, *self._channels, patched)
        small = b"".join([header, self._values.data, *places, *patches])
        return [small, codes]

    def _code(self, values: np.ndarray, channels: Any, codes: np.ndarray) -> np.ndarray:
        """Fills `codes`, and returns the places of the values that those do not give back."""
        rows = values.reshape(-1, self._channels.width)
        with np.errstate(all="ignore"):
            levels = np.multiply(rows, self._factors[channels], dtype=self._factors.dtype)
            levels += self._summands[channels]
            # Any 256 neighbouring levels differ in their low byte, so the lowest need not be known.
            codes[:] = levels.astype(np.int32).reshape(-1)
            entries, bits = _entries(codes, channels, self._channels.width), values.view(self._bits)
            wrong = np.flatnonzero(self._values.take(entries, mode="wrap") != bits)
            if not len(wrong):
                return wrong
            is_on_a_level = np.abs(levels.reshape(-1)[wrong] % 1 - 0.5) < 0.1
        new = wrong[is_on_a_level & ~self._is_known[entries[wrong]]]
        self._values[entries[new]], self._is_known[entries[new]] = bits[new], True
        return wrong[self._values[entries[wrong]] != bits[wrong]]


def _entries(codes: np.ndarray, channels: Any, width: int) -> np.ndarray:
    entries = codes.astype(np.intp).reshape(-1, width)
    entries += channels * _LEVELS
    return entries.reshape(-1)


def from_table(coded: np.ndarray, whole: np.ndarray) -> None:
    """Undoes `Table.encode`, into the bytes `whole`."""
    size, *arrangement, patched = _TABLE_HEADER.unpack_from(coded.data)
    channels, bits = _Channels(*arrangement), whole.view(f"u{size}")
    lengths = _TABLE_HEADER.size, channels.number * _LEVELS * size, 4 * patched, size * patched
    _, values, places, patches, codes = np.split(coded, np.cumsum(lengths))
    values = values.copy().view(bits.dtype)
    for span, numbers in channels.blocks(len(bits)):
        values.take(_entries(codes[span], numbers, channels.width), out=bits[span], mode="wrap")
    bits[places.view("<u4")] = patches.view(bits.dtype)


def narrowed(parts: Parts, dtype: np.dtype) -> list[Any] | None:
    """Integers as their distances from the lowest. None where those need as many bytes."""
    arrays = [part.view(dtype) for part in parts if len(part)]
    low = min(array.min() for array in arrays)
    narrow = np.min_scalar_type(int(max(array.max() for array in arrays)) - int(low))
    if narrow.itemsize >= dtype.itemsize:
        return None
    header = _NARROW_HEADER.pack(dtype.itemsize, narrow.itemsize, int(low) % 256**dtype.itemsize)
    distances = [(array - low).astype(narrow) for array in arrays]
    return [header, np.concatenate(distances).view(np.uint8)]


def widened(coded: np.ndarray, whole: np.ndarray) -> None:
    """Undoes `narrowed`, into the bytes `whole`."""
    size, narrow, low = _NARROW_HEADER.unpack_from(coded.data)
    values = whole.view(f"u{size}")
    values[:] = coded[_NARROW_HEADER.size :].view(f"u{narrow}")
    values += values.dtype.type(low)
