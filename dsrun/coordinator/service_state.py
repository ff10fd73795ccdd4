"""The one place that knows a service: who is in it, whether it is ready, and why it ended."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import socket
import time
from pathlib import Path
from typing import Any

from dsrun import logs
from dsrun.config import ownership, roles
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.config.service_options import ServiceOptions
from dsrun.config.workdir import Record
from dsrun.coordinator.admission import Admissions
from dsrun.coordinator.agents import Agents
from dsrun.coordinator.changes import Changes
from dsrun.coordinator.departures import Departures
from dsrun.coordinator.groups import Groups
from dsrun.coordinator.outcome import Outcome
from dsrun.coordinator.registry import Roster
from dsrun.coordinator.sessions import Handler, Peer, Sessions
from dsrun.coordinator.status.stats import Figures
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.coordinator.streams.runner_calls import Gates
from dsrun.coordinator.streams.sweeps import Sweeps
from dsrun.coordinator.trainers import Trainers
from dsrun.errors import DsrunError
from dsrun.net import network
from dsrun.process.spawning import DISPATCHER, WORKER

_log = logging.getLogger(__name__)

_AGENTS_LEAVE_S = 5.0
_LOOK_S = 0.5
_LEAST_SILENCE_S = 3.0


class Coordinator:
    """Make it, and call it, in one event loop. The caller has claimed `path`.

    With no path, the platform starts each role and tells the trainers where the service is.
    """

    def __init__(
        self,
        config: TfDataServiceConfig,
        options: ServiceOptions,
        path: Path | None,
        record: Record,
    ) -> None:
        self._config = config
        self._options = options
        self._path = path
        self._started = time.monotonic()
        self._admissions = Admissions(options.allow, keyed=config.key != roles.NO_KEY)
        self.state = "starting"
        self.outcome: Outcome | None = None
        self.record = record
        self.changes = Changes()
        self.roster = Roster(config, by_role=not path)
        self.epochs = Epochs(self.roster, lambda: self.departures.review())
        self.departures: Departures = Departures(
            self.roster, self.epochs, config.timeout, self.changes.fire
        )
        self._trainers = Trainers(self.roster, config, lasting=options.work_dir is not None)
        self._agents = Agents(self, self._trainers.note_use)
        self._gates = Gates(self.epochs, self.roster)
        self._figures = Figures(self.roster, self._agents, self._gates, self._trainers, self.epochs)
        handlers: dict[str, Handler] = {
            **self.epochs.handlers(),
            **self._gates.handlers(),
            **self._agents.handlers(),
            **self._trainers.handlers(),
            **Sweeps(self.epochs).handlers(),
            **Groups(self.roster, self.roster.changed, self._trainers.hold).handlers(),
            "status": self._status,
            "report": self._report,
            "options": self._service_options,
            "shutdown": self._shutdown,
            "addresses": self._addresses,
            "admits": self._admits,
        }
        self._sessions = Sessions(config.key, handlers, self._admissions.proved, config.timeout)
        self._adopted: set[asyncio.Task[None]] = set()

    async def run(self, listener: socket.socket, scraped: socket.socket | None = None) -> Outcome:
        """Serve until the service has stopped and its agents have left."""
        life = self._life()
        if scraped:
            from dsrun.coordinator.status.prometheus import Metrics

            life = Metrics(self.report, self._admissions.admits).serve(scraped, until=life)
        await self._sessions.serve(listener, until=life)
        assert self.outcome
        return self.outcome

    def adopt(self, client: socket.socket) -> None:
        self._adopted.add(task := asyncio.create_task(self._sessions.adopt(client)))
        task.add_done_callback(self._adopted.discard)

    def status(self) -> dict[str, Any]:
        troubles = [
            beat["trouble"] for beat in self._agents.beats().values() if beat.get("trouble")
        ]
        return {
            "state": self.state,
            "service_id": self._config.service_id,
            **self.roster.servers(),
            "epochs": len(self.epochs.open),
            "losses": [{k: v for k, v in x.items() if k != "part"} for x in self.epochs.losses],
            "losses_total": self.epochs.losses_total,
            "warnings": troubles,
        }

    def report(self) -> dict[str, Any]:
        """The status with its figures and the verdict, which trainers and agents do not need."""
        return self._figures.added_to(self.status())

    def stop(self, outcome: Outcome) -> None:
        """Begin to stop. The first reason is kept: later ones are its consequences."""
        if self.outcome:
            return
        self.outcome, self.state = outcome, "stopping"
        self.roster.closing = f"The dsrun service {self._config.service_id} ends: {outcome.reason}"
        # Before any rank exits, since mpiexec may then kill this one.
        if self._path:
            ownership.withdraw(self._path, self._config.service_id)
        if outcome.status != 1:
            event = logs.event("stopping", status=outcome.status)
            _log.info("stopping: %s", outcome.reason, extra=event)
        self.changes.fire()

    async def _life(self) -> None:
        timeout_s = self._config.timeout
        stopping = asyncio.create_task(self.changes.until(lambda: self.state == "stopping", None))
        while not (await asyncio.wait([stopping], timeout=_LOOK_S))[0]:
            self._agents.look(_LOOK_S, max(timeout_s / 2, _LEAST_SILENCE_S))
            if self.state == "ready":
                self._end_if_idle()
            elif self._path and time.monotonic() - self._started > timeout_s:  # Or a platform's.
                late = f"The service was not ready in {timeout_s:g} s: "
                advice = "Raise --timeout, or look for the cause with --verbose."
                self.stop(Outcome(1, f"{late}{self.roster.describe_missing()}. {advice}"))
        await self.changes.until(lambda: not len(self._agents), _AGENTS_LEAVE_S)

    def _end_if_idle(self) -> None:
        if (limit_s := self._options.idle_timeout_s) and self._trainers.are_gone(limit_s):
            self.stop(Outcome(0, f"no trainer for {limit_s:g} s (--idle-timeout)"))

    async def _status(self, peer: Peer) -> dict[str, Any]:
        return self.status()

    async def _report(self, peer: Peer) -> dict[str, Any]:
        return self.report()

    async def _shutdown(self, peer: Peer) -> dict[str, Any]:
        self.stop(Outcome(0, "asked to stop"))
        return {}

    async def _service_options(self, peer: Peer) -> dict[str, Any]:
        return dataclasses.asdict(self._options)

    async def _addresses(self, peer: Peer, hosts: list[str]) -> dict[str, Any]:
        self._admissions.proved(*hosts)
        return {}

    async def _admits(self, peer: Peer, host: str) -> dict[str, Any]:
        return {"admitted": self._admissions.admits(host)}

    def note_progress(self, *, alters_orders: bool = True) -> None:
        """A server or an agent has come or gone. Waking all agents for each would be quadratic."""
        if self.state == "starting" and not self.roster.missing_ranks():
            self._become_ready()
        elif self.state == "ready":
            self._remember()
            if self._path and (failure := self.roster.last_failure_of_all()):
                self.stop(Outcome(1, f"No worker is left. {failure}"))
        if alters_orders:
            self.changes.fire()

    def _remember(self) -> None:
        """Store what a later start on this work directory needs."""
        record = self.record
        if not record.path:
            return
        before, servers = (dict(record.ports), dict(record.workers)), self.roster.servers()
        for entry in servers["dispatchers"]:
            record.ports[f"{DISPATCHER} {entry['index']}"] = network.parted(entry["address"])[1]
        for entry in servers["workers"]:
            record.ports[f"{WORKER} {entry['rank']}"] = network.parted(entry["address"])[1]
            record.workers[entry["address"]] = entry["dispatcher"]
        try:
            if before != (record.ports, record.workers):
                record.store()
        except DsrunError as error:
            _log.warning("%s", error)

    def _become_ready(self) -> None:
        servers = self.roster.servers()
        addresses = [dispatcher["address"] for dispatcher in servers["dispatchers"]]
        config = dataclasses.replace(self._config, dispatcher_addresses=addresses)
        self._remember()
        try:
            if self._path:
                ownership.publish(self._path, config)
        except DsrunError as error:
            self.stop(Outcome(1, str(error)))
            return
        self.state = "ready"
        self._trainers.begin()
        for address, group in self.record.workers.items():  # An old journal still names them.
            self.departures.retire(group, address)
        count = len(servers["workers"]) or len(self._agents)
        _log.info(
            "ready in %.1f s: %s, %s%s",
            time.monotonic() - self._started,
            " ".join(addresses) or "waiting for the trainers' dispatchers",
            "1 worker" if count == 1 else f"{count} workers",
            f", config {self._path}" if self._path else "",
            extra=logs.event(
                "ready",
                service_id=config.service_id,
                addresses=addresses,
                workers=[worker["address"] for worker in servers["workers"]],
                config=str(self._path or ""),
            ),
        )
