"""Keeps one copy on each host of the large data that trainers send, for all runners to share.

*Runners* are the processes in which workers run the user's code. A *blob* is such data, named by
its content: a dataset's arrays, or a graph's constant. One of the host's workers holds each blob as
a memfd, in its *store*. The first runner that wants a blob fills it from its trainer, and all map
it copy-on-write. A runner's connection to the store stays open for as long as it has the blob
mapped.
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

# An unused blob is kept this long, since a program's next loader most often has the same data.
_IDLE_S = 60.0
# If a blob's filling makes no progress for this long, a waiting runner fills a new one instead.
_STALLED_S = 10.0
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
    """The memory of one blob. `users` counts the runners that have it or are filling it."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size, self.is_filled = size, False
        self.users, self.used_at = 0, 0.0


class BlobStore:
    """Holds a host's blobs, and hands them to runners.

    Every worker has a store, and the first to `offer` its own serves the host.
    """

    def __init__(self, service_id: str) -> None:
        self._address = _address(service_id)
        self._changed = threading.Condition()
        self._blobs: dict[tuple[str, int], _Blob] = {}

    def offer(self) -> None:
        """Starts serving the host, unless a store already does.

        Call it before each fork of a runner, since the worker that served may have ended.
        """
        with contextlib.suppress(OSError):  # Most often, another worker has the address.
            threads.start("blobs", functools.partial(self._accept, local.listen(self._address)))

    def _accept(self, listener: socket.socket) -> None:
        """Starts a thread for each runner that connects, and now and then frees idle blobs."""
        listener.settimeout(_IDLE_S / 4)
        while True:
            try:
                if caller := local.accept(listener):
                    threads.start("blob", functools.partial(self._serve, caller))
                del caller  # This thread must not keep the connection alive.
            except socket.timeout:
                pass
            except OSError:  # Descriptors are short for the moment.
                time.sleep(_TICK_S)
            self._drop_idle(lambda blob: time.monotonic() - blob.used_at > _IDLE_S)

    def _drop_idle(self, is_due: Callable[[_Blob], bool]) -> None:
        """Frees the blobs that no runner uses, and for which `is_due` holds."""
        with self._changed:
            self._blobs = {k: b for k, b in self._blobs.items() if b.users or not is_due(b)}

    def _serve(self, caller: LocalChannel) -> None:
        """Gives a runner the blob that it wants, and counts it as a user until it hangs up."""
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
                    # The runner has left without filling the blob, so the next one must start over.
                    if not blob.is_filled and self._blobs.get(key) is blob:
                        del self._blobs[key]
                    self._changed.notify_all()

    def _find(self, key: tuple[str, int]) -> _Blob:
        """The blob of this name and size, or else a new, empty one.

        It waits for a runner that is filling the blob, as long as that makes progress.
        """
        with self._changed:
            progress, since = None, time.monotonic()
            while (blob := self._blobs.get(key)) and not blob.is_filled:
                # The file's count of allocated blocks grows as the runner writes to it.
                before, progress = progress, (id(blob), os.fstat(blob.descriptor).st_blocks)
                if progress != before:
                    since = time.monotonic()
                elif time.monotonic() - since > _STALLED_S:
                    break
                self._changed.wait(_TICK_S)
            if not (blob and blob.is_filled):
                # Unused blobs of the same size are taken for earlier versions of this data.
                self._drop_idle(lambda other: other.size == key[1])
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

    In that case it sends `request` over the `channel`, and the trainer replies with a message of
    the type `answer`, followed by the content. `verify` is called with the content and that reply.
    It must raise unless the content is what the trainer has signed. It returns whether the content
    also has the blob's name as its hash, so that other runners may share it.
    """

    def fill(memory: mmap.mmap) -> bool:
        channel.send(request)
        reply = channel.receive(answer)
        channel.read_into(memory)
        return verify(memory, reply)

    return memoryview(_mapped(service_id, *blob, fill))


def _mapped(service_id: str, name: str, size: int, fill: Callable[[mmap.mmap], bool]) -> mmap.mmap:
    """Maps a blob from the host's store, copy-on-write, so the runner may change it.

    If the store lacks it, `fill` writes the content, and says whether that is what `name` stands
    for. Only then is it shared. Without a store, the runner gets a copy of its own.
    """
    try:
        store = local.connect(_address(service_id))
        store.send(WantBlob(name, size))
        found, (descriptor,) = store.receive_with_descriptors(BlobFound)
    except (OSError, ValueError):  # The worker that served has just ended.
        fill(own := mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        return own
    # This only closes the descriptor afterwards. The mappings outlast it.
    with open(descriptor, "r+b", buffering=0):
        may_share = found.is_filled or fill(mmap.mmap(descriptor, size))
        memory = mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    if may_share:
        with contextlib.suppress(OSError):  # This runner has its data, shared or not.
            store.send(BlobFilled())
        weakref.finalize(memory, store.close).atexit = False
    return memory
