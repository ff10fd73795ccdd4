"""One copy on each host of the data that trainers send: arrays of datasets, and graphs' constants.

One of the host's workers holds each blob as a memfd. The first runner that wants it fills it, and
all map it copy-on-write. A runner's connection stays open for as long as it has the blob mapped.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from dsrun.net import local
from dsrun.net.channel import Channel
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message
from dsrun.net.shared_memory import MemoryFile
from dsrun.process import threads

_IDLE_S = 60.0  # A program's next loader most often has the same data.
_STALLED_S = 10.0  # Then another rank is asked.
_TICK_S = 1.0
_M = TypeVar("_M", bound=Message)


class WantBlob(Message):
    """Asks the host's store for a blob."""

    name: str
    size: int


class BlobFound(Message):
    """The answer, with the blob's descriptor. Unless it `is_filled`, the runner fills it."""

    is_filled: bool


class BlobFilled(Message):
    """Tells the store that the blob has its content, so other runners may have it."""


def _address(service_id: str) -> str:
    return f"dsrun-blobs-{os.geteuid()}-{service_id}"


class _Blob(MemoryFile):
    """`users` counts the runners that have it or are filling it."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size, self.is_filled = size, False
        self.users, self.used_at = 0, 0.0


class BlobStore:
    """Every worker has one, and the first to `offer` its own serves the host."""

    def __init__(self, service_id: str) -> None:
        self._address = _address(service_id)
        self._changed = threading.Condition()
        self._blobs: dict[tuple[str, int], _Blob] = {}

    def offer(self) -> None:
        """Call it before each fork of a runner, since the worker that served may have ended."""
        with contextlib.suppress(OSError):  # Most often, another worker has the address.
            threads.start("blobs", functools.partial(self._accept, local.listen(self._address)))

    def _accept(self, listener: socket.socket) -> None:
        listener.settimeout(_IDLE_S / 4)
        while True:
            try:
                if caller := local.accept(listener):
                    threads.start("blob", functools.partial(self._serve, caller))
                del caller
            except socket.timeout:
                pass
            except OSError:  # Descriptors are short for the moment.
                time.sleep(_TICK_S)
            self._drop_idle(lambda blob: time.monotonic() - blob.used_at > _IDLE_S)

    def _drop_idle(self, is_due: Callable[[_Blob], bool]) -> None:
        with self._changed:
            self._blobs = {k: b for k, b in self._blobs.items() if b.users or not is_due(b)}

    def _serve(self, caller: LocalChannel) -> None:
        # After a failure of this process too, the runner sees a hang-up and makes its own copy.
        with caller, contextlib.suppress(OSError):
            wanted = caller.receive(WantBlob)
            blob = self._find(key := (wanted.name, wanted.size))
            try:
                caller.send(BlobFound(blob.is_filled), [blob.descriptor])
                while True:
                    caller.receive(BlobFilled)
                    with self._changed:
                        blob.is_filled = True
                        self._changed.notify_all()
            finally:
                with self._changed:
                    blob.users, blob.used_at = blob.users - 1, time.monotonic()
                    if not blob.is_filled and self._blobs.get(key) is blob:
                        del self._blobs[key]
                    self._changed.notify_all()

    def _find(self, key: tuple[str, int]) -> _Blob:
        """One that is filled, or else a new one."""
        with self._changed:
            progress, since = None, time.monotonic()
            while (blob := self._blobs.get(key)) and not blob.is_filled:
                before, progress = progress, (id(blob), os.fstat(blob.descriptor).st_blocks)
                if progress != before:
                    since = time.monotonic()
                elif time.monotonic() - since > _STALLED_S:
                    break
                self._changed.wait(_TICK_S)
            if not (blob and blob.is_filled):
                self._drop_idle(lambda other: other.size == key[1])  # Its former versions.
                blob = self._blobs[key] = _Blob(key[1])
            blob.users += 1
            return blob


def fetch(
    channel: Channel,
    service_id: str,
    blob: tuple[str, int],
    request: Message,
    answer: type[_M],
    verify: Callable[[mmap.mmap, _M], bool],
) -> memoryview:
    """Maps the blob of this name and size, and gets it from the trainer if the host lacks it.

    The trainer is then sent `request`, and replies with an `answer` that the content follows.
    `verify` gets both. It raises unless the content is what the trainer has signed, and returns
    whether it also is what the name stands for, so that other runners may share it.
    """

    def fill(memory: mmap.mmap) -> bool:
        channel.send(request)
        reply = channel.receive(answer)
        channel.read_into(memory)
        return verify(memory, reply)

    return memoryview(mapped(service_id, *blob, fill))


def mapped(service_id: str, name: str, size: int, fill: Callable[[mmap.mmap], bool]) -> mmap.mmap:
    """The runner may change its map. `fill` says whether it wrote what `name` stands for."""
    try:
        store = local.connect(_address(service_id))
        store.send(WantBlob(name, size))
        found, (descriptor,) = store.receive_with_descriptors(BlobFound)
    except (OSError, ValueError):  # The worker that served has just ended.
        fill(own := mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        return own
    with open(descriptor, "r+b", buffering=0):
        may_share = found.is_filled or fill(mmap.mmap(descriptor, size))
        memory = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    if may_share:
        with contextlib.suppress(OSError):  # This runner has its data, shared or not.
            store.send(BlobFilled())
        weakref.finalize(memory, store.close).atexit = False
    return memory
