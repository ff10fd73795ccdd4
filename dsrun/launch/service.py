"""`dsrun -np N compute`: runs a service's ranks and, once they are ready, the user's command.

Teardown goes from the readers to the source: the command, then the ranks, then the config file
if no rank could remove it. So a trainer that is told to stop never sees its data vanish.
"""

from __future__ import annotations

import contextlib
import math
import os
import shlex
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dsrun import logs
from dsrun.config import failed_start, ownership
from dsrun.config.offload_options import SUMMARIES_VARIABLE, OffloadOptions
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import DsrunError
from dsrun.launch import host_list, summaries
from dsrun.launch.command import Command, added_variables
from dsrun.launch.elastic import discovery
from dsrun.launch.elastic.fleet import Fleet
from dsrun.launch.host_list import Host
from dsrun.launch.hosts import reports
from dsrun.launch.job import Launch
from dsrun.launch.layout import LaunchPlan, announce, lay_out_this_rank, lay_out_workers
from dsrun.launch.output import Output, Record
from dsrun.launch.service_ranks import LossRecords
from dsrun.launch.spec import LaunchSpec
from dsrun.launch.steered_ranks import SteeredRanks
from dsrun.launch.succession import Succession
from dsrun.launch.sync.copies import Copies
from dsrun.logs import LOGGER
from dsrun.net import calls
from dsrun.process.signals import STOP_SIGNALS, SignalPipe
from dsrun.process.templates import LONGEST_IMPORT_S

# Rank 0 knows best what failed. The launcher gives it this long to say so before stepping in.
_REPORT_S = 5.0
_LOOK_S = 0.05


@dataclass(frozen=True)
class ServiceSpec:
    """A service to run. `place` is set where another launcher started this process as rank 0."""

    config: Path
    rank_command: Sequence[str]
    timeout_s: float
    shown_options: Mapping[str, object]
    command: Sequence[str] = ()
    place: Placement | None = None
    offload: OffloadOptions | None = None
    dispatchers: int = 1


def run_service(spec: LaunchSpec, service: ServiceSpec) -> int:
    """Stay with the service until it has ended, and return the launcher's exit status."""
    events = _ServiceEvents()
    if service.place:
        # The rank checks the path itself, and calls the other ranks off if it is refused.
        layout = lay_out_this_rank(spec, service.rank_command, service.place.launcher)
        return _run(spec, service, layout, events)
    ownership.check_target(service.config)
    if spec.dry_run:
        return _launch(spec, service, events)
    failed_start.clear(service.config)
    try:
        status = _launch(spec, service, events)
    except DsrunError as error:
        if not events.service_id:
            failed_start.record(service.config, str(error))
        raise
    if status == 1 and not events.service_id:  # Rank 0 has done this, if it could.
        failed_start.record(service.config, "Its ranks ended before it was ready. See its log.")
    return status


def _launch(spec: LaunchSpec, service: ServiceSpec, events: _ServiceEvents) -> int:
    if spec.discovery_script:
        spec = discovery.first_hosts(spec, service.dispatchers)
    if spec.sync and spec.hosts and not spec.dry_run:
        return _run_on_copies(spec, service, events)
    return _run(
        spec, service, lay_out_workers(spec, service.rank_command, service.timeout_s), events
    )


def _run(spec: LaunchSpec, service: ServiceSpec, layout: LaunchPlan, events: _ServiceEvents) -> int:
    announce(spec, layout, **service.shown_options)
    if spec.dry_run:
        if service.command:
            variables = added_variables(service.config, service.offload).items()
            words = (f"{name}={shlex.quote(value)}" for name, value in variables)
            print(*words, shlex.join(service.command))
        return 0
    logs.stop_blocking()
    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        job = Launch(None, signals)
        with _ranks_running(spec, service, layout, job, events):
            if layout.sites and service.command:
                _wait_for_file(job, service, layout.sites[0].report.name)
            return _serve(job, events, service, _Trainers(service, job))


