"""A working folder for each thread, since TensorFlow's own worker serves several trainers."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading

_CLONE_FS = 0x200


class ThreadFolder:
    """Changes the calling thread's folder alone, where the kernel allows that."""

    def __init__(self) -> None:
        self._start = b"."
        with contextlib.suppress(FileNotFoundError):
            self._start = os.getcwdb()
        self._thread = threading.local()
        self._libc = ctypes.CDLL(None)
        self._shared: bytes | None = None

    def enter(self, folder: bytes) -> None:
        """Where this host lacks the folder, use the one that the process started in."""
        if getattr(self._thread, "folder", None) == folder:
            return
        # A thread shares its folder with those that it has started, so this is needed each time.
        if self._libc.unshare(_CLONE_FS) == 0:
            self._thread.folder = folder
        elif self._shared == folder:  # Some containers forbid the call.
            return
        self._shared = folder
        for candidate in folder, self._start:
            with contextlib.suppress(OSError):
                os.chdir(candidate)
                return
