"""Sends buffers in a shorter form, where that saves more time on the link than it costs.

The sender is a *runner*, a process that makes batches, and the *link* is the network between it and
the trainer. A message's *layout* gives the length of each of its buffers before compression, and
for a large array of numbers its *form*, which is its type and shape.

There are three *codings*, and each gives back the same bits: Snappy for any bytes, a table of
values for floats, and narrower integers. A buffer that arrives shorter than its layout says begins
with a byte, the *mark*, that names its coding.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cramjam
import numpy as np

from dsrun.net.channel import SMALL_BYTES, parts_of
from dsrun.net.messages.data import Form, Layout

Parts = Sequence[np.ndarray]  # The bytes of one array, in pieces that hold whole samples.

_SNAPPY, _TABLE, _NARROW = b"S", b"T", b"N"
_LARGEST_BYTES = 1 << 31  # Snappy's format ends at 4 GB.
_SAMPLE_BYTES = 64 * 1024
# Codings are measured at most this often, and for at most one part in so many of the time.
_SAMPLE_EVERY_S, _WORK_PER_SAMPLE = 0.5, 100
# A coding's cost is multiplied by this, since the trainer takes about half as long to undo it.
_BOTH_SIDES = 1.5
_FREE_S_PER_BYTE = 2e-10  # No coding is quick enough to pay on such a link.
_LINK_MEMORY_BYTES = 16 << 20  # The link's speed is an average over about so many bytes.


_LEVELS = 256  # A table has this many values for each channel, so that a code is one byte.
_MOST_CHANNELS = 16  # A longer axis is not tried as an array's channels.
# A table is given up if more than this share of the values need a patch (see Table). With its
# place, a patch takes twice the bytes of a float32.
_MOST_PATCHED = 0.2
# A new table is guessed from about so many values, and then tried on about so many bytes.
_SAMPLED_VALUES, _TRIED_BYTES = 1 << 15, 1 << 20
_BLOCK_VALUES = 1 << 16  # This many values and their temporaries fit in a core's cache.
_PAIRED_VALUES = 1 << 17  # From so many on, a table of all pairs of codes pays for itself.
# This has the bytes in a float, the two fields of `_Channels`, and the number of patches.
_TABLE_HEADER = struct.Struct("<4I")
# This has the bytes in an integer before and after narrowing, and the lowest integer.
_NARROW_HEADER = struct.Struct("<BBQ")


class LinkSpeed:
    """A receiver's moving average of the time that a byte takes to arrive and be decrypted."""

    def __init__(self) -> None:
        self._bytes = self._s = 0.0

    def note(self, size_bytes: int, took_s: float) -> None:
        """Adds the measurement of one transfer."""
        kept = _LINK_MEMORY_BYTES / (_LINK_MEMORY_BYTES + size_bytes)
        self._bytes, self._s = self._bytes * kept + size_bytes, self._s * kept + took_s

    @property
    def s_per_byte(self) -> float:
        return self._s / max(self._bytes, 1)


class _Coding(NamedTuple):
    """One way to send a buffer, with the share of bytes that it saved on a sample, and its cost."""

    mark: bytes
    encode: Callable[[Parts], list[Any] | None]
    saved: float = 0.0
    cost_s_per_byte: float = 0.0

    def tried_on(self, sample: Parts) -> _Coding:
        """This coding with the saving and the cost that it has on a sample."""
        start, size = time.thread_time(), sum(map(len, sample))
        coded = self.encode(sample) or sample
        cost_s = time.thread_time() - start
        return self._replace(saved=1 - sum(map(len, coded)) / size, cost_s_per_byte=cost_s / size)

    def gain_s_per_byte(self, link_s_per_byte: float) -> float:
        """The time that it saves on a link of this speed, less the time that it takes."""
        return self.saved * link_s_per_byte - _BOTH_SIDES * self.cost_s_per_byte


