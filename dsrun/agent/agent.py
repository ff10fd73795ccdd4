"""An agent: runs one rank's servers, and lives as long as its session with the coordinator.

It never imports TensorFlow, so it outlives a server's crash and can say what happened.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import resource
import secrets
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from dsrun import logs
from dsrun.agent import affinity
from dsrun.agent.events import Inbox
from dsrun.agent.gateway import Door
from dsrun.agent.journal import Journal
from dsrun.agent.supervisor import Supervisor
from dsrun.agent.usage import Usage
from dsrun.config.discovery import wait_for_return
from dsrun.config.service_config import TfDataServiceConfig, reread
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator.outcome import Outcome, signalled
from dsrun.errors import DsrunError
from dsrun.net import network, routes
from dsrun.net.calls import Connection, is_alive
from dsrun.process.spawning import DISPATCHER, WORKER, Report, Request

_log = logging.getLogger(__name__)

_BEAT_S = 1.0  # Each poll for orders also tells the coordinator that this agent lives.


@dataclasses.dataclass(frozen=True)
class Seat:
    """What an agent is to be. With no rank it is an extra worker, which the coordinator numbers."""

    rank: int | None
    options: ServiceOptions
    address: tuple[str, int] | None = None  # Of its one server, where the platform fixes that.
    to_coordinator: Callable[[socket.socket], None] | None = None  # Where they share a port.
    verbose: bool = False
    on_registered: Callable[[], None] = lambda: None


def run_agent(config: TfDataServiceConfig, seat: Seat) -> int:
    """Serve until the service ends, and return the exit status. A failure is a DsrunError."""
    while True:
        with Inbox() as inbox:
            outcome = serve(config, seat, inbox)
        if outcome.status != 1 or not seat.options.work_dir or is_alive(config, _BEAT_S):
            return outcome.exit_status()
        _log.warning("%s Waiting %g s for it to come back.", outcome.reason, config.timeout)
        if not wait_for_return(config):
            return outcome.exit_status()
        config = reread(config)


def serve(config: TfDataServiceConfig, seat: Seat, inbox: Inbox) -> Outcome:
    """Why this agent ended. The coordinator knows it too; where that is lost, this raises."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # Each trainer and worker takes a few.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The second connection is for long polls, which would hold up reports on the first.
    with Connection(config) as session, Connection(config) as polls:
        agent = _Agent(config, seat, session)
        try:
            agent.register(inbox)
            threading.Thread(
                target=agent.poll_orders, args=(polls, inbox), name="dsrun-orders", daemon=True
            ).start()
            while not (outcome := agent.handle(inbox.get())):
                pass
            return outcome
        except DsrunError as error:
            return agent.stop(Outcome(1, str(error)))
        finally:
            # Before the session closes, which tells the coordinator that the servers are gone.
            agent.close()


