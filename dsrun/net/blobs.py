"""Groups the large buffers of a loader's dataset into blobs, which travel apart from its pickle.

A *blob* is one or more buffers, such as the data of NumPy arrays, laid end to end. It is named by a
hash of its content. So a host that has a blob is not sent it again, whichever epoch, loader or
trainer it is for.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import xxhash

from dsrun.net.messages.data import Manifest

APART_BYTES = 32 * 1024  # A smaller buffer stays in its pickle.
# Smaller buffers share a blob, since each blob takes a file descriptor on the receiving host.
_ALONE_BYTES = 16 << 20
_ALIGNMENT = 64
_PADDING = memoryview(bytes(_ALIGNMENT))


class Blobs:
    """Lays buffers out in blobs, and has the `manifest` that says where each one lies.

    A very large buffer is a blob of its own, and all others share one. Nothing is copied.
    """

    def __init__(self, buffers: Sequence[Any] = ()) -> None:
        self._parts: list[list[memoryview]] = []  # For each blob, its buffers and their padding.
        sizes: list[int] = []
        places = []  # For each buffer: its blob's number, its offset there, and its size.
        shared = None  # The number of the blob that the smaller buffers share.
        for view in (memoryview(buffer).cast("B") for buffer in buffers):
            number = len(sizes)
            if view.nbytes < _ALONE_BYTES:
                number = shared = number if shared is None else shared
            # This buffer begins a new blob.
            if number == len(sizes):
                self._parts.append([])
                sizes.append(0)
            places.append((number, sizes[number], view.nbytes))
            padding = _PADDING[: -view.nbytes % _ALIGNMENT]
            self._parts[number] += view, padding
            sizes[number] += view.nbytes + padding.nbytes
        self.manifest = Manifest(list(zip(map(name_of, self._parts), sizes)), places)

    def content(self, number: int) -> list[memoryview]:
        """The pieces that make up one blob, with their padding."""
        return self._parts[number]


def name_of(parts: Iterable[Any]) -> str:
    """A quick hash that names some content.

    It is worked out again for each epoch, so it has to be quick. It is no defence against forgery.
    """
    return _digest(xxhash.xxh3_128(), parts)


def proof_of(parts: Iterable[Any]) -> str:
    """A secure hash of some content, to be put in a signed message.

    Content that may hold pickles needs this, since unpickling runs code.
    """
    return _digest(hashlib.sha256(), parts)


def _digest(digest: Any, parts: Iterable[Any]) -> str:
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
