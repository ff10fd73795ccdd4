"""Arrays that TensorFlow and torch can adopt without a copy, and batches of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

_ALIGNMENT = 64  # What their own allocators give.
PACK_ELEMENTS = 2048  # The most elements that are stacked into one batch.


def aligned_bytes(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclasses.dataclass(frozen=True)
class Batch:
    """One element's arrays or, on a packed stream, `count` elements stacked on a first axis."""

    arrays: Sequence[np.ndarray]
    count: int = 1

    @property
    def size_bytes(self) -> int:
        return sum(sum(map(len, a.flat)) if a.dtype == object else a.nbytes for a in self.arrays)

    def split(self, most: int) -> tuple[Batch, Batch | None]:
        """The first `most` elements, and the rest if there is any."""
        if self.count <= most:
            return self, None
        first = Batch([array[:most] for array in self.arrays], most)
        return first, Batch([array[most:] for array in self.arrays], self.count - most)


def joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = zip(*(batch.arrays for batch in batches))
    return Batch([np.concatenate(column) for column in columns], sum(b.count for b in batches))
