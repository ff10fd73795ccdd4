"""Which file lies behind an address of this process, and the same file mapped in a runner."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import re
import signal
from pathlib import Path
from typing import Any, NamedTuple

from dsrun.net import shared_memory
from dsrun.net.shared_memory import NAME_PREFIX

_LINE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) (....) ([0-9a-f]+) \S+ (\d+) +(/.*)$", re.MULTILINE)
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
    inode: int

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
        for start, end, rights, offset, inode, name in _LINE.findall(
            Path("/proc/self/maps").read_bytes()
        ):
            if not _NO_USERS.search(path := os.fsdecode(name)):
                size = os.path.getsize(path) if os.path.isfile(path) else None
                span, flags = (int(start, 16), int(end, 16)), (b"w" in rights, b"s" in rights)
                found.append(Mapping(*span, *flags, int(offset, 16), path, size, int(inode)))
        return found

    def shared_memory(self) -> list[Mapping]:
        """What other processes see written, other than files and the semaphores of locks."""
        shared = [one for one in self._all if one.is_shared and one.is_writable]
        in_memory = [one for one in shared if one.file_size is None or "/shm/" in one.path]
        return [one for one in in_memory if "/shm/sem." not in one.path]

    def at(self, address: int, size: int) -> Mapping | None:
        place = bisect.bisect(self._all, (address + 1,))
        return (
            self._all[place - 1] if place and address + size <= self._all[place - 1].end else None
        )

    def equals_its_file(self, mapping: Mapping) -> bool:
        """A private mapping does not once it has been written to."""
        if mapping.file_size is None or mapping.is_shared or not mapping.is_writable:
            return mapping.file_size is not None
        self._changed = self._changed or _with_own_pages()
        return not self._changed.get(mapping.start, True)


def _with_own_pages() -> dict[int, bool]:
    """For each mapping's start, whether it has pages that are no longer its file's."""
    details = Path("/proc/self/smaps").read_bytes()
    pairs = re.findall(rb"^([0-9a-f]+)-.*?^Anonymous: +(\d+)", details, re.M | re.S)
    return {int(start, 16): own != b"0" for start, own in pairs}


def make_shared_memory_private() -> list[int]:
    """Returns the starts of its mappings. One that has no open file becomes read-only instead, and
    a write to it ends the process with the number of SIGSEGV as its status.
    """
    opened, starts = {}, []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own.
            opened[os.fstat(descriptor).st_ino, os.readlink(f"/proc/self/fd/{descriptor}")] = (
                descriptor
            )
    for one in Mappings().shared_memory():
        if (one.inode, one.path) in opened:
            shared_memory.map_privately(
                one.start, one.end - one.start, opened[one.inode, one.path], one.offset
            )
            starts.append(one.start)
        else:
            span = ctypes.c_void_p(one.start), ctypes.c_size_t(one.end - one.start)
            libc = ctypes.CDLL(None)
            libc.mprotect(*span, mmap.PROT_READ)
            libc.signal(signal.SIGSEGV, libc["_exit"])
    return starts


def has_been_written(starts: list[int]) -> bool:
    return any(map(_with_own_pages().get, starts))


def mapped_again(mapping: Mapping, path: str) -> Any:
    """`path` is another than the mapping's where this host has a copy in memory."""
    writes = mapping.is_writable and mapping.is_shared
    if writes and path != mapping.path:
        raise FileNotFoundError(f"{mapping.path} is mapped for writing, and this host lacks it")
    rest = mmap.ACCESS_COPY if mapping.is_writable else mmap.ACCESS_READ
    access = mmap.ACCESS_WRITE if writes and os.access(path, os.W_OK) else rest
    with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
        return mmap.mmap(file.fileno(), mapping.size, access=access, offset=mapping.offset)
