"""Cuts a process's output into lines, and keeps the last few to explain its end."""

from __future__ import annotations

import collections
import re

# A crash prints its stack, innermost frame first. All of it would crowd out the lines before it.
_CRASH_FRAME = re.compile(r'  File ".*", line \d+ in ')
_MOST_FRAMES = 5
_LONGEST_LINE_BYTES = 1 << 20


class LastLines:
    """The latest `lines` of one process's output. One thread feeds it, and any may read them."""

    def __init__(self, count: int) -> None:
        self.lines: collections.deque[str] = collections.deque(maxlen=count)
        self._partial = b""
        self._frames = 0  # How many frames of a crash's stack have come in a row.

    def feed(self, data: bytes) -> list[str]:
        """Takes more output, and returns the lines that are now whole, less empty ones."""
        *whole, self._partial = (self._partial + data).split(b"\n")
        if len(self._partial) > _LONGEST_LINE_BYTES:
            whole, self._partial = [*whole, self._partial], b""
        texts = list(filter(None, (line.decode(errors="replace").rstrip() for line in whole)))
        for text in texts:
            self._frames = self._frames + 1 if _CRASH_FRAME.match(text) else 0
            if self._frames <= _MOST_FRAMES:
                self.lines.append(text[:500])
        return texts

    def as_postscript(self) -> str:
        """The lines as text to append to an error's message. Empty if there are none."""
        lines = self.lines.copy()
        return "\n  ".join([" Its last output:", *lines]) if lines else ""
