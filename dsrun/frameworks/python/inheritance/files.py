"""Gives a runner the very files that the trainer has open, and not others at the same paths."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from collections.abc import Callable
from typing import Any

from dsrun.frameworks.python.inheritance.rebuilding import Call
from dsrun.net import blobs, payload
from dsrun.net.payload import File
from dsrun.net.shared_memory import MemoryFile

_copies: list[MemoryFile] = []


class Files:
    """Those of one pickle. Each result arrives as a path that has the trainer's content."""

    def __init__(self) -> None:
        self.listed: list[File] = []

    def opened(self, descriptor: int) -> Call:
        """It may have been moved, replaced or deleted since it was opened."""
        link, status = f"/proc/self/fd/{descriptor}", os.fstat(descriptor)
        read = functools.partial(_content, link, 0, status.st_size)
        return self.part(
            os.readlink(link).removesuffix(" (deleted)"), status, 0, status.st_size, read
        )

    def part(
        self, path: str, status: os.stat_result, offset: int, size: int, read: Callable[[], Any]
    ) -> Call:
        self.listed.append(File(path, read))
        return Call(_located, len(self.listed) - 1, path, _stamp(status), offset, size)


def _no_trainer(number: int, name: str) -> None:
    """For a snapshot, whose files the payload has had checked, or which the dataset has opened."""


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def _content(path: str, offset: int, size: int) -> Any:
    with open(path, "rb") as file:
        return (
            size and mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=offset)
        ) or b""


def _located(number: int, path: str, stamp: tuple[int, int, int], offset: int, size: int) -> str:
    """A host's own copy of the file is compared by its content."""
    name = ""
    with contextlib.suppress(OSError):
        if (here := _stamp(os.stat(path))) == stamp:
            return path
        name = blobs.name_of([_content(path, offset, size)]) if here[0] == stamp[0] else ""
    if (content := payload.fetch_file.get(_no_trainer)(number, name)) is None:
        return path
    _copies.append(copy := MemoryFile(stamp[0]))
    with open(copy.descriptor, "wb", closefd=False) as file:
        file.seek(offset)
        file.write(content)
    return f"/proc/self/fd/{copy.descriptor}"
