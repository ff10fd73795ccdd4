"""The exact stream: a loader asks for pieces, and takes each of them once, in its own order."""

from __future__ import annotations

import atexit
import dataclasses
import itertools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from dsrun.client import ranks
from dsrun.client.loaders import link
from dsrun.client.loaders.scheduler import Scheduler
from dsrun.client.loaders.splits import Hold, Piece
from dsrun.client.session import Presence
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index, resolve_config
from dsrun.errors import ConfigError
from dsrun.net import pickles
from dsrun.net.objects import Packer
from dsrun.net.payload import WHOLE, Shipment

log = logging.getLogger("dsrun")

_TICK_S = 0.1
_EXIT_WAIT_S = 1.0
_COMPLAIN_S = 60.0

_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Seat:
    """A rank's place at a service. `group` is the dispatcher whose workers it uses."""

    config: TfDataServiceConfig
    place: Placement
    group: int

    @staticmethod
    def find(config: Any, rank: int | None, size: int | None) -> Seat:
        place, is_size_known = ranks.resolve(rank, size), ranks.is_size_known(size)
        if place.rank and not is_size_known:
            raise ConfigError("Ranks that divide the data must know how many they are. Pass size.")
        config = resolve_config(config)
        pickles.check_key(config.key)
        group = dispatcher_index(config, place.rank, place.size if is_size_known else None)
        return Seat(config, place, group)


class Stream:
    """The workers keep the shipment for as long as this object lives."""

    def __init__(
        self, seat: Seat, shipment: Shipment, prepare: Callable[[Any], Any] = lambda value: value
    ) -> None:
        """`prepare` is applied to each piece as it arrives, outside the trainer's thread."""
        place = seat.place
        about = {"job": place.job_id, "rank": place.rank, "size": place.size}
        presence = Presence(seat.config, seat.group, about)
        self.shipment, self.meter = shipment, presence.meter
        self._packer = packer = Packer(shipment.classes)
        among = place if seat.config.dispatchers == 1 else Placement(0, 1, "caller")
        self._scheduler = Scheduler(presence, among, shipment, lambda p: prepare(packer.unpack(p)))
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._waited_s = 0.0
        _schedulers.add(self._scheduler)
        weakref.finalize(self, _stop, self._scheduler)

    @property
    def is_usable(self) -> bool:
        """False after a failure, and in a forked process, which has none of the threads."""
        return self._pid == os.getpid() and not self._scheduler.is_stopping

    @property
    def workers(self) -> int:
        return max(1, len(self._scheduler.chosen))

    def hold(self) -> Hold:
        return Hold(next(self._numbers))

    def ask(self, request: Any, name: Callable[[int], str], hold: Hold | None = None) -> Piece:
        self._check_process()
        piece = Piece(next(self._numbers), self._packer.pack(request), name, hold)
        self._scheduler.submit(piece)
        return piece

    def wait(self, piece: Piece, timeout_s: float) -> bool:
        """Whether the piece can be taken."""
        self._check_process()
        scheduler, deadline = self._scheduler, time.monotonic() + timeout_s
        while not piece.is_done:
            start = time.monotonic()
            if start >= deadline:
                return False
            with scheduler.changed:
                scheduler.changed.wait_for(lambda: piece.is_done, min(_TICK_S, deadline - start))
            self._count_wait(piece, time.monotonic() - start)
            if not piece.is_done:
                try:
                    scheduler.check()
                except Exception as error:
                    scheduler.fail(error)
                    raise
        self._waited_s = 0.0
        return True

    def whereabouts(self, piece: Piece) -> str:
        return self._scheduler.whereabouts(piece)

    def _count_wait(self, piece: Piece, waited_s: float) -> None:
        self.meter.waited_s += waited_s
        before, self._waited_s = self._waited_s, self._waited_s + waited_s
        if before // _COMPLAIN_S < self._waited_s // _COMPLAIN_S:
            what, where = piece.name(WHOLE), self.whereabouts(piece)
            log.warning("%s has taken %.0f s so far, on %s.", what, self._waited_s, where)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ConfigError(
                "This iterator belongs to the process that made it. Call iter() on the loader in "
                "this process."
            )


def _stop(scheduler: Scheduler) -> None:
    """Takes no lock, because the garbage collector may call it in any thread."""
    scheduler.is_stopping = True


@atexit.register
def _await_links() -> None:
    """A thread that returns from torch or TensorFlow while Python shuts down aborts the process.

    A stream that was dropped a moment ago still has its threads, like one that is open.
    """
    for scheduler in list(_schedulers):
        _stop(scheduler)
    deadline = time.monotonic() + _EXIT_WAIT_S
    for thread in threading.enumerate():
        if thread.name == link.THREAD_NAME:
            thread.join(max(0.0, deadline - time.monotonic()))
