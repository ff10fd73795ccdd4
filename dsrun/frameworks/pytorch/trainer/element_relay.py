"""Hands a ServiceDataset's elements from a rank's main process to a worker of torch's DataLoader.

Neither TensorFlow nor gRPC survives a fork, and the service knows a rank by the session of its main
process. So that process reads, and a worker asks its *relay* for one element at a time. `Rows` is
the form in which a ragged tensor can make that trip.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import io
import itertools
import logging
import os
import pickle
import secrets
import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any

import torch

from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.inheritance import closed_on_fork

log = logging.getLogger("dsrun")

THREAD_NAME = "dsrun-relay"
_END = b""
_EXIT_WAIT_S = 2.0

# A lock for each connection, held while its thread is inside TensorFlow. See
# `_await_reads_at_exit`.
_read_locks: set[threading.Lock] = set()


@dataclasses.dataclass(frozen=True)
class Address:
    """The name of a relay's abstract Unix socket. Any user can connect to that, hence the key."""

    name: str
    key: bytes = dataclasses.field(repr=False)


class Relay:
    """Serves one epoch to each connection, for as long as this object is referenced.

    `open_epoch` returns an iterator over the next epoch's elements.
    """

    def __init__(self, open_epoch: Callable[[], Iterator[Any]]) -> None:
        self.open_epoch = open_epoch
        self.address = Address(f"\0dsrun-{secrets.token_hex(16)}", secrets.token_bytes(32))
        listener = socket.socket(socket.AF_UNIX)
        listener.settimeout(None)  # The program may have set a default.
        listener.bind(self.address.name)
        listener.listen()
        closed_on_fork(listener)
        weakref.finalize(self, _stop_accepting, listener)
        _spawn(_accept, listener, self.address.key, open_epoch)


def _spawn(target: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=target, args=arguments, name=THREAD_NAME, daemon=True).start()


def _stop_accepting(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):  # A forked process has closed its copy.
        listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket, key: bytes, open_epoch: Callable[[], Iterator[Any]]) -> None:
    """Starts a thread for each connection, until the listener is shut down."""
    has_warned = threading.Event()
    with listener, contextlib.suppress(OSError):
        while True:
            accepted, _ = listener.accept()
            accepted.settimeout(None)
            _spawn(_serve, Connection(accepted.detach()), key, open_epoch, has_warned)


def _serve(
    peer: Connection,
    key: bytes,
    open_epoch: Callable[[], Iterator[Any]],
    has_warned: threading.Event,
) -> None:
    """Authenticates one reader, and sends it an epoch, an element for each of its requests."""
    closed_on_fork(peer)
    answers, lock = _answers(open_epoch), threading.Lock()
    _read_locks.add(lock)
    with peer, contextlib.suppress(OSError, EOFError, AuthenticationError, AssertionError):
        deliver_challenge(peer, key)
        answer_challenge(peer, key)
        if not has_warned.is_set():
            has_warned.set()
            log.warning(
                "DataLoader workers only add copies to a ServiceDataset: use num_workers=0."
            )
        while True:
            with lock:
                answer = next(answers, _END)
            peer.send_bytes(answer)
            peer.recv_bytes()  # Asks for the next. A worker that leaves the epoch hangs up.
    with lock:
        # Dropping the iterator runs TensorFlow's code too, so that is done under the lock.
        del answers
    _read_locks.discard(lock)


def _answers(open_epoch: Callable[[], Iterator[Any]]) -> Iterator[bytes]:
    """Yields an epoch's elements as bytes. If the epoch fails, its error is yielded last."""
    try:
        for element in open_epoch():
            yield _packed(element, None)
    except Exception as error:
        # DataLoader rebuilds an error from its type and its text, which TensorFlow's don't allow.
        text = f"{type(error).__name__}: {error}"
        yield _packed(None, error if isinstance(error, DsrunError) else RuntimeError(text))


def _packed(element: Any, error: Exception | None) -> bytes:
    """Serializes with torch.save, since plain pickle can't restore newer types such as uint64."""
    buffer = io.BytesIO()
    torch.save((element, error), buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def read(address: Address) -> Iterator[Any]:
    """Reads one epoch from a relay.

    The epoch has begun when this returns, even if nothing is taken. How far a worker gets before it
    is stopped is a race, and all ranks must count the same epochs.
    """
    with _explaining_a_hang_up():
        peer = Client(address.name, "AF_UNIX", address.key)
        return _elements(peer, peer.recv_bytes())


def _elements(peer: Connection, answer: bytes) -> Iterator[Any]:
    """Yields the element in `answer`, and then asks the relay for each further one."""
    with peer:
        while answer != _END:
            element, error = torch.load(io.BytesIO(answer), weights_only=False)
            if error:
                raise error
            yield element
            with _explaining_a_hang_up():
                peer.send_bytes(b"")
                answer = peer.recv_bytes()


@contextlib.contextmanager
def _explaining_a_hang_up() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError):
        raise ServiceUnavailableError(
            "The ServiceDataset that this one is a copy of is gone. Keep it, and the process that "
            "made it, for as long as its copies are read."
        ) from None


def _await_reads_at_exit() -> None:
    """Waits for the reads that are under way, and keeps new ones from starting.

    A thread that returns from TensorFlow while Python shuts down aborts the process.
    """
    for lock in _read_locks.copy():
        lock.acquire(timeout=_EXIT_WAIT_S)


os.register_at_fork(after_in_child=_read_locks.clear)
atexit.register(_await_reads_at_exit)


class Rows(list):
    """A ragged tensor in torch's terms: a list of rows that are views of one tensor.

    It is pickled as that one tensor. For plain views, pickle would store the whole tensor for each
    row, and a DataLoader worker would open a file descriptor for each, and hang when it has no
    more.
    """

    def __copy__(self) -> Rows:
        return Rows(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Reduces nested rows one level at a time, and alike tensors to their concatenation."""
        if self and all(isinstance(row, list) for row in self):
            return split_rows, (Rows(itertools.chain(*self)), [len(row) for row in self])
        if all(map(_is_a_plain_row, self)) and len({(r.dtype, r.shape[1:]) for r in self}) == 1:
            return split_rows, (torch.cat(self), [len(row) for row in self])
        return Rows, (list(self),)


def split_rows(values: Any, lengths: Sequence[int]) -> Rows:
    """`values`, a tensor or a list, cut into rows of these lengths."""
    if isinstance(values, torch.Tensor):
        return Rows(values.split(list(lengths)) if lengths else ())
    ends = itertools.accumulate(lengths)
    return Rows(Rows(values[end - length : end]) for end, length in zip(ends, lengths))


def _is_a_plain_row(row: Any) -> bool:
    """Whether it is a dense CPU tensor. A collate_fn may have put anything into the list."""
    return type(row) is torch.Tensor and row.layout is torch.strided and row.is_cpu and row.ndim > 0
