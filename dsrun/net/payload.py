"""What a loader sends to each runner: the code and the data from which splits are made."""

from __future__ import annotations

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsrun.net import pickles
from dsrun.net.blobs import Blobs
from dsrun.net.codec import Codec, ObjectCodec
from dsrun.net.messages.forks import Preload

WHOLE = -1  # The position of work that belongs to no single sample or record.

_LARGE_BYTES = 1 << 20
_numbers = itertools.count()
# While a payload is unpacked: gets one of its `files` from the trainer, by its number.
fetch_file: contextvars.ContextVar[Callable[[int], bytearray]] = contextvars.ContextVar("fetch")


class Arrival(NamedTuple):
    """What a runner gives a task. `generators` and the copies of `shared` memory are inside it."""

    generators: list[Any]
    shared: list[Any]
    codec: ObjectCodec
    key: bytes


class LoaderTask:
    """What a framework's loader runs in a runner."""

    def start(self, arrival: Arrival) -> None:
        raise NotImplementedError

    def make(self, request: Any, pin: int, at: Callable[[int], None]) -> tuple[Any, int]:
        """A split and its number of elements. The same request always gives the same data.

        `at` is told the position of each sample before the work on it, for the sake of errors.
        """
        raise NotImplementedError

    def open(self, opening: Any) -> None:
        """Learn where a pin's splits stand, before making the first of them here."""

    def release(self, pin: int) -> None:
        """Free what was kept for further requests with this `pin`."""


class File(NamedTuple):
    """A file that a payload names by its path, and how to read it for a host that lacks it."""

    path: str
    read: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class TaskPayload:
    """A task, and the template whose runners can load it. A runner loads each `number` once.

    A pickled task brings the list of classes that `codec` has, so that the runner's answers can
    name them by their place in it.
    """

    template: str
    data: bytes
    codec: Codec = dataclasses.field(compare=False)
    files: Sequence[File] = dataclasses.field(compare=False)
    # What the trainer has in shared memory, in the order of `Arrival.shared`.
    shared: Sequence[Any] = dataclasses.field(compare=False)
    preload: Preload | None = dataclasses.field(compare=False)
    buffers: Sequence[Any] = dataclasses.field(default=(), compare=False)  # That `data` leaves out.
    number: int = dataclasses.field(default_factory=_numbers.__next__, compare=False)
    blobs: Blobs = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "blobs", Blobs([*self.buffers, *([self.data] * self.is_large)]))

    @property
    def is_large(self) -> bool:
        """Then its data travels in a blob too."""
        return len(self.data) >= _LARGE_BYTES


def unpack(
    data: memoryview, buffers: Sequence[memoryview], key: bytes, fetch: Callable[[int], bytearray]
) -> tuple[LoaderTask, ObjectCodec]:
    """The started task."""
    outer = fetch_file.set(fetch)
    try:
        _, task, (classes, generators, shared) = pickles.loads(data, key, buffers)
    finally:
        fetch_file.reset(outer)
    codec = ObjectCodec(classes)
    task.start(Arrival(generators, shared, codec, key))
    return task, codec
