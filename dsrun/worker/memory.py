"""Tunes how a runner's memory goes back to the kernel.

A *runner* is a process that runs the user's pipeline or dataset. The functions that tune malloc
need glibc, and do nothing without it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os

# These are the numbers of mallopt's parameters.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8


def keep_what_is_freed() -> None:
    """Has malloc keep freed memory, or each large batch would be faulted in anew, page by page.

    TensorFlow's generator operation undoes this, so call it again for each epoch.
    """
    settings = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 256 << 20, _TOP_PAD: 64 << 20}
    with contextlib.suppress(AttributeError):
        for setting, size_bytes in settings.items():
            ctypes.CDLL(None).mallopt(setting, size_bytes)


def share_arenas() -> None:
    """Limits the number of malloc's arenas. Call it before threads start.

    Each epoch has new threads, and every arena that they use grows to hold a shuffle buffer. glibc
    would make eight for each core.
    """
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_ARENA_MAX, max(2, len(os.sched_getaffinity(0)) // 2))


def prefer_for_oom_kill() -> None:
    """Has the kernel end this process first where memory runs out, and not a trainer."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def give_back() -> None:
    """Returns the memory that malloc holds free to the kernel."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
