"""An agent: starts one rank's servers, and lives as long as its session with the coordinator.

It never imports TensorFlow, so it outlives a server's crash and can say what happened.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
import threading
from typing import Any

from dsrun.errors import DsrunError
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.protocol.connection import Connection
from dsrun.protocol.spawning import DISPATCHER, WORKER, Report, Request
from dsrun.service.children import Children
from dsrun.service.inbox import Inbox
from dsrun.service.outcome import Outcome, crashed, signalled

_log = logging.getLogger(__name__)

_ADVERTISED_HOST = "127.0.0.1"
_LONG_POLL_S = 10.0


def run_agent(
    config: TfDataServiceConfig, rank: int | None = None, *, verbose: bool = False
) -> int:
    """Serve until the service ends, and return the exit status. A failure is a DsrunError.

    With no rank this is an extra worker, which the coordinator numbers.
    """
    with Inbox() as inbox:
        return serve(config, rank, inbox, verbose=verbose).exit_status()


def serve(config: TfDataServiceConfig, rank: int | None, inbox: Inbox, *, verbose: bool) -> Outcome:
    """Why the service ended. The coordinator knows it too; where that is lost, this raises."""
    # The second connection is for long polls, which would hold up reports on the first.
    with Connection(config) as session, Connection(config) as polls:
        place = session.call(
            "agent.register", rank=rank, host=socket.gethostname(), pid=os.getpid()
        )
        threading.Thread(
            target=_poll_orders,
            args=(polls, place["rank"], inbox),
            name="dsrun-orders",
            daemon=True,
        ).start()
        children = Children(inbox.put, verbose=verbose)
        try:
            agent = _Agent(config, place["rank"], session, children)
            if place["runs_dispatcher"]:
                agent.start(DISPATCHER)
            while True:
                outcome = agent.handle(inbox.get())
                if outcome:
                    return outcome
        finally:
            # Before the session closes, which tells the coordinator that the servers are gone.
            children.stop()


class _Agent:
    def __init__(
        self, config: TfDataServiceConfig, rank: int, session: Connection, children: Children
    ) -> None:
        self._config = config
        self._rank = rank
        self._session = session
        self._children = children
        self._started: set[str] = set()

    def start(self, role: str, dispatcher_address: str = "") -> None:
        self._started.add(role)
        self._children.start(
            Request(role, self._config, self._rank, _ADVERTISED_HOST, 0, dispatcher_address)
        )

    def handle(self, item: object) -> Outcome | None:
        if isinstance(item, signal.Signals):
            return self._stop_service(signalled(item, self._rank))
        if isinstance(item, Report):
            return self._on_report(item)
        if isinstance(item, dict):
            return self._on_orders(item)
        assert isinstance(item, DsrunError)
        raise item

    def _on_orders(self, orders: dict[str, Any]) -> Outcome | None:
        if orders["stop"]:
            return Outcome(**orders["stop"])
        if orders["dispatcher"] and WORKER not in self._started:
            self.start(WORKER, orders["dispatcher"])
        return None

    def _on_report(self, report: Report) -> Outcome | None:
        if report.event == "exit":
            return self._stop_service(crashed(report, self._rank, self._children.last_lines()))
        if report.event == "up":
            address = f"{_ADVERTISED_HOST}:{report.port}"
            _log.debug("%s up at %s (pid %d)", report.role, address, report.pid)
            self._session.call(
                "agent.server_up",
                rank=self._rank,
                role=report.role,
                address=address,
                pid=report.pid,
            )
        return None

    def _stop_service(self, outcome: Outcome) -> Outcome:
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