def _run_on_copies(spec: LaunchSpec, service: ServiceSpec, events: _ServiceEvents) -> int:
    """--sync. The service starts on the first host that is ready, and the others are added."""
    hosts = host_list.fill(spec.hosts, spec.num_proc)
    with contextlib.ExitStack() as stack:
        copies = stack.enter_context(contextlib.closing(Copies(spec)))
        reports.refuse(copies.check([host.name for host in hosts]), len(hosts))
        logs.stop_blocking()
        job = Launch(None, stack.enter_context(contextlib.closing(SignalPipe(*STOP_SIGNALS))))
        trainers, wishes = _Trainers(service, job), service.offload
        stack.callback(trainers.close)
        if wishes and not wishes.is_required and wishes.local_workers != 0:
            trainers.start(replace(wishes, is_early=True))
        try:
            if not (first := _first_with_a_copy(job, copies, hosts, trainers.command)):
                return (
                    trainers.command.await_end()
                    if trainers.command
                    else _service_status(job, events)
                )
            alone = replace(spec, hosts=(first,), num_proc=first.slots, min_np=None, max_np=None)
            layout = lay_out_workers(alone, service.rank_command, service.timeout_s)
        except DsrunError as error:
            if not trainers.command:
                raise
            LOGGER.error("%s\nThe command goes on without a service.", error)
            return trainers.command.await_end()
        announce(spec, replace(layout, size=spec.num_proc), **service.shown_options)
        with _ranks_running(spec, service, layout, job, events, copies) as ranks:
            if not trainers.command:  # As ever, the file appears once all workers have registered.
                limit_s = spec.start_timeout_s + service.timeout_s
                job.wait(lambda: job.is_over() or len(ranks.loaded) >= spec.num_proc, limit_s)
            job.wait(lambda: job.is_over() or events.succession.published)
            if layout.sites and (config := events.succession.published) and not job.is_over():
                ownership.check_target(service.config)
                config.write(service.config)
                LOGGER.info("config %s", service.config)
            return _serve(job, events, service, trainers)


def _first_with_a_copy(
    job: Launch, copies: Copies, hosts: Sequence[Host], command: Command | None
) -> Host | None:
    """Only a `command` that is running does not wait for all. None if the launch ends before."""
    updates = {host: copies.update(host.name) for host in hosts}

    def ready() -> list[Host]:
        return [host for host, one in updates.items() if one.done() and not one.exception()]

    while not (all(update.done() for update in updates.values()) or (command and ready())):
        if job.wait(lambda: job.first_signal or (command and command.status is not None), _LOOK_S):
            return None
    if not (command and ready()):
        errors = {host.name: update.exception() for host, update in updates.items()}
        reports.refuse({name: str(error) for name, error in errors.items() if error}, len(hosts))
    return ready()[0]


@contextlib.contextmanager
def _ranks_running(
    spec: LaunchSpec,
    service: ServiceSpec,
    layout: LaunchPlan,
    job: Launch,
    events: _ServiceEvents,
    copies: Copies | None = None,
) -> Iterator[SteeredRanks]:
    """From when they are ready, or have failed to be."""
    job.ranks = events.ranks = ranks = SteeredRanks(
        layout, Output(spec, events.take), events.losses
    )
    events.succession = Succession(
        ranks, service.config, service.timeout_s, is_elastic=spec.is_elastic
    )
    with contextlib.ExitStack() as stack:
        try:
            _wait_until_ready(job, events, spec.start_timeout_s, service.timeout_s)
            if events.service_id:
                ranks.mark_ready()
                if spec.is_elastic:
                    fleet = Fleet(
                        spec, layout, ranks, service.rank_command, service.dispatchers, copies
                    )
                    stack.callback(fleet.close)
            yield ranks
        finally:
            events.ending = True
            job.end_ranks()
            ownership.remove_if_owned(service.config, events.service_id)


class _Trainers:
    """The user's command, once it has been started, and the summary of its loaders."""

    def __init__(self, service: ServiceSpec, job: Launch) -> None:
        self.command: Command | None = None
        self.has_loaders = False
        self._service, self._job = service, job
        self._folder = summaries.folder_beside(service.config)

    def start(self, offload: OffloadOptions | None) -> Command:
        if not self.command:
            variables = added_variables(self._service.config, offload)
            variables[SUMMARIES_VARIABLE] = str(self._folder)
            self.command = Command(self._service.command, variables, self._job)
        return self.command

    def close(self) -> None:
        command, self.command = self.command, None
        if command:
            command.close()
            self.has_loaders = summaries.tell(self._folder, self._service.offload)


class _ServiceEvents:
    """What the ranks' log records have told the launcher."""

    succession: Succession  # Once there are ranks.

    def __init__(self) -> None:
        self.service_id = ""
        self.has_registered = self.error_shown = False
        self.ending = False
        self.losses = LossRecords()
        self.ranks: SteeredRanks | None = None

    def take(self, rank: int, record: Record) -> bool:
        event = record.get("event")
        if event == "ready":
            self.service_id = record["service_id"]
        elif event == "loading":
            self.has_registered = True
        elif event == "lost":
            self.losses.warned_of.add(record["worker"])
        if self.ending:
            # The launcher has given the reason. Ranks that it stops only report the cascade.
            return record["level"] == "DEBUG"
        if not self.service_id:
            self.error_shown |= record["level"] in ("ERROR", "CRITICAL")
        elif event == "failed":
            assert self.ranks
            if rank == self.ranks.leader and not self.ranks.is_replaceable(1):
                self.error_shown = True
            else:
                # Logged with the rank's loss, unless it only follows from that of the service.
                self.losses.last_words[rank] = record["message"]
                return False
        return True