class Compressor:
    """Compresses what a runner sends over one channel, always or while that pays."""

    def __init__(self, setting: str | None, *, is_local: bool) -> None:
        """`setting` is "auto", "snappy" or None. Within one host there is no link to save."""
        self.link_s_per_byte = 0.0  # As the trainer measures it.
        self._always = setting == "snappy"
        self._adapts = setting == "auto" and not is_local
        self._codings: dict[Any, list[_Coding]] = {}  # For each kind of buffer.
        self._sampled_until = 0.0  # Until this time, the measurements in `_codings` are kept.

    def apply(self, layout: Layout, buffers: Sequence[Any]) -> Sequence[Any]:
        """The buffers as they should be sent, each compressed or as it was."""
        if self._always:
            return [_encode_if_shorter(buffer, _Coding(_SNAPPY, _to_snappy)) for buffer in buffers]
        if not self._adapts or self.link_s_per_byte < _FREE_S_PER_BYTE:
            return buffers
        return [
            _encode_if_shorter(buffer, self._best_coding(buffer, layout.forms.get(number), number))
            if SMALL_BYTES <= layout.lengths[number] < _LARGEST_BYTES
            else buffer
            for number, buffer in enumerate(buffers)
        ]

    def _best_coding(self, buffer: Any, form: Form | None, number: int) -> _Coding | None:
        """The coding that gains most for buffers like this one, or None if none gains anything.

        Buffers are alike if they have the same `number` in their messages, and the same type and
        shape apart from the batch's axis. The codings are measured again now and then.
        """
        kind = (form.dtype, form.shape[1:], number) if form else number
        if (start := time.monotonic()) > self._sampled_until and kind in self._codings:
            self._codings.clear()
        if kind not in self._codings:
            self._codings[kind] = _measure_codings(_byte_arrays(buffer), form)
            rest_s = max(_SAMPLE_EVERY_S, _WORK_PER_SAMPLE * (time.monotonic() - start))
            self._sampled_until = max(self._sampled_until, start + rest_s)
        gains = {c.gain_s_per_byte(self.link_s_per_byte): c for c in self._codings[kind]}
        return gains[max(gains)] if max(gains) > 0 else None


def _measure_codings(parts: Parts, form: Form | None) -> list[_Coding]:
    """The codings that suit a buffer, each measured on a sample of it."""
    largest = max(parts, key=len)
    # The sample is the middle of the largest part. It starts at a multiple of 8 bytes, so that it
    # holds whole numbers of any type.
    first = max(0, len(largest) - _SAMPLE_BYTES) // 16 * 8
    middle = [largest[first : first + _SAMPLE_BYTES]]
    codings = [_Coding(_SNAPPY, _to_snappy).tried_on(middle)]
    if form and (dtype := np.dtype(form.dtype)).kind in "iu":
        narrow = functools.partial(_to_narrow_integers, dtype=dtype)
        codings.append(_Coding(_NARROW, narrow).tried_on(middle))
    elif form and (table := Table.fitting(parts, dtype, form.shape)):
        # A table needs whole rows of the batch, which have `each` bytes.
        each = math.prod(form.shape[1:]) * dtype.itemsize
        samples = [parts[0][: math.ceil(4 * _SAMPLE_BYTES / each) * each]]
        table.encode(samples)  # Learning the values is paid for once.
        codings.append(_Coding(_TABLE, table.encode).tried_on(samples))
    return codings


def _byte_arrays(buffer: Any) -> Parts:
    """A buffer's parts as arrays of bytes, without the empty ones."""
    return [np.frombuffer(part, np.uint8) for part in parts_of(buffer) if part.nbytes]


def _encode_if_shorter(buffer: Any, coding: _Coding | None) -> Any:
    """The coding's mark and the coded buffer, or the buffer itself if that is no longer."""
    size = sum(map(len, parts := _byte_arrays(buffer)))
    coded = coding.encode(parts) if coding and 0 < size < _LARGEST_BYTES else None
    return [coding.mark, *coded] if coding and coded and sum(map(len, coded)) + 1 < size else buffer


def _to_snappy(parts: Parts) -> list[Any]:
    whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
    return [cramjam.snappy.compress_raw(whole.data)]


def _from_snappy(coded: np.ndarray, whole: np.ndarray) -> None:
    cramjam.snappy.decompress_raw_into(coded.data, whole.data)


