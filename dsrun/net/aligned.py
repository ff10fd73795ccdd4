"""Arrays that TensorFlow and torch can adopt without a copy."""

from __future__ import annotations

import numpy as np

_ALIGNMENT = 64  # What their own allocators give.


def aligned_bytes(size: int) -> np.ndarray:
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