def _wait_until_ready(
    job: Launch, events: _ServiceEvents, start_timeout_s: float, timeout_s: float
) -> None:
    job.wait_for_start(start_timeout_s)
    # The coordinator keeps --timeout itself, but only from the time that the ranks have met.
    limit_s = start_timeout_s + timeout_s + _REPORT_S
    if not (
        job.wait(lambda: events.has_registered or job.is_over(), limit_s)
        and job.wait(lambda: events.service_id or job.is_over(), limit_s + LONGEST_IMPORT_S)
    ):
        raise DsrunError(
            f"The ranks started, but formed no service in {limit_s:g} s. MPI's start-up may hang; "
            "look for the cause with --verbose."
        )
    if job.ranks.failure and not job.first_signal:
        # Rank 0 may also turn out to have been ready, and then goes on.
        job.wait_unless_hurried(
            lambda: job.ranks.finished or events.error_shown or events.service_id, _REPORT_S
        )


def _wait_for_file(job: Launch, service: ServiceSpec, writer: str) -> None:
    def is_here() -> bool:
        # Listing the folder makes an NFS client drop its cached "no such file".
        with contextlib.suppress(OSError):
            os.listdir(service.config.parent)
        return job.is_over() or service.config.exists()

    if not any(job.wait(is_here, 0.5) for _ in range(math.ceil(2 * service.timeout_s))):
        raise DsrunError(
            f"Rank 0 wrote {service.config} on {writer}, but the command can't see it here. "
            "Choose a folder that both hosts share, or put this host first among the hosts."
        )


def _serve(job: Launch, events: _ServiceEvents, service: ServiceSpec, trainers: _Trainers) -> int:
    if not trainers.command and (job.is_over() or not service.command):
        job.wait(job.is_over)
        return _service_status(job, events)
    with contextlib.closing(trainers):
        status = _run_command(job, events, service, trainers.start(service.offload))
    is_missed = service.offload and service.offload.is_required and not trainers.has_loaders
    return status or int(bool(is_missed))


def _run_command(
    job: Launch, events: _ServiceEvents, service: ServiceSpec, command: Command
) -> int:
    is_outlived = False
    with contextlib.closing(command):
        job.wait(lambda: job.is_over() or command.status is not None)
        if job.first_signal:
            command.end(job.first_signal)
            return 128 + job.first_signal
        if command.status is None:
            is_outlived = service.offload is not None  # Its loaders go on in forks.
            if (status := _service_status(job, events)) and not is_outlived:
                command.end(signal.SIGTERM)
                return status
            # A program may call shutdown() itself, and then still has to finish.
            LOGGER.info("the service has stopped; waiting for the command to end")
            job.wait(lambda: job.first_signal or command.status is not None)
        if (own_status := command.status) is None:
            return command.await_end()

    # A command that failed because the service did must not hide that, nor cut its report short.
    if not job.is_over():
        _request_shutdown(service.config, events.service_id)
        job.wait_unless_hurried(job.is_over)
    service_status = 0 if is_outlived else _service_status(job, events)
    if own_status:
        LOGGER.error("the command exited with status %d", own_status)
    return own_status or service_status


def _request_shutdown(config_path: Path, service_id: str) -> None:
    """Through the coordinator, which also reaches ranks that another launcher started."""

    def request() -> None:
        # Where this fails, the ranks are signalled instead.
        with contextlib.suppress(DsrunError), calls.as_part_of_a_service():
            config = TfDataServiceConfig.read(config_path)
            if config.service_id == service_id:
                config.compute_client().shutdown()

    threading.Thread(target=request, name="dsrun-shutdown", daemon=True).start()


def _service_status(job: Launch, events: _ServiceEvents) -> int:
    if job.first_signal:
        return 128 + job.first_signal
    failure = job.ranks.failure
    if failure is None:
        return 0
    if failure.returncode in (128 + number for number in STOP_SIGNALS) and not events.error_shown:
        return failure.returncode  # Someone signalled a rank, and the service stopped in order.
    if failure.returncode < 0 or not events.error_shown:
        LOGGER.error("%s", failure.message)
    return 1
