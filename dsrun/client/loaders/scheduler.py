"""Gets every piece that was asked for from some worker, whichever of them fail.

All of a loader's state is here in the trainer, so no fault of the service can lose any of it.
"""

from __future__ import annotations

import collections
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from dsrun.client.loaders import choice
from dsrun.client.loaders.link import Link
from dsrun.client.loaders.splits import Death, Piece, ending
from dsrun.client.session import Presence
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import PipelineError, ServiceUnavailableError
from dsrun.net import failures
from dsrun.net.objects import Parcel
from dsrun.net.payload import Shipment

log = logging.getLogger("dsrun")

_TICK_S = 0.1
_RETRY_S = 0.15
_REST_S = 1.0
_SETUP_CRASHES = 3


class Scheduler:
    def __init__(
        self,
        presence: Presence,
        place: Placement,
        shipment: Shipment,
        unpack: Callable[[Parcel], Any],
    ) -> None:
        self.presence, self.shipment, self.unpack = presence, shipment, unpack
        self.changed = threading.Condition()
        self.failure: Exception | None = None
        self.is_stopping = False
        self.chosen: list[int] = []
        self._place = place
        self._known: set[int] = set()
        self._links: dict[int, Link] = {}  # The latest to each worker.
        self._waiting: dict[int, Piece] = {}
        self._setup_crashes: collections.Counter[int] = collections.Counter()
        self._unreached: dict[int, str] = {}
        self._reached_at = time.monotonic()
        with self.changed:
            self._follow_workers()
            for link in self._links.values():
                link.is_awaited = True
        threading.Thread(target=self._run, name="dsrun-loader", daemon=True).start()

    @property
    def config(self) -> TfDataServiceConfig:
        return self.presence.config

    def submit(self, piece: Piece) -> None:
        with self.changed:
            self._waiting[piece.number] = piece
            self._dispatch()

    def check(self) -> None:
        """Raise where waiting has become pointless."""
        if self.failure:
            raise self.failure
        self.presence.check()
        if self._unreached and time.monotonic() - self._reached_at > self.config.timeout + 2:
            raise ServiceUnavailableError(
                "The service is up, but no worker takes this loader: "
                f"{'; '.join(self._unreached.copy().values())}. Check that this host can reach "
                "the workers' ports, and see the service's log."
            )

    def whereabouts(self, piece: Piece) -> str:
        with self.changed:
            places = [link.where for link in self._links.values() if piece in link.owed]
        return " and ".join(places) or "no worker yet"

    def greet(self, link: Link, returncode: int | None) -> None:
        """`returncode` is that of the previous link's process, if it died and its worker didn't."""
        with self.changed:
            previous, link.previous, link.is_greeted = link.previous, None, True
            self._unreached.pop(link.worker["rank"], None)
            if previous is None or returncode is None:
                return
            if previous.death:
                piece, death = previous.death
                death.returncode, piece.rests_until = returncode, 0.0
                piece.judge()
            self._setup_crashes[link.worker["rank"]] += 1
            if self._setup_crashes[link.worker["rank"]] > _SETUP_CRASHES:
                self.fail(
                    PipelineError(
                        f"Setting up the loader kills its process on {link.where} each time: it "
                        f"{ending(returncode)}. See the service's log."
                    )
                )
            self.changed.notify_all()

    def admit(self, link: Link) -> None:
        with self.changed:
            link.is_ready = not link.is_closed
            del self._setup_crashes[link.worker["rank"]]
            self._dispatch()

    def deliver(
        self, link: Link, message: dict[str, Any], value: Any = None, error: Exception | None = None
    ) -> None:
        with self.changed:
            if link.is_closed:
                return
            piece, now = link.owed.popleft(), time.monotonic()
            if "error" in message:
                what = piece.name(message["position"])
                error = failures.rebuild(message["error"], what, link.where)
            else:
                link.times_s.append(message["making_s"] + message["receiving_s"])
                self.presence.meter.bytes += sum(message["sizes"])
                self.presence.meter.receiving_s += message["receiving_s"]
            link.since = now
            piece.finish(value, error)
            self._dispatch()
            self.changed.notify_all()

    def lose(self, link: Link, cause: str) -> None:
        with self.changed:
            if link.is_closed:
                return
            if not link.is_greeted:
                self._unreached[link.worker["rank"]] = f"{link.where}: {cause}"
            link.close()
            link.previous = None
            if link.owed:
                first = link.owed[0]
                first.is_suspect = True
                if link.position is not None:
                    link.death = first, Death(link.position, link.where)
                    first.deaths.append(link.death[1])
                    first.rests_until = link.since + _REST_S
                    first.judge()
            if owed := {piece.number: piece for piece in link.owed if not piece.is_done}:
                log.warning("Lost the loader on %s: %s. Asking again.", link.where, cause)
                self._waiting.update(owed)
            link.owed.clear()
            self.presence.hurry()
            self._dispatch()
            self.changed.notify_all()

    def fail(self, error: Exception) -> None:
        with self.changed:
            self.failure, self.is_stopping = self.failure or error, True
            self.changed.notify_all()

    def _run(self) -> None:
        try:
            while not self.is_stopping:
                with self.changed:
                    self._follow_workers()
                    self._dispatch()
                time.sleep(_TICK_S)
        except Exception as error:
            self.fail(error)
        with self.changed:
            for link in self._links.values():
                link.close()
        self.presence.close()

    def _follow_workers(self) -> None:
        now, up = time.monotonic(), {worker["rank"]: worker for worker in self.presence.workers()}
        self._known.update(up)
        self.chosen = choice.workers_for(self._place.rank, self._place.size, self._known, up)
        for rank, link in self._links.items():
            for hold in [hold for hold in link.holds if hold.is_released]:
                link.release(hold)
            if rank not in up or up[rank].get("life") != link.worker.get("life"):
                self.lose(link, "the service says that it is down")
                self._unreached.pop(rank, None)
            elif rank not in self.chosen and not (link.owed or link.holds or link.is_closed):
                link.close()
            if link.is_greeted and not link.is_closed:
                self._reached_at = now
        if not self._unreached:
            self._reached_at = now
        for rank in self.chosen:
            last = self._links.get(rank)
            if last is None or (last.is_closed and now - last.since > _RETRY_S):
                self._links[rank] = Link(self, up[rank], last)

    def _dispatch(self) -> None:
        now = time.monotonic()
        links = [self._links[rank] for rank in self.chosen if rank in self._links]
        ready = [link for link in self._links.values() if link.is_ready]
        late = choice.late(ready, now)
        usable = [link for link in links if link.is_ready and link not in late]
        # One more worker is asked for what a late one owes. If the data is at fault, a third
        # would only be tied up as well.
        asked = collections.Counter(piece for link in ready for piece in link.owed)
        overdue = [p for link in late for p in link.owed if asked[p] == 1 and not p.hold]
        for piece in sorted({*self._waiting.values(), *overdue}, key=lambda piece: piece.number):
            if not piece.is_done:
                if now < piece.rests_until:
                    continue
                link = self._holder(piece, links) if piece.hold else choice.quickest(usable, now)
                if link is None or not link.is_ready:
                    continue
                link.ask(piece)
            self._waiting.pop(piece.number, None)

    def _holder(self, piece: Piece, links: list[Link]) -> Link | None:
        """At the start all links count, or the first to be ready would get everything.

        One that starts later, as after a restart, would hold up the rank while it imports.
        """
        hold = piece.hold
        assert hold
        if hold.link is None or hold.link.is_closed:
            hopeful = [link for link in links if link.is_ready or link.is_awaited]
            hold.link = min(hopeful, key=_holds_in_use, default=None)
            if hold.link:
                hold.link.holds.add(hold)
        return hold.link


def _holds_in_use(link: Link) -> int:
    return sum(not hold.is_released for hold in link.holds)
