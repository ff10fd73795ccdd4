"""Decides, for each connection, whether compression saves more time on the link than it costs."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import cramjam
import numpy as np

from dsrun.net.arrays import aligned_bytes

_LARGEST_COMPRESSED = 1 << 31  # Snappy's format ends at 4 GB.
_SAMPLE_BYTES = 64 * 1024
_SAMPLE_EVERY_S = 0.5
# The trainer has to undo it too, which takes about half as long.
_BOTH_SIDES = 1.5


class Compressor:
    """Compresses what a runner sends over one channel, always or while that pays."""

    def __init__(self, setting: str | None, *, is_local: bool) -> None:
        """`setting` is "auto", "snappy" or None. Within one host there is no link to save."""
        self.link_s_per_byte = 0.0  # As the trainer measures it.
        self._always = setting == "snappy"
        self._adapts = setting == "auto" and not is_local
        self._sampled_at = -_SAMPLE_EVERY_S
        self._saved = 0.0  # The share of bytes.
        self._cost_s_per_byte = 0.0

    def apply(self, buffers: Sequence[np.ndarray]) -> Sequence[Any]:
        if self._always or (self._adapts and self._pays(buffers)):
            return [_compressed(buffer) for buffer in buffers]
        return buffers

    def _pays(self, buffers: Sequence[np.ndarray]) -> bool:
        if time.monotonic() - self._sampled_at > _SAMPLE_EVERY_S:
            self._sampled_at = time.monotonic()
            self._sample(buffers)
        return self._saved * self.link_s_per_byte > _BOTH_SIDES * self._cost_s_per_byte

    def _sample(self, buffers: Sequence[np.ndarray]) -> None:
        saved = cost_s = 0.0
        for buffer in filter(len, buffers):
            first = max(0, len(buffer) - _SAMPLE_BYTES) // 2
            sample = buffer[first : first + _SAMPLE_BYTES]
            start = time.thread_time()
            spared = len(sample) - len(_compressed(sample))
            cost_s += (time.thread_time() - start) * len(buffer) / len(sample)
            saved += spared * len(buffer) / len(sample)
        total = max(1, sum(map(len, buffers)))
        self._saved, self._cost_s_per_byte = saved / total, cost_s / total


def _compressed(buffer: np.ndarray) -> Any:
    """The buffer itself where Snappy does not make it shorter. Lengths tell the two apart."""
    if not 0 < len(buffer) < _LARGEST_COMPRESSED:
        return buffer
    packed = cramjam.snappy.compress_raw(buffer.data)
    return packed if len(packed) < len(buffer) else buffer


def expanded(buffer: np.ndarray, length: int) -> np.ndarray:
    """A received buffer as it was before compression, when it had this length."""
    if len(buffer) == length:
        return buffer
    whole = aligned_bytes(length)
    cramjam.snappy.decompress_raw_into(buffer.data, whole.data)
    return whole