class _Channels(NamedTuple):
    """How an array's values are divided among channels, such as an image's colours.

    Value i of an array is in channel `i // run % number`. So RGB images have a `number` of 3, and a
    `run` of 1 if the colour is the last axis, or of height * width if it comes before those two.
    """

    number: int
    run: int

    def blocks(self, array: np.ndarray, start: int = 0) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Cuts an array into cache-sized views that each hold one channel's values.

        Yields the channel, the view's place among that channel's values, and the view. If the array
        is a part of a larger one, `start` is the number of values that come before it.
        """
        rows, step = array.reshape(-1, *self), max(1, _BLOCK_VALUES // self.run)
        starts = range(0, len(rows), step), range(self.number), range(0, self.run, _BLOCK_VALUES)
        for row, channel, column in itertools.product(*starts):
            block = rows[row : row + step, channel, column : column + _BLOCK_VALUES]
            first = start // self.number + row * self.run + column
            yield channel, slice(first, first + block.size), block

    def in_array(self, channel: int, places: np.ndarray) -> np.ndarray:
        """Turns places among one channel's values into places in the whole array."""
        rows, columns = np.divmod(places, self.run)
        return (rows * self.number + channel) * self.run + columns


def _possible_channels(shape: Sequence[int]) -> Iterator[_Channels]:
    """Yields the divisions to try: a single channel, and then one for each short axis.

    The first axis is taken for the batch's, unless there are three, as in a single image.
    """
    yield _Channels(1, 1)
    for axis, length in enumerate(shape):
        if 1 < length <= _MOST_CHANNELS and (axis or len(shape) == 3):
            yield _Channels(length, math.prod(shape[axis + 1 :]))