class _Agent:
    def __init__(self, config: TfDataServiceConfig, seat: Seat, session: Connection) -> None:
        self.name = "this job" if (seat.rank or 0) < 0 else f"rank {seat.rank}"
        self._config = config
        self._seat = seat
        self._session = session
        self._cleanup = contextlib.ExitStack()
        self._doors: dict[str, Door] = {}
        self._addresses: dict[str, str] = {}  # Of the servers that have been started.
        self._is_extra = seat.rank is None or bool(seat.address and not seat.to_coordinator)
        self._in_trainer = (seat.rank or 0) < 0 and config.dispatcher_side == "training"
        self._placement: dict[str, Any] = {}
        self._dispatcher: Any = None  # The one that this rank's worker belongs to.
        self._journal: Journal | None = None
        self._life = ""  # Of the worker's latest process.
        self._leaving: Outcome | None = None

    def register(self, inbox: Inbox) -> None:
        """Take a place in the service, and start importing TensorFlow."""
        seat = self._seat
        own = [host for _, host in network.own_addresses(seat.options.interfaces)]
        self._hosts = [seat.address[0], *own] if seat.address else own
        place = self._session.call(
            "agent.register",
            rank=seat.rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            hosts=self._hosts,
            machine=f"{network.identity()}/{sorted(os.sched_getaffinity(0))}",
        )
        self._rank: int = place["rank"]
        for role in [DISPATCHER] * place["runs_dispatcher"] + [WORKER] * (self._rank >= 0):
            if seat.address:
                listener = network.listen(own, seat.address[1], exactly=True)
            else:
                listener = network.listen(own, seat.options.port, liked=place["ports"][role])
            self._doors[role] = Door(listener, self._admits, seat.to_coordinator)
            self._cleanup.callback(self._doors[role].close)
        if DISPATCHER in self._doors:
            work_dir = None if self._in_trainer else seat.options.work_dir
            self._journal = Journal(work_dir, place["group"])
            self._cleanup.callback(self._journal.close)
        if seat.rank is None:
            self.name = f"rank {self._rank}"
            logs.set_rank(self._rank)
        seat.on_registered()
        self._supervisor = Supervisor(self, seat.options, inbox.put, seat.verbose)
        self._cleanup.callback(self._supervisor.close)
        self._usage = Usage(self._supervisor.pid_of)
        self._cleanup.callback(self._usage.close)

    def _admits(self, host: str) -> bool:
        return self._session.call("admits", host=host)["admitted"]

    def _tell(self, news: str, **params: Any) -> dict[str, Any]:
        return self._session.call(f"agent.{news}", rank=self._rank, **params)

    def close(self) -> None:
        self._cleanup.close()

    def poll_orders(self, polls: Connection, inbox: Inbox) -> None:
        known: dict[str, Any] = {}
        try:
            while not known.get("stop"):
                orders = polls.call(
                    "agent.orders", rank=self._rank, known=known, beat=self._beat(), wait_s=_BEAT_S
                )
                if orders != known:
                    inbox.put(known := orders)
        except DsrunError as error:
            self._session.close()  # Or a call on it would wait just as long.
            inbox.put(error)

    def _beat(self) -> dict[str, Any]:
        door = self._doors.get(WORKER)
        return {
            "relayed": bool(door and door.has_relayed()),
            "trouble": self._journal.check() if self._journal else None,
            "usage": self._usage.latest,
        }

    def handle(self, item: object) -> Outcome | None:
        if isinstance(item, signal.Signals):
            return self._on_signal(item)
        if isinstance(item, dict):
            return self._on_orders(item)
        if isinstance(item, DsrunError):
            raise item
        assert callable(item)
        return item()

    def _on_signal(self, number: signal.Signals) -> Outcome | None:
        outcome = signalled(number, self.name)
        # A host that is being shut down must not take the service with it. Ctrl-C is meant for all.
        may_leave = self._is_extra or (self._rank > 0 and number != signal.SIGINT)
        if self._leaving or not may_leave or not self._tell("leave")["granted"]:
            return self.stop(outcome)
        self._leaving = outcome
        _log.info("leaving, once the trainers have read what this worker holds")
        return None

    def _on_orders(self, orders: dict[str, Any]) -> Outcome | None:
        if orders["stop"]:
            return self._leaving or Outcome(**orders["stop"])
        if not orders["placement"]:
            return None
        self._placement = orders["placement"]
        if DISPATCHER in self._doors and DISPATCHER not in self._addresses:
            self._supervisor.start(DISPATCHER)
        before, self._dispatcher = self._dispatcher, orders["dispatcher"]
        if WORKER in self._doors and _generation(before) != _generation(self._dispatcher):
            # A dispatcher without the former's journal gives out the same task numbers again.
            self._addresses.pop(WORKER, None)
            if self._dispatcher:
                self._supervisor.start(WORKER)
            else:
                self._supervisor.forget(WORKER)
        return None

    def request_for(self, role: str, after_failed_start: bool) -> Request:
        options, door = self._seat.options, self._doors[role]
        advertise, route = self._placement["advertise"], None
        if role == WORKER:
            route = self._route_to_dispatcher()
        if route and self._config.dispatcher_side == "training":
            # The trainer reads with TensorFlow, which tries no other address than this one.
            source = network.source_toward(route.door)
            if source in self._hosts and not network.is_loopback(source):
                advertise = source
        address = self._addresses.setdefault(role, network.joined(advertise, door.port))
        request = Request(role, self._config, self._rank, address, imports=options.imports)
        if role == DISPATCHER:
            assert self._journal
            # Workers on this host go past the door, to the port that they first found.
            folder = self._journal.prepare(suspect=after_failed_start)
            port = 0 if after_failed_start else door.inner_port
            return dataclasses.replace(request, port=port, journal=folder)
        self._life = secrets.token_hex(6)
        self._tell("worker_starts", address=address)
        return dataclasses.replace(
            request,
            dispatcher_address=route.server if route else "",
            lane=door.lane,
            cores=self._cores(),
            cache_bytes=options.cache_bytes,
            life=self._life,
        )

    def _route_to_dispatcher(self) -> routes.Route | None:
        """A worker can do without one for all but TensorFlow's own readers."""
        if self._dispatcher["state"] in ("failed", "lost"):
            return None
        return routes.find(self._dispatcher, self._config.timeout)

    def _cores(self) -> list[int]:
        if self._seat.options.affinity == "none":
            return []
        (index, count), allowed = self._placement["share"] or (0, 1), os.sched_getaffinity(0)
        if index == 0 and count > len(allowed):
            _log.warning("%d workers have to share cores on %s.", count, socket.gethostname())
        return affinity.cores_for(self._seat.options.affinity, allowed, index, count)

    def loaded(self) -> None:
        self._tell("loaded")

    def server_up(self, report: Report, restarts: int) -> None:
        role, door, address = report.role, self._doors[report.role], self._addresses[report.role]
        door.inner_port = report.port
        self._tell(
            "server_up",
            role=role,
            address=address,
            pid=report.pid,
            route=door.route(self._hosts),
            restarts=restarts,
            life=self._journal.generation if role == DISPATCHER and self._journal else self._life,
        )
        if restarts:
            event = logs.event("restarted", role=role)
            _log.info("the %s is up again at %s (pid %d)", role, address, report.pid, extra=event)
        elif self._is_extra:
            _log.info("joined as worker %s, at %s", self._rank, address, extra=logs.event("joined"))
        else:
            _log.debug("%s up at %s (pid %d)", role, address, report.pid)

    def server_down(self, role: str, failure: str, restarts: int, final: bool) -> Outcome | None:
        self._tell("server_down", role=role, failure=failure, restarts=restarts, final=final)
        if final and self._is_extra:  # It has nothing else to do, and a platform may replace it.
            return Outcome(1, f"The worker of {self.name} has reached --max-restarts.")
        return self._leaving

    def stop(self, outcome: Outcome) -> Outcome:
        """End this agent, and with it the service, unless the service can do without it."""
        if self._is_extra or self._in_trainer:
            return outcome
        try:
            fields = dataclasses.asdict(outcome)
            is_fatal = self._session.call("agent.stop", rank=self._seat.rank, **fields)["fatal"]
        except DsrunError:
            outcome.exit_status()  # Nobody else is left to report a failure.
        else:
            if outcome.status == 1 and not is_fatal:
                _log.warning("%s", outcome.reason)
        return outcome


def _generation(dispatcher: dict[str, Any] | None) -> tuple[str, int] | None:
    return (dispatcher["life"], dispatcher["route"]["inner_port"]) if dispatcher else None
