"""Cuts a process's output into lines, and keeps the last few to explain its end."""

from __future__ import annotations

import collections
import re

# A crash prints its stack, innermost frame first. All of it would crowd out the lines before it.
_CRASH_FRAME = re.compile(r'  File ".*", line \d+ in ')
_MOST_FRAMES = 5
_LONGEST_LINE_BYTES = 1 << 20


class LastLines:
    """One thread feeds it, and any may read `lines`."""

    def __init__(self, count: int) -> None:
        self.lines: collections.deque[str] = collections.deque(maxlen=count)
        self._partial = b""
        self._frames = 0

    def feed(self, data: bytes) -> list[str]:
        """Returns the lines that are now whole, less empty ones."""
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
        """For the end of an error's text."""
        lines = self.lines.copy()
        return "\n  ".join([" Its last output:", *lines]) if lines else ""