class _Lookup:
    """Turns one channel's one-byte codes into values.

    `many` is the number of codes that it will be given. If that is large, it builds a table of all
    pairs of values, and looks up two codes at a time.
    """

    def __init__(self, values: np.ndarray, many: int) -> None:
        self._values, self._pairs = values.copy(), None
        if many >= _PAIRED_VALUES:
            pairs = np.empty((_LEVELS, _LEVELS, 2), values.dtype)
            pairs[..., 0], pairs[..., 1] = values, values[:, None]
            self._pairs = pairs.reshape(-1).view(f"V{2 * values.itemsize}")

    def fill(self, values: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Writes each code's value into `values`, and returns that."""
        done = 0
        if self._pairs is not None:
            done = len(codes) // 2 * 2
            paired = values[:done].view(self._pairs.dtype)
            self._pairs.take(codes[:done].view("<u2"), out=paired, mode="wrap")
        self._values.take(codes[done:], out=values[done:], mode="wrap")
        return values


def _spacing(values: np.ndarray) -> tuple[float, float] | None:
    """The factor and the summand that turn one channel's values into whole numbers.

    A *level* is a value that occurs more than once. The result is None unless there are about 256
    levels or fewer, and they account for most of the values.
    """
    levels, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    levels = levels[counts > 1].astype(np.float64)
    if len(levels) > _LEVELS + 2 or counts[counts > 1].sum() < (1 - _MOST_PATCHED) * len(values):
        return None
    if len(levels) == 1:
        return 0.0, 0.0
    gaps = np.diff(levels)
    # Some levels are missing from a sample, so a small gap (the lower quartile) is taken for one
    # step. The factor is the number of steps in the whole range, divided by that range.
    factor = np.rint(gaps / np.quantile(gaps, 0.25)).sum() / (levels[-1] - levels[0])
    return factor, -factor * levels[0]


class Table:
    """Encodes floats as one byte each, with a table that gives the value of each byte.

    Floats that were made from bytes, as normalised photos are, have at most 256 evenly spaced
    values in each channel. One multiplication finds a value's byte again, and the table learns each
    byte's value when that first occurs.

    The spacing is only a guess from a sample. Each value is looked up again before it is sent, and
    one that comes out otherwise travels whole, as a *patch*.
    """

    def __init__(self, dtype: np.dtype, channels: _Channels, spacings: Any) -> None:
        """`spacings` has the factor and the summand of each channel, as `_spacing` gives them."""
        self._dtype, self._bits, self._channels = dtype, np.dtype(f"u{dtype.itemsize}"), channels
        self._factors, self._summands = np.array(spacings, np.result_type(dtype, np.float32)).T
        # Values are kept and compared as their bits, so that NaN and -0.0 come back exactly.
        self._values = np.zeros((channels.number, _LEVELS), self._bits)
        self._is_known = np.zeros(self._values.shape, bool)
        each = np.arange(channels.number)
        # This indexes, for each channel, the entry of `_values` that the value 0.0 is coded as.
        self._zero_entries = each, self._levels(np.zeros(len(each), dtype), each).astype(np.uint8)

    @classmethod
    def fitting(cls, parts: Parts, dtype: np.dtype, shape: Sequence[int]) -> Table | None:
        """A table for these floats, or None unless a sample looks as if it was made from bytes."""
        values = parts[0].view(dtype)
        # The stride has no factor of 2 or 3, so that the sample meets each of 2, 3 or 4 channels.
        places = np.arange(0, len(values), len(values) // _SAMPLED_VALUES // 6 * 6 + 1)
        sample = values[places]
        for channels in _possible_channels(shape):
            each = (
                _spacing(sample[places // channels.run % channels.number == number])
                for number in range(channels.number)
            )
            # This stops at the first channel that has no even spacing.
            spacings = list(itertools.takewhile(bool, each))
            if len(spacings) == channels.number:
                table, period = cls(dtype, channels, spacings), math.prod(channels) * dtype.itemsize
                if table.encode([parts[0][: math.ceil(_TRIED_BYTES / period) * period]]):
                    return table
        return None

    def encode(self, parts: Parts) -> list[Any] | None:
        """Encodes floats as two pieces: the header with the table and the patches, and the codes.

        Returns None if that would take too many patches, or if a part does not divide evenly among
        the channels.
        """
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
            # An entry that is not learnt yet holds 0.0, so zeros were coded as it without a patch.
            # It has since learnt another value, so those zeros must be encoded again.
            return self.encode(parts)
        header = _TABLE_HEADER.pack(self._bits.itemsize, *channels, patched)
        return [b"".join([header, self._values.data, *places, *patches]), codes.reshape(-1)]

    def _encode_block(
        self, values: np.ndarray, channel: int, codes: np.ndarray, lookup: _Lookup
    ) -> np.ndarray:
        """Fills `codes`, and returns the places of the values that those do not give back.

        On the way the table learns its missing entries, from values that lie close to a level.
        """
        bits, levels = values.view(self._bits), self._levels(values, channel)
        codes[:] = levels
        # The memory of `levels` is used again for the values that are looked up.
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
        """Scales and rounds values to integers, whose low byte is the code.

        Any 256 consecutive levels differ in that byte, wherever they start.
        """
        kind = self._factors.dtype
        with np.errstate(all="ignore"):
            levels = np.multiply(values, self._factors[channel], dtype=kind)
            levels += self._summands[channel]
            # A float this large has no fraction, so the rounded level ends up in its low bits.
            levels += kind.type(1.5 / np.finfo(kind).eps)
        return levels.view(f"u{kind.itemsize}")


def _from_table(coded: np.ndarray, whole: np.ndarray) -> None:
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


def _to_narrow_integers(parts: Parts, dtype: np.dtype) -> list[Any] | None:
    """Encodes integers as their distances from the lowest. None if those need as many bytes."""
    arrays = [part.view(dtype) for part in parts if len(part)]
    low = min(array.min() for array in arrays)
    narrow = np.min_scalar_type(int(max(array.max() for array in arrays)) - int(low))
    if narrow.itemsize >= dtype.itemsize:
        return None
    header = _NARROW_HEADER.pack(dtype.itemsize, narrow.itemsize, int(low) % 256**dtype.itemsize)
    distances = [(array - low).astype(narrow) for array in arrays]
    return [header, np.concatenate(distances).view(np.uint8)]


def _from_narrow_integers(coded: np.ndarray, whole: np.ndarray) -> None:
    """Undoes `_to_narrow_integers`, into the bytes `whole`."""
    size, narrow, low = _NARROW_HEADER.unpack_from(coded.data)
    values = whole.view(f"u{size}")
    values[:] = coded[_NARROW_HEADER.size :].view(f"u{narrow}")
    values += values.dtype.type(low)


_DECODERS = {_SNAPPY: _from_snappy, _TABLE: _from_table, _NARROW: _from_narrow_integers}


def expand(coded: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Fills `whole` with what a received buffer was before compression, and returns it."""
    _DECODERS[coded[:1].tobytes()](coded[1:], whole)
    return whole
