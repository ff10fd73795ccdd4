"""Which file lies behind an address of this process, and the same file mapped in a runner."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from dsrun.net import payload
from dsrun.net.shared_memory import NAME_PREFIX

_LINE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (....) ([0-9a-f]+) \S+ \d+ +(/.*)$", re.MULTILINE)
_NO_USERS = re.compile(rf"\.so(\.|$)|^/memfd:{NAME_PREFIX}")  # Libraries, and dsrun's own memory.


class Mapping(NamedTuple):
    """A line of /proc/self/maps. `file_size` is None where no path leads to the memory."""

    start: int
    end: int
    is_writable: bool
    is_shared: bool
    offset: int
    path: str
    file_size: int | None

    @property
    def size(self) -> int:
        """Without the rest of the last page, which is past the file's end."""
        return min(self.end - self.start, (self.file_size or 0) - self.offset)

    def read(self) -> Any:
        return (ctypes.c_ubyte * self.size).from_address(self.start)


class Mappings:
    """The process's mapped files and shared memory, as they are when first asked for."""

    def __init__(self) -> None:
        self._changed: dict[int, bool] = {}

    @functools.cached_property
    def _all(self) -> list[Mapping]:
        found: list[Mapping] = []
        for start, end, rights, offset, name in _LINE.findall(Path("/proc/self/maps").read_bytes()):
            if not _NO_USERS.search(path := os.fsdecode(name)):
                size = os.path.getsize(path) if os.path.isfile(path) else None
                span, flags = (int(start, 16), int(end, 16)), (b"w" in rights, b"s" in rights)
                found.append(Mapping(*span, *flags, int(offset, 16), path, size))
        return found

    def at(self, address: int, size: int) -> Mapping | None:
        place = bisect.bisect(self._all, (address + 1,))
        return (
            self._all[place - 1] if place and address + size <= self._all[place - 1].end else None
        )

    def equals_its_file(self, mapping: Mapping) -> bool:
        """A private mapping does not once it has been written to."""
        if mapping.file_size is None or mapping.is_shared or not mapping.is_writable:
            return mapping.file_size is not None
        if not self._changed:
            details = Path("/proc/self/smaps").read_bytes()
            pairs = re.findall(rb"^([0-9a-f]+)-.*?^Anonymous: +(\d+)", details, re.M | re.S)
            self._changed = {int(start, 16): own != b"0" for start, own in pairs}
        return not self._changed.get(mapping.start, True)


def mapped_again(mapping: Mapping, number: int) -> Any:
    """Where this host has no such file, the trainer sends the content."""
    with contextlib.suppress(OSError):
        if os.path.getsize(mapping.path) == mapping.file_size:
            writes = mapping.is_writable and mapping.is_shared and os.access(mapping.path, os.W_OK)
            rest = mmap.ACCESS_COPY if mapping.is_writable else mmap.ACCESS_READ
            access = mmap.ACCESS_WRITE if writes else rest
            with open(mapping.path, "r+b" if writes else "rb") as file:
                return mmap.mmap(file.fileno(), mapping.size, access=access, offset=mapping.offset)
    return payload.fetch_file.get()(number)
