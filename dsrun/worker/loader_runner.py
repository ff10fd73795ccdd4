"""A loader's runner: the process that makes batches, on a worker or as a fork of the trainer.

The loader's *task* is the object that holds the user's dataset. It arrives as the *payload*: a
pickle, and *blobs* with its large buffers, which a host's runners share (see `blob_store`). `load`
receives a payload, with the blobs and the files that this host lacks.

The trainer then asks a LoaderRunner for *splits*, which are units of work such as one batch, and
the task makes them. A *bundle* is a split of several small batches. A *chain* is a series of splits
of which each goes on where the last one ended, so the runner keeps state for it. With each answer
the runner also says whether more runners would help, and whether it should be replaced.
"""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import psutil

from dsrun.net import blobs, bundles, codec, failures, payload
from dsrun.net.channel import ENDINGS, Channel, check_signed
from dsrun.net.codec import Codec
from dsrun.net.compression import Compressor
from dsrun.net.messages import Message
from dsrun.net.messages.data import (
    BlobContent,
    Failure,
    FileContent,
    Headroom,
    LoadFailed,
    LoadTask,
    Logged,
    MakeSplit,
    NeedBlob,
    NeedFile,
    OpenChain,
    Progress,
    Ready,
    ReleaseChain,
    SplitMade,
)
from dsrun.net.payload import WHOLE, Arrival, LoaderTask
from dsrun.process import limits
from dsrun.worker import blob_store
from dsrun.worker.runner import WorkerLink

_PROGRESS_S = 1.0
_LONGEST_LOGGED = 20_000  # A log record's texts are cut to this many characters.


_MOST_RUNNERS = 128  # This is the default of --max-runners.
_LEAST_WAIT_S = 0.002  # A quicker split never leads to more runners.
_MEMORY_EVERY_S = 5.0

_LEAST_COPIED_BYTES = 24 << 20
# A runner is replaced only if its other growth is below this share of the copied pages.
_MOST_GROWTH = 0.1
# Copies are measured at most this often, and for at most one part in so many of the time.
_LOOK_S, _WORK_PER_LOOK = 0.5, 100
_T = TypeVar("_T")


class LoaderRunner:
    """Answers each request with the split's data, or with the error of the user's code."""

    def __init__(
        self,
        channel: Channel,
        objects: Codec,
        worker: WorkerLink | None,
        compression: str | None = "auto",
    ) -> None:
        """`objects` encodes the requests and the answers.

        A runner on a `worker` forwards its log records to the trainer. Without one it is a fork of
        the trainer, and has the trainer's log handlers already.
        """
        self._channel, self._codec, self._worker = channel, objects, worker
        self._compressor = Compressor(compression, is_local=channel.is_local)
        self._sending = threading.RLock()  # The user's threads may log.
        # The sample that is being made, or WHOLE for work that belongs to no single sample.
        self._position = WHOLE
        self._is_watched = False
        self._reported_at = 0.0
        self._waits: _WaitMeter | None = None
        self._copies: _CopiedPages | None = None
        if worker:
            logging.root.addHandler(_LogForwarder(self))

    def start_and_serve(self, get_task: Callable[[], tuple[LoaderTask, Arrival]]) -> None:
        """Starts the task, tells the trainer how that went, and serves until the channel ends."""
        with contextlib.suppress(*ENDINGS):
            try:
                task, arrival = get_task()
                task.start(arrival)
            except BaseException as error:
                return self.send(LoadFailed(failures.describe(error)))
            if self._worker:
                self._waits = _WaitMeter(self._worker.setup.options.max_runners)
            self._copies = _CopiedPages()
            self.send(Ready())
            self.serve(task)

    def serve(self, task: LoaderTask) -> None:
        """Answers requests until the channel ends, which raises one of ENDINGS."""
        with contextlib.closing(task):
            while True:
                request = self._channel.receive(MakeSplit, OpenChain, ReleaseChain)
                if isinstance(request, MakeSplit):
                    self._answer(task, request)
                elif isinstance(request, OpenChain):
                    task.open(self._codec.decode(codec.read(self._channel, request.layout)))
                elif isinstance(request, ReleaseChain):
                    task.release(request.chain)

    def send(self, message: Message, buffers: Sequence[Any] = ()) -> None:
        with self._sending:
            self._channel.send(message, buffers)

    def _answer(self, task: LoaderTask, request: MakeSplit) -> None:
        """Makes the requested split, and sends it, or the failure, to the trainer."""
        arguments = codec.read(self._channel, request.layout)
        self._reported_at = start = time.perf_counter()
        self._is_watched = request.watched
        busy_s = self._waits.busy_s() if self._waits else 0.0
        try:
            self._note_position(WHOLE)
            value, count, failure = self._make(task, self._codec.decode(arguments), request.chain)
            made = self._codec.encode(value)
        except BaseException as error:  # sys.exit() in a sample is that sample's error too.
            return self.send(failures.describe(error, self._position))
        finally:
            with contextlib.suppress(Exception):  # A runner is killed, with no flush at its end.
                sys.stdout.flush()
        made_at = time.perf_counter()
        self._compressor.link_s_per_byte = request.link_s_per_byte
        room = self._waits.room(made_at - start, busy_s) if self._waits else None
        # A runner in a chain is not replaced, since a new one would have to catch up with it.
        is_in_chain = request.chain >= 0
        needs_replacing = bool(self._copies and not is_in_chain and self._copies.are_too_many())
        answer = SplitMade(made.layout, made_at - start, failure, count, room, needs_replacing)
        self.send(answer, self._compressor.apply(*made))
        if self._worker:
            sending_s = time.perf_counter() - made_at
            self._worker.count(count, made.size_bytes, made_at - start, sending_s)

    def _make(self, task: LoaderTask, request: Any, chain: int) -> tuple[Any, int, Failure | None]:
        """Makes a split or a bundle. Returns it, its number of elements, and its first failure."""
        if type(request) is bundles.BundleRequest:
            bundle, failure = bundles.make_bundle(task, request, chain, self._note_position)
            return bundle, len(bundle.entries), failure
        value, count = task.make(request, chain, self._note_position)
        self._note_position(WHOLE)
        return value, count, task.check(value)

    def _note_position(self, position: int) -> None:
        """Records which sample is being made, and tells the trainer if that is due.

        The trainer has a split *watched* if a runner was lost while making it. A killed process
        can't say where it was, so in such a split each sample is reported beforehand. In any other
        the runner reports once a second, by which the trainer tells a long split from a stuck one.
        """
        self._position = position
        if self._is_watched or time.perf_counter() - self._reported_at > _PROGRESS_S:
            self._reported_at = time.perf_counter()
            self.send(Progress(position, self._is_watched))


