"""Receives a loader's pickled task from a trainer, with the blobs and files that this host lacks.

A blob holds large buffers, and is shared by the host's runners (see `blob_store`).
"""

from __future__ import annotations

import mmap
import sys
from collections.abc import Callable
from typing import TypeVar

from dsrun.net import blobs, failures, payload
from dsrun.net.channel import Channel, check_signed
from dsrun.net.messages.data import (
    BlobContent,
    FileContent,
    LoadFailed,
    LoadTask,
    NeedBlob,
    NeedFile,
    Ready,
)
from dsrun.worker import blob_store

_T = TypeVar("_T")


def load(
    channel: Channel, service_id: str, unpack: Callable[[memoryview, list[memoryview]], _T]
) -> _T | None:
    """Receives a payload, and returns what `unpack` makes of its pickle and its buffers.

    The trainer is told how that went. If `unpack` raises, this returns None.
    """
    request = channel.receive(LoadTask)
    data, manifest = memoryview(channel.read_code(request.proof)), request.manifest
    maps = [_fetch_blob(channel, service_id, n, blob) for n, blob in enumerate(manifest.blobs)]
    buffers = [maps[blob][offset : offset + size] for blob, offset, size in manifest.buffers]
    outer = payload.fetch_file.set(lambda number, name: _fetch_file(channel, number, name))
    try:
        loaded = unpack(data or buffers.pop(), buffers)
    except BaseException as error:
        channel.send(LoadFailed(failures.describe(error)))
        return None
    finally:
        payload.fetch_file.reset(outer)
    packages = {name: vars(sys.modules[name]) for name in request.packages if sys.modules.get(name)}
    channel.send(Ready({name: str(held.get("__version__")) for name, held in packages.items()}))
    return loaded


def _fetch_blob(
    channel: Channel, service_id: str, number: int, blob: tuple[str, int]
) -> memoryview:
    """Maps one of the manifest's blobs, which is given by its name and size."""

    def verify(memory: mmap.mmap, answer: BlobContent) -> bool:
        check_signed(blobs.proof_of([memory]), answer.proof)
        return blobs.name_of([memory]) == blob[0]  # Shared memory may have changed since.

    return blob_store.fetch(channel, service_id, blob, NeedBlob(number), BlobContent, verify)


def _fetch_file(channel: Channel, number: int, name: str) -> bytearray | None:
    """Gets one of the payload's files.

    None if the trainer's has the hash `name`, as this host's has.
    """
    channel.send(NeedFile(number, name))
    if channel.receive(FileContent).is_same:
        return None
    content = bytearray(channel.sizes[0])
    channel.read_into(content)
    return content
