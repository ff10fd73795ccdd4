"""Memory that a receiver offers to a sender on the same host, who writes a buffer straight into it.

It lies in a memfd, so the size of /dev/shm does not matter, and a killed process leaves no file.
The sender finds it through /proc, which lets only the same user in.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Sequence

import msgspec

NAME_PREFIX = "dsrun-"
_CLOSE_ON_EXEC = 1
_MAP_FIXED = 0x10


class Offer(msgspec.Struct, array_like=True, frozen=True):
    """`size` bytes of the memfd `name`, which the process `pid` has open as `descriptor`."""

    pid: int
    descriptor: int
    name: str
    offset: int
    size: int


class MemoryFile:
    """A memfd, which takes memory only for the pages that are written. It ends with this object."""

    def __init__(self, size: int) -> None:
        self.name = secrets.token_hex(8)
        # conda's builds of Python have no os.memfd_create.
        create = ctypes.CDLL(None, use_errno=True).memfd_create
        self.descriptor: int = create((NAME_PREFIX + self.name).encode(), _CLOSE_ON_EXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.ftruncate(self.descriptor, size)


def map_privately(address: int, size: int, descriptor: int, offset: int = 0) -> None:
    """Replaces a shared mapping by a copy-on-write one of the same file, at the same address.

    Pages that this process does not write to still show what others write to the file.
    """
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    rights, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    ctypes.CDLL(None).mmap(*span, rights, flags, descriptor, ctypes.c_long(offset))


class _MappedFile:
    """A sender's mapping of a receiver's memfd.

    It stays mapped, since new pages cost more than the copy into them.
    """

    def __init__(self, offer: Offer) -> None:
        self.path, self._name = f"/proc/{offer.pid}/fd/{offer.descriptor}", offer.name
        # By now the descriptor's number may stand for any other file, which must not even be
        # opened. O_PATH holds the file without opening it, so that its name can be checked first.
        handle = os.open(self.path, os.O_PATH)
        try:
            if not self.is_at(f"/proc/self/fd/{handle}"):
                raise FileNotFoundError(self.path)
            self._descriptor = os.open(f"/proc/self/fd/{handle}", os.O_RDWR)
        finally:
            os.close(handle)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._memory = mmap.mmap(self._descriptor, 0)
        self._allocated: dict[int, int] = {}  # By a block's offset, the bytes that have pages.

    def is_at(self, path: str) -> bool:
        """Whether this link in /proc leads to the offered memfd."""
        with contextlib.suppress(OSError):
            return os.readlink(path) == f"/memfd:{NAME_PREFIX}{self._name} (deleted)"
        return False

    def write(self, offset: int, parts: Sequence[memoryview]) -> None:
        """Writes the parts one after another from `offset` on. Raises OSError without memory."""
        size = sum(part.nbytes for part in parts)
        # The pages are allocated first, or a lack of memory would kill this process with SIGBUS.
        if size > self._allocated.get(offset, 0):
            os.posix_fallocate(self._descriptor, offset, size)
            self._allocated[offset] = size
        for part in filter(lambda part: part.nbytes, parts):
            self._memory[offset : offset + part.nbytes] = part
            offset += part.nbytes


_mapped_files: dict[str, _MappedFile] = {}


def write_into_offer(offer: Offer, parts: Sequence[memoryview]) -> None:
    """Writes a buffer's parts into a block that another process has offered.

    Raises OSError where this process can't, as in another container or as another user.
    """
    if not (found := _mapped_files.get(offer.name)):
        # Before a new file is mapped, those that their receivers have closed are let go.
        for name, other in _mapped_files.copy().items():
            # This receiver has closed its file, or has ended.
            if not other.is_at(other.path):
                _mapped_files.pop(name, None)
        found = _mapped_files[offer.name] = _MappedFile(offer)
    found.write(offer.offset, parts)
