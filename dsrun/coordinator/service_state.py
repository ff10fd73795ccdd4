"""The coordinator itself: puts its parts together, and takes the service from its start to its end.

A service is "starting" until every rank has a worker, and then "ready", which is when its config
file is written (*published*). It is "stopping" from the moment that it has an *outcome*, which is
an exit status and a reason, until its agents have left. Status 1 is a failure.

An *agent* is the process that runs one rank's servers: a worker, and on some ranks TensorFlow's
dispatcher. A *group* is the workers of one dispatcher. A *successor* is a coordinator that has
taken over from a lost one. The *record* is what the work directory keeps for a later start. A
*retired* worker is one that has gone, and that TensorFlow's dispatcher must be kept from waiting
for.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import logging
import os
import socket
import time
from pathlib import Path

from dsrun import logs
from dsrun.config import configfile, ownership
from dsrun.config.service_config import OWN_FOLDER_VARIABLE, TfDataServiceConfig
from dsrun.config.service_options import GetOptions, ServiceOptions
from dsrun.config.workdir import Record
from dsrun.coordinator.admission import Admissions, Inquiries
from dsrun.coordinator.agents import Agents, Departures
from dsrun.coordinator.appointment import FIRST, Appointment
from dsrun.coordinator.dispatchers import RetiredWorkers
from dsrun.coordinator.registry import Clock, Registry
from dsrun.coordinator.scaler import Scaler
from dsrun.coordinator.sessions import Changes, Sessions
from dsrun.coordinator.status import stats
from dsrun.coordinator.streams.epochs import Epochs, Sweeps
from dsrun.coordinator.streams.runner_calls import RunnerCalls
from dsrun.coordinator.trainers import Groups, RankNotes, Trainers
from dsrun.errors import DsrunError
from dsrun.net import network
from dsrun.net.authentication import NO_KEY
from dsrun.net.calls import ServiceEndedError
from dsrun.net.messages.agents import DISPATCHER, WORKER, Outcome
from dsrun.net.messages.launch import Leading, Stopping
from dsrun.net.messages.status import GetReport, GetStatus, Report, Shutdown, Status
from dsrun.net.refusals import Refusals
from dsrun.process.templates import LONGEST_IMPORT_S

_log = logging.getLogger(__name__)

TICK_S = 0.5
_AGENTS_LEAVE_S = 5.0  # How long a stopping coordinator waits for its agents to leave.
_RETIRE_EVERY_S = 1.0
_LEAST_SILENCE_S = 3.0  # An agent may be silent for this long, however short --timeout is.


class Coordinator:
    """Holds a service's whole state, which its clients' calls and `tick` change.

    Make it, and use it, in one event loop. `path` is the config file's, on which the caller holds
    the lock. With no path, a platform such as Kubernetes starts each server, and tells the trainers
    where the service is.
    """

    def __init__(
        self,
        config: TfDataServiceConfig,
        options: ServiceOptions,
        path: Path | None,
        record: Record,
        *,
        has_tensorflow: bool,
        appointment: Appointment = FIRST,
        clock: Clock = time.monotonic,
    ) -> None:
        self._config = config
        self.options = options
        self._path = path
        self._appointment = appointment
        self._published: list[str] = []  # The dispatchers' addresses in the config file.
        self._clock = clock
        self._started_at = clock()
        self._starting_s = 0.0  # How much of the start's time counts against the timeout.
        self._refusals = Refusals()
        self.state = "starting"
        self.outcome: Outcome | None = None
        self.record = record
        self.changes = Changes()
        self.registry = registry = Registry(
            config,
            clock,
            by_role=not path,
            has_tensorflow=has_tensorflow,
            appointment=appointment,
            most_workers=options.most_workers,
        )
        self.inquiries = Inquiries(registry, self.changes)
        self.admissions = Admissions(
            options.allow,
            self.inquiries.users_of,
            keyed=config.key != NO_KEY,
            encrypted=config.encrypt,
        )
        self.retired = RetiredWorkers(registry)
        self.epochs: Epochs = Epochs(registry, lambda: self.departures.wake_leaving())
        self.runners = RunnerCalls(self.epochs, registry)
        self.departures: Departures = Departures(self)
        self._trainers = Trainers(registry, config, lasting=options.work_dir is not None)
        self._agents = Agents(self, self._trainers.note_use)
        self.scaler = Scaler(options, registry, self.report)
        self._sweeps = Sweeps(self.epochs, clock)
        parts = self.epochs, self.runners, self._agents, self._trainers, self._sweeps
        handlers = [
            *(handler for part in parts for handler in part.handlers()),
            *Groups(registry, self._trainers.hold).handlers(),
            *RankNotes().handlers(),
            GetStatus.handled_by(lambda peer, _: self.status()),
            GetReport.handled_by(lambda peer, _: self.report()),
            GetOptions.handled_by(lambda peer, _: options),
            Shutdown.handled_by(lambda peer, _: self.stop(Outcome(0, "asked to stop"))),
            *self.admissions.handlers(),
            *self.inquiries.handlers(),
        ]
        self.sessions = Sessions(
            config.key,
            handlers,
            # Without a key, clients are judged by their user and their address instead.
            self.admissions.check if config.key == NO_KEY else None,
            config.timeout,
            self._refusals,
        )

    async def run(self, listener: socket.socket, metrics: socket.socket | None) -> Outcome:
        """Serve until the service has stopped and its agents have left.

        Clients come to `listener`, and Prometheus to `metrics`.
        """
        serving = self._tick_until_stopped()
        if metrics:
            from dsrun.coordinator.status.prometheus import Metrics

            allow = self.options.metrics_allow
            server = Metrics(self.report, allow, self.admissions.check, self._refusals)
            serving = server.serve(metrics, until=serving)
        await self.sessions.serve(listener, until=serving)
        assert self.outcome
        return self.outcome

    async def _tick_until_stopped(self) -> None:
        """Do the periodic work until the service stops, and then give the agents time to leave."""
        stopping = asyncio.create_task(self.changes.until(lambda: self.state == "stopping", None))
        retiring = asyncio.create_task(self._keep_finishing_tasks())
        while not (await asyncio.wait([stopping], timeout=TICK_S))[0]:
            if retiring.done():
                retiring.result()  # It never ends by itself, so this raises its error.
            self.tick()
        retiring.cancel()
        await self.changes.until(lambda: not len(self._agents), _AGENTS_LEAVE_S)

    async def _keep_finishing_tasks(self) -> None:
        """Keep TensorFlow's dispatchers from waiting for workers that have gone."""
        while True:
            await self.retired.finish_tasks()
            await asyncio.sleep(_RETIRE_EVERY_S)

    def tick(self) -> None:
        """Do all that depends on the passing of time. Call it once every TICK_S.

        An agent's silence is counted in ticks and not by the clock, so that a pause of this host
        does not make all agents seem lost.
        """
        self._agents.drop_silent(TICK_S, max(self._config.timeout / 2, _LEAST_SILENCE_S))
        self.registry.forget_departed()
        self.epochs.forget_finished()
        self.departures.wake_leaving()
        self._sweeps.end_idle()
        if self.state == "ready":
            self.scaler.tick()
            if (limit_s := self.options.idle_timeout_s) and self._trainers.are_gone(limit_s):
                self.stop(Outcome(0, f"no trainer for {limit_s:g} s (--idle-timeout)"))
        elif self._path:  # A platform may take any time to start the workers.
            self._check_start()

    def _check_start(self) -> None:
        """Stop the service if its start takes too long.

        --timeout does not count the time in which a rank imports its framework.
        """
        importing = [agent for agent in self.registry.agents.values() if not agent.is_loaded]
        if not importing:
            self._starting_s += TICK_S
        elif self._clock() - self._started_at > LONGEST_IMPORT_S + self._config.timeout:
            who = f"Rank {importing[0].rank} on {importing[0].about.host}"
            reason = f"has not imported its framework in {LONGEST_IMPORT_S:g} s"
            self.stop(Outcome(1, f"{who} {reason}. Check the file system that Python is on."))
        if self._starting_s > self._config.timeout:
            late = f"The service was not ready in {self._config.timeout:g} s: "
            advice = "Raise --timeout, or look for the cause with --verbose."
            self.stop(Outcome(1, f"{late}{self.registry.describe_missing()}. {advice}"))

    def status(self) -> Status:
        """The service's state, servers and warnings, without measurements."""
        registry, heartbeats = self.registry, self._agents.heartbeats().values()
        warnings = [heartbeat.journal_trouble for heartbeat in heartbeats]
        warnings += [self.retired.warning, self.sessions.acceptor.warning]
        return Status(
            state=self.state,
            service_id=self._config.service_id,
            dispatchers=[copy.copy(info) for _, info in sorted(registry.dispatchers.items())],
            workers=[copy.copy(info) for _, info in sorted(registry.workers.items())],
            epochs=len(self.epochs.open),
            losses=list(self.epochs.losses),
            losses_total=self.epochs.losses_total,
            warnings=[warning for warning in warnings if warning],
            encrypted=not self.options.no_encrypt,
            refused_total=self._refusals.total + self._agents.refused,
        )

    def report(self) -> Report:
        """All that `dsrun status` shows: the status, the measurements and the verdict on them."""
        now = self._clock()
        sources = stats.Sources(self.registry, self.epochs, self.runners, self._agents.heartbeats())
        report = stats.report(self.status(), self._trainers.stats(now), sources, now)
        report.wanted_workers = self.scaler.wanted
        return report

    def stop(self, outcome: Outcome) -> None:
        """Begin to stop. The first reason is kept: later ones are its consequences."""
        if self.outcome:
            return
        has_failed_to_start = outcome.status == 1 and self.state == "starting"
        if has_failed_to_start and self._appointment.is_successor:
            return self.step_down(outcome)  # The launcher tries another rank.
        # These come before any rank exits, since mpiexec may then kill this one.
        if self._appointment.tell:
            self._appointment.tell(Stopping())
        if self._path:
            ownership.withdraw(self._path, self._config.service_id)
            if has_failed_to_start:
                configfile.record_failed_start(self._path, outcome.reason)
        self.outcome, self.state = outcome, "stopping"
        name = self._config.service_id
        self.registry.closing = f"The dsrun service {name} ends: {outcome.reason.rstrip('.')}."
        self.sessions.farewell = ServiceEndedError(self.registry.closing)
        if outcome.status != 1:  # A failure is raised as an error, and so is not logged here.
            event = logs.event("stopping", status=outcome.status)
            _log.info("stopping: %s", outcome.reason, extra=event)
        self.changes.fire()

    def step_down(self, outcome: Outcome) -> None:
        """Vanish as if this host were lost: the service goes on under another coordinator."""
        if not self.outcome:
            self.sessions.drop_all()
            self.outcome, self.state = outcome, "stopping"
            self.changes.fire()

    def note_progress(self, *, alters_orders: bool = True) -> None:
        """Act on a server or an agent that has come or gone: become ready, store ports, or stop.

        Each agent has a call waiting for its next orders. Those calls are woken only if the change
        `alters_orders`, since to wake all agents for each worker that starts would take quadratic
        time.
        """
        if self.state == "starting" and not self.registry.missing_ranks():
            self._become_ready()
        elif self.state == "ready":
            self._update_record()
            # A successor is ready before the other groups' dispatchers are, and adds them as they
            # come.
            if self._appointment.is_successor and self._addresses() != self._published:
                self._publish()
            if self._path and (failure := self.registry.last_failure_of_all()):
                self.stop(Outcome(1, f"No worker is left. {failure}"))
        if alters_orders:
            self.changes.fire()

    def _update_record(self) -> None:
        """Store the ports and the workers' addresses, for a later start on this work directory."""
        record, registry = self.record, self.registry
        if not record.path:
            return
        workers = [worker for worker in registry.workers.values() if worker.rank in registry.agents]
        before = dict(record.ports), record.workers
        for dispatcher in self.registry.dispatchers.values():
            record.ports[f"{DISPATCHER} {dispatcher.index}"] = network.parse_address(
                dispatcher.address
            )[1]
        for worker in workers:
            record.ports[f"{WORKER} {worker.rank}"] = network.parse_address(worker.address)[1]
        record.workers = self.retired.groups | {w.address: w.dispatcher for w in workers}
        try:
            if before != (record.ports, record.workers):
                record.store()
        except DsrunError as error:
            _log.warning("%s", error)

    def _addresses(self) -> list[str]:
        """The address of each group's dispatcher, or none if the trainers run the dispatchers.

        Under a successor, a group may have no rank left. It then gets another group's address.
        """
        known = {group: each.address for group, each in self.registry.dispatchers.items()}
        if not known or self._config.dispatcher_side == "training":
            return []
        return [known.get(group, known[min(known)]) for group in range(self._config.dispatchers)]

    def _publish(self) -> None:
        """Write the config file, and send the same config to the launcher."""
        self._published = self._addresses()
        config = dataclasses.replace(self._config, dispatcher_addresses=self._published)
        try:
            if self._path:
                ownership.publish(self._path, config)
        except DsrunError as error:
            if not self._appointment.is_successor:
                raise
            _log.warning("%s Only trainers that are connected can follow the coordinator.", error)
        if self._appointment.tell:
            self._appointment.tell(Leading(config.to_dict(), is_published=True))

    def _become_ready(self) -> None:
        """End the start by publishing the config. If that fails, the service stops."""
        # A dispatcher that has restarted from its journal on disk still knows the last start's
        # workers.
        for address, group in self.record.workers.items():
            self.retired.add(address, group)
        self._update_record()
        try:
            self._publish()
        except DsrunError as error:
            self.stop(Outcome(1, str(error)))
            return
        self.state = "ready"
        self._trainers.note_ready()
        self._log_ready()

    def _log_ready(self) -> None:
        workers, addresses = self.status().workers, self._addresses()
        count = len(workers) or len(self._agents)
        parts = ["1 worker" if count == 1 else f"{count} workers"]
        if self.registry.has_tensorflow:
            parts.insert(0, " ".join(addresses) or "waiting for the trainers' dispatchers")
        # Under --sync, this host writes the config into a folder of its own, which no trainer
        # reads.
        path = None if OWN_FOLDER_VARIABLE in os.environ else self._path
        if path:
            parts.append(f"config {path}")
        _log.info(
            "%s in %.1f s: %s",
            "took the service over" if self._appointment.is_successor else "ready",
            self._clock() - self._started_at,
            ", ".join(parts),
            extra=logs.event(
                "ready",
                service_id=self._config.service_id,
                addresses=addresses,
                workers=[worker.address for worker in workers],
                config=str(path or ""),
            ),
        )
