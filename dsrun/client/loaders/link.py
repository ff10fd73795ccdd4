"""A trainer's connection to the process that makes its pieces on one worker."""

from __future__ import annotations

import collections
import contextlib
import os
import queue
import secrets
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from dsrun.client.loaders.splits import Death, Hold, Piece
from dsrun.errors import DsrunError, PipelineError
from dsrun.net import channel, failures
from dsrun.net.objects import Parcel
from dsrun.worker.loader_gate import KIND

if TYPE_CHECKING:
    from dsrun.client.loaders.scheduler import Scheduler

THREAD_NAME = "dsrun-link"
_TIMES_KEPT = 3


class Link:
    """One thread receives and one sends, so a frozen worker holds up nobody else.

    Its fields change only under the scheduler's lock.
    """

    def __init__(self, scheduler: Scheduler, worker: dict[str, Any], previous: Link | None) -> None:
        """`previous` is the last link to this worker, whose end the worker may explain."""
        self.worker = worker
        self.where = f"host {worker['host']} (worker {worker['rank']})"
        self.previous = previous
        self.is_greeted = self.is_ready = self.is_closed = self.is_awaited = False
        self.owed: collections.deque[Piece] = collections.deque()  # The first is being made.
        self.holds: set[Hold] = set()
        self.position: int | None = None  # In the first piece, if that is a suspect.
        self.death: tuple[Piece, Death] | None = None
        self.times_s: collections.deque[float] = collections.deque(maxlen=_TIMES_KEPT)
        self.since = time.monotonic()  # When it last began a piece, fell idle, or closed.
        self.name = secrets.token_hex(8)
        self._scheduler = scheduler
        self._channel: channel.Channel | None = None
        self._outbox: queue.SimpleQueue[Callable[[channel.Channel], None] | None]
        self._outbox = queue.SimpleQueue()
        threading.Thread(target=self._run, name=THREAD_NAME, daemon=True).start()

    def ask(self, piece: Piece) -> None:
        if not self.owed:
            self.since = time.monotonic()
        self.owed.append(piece)
        message = {"hold": piece.hold.number if piece.hold else -1, "watched": piece.is_suspect}
        self._outbox.put(lambda peer: piece.request.send(peer, message))

    def release(self, hold: Hold) -> None:
        self.holds.discard(hold)
        self._outbox.put(lambda peer: peer.send({"release": hold.number}))

    def close(self) -> None:
        self.is_closed, self.since = True, time.monotonic()
        self.is_ready = self.is_awaited = False
        self._outbox.put(None)
        if self._channel:
            self._channel.close()

    def _run(self) -> None:
        try:
            self._channel = peer = channel.connect(self.worker, self._scheduler.config, KIND)
            if not self.is_closed:
                self._load(peer)
                threading.Thread(target=self._send, args=(peer,), daemon=True).start()
                while True:
                    self._receive(peer)
        except PipelineError as error:
            self._scheduler.fail(error)
        except (OSError, DsrunError) as error:
            self._scheduler.lose(self, str(error))
        except Exception as error:  # Such as MemoryError. The trainer must not wait for ever.
            self._scheduler.fail(error)
        finally:
            if self._channel:
                self._channel.close()
            self._channel = None

    def _load(self, peer: channel.Channel) -> None:
        shipment, previous = self._scheduler.shipment, self.previous.name if self.previous else ""
        peer.send({"framework": shipment.framework, "name": self.name, "previous": previous})
        self._scheduler.greet(self, peer.receive()["previous_returncode"])
        peer.send(_folders(), [shipment.data])
        if error := peer.receive().get("error"):
            raise failures.rebuild(error, "Setting up the loader", self.where)
        self._scheduler.admit(self)

    def _send(self, peer: channel.Channel) -> None:
        with contextlib.suppress(OSError):  # The receiver notices too, after the last answer.
            while send := self._outbox.get():
                send(peer)
                del send  # It refers to a piece.

    def _receive(self, peer: channel.Channel) -> None:
        message = peer.receive()
        self.position = message.get("at")
        if "error" in message:
            self._scheduler.deliver(self, message)
        elif self.position is None:
            start = time.perf_counter()
            parcel = Parcel.receive(peer, message)
            message["receiving_s"] = time.perf_counter() - start
            try:
                value = self._scheduler.unpack(parcel)
            except Exception as error:
                problem = PipelineError(f"The trainer can't take what {self.where} made: {error!r}")
                problem.__cause__ = error
                self._scheduler.deliver(self, message, error=problem)
            else:
                self._scheduler.deliver(self, message, value)


def _folders() -> dict[str, str]:
    try:
        return {"folder": os.getcwd(), "script_folder": os.path.abspath(sys.path[0])}
    except FileNotFoundError:
        return {"folder": ".", "script_folder": "."}
