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
_SAMPLED_VALUES, _TRIED_BYTES = 1 << 15, 1 << 20
_BLOCK_VALUES = 1 << 16  # So many and their temporaries fit in a core's cache.
_PAIRED_VALUES = 1 << 17  # From so many on, a table of all pairs of codes pays for itself.
_TABLE_HEADER = struct.Struct("<4I")  # Bytes in a float, the two of `_Channels`, and patches.
_NARROW_HEADER = struct.Struct("<BBQ")  # Bytes in an integer before and after, and the lowest.


class _Channels(NamedTuple):
    """Value i of an array is in channel `i // run % number`."""

    number: int
    run: int

    def blocks(self, array: np.ndarray, start: int = 0) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Views that each have one channel, with their places among that channel's values."""
        rows, step = array.reshape(-1, *self), max(1, _BLOCK_VALUES // self.run)
        starts = range(0, len(rows), step), range(self.number), range(0, self.run, _BLOCK_VALUES)
        for row, channel, column in itertools.product(*starts):
            block = rows[row : row + step, channel, column : column + _BLOCK_VALUES]
            first = start // self.number + row * self.run + column
            yield channel, slice(first, first + block.size), block

    def in_array(self, channel: int, places: np.ndarray) -> np.ndarray:
        """The places in the whole array of those among one channel's values."""
        rows, columns = np.divmod(places, self.run)
        return (rows * self.number + channel) * self.run + columns


def _possible_channels(shape: Sequence[int]) -> Iterator[_Channels]:
    """A single channel, and then each short axis but the batch's."""
    yield _Channels(1, 1)
    for axis, length in enumerate(shape):
        if 1 < length <= _MOST_CHANNELS and (axis or len(shape) == 3):
            yield _Channels(length, math.prod(shape[axis + 1 :]))


class _Lookup:
    """One channel's value for each code. It looks up two codes at a time, if it is to do `many`."""

    def __init__(self, values: np.ndarray, many: int) -> None:
        self._values, self._pairs = values.copy(), None
        if many >= _PAIRED_VALUES:
            pairs = np.empty((_LEVELS, _LEVELS, 2), values.dtype)
            pairs[..., 0], pairs[..., 1] = values, values[:, None]
            self._pairs = pairs.reshape(-1).view(f"V{2 * values.itemsize}")

    def fill(self, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        done = 0
        if self._pairs is not None:
            done = len(codes) // 2 * 2
            paired = values[:done].view(self._pairs.dtype)
            self._pairs.take(codes[:done].view("<u2"), out=paired, mode="wrap")
        self._values.take(codes[done:], out=values[done:], mode="wrap")
        return values


def _spacing(values: np.ndarray) -> tuple[float, float] | None:
    """The factor and the summand that give one channel's values whole numbers, if any do."""
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    levels = levels[counts > 1].astype(np.float64)
    if len(levels) > _LEVELS + 2 or counts[counts > 1].sum() < (1 - _MOST_PATCHED) * len(values):
        return None
    if len(levels) == 1:
        return 0.0, 0.0
    gaps = np.diff(levels)
    factor = np.rint(gaps / np.quantile(gaps, 0.25)).sum() / (levels[-1] - levels[0])
    return factor, -factor * levels[0]


class Table:
    """Turns arrays of one kind into bytes. It learns each byte's value when that first occurs."""

    def __init__(self, dtype: np.dtype, channels: _Channels, spacings: Any) -> None:
        self._dtype, self._bits, self._channels = dtype, np.dtype(f"u{dtype.itemsize}"), channels
        self._factors, self._summands = np.array(spacings, np.result_type(dtype, np.float32)).T
        self._values = np.zeros((channels.number, _LEVELS), self._bits)
        self._is_known = np.zeros(self._values.shape, bool)
        each = np.arange(channels.number)
        self._zero_entries = each, self._levels(np.zeros(len(each), dtype), each).astype(np.uint8)

    @classmethod
    def fitting(cls, parts: Parts, dtype: np.dtype, shape: Sequence[int]) -> Table | None:
        """None unless a sample of these floats looks as if it was made from bytes."""
        values = parts[0].view(dtype)
        places = np.arange(0, len(values), len(values) // _SAMPLED_VALUES // 6 * 6 + 1)
        sample = values[places]
        for channels in _possible_channels(shape):
            each = (
                _spacing(sample[places // channels.run % channels.number == number])
                for number in range(channels.number)
            )
            spacings = list(itertools.takewhile(bool, each))
            if len(spacings) == channels.number:
                table, period = cls(dtype, channels, spacings), math.prod(channels) * dtype.itemsize
                if table.encode([parts[0][: math.ceil(_TRIED_BYTES / period) * period]]):
                    return table
        return None

    def encode(self, parts: Parts) -> list[Any] | None:
        """None where too many values are not in the table."""
        arrays = [part.view(self._dtype) for part in parts]
        channels, count = self._channels, sum(map(len, arrays))
        if any(len(array) % math.prod(channels) for array in arrays):
            return None
        codes = np.empty((channels.number, count // channels.number), np.uint8)
        lookups = [_Lookup(values, codes.shape[1]) for values in self._values]
        for_zero = self._values[self._zero_entries]
        places: list[Any] = []
        patches: list[Any] = []
        start = patched = 0
        for array in arrays:
            for channel, span, block in channels.blocks(array, start):
                values, own = np.ravel(block), codes[channel, span]
                wrong = self._encode_block(values, channel, own, lookups[channel])
                if len(wrong):
                    places.append(channels.in_array(channel, wrong + span.start).astype("<u4"))
                    patches.append(values[wrong])
                    if (patched := patched + len(wrong)) > _MOST_PATCHED * count:
                        return None
            start += len(array)
        if (self._values[self._zero_entries] != for_zero).any():
            return self.encode(parts)  # Zeros have passed for that entry while it was empty.
        header = _TABLE_HEADER.pack(self._bits.itemsize, *channels, patched)
        return [b"".join([header, self._values.data, *places, *patches]), codes.reshape(-1)]

    def _encode_block(
        self, values: np.ndarray, channel: int, codes: np.ndarray, lookup: _Lookup
    ) -> np.ndarray:
        """Fills `codes`, and returns the places of the values that those do not give back."""
        bits, levels = values.view(self._bits), self._levels(values, channel)
        codes[:] = levels
        looked_up = lookup.fill(levels.view(self._bits)[: len(bits)], codes)
        if not (differs := looked_up != bits).any():
            return np.empty(0, int)
        wrong, table = np.flatnonzero(differs), self._values[channel]
        with np.errstate(all="ignore"):
            exact = values[wrong].astype(float) * self._factors[channel] + self._summands[channel]
            is_on_a_level = np.abs(exact - np.rint(exact)) < 0.1
        new = wrong[is_on_a_level & ~self._is_known[channel, codes[wrong]]]
        table[codes[new]], self._is_known[channel, codes[new]] = bits[new], True
        return wrong[table[codes[wrong]] != bits[wrong]]

    def _levels(self, values: np.ndarray, channel: Any) -> np.ndarray:
        """Integers whose low byte is the code. Any 256 neighbouring levels differ in that."""
        kind = self._factors.dtype
        with np.errstate(all="ignore"):
            levels = np.multiply(values, self._factors[channel], dtype=kind)
            levels += self._summands[channel]
            levels += kind.type(1.5 / np.finfo(kind).eps)  # Rounds into the float's low bits.
        return levels.view(f"u{kind.itemsize}")


def from_table(coded: np.ndarray, whole: np.ndarray) -> None:
    """Undoes `Table.encode`, into the bytes `whole`."""
    size, number, run, patched = _TABLE_HEADER.unpack_from(coded.data)
    bits = whole.view(f"u{size}")
    lengths = _TABLE_HEADER.size, number * _LEVELS * size, 4 * patched, size * patched
    _, values, places, patches, codes = np.split(coded, np.cumsum(lengths))
    codes, tables = codes.reshape(number, -1), values.view(bits.dtype).reshape(number, -1)
    lookups = [_Lookup(table, codes.shape[1]) for table in tables]
    for channel, span, block in _Channels(number, run).blocks(bits):
        if block.flags.c_contiguous:
            lookups[channel].fill(block.reshape(-1), codes[channel, span])
        else:
            filled = lookups[channel].fill(np.empty(block.size, bits.dtype), codes[channel, span])
            block[:] = filled.reshape(block.shape)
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