class _LogForwarder(logging.handlers.QueueHandler):
    """Sends log records to the trainer's handlers, which torch's forked workers would inherit."""

    def __init__(self, runner: LoaderRunner) -> None:
        logging.Handler.__init__(self)
        self._runner, self._pid = runner, os.getpid()

    def enqueue(self, record: logging.LogRecord) -> None:
        """Sends the attributes of a record that are plain texts or numbers."""
        plain = {
            name: value[:_LONGEST_LOGGED] if isinstance(value, str) else value
            for name, value in vars(record).items()
            if type(value) in (str, int, float) and name != "message"
        }
        # A child that the user's code has forked must not write to this runner's channel.
        if os.getpid() == self._pid:
            with contextlib.suppress(*ENDINGS):  # The trainer has gone.
                self._runner.send(Logged(plain))


class _WaitMeter:
    """Tells whether a runner's samples mostly wait, so that more runners could share its core.

    Use it in the thread that makes the samples.
    """

    def __init__(self, most_runners: int | None) -> None:
        self._most = most_runners or _MOST_RUNNERS
        self._more, self._looked_at = 0, -math.inf

    def busy_s(self) -> float:
        """The time so far on a core, or in the queue for one."""
        queued_ns = 0
        with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", 0) as counts:
            queued_ns = int(counts.read().split()[1])
        return time.process_time() + queued_ns / 1e9

    def room(self, took_s: float, busy_before_s: float) -> Headroom | None:
        """Estimates from one split how many runners would be of use. None if a second would not.

        The split took `took_s`, and `busy_s()` was `busy_before_s` at its start. If it was busy for
        a fifth of that time, five runners could share a core. The result also says how many more
        runners of this size would fit into the host's spare memory.
        """
        if took_s < _LEAST_WAIT_S or self._most == 1:
            return None
        if (runners := int(took_s / max(self.busy_s() - busy_before_s, 1e-6))) < 2:
            return None
        if time.monotonic() - self._looked_at > _MEMORY_EVERY_S:
            self._looked_at = time.monotonic()
            with contextlib.suppress(OSError, psutil.Error):
                own_bytes = max(psutil.Process().memory_full_info().uss, 1 << 20)
                self._more = math.floor(limits.spare_bytes() / own_bytes)
        return Headroom(min(runners, self._most), self._more)


class _CopiedPages:
    """Tells when a runner has copied so much of its parent's memory that it should be replaced.

    Reading a Python object changes its reference count, so the kernel copies its page. In time each
    runner would hold its own copy of a large list, such as one of file names. Such copies add to
    its private memory but not to its resident memory. A cache adds to both, and is no reason to
    replace the runner, since its successor would have to fill that again.
    """

    def __init__(self) -> None:
        self._due = time.monotonic() + _LOOK_S
        self._first: tuple[int, int] | None = None

    def are_too_many(self) -> bool:
        """Whether the copies are large, and nearly all of its growth. False between measurements.

        It counts from the first measurement, by when a runner has set itself up.
        """
        if (start := time.monotonic()) < self._due:
            return False
        copied = grown = 0
        # The cost of a look is counted in CPU time. On a busy host, the time by the clock would put
        # the next look far off.
        before_s = time.thread_time()
        with contextlib.suppress(OSError, psutil.Error):
            used = psutil.Process().memory_full_info()
            # These are its private memory, and its resident memory without mapped files.
            now = used.uss, used.rss - used.shared
            self._first = self._first or now
            grown = now[1] - self._first[1]
            copied = now[0] - self._first[0] - grown
        self._due = start + max(_LOOK_S, _WORK_PER_LOOK * (time.thread_time() - before_s))
        return copied > _LEAST_COPIED_BYTES and grown < _MOST_GROWTH * copied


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
        # A large pickle comes as the last of the buffers, and `data` is then empty.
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
        # The trainer's data may have changed since it was named, if it lies in shared memory.
        return blobs.name_of([memory]) == blob[0]

    return blob_store.fetch(channel, service_id, blob, NeedBlob(number), BlobContent, verify)


def _fetch_file(channel: Channel, number: int, name: str) -> bytearray | None:
    """Gets the content of one of the payload's files from the trainer.

    `name` is the hash of this host's version of the file. Returns None if the trainer's is the
    same.
    """
    channel.send(NeedFile(number, name))
    if channel.receive(FileContent).is_same:
        return None
    content = bytearray(channel.sizes[0])
    channel.read_into(content)
    return content
