"""Hands elements from a rank's main process to a DataLoader worker.

Neither TensorFlow nor gRPC survives a fork, and the service knows a rank by the session of its
main process. So that process reads, and a worker asks it for one element at a time.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import io
import logging
import os
import pickle
import secrets
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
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

_reading: set[threading.Lock] = set()


@dataclasses.dataclass(frozen=True)
class Address:
    """A relay's abstract socket. Any user can connect to that, hence the key."""

    name: str
    key: bytes = dataclasses.field(repr=False)


class Relay:
    """Serves one epoch to each connection, for as long as it is referenced."""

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
    advised = threading.Event()
    with listener, contextlib.suppress(OSError):
        while True:
            accepted, _ = listener.accept()
            accepted.settimeout(None)
            _spawn(_serve, Connection(accepted.detach()), key, open_epoch, advised)


def _serve(
    peer: Connection, key: bytes, open_epoch: Callable[[], Iterator[Any]], advised: threading.Event
) -> None:
    closed_on_fork(peer)
    answers, lock = _answers(open_epoch), threading.Lock()
    _reading.add(lock)
    with peer, contextlib.suppress(OSError, EOFError, AuthenticationError, AssertionError):
        deliver_challenge(peer, key)
        answer_challenge(peer, key)
        if not advised.is_set():
            advised.set()
            log.warning(
                "DataLoader workers only add copies to a ServiceDataset: use num_workers=0."
            )
        while True:
            with lock:
                answer = next(answers, _END)
            peer.send_bytes(answer)
            peer.recv_bytes()  # Asks for the next. A worker that leaves the epoch hangs up.
    with lock:
        del answers
    _reading.discard(lock)


def _answers(open_epoch: Callable[[], Iterator[Any]]) -> Iterator[bytes]:
    try:
        for element in open_epoch():
            yield _packed(element, None)
    except Exception as error:
        # DataLoader rebuilds an error from its type and its text, which TensorFlow's don't allow.
        text = f"{type(error).__name__}: {error}"
        yield _packed(None, error if isinstance(error, DsrunError) else RuntimeError(text))


def _packed(element: Any, error: Exception | None) -> bytes:
    """Plain pickle can't restore torch's newer types, such as uint64."""
    buffer = io.BytesIO()
    torch.save((element, error), buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def read(address: Address) -> Iterator[Any]:
    """One epoch. It has begun when this returns, even if the DataLoader then asks for nothing.

    How far a worker gets before it is stopped is a race, and all ranks must count the same epochs.
    """
    with _explaining_a_hang_up():
        peer = Client(address.name, "AF_UNIX", address.key)
        return _elements(peer, peer.recv_bytes())


def _elements(peer: Connection, answer: bytes) -> Iterator[Any]:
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


def _stop_reading() -> None:
    """A thread that returns from TensorFlow while Python shuts down aborts the process."""
    for lock in _reading.copy():
        lock.acquire(timeout=_EXIT_WAIT_S)


os.register_at_fork(after_in_child=_reading.clear)
atexit.register(_stop_reading)
