"""Sends buffers in a shorter form, where that saves more time on the link than it costs.

A buffer that arrives shorter than its layout says begins with a byte that names its coding.
"""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cramjam
import numpy as np

from dsrun.net import narrowing
from dsrun.net.channel import SMALL_BYTES, parts_of
from dsrun.net.messages.data import Form, Layout
from dsrun.net.narrowing import Parts

_SNAPPY, _TABLE, _NARROW = b"S", b"T", b"N"
_LARGEST_BYTES = 1 << 31  # Snappy's format ends at 4 GB.
_SAMPLE_BYTES = 64 * 1024
_SAMPLE_EVERY_S, _WORK_PER_SAMPLE = 0.5, 100
# The trainer has to undo it too, which takes about half as long.
_BOTH_SIDES = 1.5
_FREE_S_PER_BYTE = 2e-10  # No coding is quick enough to pay on such a link.
_LINK_MEMORY_BYTES = 16 << 20


class LinkSpeed:
    """What a byte has lately cost a receiver, in time on the link and to decrypt it."""

    def __init__(self) -> None:
        self._bytes = self._s = 0.0

    def note(self, size_bytes: int, took_s: float) -> None:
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
        start, size = time.thread_time(), sum(map(len, sample))
        coded = self.encode(sample) or sample
        cost_s = time.thread_time() - start
        return self._replace(saved=1 - sum(map(len, coded)) / size, cost_s_per_byte=cost_s / size)

    def gain_s_per_byte(self, link_s_per_byte: float) -> float:
        return self.saved * link_s_per_byte - _BOTH_SIDES * self.cost_s_per_byte


class Compressor:
    """Compresses what a runner sends over one channel, always or while that pays."""

    def __init__(self, setting: str | None, *, is_local: bool) -> None:
        """`setting` is "auto", "snappy" or None. Within one host there is no link to save."""
        self.link_s_per_byte = 0.0  # As the trainer measures it.
        self._always = setting == "snappy"
        self._adapts = setting == "auto" and not is_local
        self._codings: dict[Any, list[_Coding]] = {}  # For each kind of buffer.
        self._sampled_until = 0.0

    def apply(self, layout: Layout, buffers: Sequence[Any]) -> Sequence[Any]:
        if self._always:
            return [_encode_if_shorter(buffer, _Coding(_SNAPPY, _snappy)) for buffer in buffers]
        if not self._adapts or self.link_s_per_byte < _FREE_S_PER_BYTE:
            return buffers
        return [
            _encode_if_shorter(buffer, self._best_coding(buffer, layout.forms.get(number), number))
            if SMALL_BYTES <= layout.lengths[number] < _LARGEST_BYTES
            else buffer
            for number, buffer in enumerate(buffers)
        ]

    def _best_coding(self, buffer: Any, form: Form | None, number: int) -> _Coding | None:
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
    first = max(0, len(largest) - _SAMPLE_BYTES) // 16 * 8
    middle = [largest[first : first + _SAMPLE_BYTES]]
    codings = [_Coding(_SNAPPY, _snappy).tried_on(middle)]
    if form and (dtype := np.dtype(form.dtype)).kind in "iu":
        narrowed = functools.partial(narrowing.narrowed, dtype=dtype)
        codings.append(_Coding(_NARROW, narrowed).tried_on(middle))
    elif form and (table := narrowing.Table.fitting(parts, dtype, form.shape)):
        each = math.prod(form.shape[1:]) * dtype.itemsize
        samples = [parts[0][: math.ceil(4 * _SAMPLE_BYTES / each) * each]]
        table.encode(samples)  # Learning the values is paid for once.
        codings.append(_Coding(_TABLE, table.encode).tried_on(samples))
    return codings


def _byte_arrays(buffer: Any) -> Parts:
    return [np.frombuffer(part, np.uint8) for part in parts_of(buffer) if part.nbytes]


def _encode_if_shorter(buffer: Any, coding: _Coding | None) -> Any:
    """The buffer itself where the coding does not make it shorter."""
    size = sum(map(len, parts := _byte_arrays(buffer)))
    coded = coding.encode(parts) if coding and 0 < size < _LARGEST_BYTES else None
    return [coding.mark, *coded] if coding and coded and sum(map(len, coded)) + 1 < size else buffer


def _snappy(parts: Parts) -> list[Any]:
    whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
    return [cramjam.snappy.compress_raw(whole.data)]


def _from_snappy(coded: np.ndarray, whole: np.ndarray) -> None:
    cramjam.snappy.decompress_raw_into(coded.data, whole.data)


_DECODERS = {_SNAPPY: _from_snappy, _TABLE: narrowing.from_table, _NARROW: narrowing.widened}


def expand(coded: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Fills `whole` with what a received buffer was before compression, and returns it."""
    _DECODERS[coded[:1].tobytes()](coded[1:], whole)
    return whole
