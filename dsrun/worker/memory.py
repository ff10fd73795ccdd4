"""How a runner's memory goes back to the kernel. Without glibc, none of this does anything."""

from __future__ import annotations

import contextlib
import ctypes

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_what_is_freed() -> None:
    """Keep freed memory, or each large batch would be faulted in anew, page by page.

    TensorFlow's generator operation undoes this, so it is repeated for each task.
    """
    settings = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 256 << 20, _TOP_PAD: 64 << 20}
    with contextlib.suppress(AttributeError):
        for setting, size_bytes in settings.items():
            ctypes.CDLL(None).mallopt(setting, size_bytes)


def give_back() -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
