"""What a loader sends to a host: the code and the data from which its batches are made.

The *payload* is a pickled LoaderTask with its large buffers. Those travel in *blobs*, which are
named by their content, so that a host is sent only the ones that it lacks. The trainer then asks
*runners*, the processes that have loaded the payload, for *splits*: units of work such as one
batch. A *chain* is the number of a series of splits that stay on one runner, because each goes on
where the last one ended, as the parts of one file do.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dsrun.errors import PipelineError
from dsrun.net import blobs
from dsrun.net.blobs import Blobs
from dsrun.net.channel import Channel
from dsrun.net.codec import Codec
from dsrun.net.messages.data import (
    BlobContent,
    Failure,
    FileContent,
    LoadFailed,
    LoadTask,
    NeedBlob,
    NeedFile,
    Ready,
)
from dsrun.net.messages.forks import Preload

WHOLE = -1  # The position of work that belongs to no single sample or record.

_LARGE_DATA_BYTES = 1 << 20  # A pickle of this size travels in a blob too.
_LARGEST_COPY_BYTES = 1 << 30  # A larger file is not sent to a host that lacks it.

# While a payload is unpickled, `fetch_file` holds a function that gets one of its `files` from the
# trainer. That takes the file's number and the hash of this host's own version, if there is one,
# and returns None if the trainer's file has the same hash.
Fetch = Callable[[int, str], "bytearray | None"]
fetch_file: contextvars.ContextVar[Fetch] = contextvars.ContextVar("fetch")


class Arrival(NamedTuple):
    """The objects in an unpickled task that a runner must set up.

    They are its random `generators`, and its copies of the trainer's `shared` memory.
    """

    generators: list[Any]
    shared: list[Any]


class LoaderTask:
    """The part of a loader that runs in a runner, and makes the splits.

    Each framework has its own.
    """

    # This is true for a task that has no indices, and so may take its samples from a queue. A
    # runner that only makes a trial of such a task must not use up samples, so its connections are
    # guarded.
    may_read_a_queue = False

    def start(self, arrival: Arrival) -> None:
        """Prepares the task for work. It is called in each runner, after its fork."""

    def make(self, request: Any, chain: int, at: Callable[[int], None]) -> tuple[Any, int]:
        """Makes one split, and returns it with its number of elements.

        The same request always gives the same data. `chain` is negative for a split that belongs to
        no chain. `at` is told the position of each sample before the work on it, so that an error
        or a crash can be traced to that sample.
        """
        raise NotImplementedError

    def check(self, made: Any) -> Failure | None:
        """Returns the first failure that a split holds in a sample's place, or None.

        It raises if the split is of no use.
        """
        return None

    def open(self, opening: Any) -> None:
        """Learns how far a chain has got, so that this runner can make its next split."""

    def release(self, chain: int) -> None:
        """Free what was kept for further requests with this `chain`."""

    def close(self) -> None:
        """Release every chain, so that generators which were left unfinished are closed."""


class File(NamedTuple):
    """A file that a payload names by its path, and how to read it for a host that lacks it."""

    path: str
    read: Callable[[], Any]


class Region(NamedTuple):
    """A piece of the trainer's shared memory, and a hash (`name`) of what it held at one time."""

    address: int
    size: int
    name: str

    @staticmethod
    def at(address: int, size: int) -> Region:
        """The region at this address, with the hash of what it holds now."""
        return Region(address, size, blobs.name_of([Region(address, size, "").read()]))

    def read(self) -> bytes:
        """The region's present content, or no bytes if it has been unmapped.

        It is read through /proc, since reading unmapped memory by a pointer would crash.
        """
        descriptor = os.open("/proc/self/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, self.size, self.address)
        except OSError:
            return b""
        finally:
            os.close(descriptor)


@dataclasses.dataclass(frozen=True)
class TaskPayload:
    """A pickled task (`data`), with the large `buffers` that the pickle leaves out.

    `template` names the kind of fork server (a process that has imported a framework) whose
    children can load it, and `preload` has further packages for that server to import. `codec`
    encodes the task's requests and answers. `versions` has the trainer's version of each package,
    to compare with the host's.

    `regions` are in the order of `Arrival.shared`. `generators` are the trainer's own objects in
    the order of `Arrival.generators`. They are None if the pickle has a copy of a global generator,
    because a fork of the trainer would then not draw the numbers that a runner draws.
    """

    template: str
    data: bytes
    codec: Codec
    buffers: Sequence[Any] = ()
    preload: Preload | None = None
    files: Sequence[File] = ()
    regions: Sequence[Region] = ()
    versions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    generators: list[Any] | None = None

    @functools.cached_property
    def blobs(self) -> Blobs:
        return Blobs([*self.buffers, self.data] if self._is_large else self.buffers)

    @property
    def name(self) -> str:
        """A hash that is the same for payloads with the same content."""
        return blobs.name_of([self._inline, repr(self.blobs.manifest).encode()])

    @property
    def _is_large(self) -> bool:
        """Whether the pickle itself is so large that it travels in a blob too."""
        return len(self.data) >= _LARGE_DATA_BYTES

    @property
    def _inline(self) -> bytes:
        """What follows the LoadTask message: the pickle, unless that is in a blob."""
        return b"" if self._is_large else self.data

    def send(self, channel: Channel) -> Ready | LoadFailed:
        """Sends the payload, and then each blob and file that the other end asks for.

        Returns that end's answer once it has loaded the task, or has failed to. A Ready lists the
        paths of the files that had to be copied.
        """
        proof = blobs.proof_of([self._inline])
        channel.send(LoadTask(self.blobs.manifest, proof, list(self.versions)), [self._inline])
        copied = []
        while True:
            message = channel.receive(NeedBlob, NeedFile, Ready, LoadFailed)
            if isinstance(message, NeedBlob):
                parts = self.blobs.content(message.number)
                channel.send(BlobContent(blobs.proof_of(parts)), [parts])
            elif isinstance(message, NeedFile):
                file = self.files[message.number]
                if (content := _content_if_different(file, message.name)) is None:
                    channel.send(FileContent(is_same=True))
                else:
                    copied.append(file.path)
                    channel.send(FileContent(is_same=False), [content])
            elif isinstance(message, Ready):
                return Ready(message.versions, copied)
            else:
                assert isinstance(message, LoadFailed)
                return message


def _content_if_different(file: File, name: str) -> Any:
    """Reads a file for a host that needs it. None if its hash is `name`, that of the host's own."""
    try:
        content = file.read()
    except OSError as error:
        raise PipelineError(f"Can't send {file.path}: {error.strerror}.") from None
    if name and name == blobs.name_of([content]):
        return None
    if memoryview(content).nbytes > _LARGEST_COPY_BYTES:
        raise PipelineError(
            f"{file.path} is missing or differs there, and is too large to send. Put the file on "
            "that host, or on a file system that it shares."
        )
    return content
