"""An agent: starts one rank's servers, and lives as long as its session with the coordinator.

It never imports TensorFlow, so it outlives a server's crash and can say what happened.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import resource
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from dsrun import logs
from dsrun.errors import DsrunError
from dsrun.protocol import network, routes
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.protocol.connection import Connection
from dsrun.protocol.spawning import DISPATCHER, WORKER, Report, Request
from dsrun.service import affinity
from dsrun.service.children import Children
from dsrun.service.door import Door
from dsrun.service.inbox import Inbox
from dsrun.service.options import ServiceOptions
from dsrun.service.outcome import Outcome, crashed, signalled

_log = logging.getLogger(__name__)

_LONG_POLL_S = 10.0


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
    with Inbox() as inbox:
        return serve(config, seat, inbox).exit_status()


def serve(config: TfDataServiceConfig, seat: Seat, inbox: Inbox) -> Outcome:
    """Why this agent ended. The coordinator knows it too; where that is lost, this raises."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # Each trainer and worker takes a few.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # The second connection is for long polls, which would hold up reports on the first.
    with Connection(config) as session, Connection(config) as polls:
        agent = _Agent(config, seat, session)
        try:
            rank = agent.register()
            seat.on_registered()
            agent.load(inbox)
            threading.Thread(
                target=_poll_orders, args=(polls, rank, inbox), name="dsrun-orders", daemon=True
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
        self._config = config
        self._seat = seat
        self._session = session
        self._cleanup = contextlib.ExitStack()
        self._rank = seat.rank
        self._doors: dict[str, Door] = {}
        self._addresses: dict[str, str] = {}  # Of the servers that have been started.
        self._hosts: list[str] = []
        self._may_leave = seat.rank is None or bool(seat.address and not seat.to_coordinator)
        self._is_dispatcher_only = seat.rank is not None and seat.rank < 0
        self._in_trainer = self._is_dispatcher_only and config.dispatcher_side == "training"
        self._dispatcher: Any = None  # The one that this rank's worker belongs to.
        self._leaving: Outcome | None = None

    def register(self) -> int:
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
        rank = self._rank = place["rank"]
        roles = [DISPATCHER] * place["runs_dispatcher"] + [WORKER] * (rank >= 0)
        for role in roles:
            port = seat.address[1] if seat.address else seat.options.port
            listener = network.listen(own, port, exactly=seat.address is not None)
            self._doors[role] = Door(listener, self._admits, seat.to_coordinator)
            self._cleanup.callback(self._doors[role].close)
        if seat.rank is None:
            logs.set_rank(rank)
        return rank

    @property
    def _name(self) -> str:
        return "this job" if self._is_dispatcher_only else f"rank {self._rank}"

    def _admits(self, host: str) -> bool:
        return self._session.call("admits", host=host)["admitted"]

    def load(self, inbox: Inbox) -> None:
        """Start importing TensorFlow."""
        self._children = Children(inbox.put, verbose=self._seat.verbose)
        self._cleanup.callback(self._children.stop)

    def close(self) -> None:
        self._cleanup.close()

    def handle(self, item: object) -> Outcome | None:
        if isinstance(item, signal.Signals):
            return self._on_signal(signalled(item, self._name))
        if isinstance(item, Report):
            return self._on_report(item)
        if isinstance(item, dict):
            return self._on_orders(item)
        assert isinstance(item, DsrunError)
        raise item

    def _on_signal(self, outcome: Outcome) -> Outcome | None:
        if not self._may_leave or self._leaving:
            return self.stop(outcome)
        self._leaving = outcome
        _log.info("leaving, once the trainers have read what this worker holds")
        self._session.call("agent.leave", rank=self._rank)
        return None

    def _on_orders(self, orders: dict[str, Any]) -> Outcome | None:
        if orders["stop"]:
            return self._leaving or Outcome(**orders["stop"])
        if orders["placement"]:
            if DISPATCHER in self._doors:
                self._start(DISPATCHER, **orders["placement"])
            if WORKER in self._doors and orders["dispatcher"] != self._dispatcher:
                self._dispatcher = orders["dispatcher"]
                if self._addresses.pop(WORKER, None):  # A trainer's dispatcher has ended.
                    self._children.start(Request(WORKER, self._config, 0, address=""))
                if self._dispatcher:
                    self._start(WORKER, **orders["placement"], dispatcher=self._dispatcher)
        return None

    def _start(
        self, role: str, advertise: str, share: list[int] | None, dispatcher: Any = None
    ) -> None:
        if role in self._addresses:
            return
        options, door = self._seat.options, self._doors[role]
        route = routes.find(dispatcher, self._config.timeout) if dispatcher else None
        if route and self._config.dispatcher_side == "training":
            # The trainer reads with TensorFlow, which tries no other address than this one.
            source = network.source_toward(route.door)
            if source in self._hosts and not network.is_loopback(source):
                advertise = source
        self._addresses[role] = network.joined(advertise, door.port)
        if role == WORKER:
            self._session.call(
                "agent.worker_starts", rank=self._rank, address=self._addresses[role]
            )
        cores: list[int] = []
        if role == WORKER and options.affinity != "none":
            index, count = share or (0, 1)
            cores = affinity.cores_for(options.affinity, os.sched_getaffinity(0), index, count)
            if index == 0 and count > len(os.sched_getaffinity(0)):
                _log.warning("%d workers have to share cores on %s.", count, socket.gethostname())
        assert self._rank is not None
        self._children.start(
            Request(
                role,
                self._config,
                self._rank,
                self._addresses[role],
                route.server if route else "",
                door.lane,
                options.imports,
                cores,
                options.cache_bytes,
            )
        )

    def _on_report(self, report: Report) -> Outcome | None:
        if report.event == "exit":
            return self.stop(crashed(report, self._name, self._children.last_lines()))
        if report.event == "loaded":
            self._session.call("agent.loaded", rank=self._rank)
        if report.event == "up" and report.role in self._addresses:
            door, address = self._doors[report.role], self._addresses[report.role]
            door.inner_port = report.port
            self._session.call(
                "agent.server_up",
                rank=self._rank,
                role=report.role,
                address=address,
                pid=report.pid,
                route=door.route(self._hosts),
            )
            if self._may_leave:
                _log.info(
                    "joined as worker %s, at %s", self._rank, address, extra=logs.event("joined")
                )
            else:
                _log.debug("%s up at %s (pid %d)", report.role, address, report.pid)
        return None

    def stop(self, outcome: Outcome) -> Outcome:
        """End this agent, and with it the service, unless the service can do without it."""
        if not (self._may_leave or self._in_trainer):
            try:
                self._session.call("agent.stop", status=outcome.status, reason=outcome.reason)
            except DsrunError:
                outcome.exit_status()  # Nobody else is left to report a failure.
        return outcome


def _poll_orders(polls: Connection, rank: int, inbox: Inbox) -> None:
    orders: dict[str, Any] = {}
    try:
        while not orders.get("stop"):
            orders = polls.call("agent.orders", rank=rank, known=orders, wait_s=_LONG_POLL_S)
            inbox.put(orders)
    except DsrunError as error:
        inbox.put(error)
