"""`dsrun -np N compute`: runs a service's ranks and, once they are ready, the user's command.

A *rank* is one of the service's numbered processes. The *leader*, at first rank 0, also runs the
coordinator, which *publishes* the config file for trainers once the service is ready. Ranks send
typed *reports* and log records to this process, the launcher. An *elastic* service adds and removes
ranks while it runs. An *offloaded* command has its torch loaders run on the service, and can fall
back on loading in forks of its own.

Teardown goes from the readers to the source: the command, then the ranks, then the config file if
no rank could remove it. So a trainer that is told to stop never sees its data vanish.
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
from dsrun.config import configfile, ownership
from dsrun.config.offload_options import SUMMARIES_VARIABLE, OffloadOptions
from dsrun.config.placement import Placement
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import DsrunError
from dsrun.launch import host_list
from dsrun.launch.command import Command, added_variables, log_summaries, summaries_folder
from dsrun.launch.elastic import discovery
from dsrun.launch.elastic.fleet import Fleet
from dsrun.launch.host_list import Host
from dsrun.launch.hosts import preflight
from dsrun.launch.job import Launch
from dsrun.launch.layout import LaunchPlan, announce, lay_out_this_rank, lay_out_workers
from dsrun.launch.output import Output, Record
from dsrun.launch.ranks import JobKind, Ranks
from dsrun.launch.spec import LaunchSpec
from dsrun.launch.succession import Succession
from dsrun.launch.sync.copies import Copies
from dsrun.logs import LOGGER
from dsrun.net import calls
from dsrun.net.messages import Message, launch
from dsrun.process.signals import STOP_SIGNALS, SignalPipe
from dsrun.process.templates import LONGEST_IMPORT_S

# Rank 0 knows best what failed. The launcher gives it this long to say so before stepping in.
_REPORT_S = 5.0
_POLL_S = 0.05


@dataclass(frozen=True)
class ServiceSpec:
    """A service to run: its config's path, what each rank runs, and the user's `command`, if any.

    `shown_options` are only for the log. `place` is set where another launcher, such as mpirun, has
    started this process as rank 0.
    """

    config: Path
    rank_command: Sequence[str]
    timeout_s: float
    shown_options: Mapping[str, object]
    command: Sequence[str] = ()
    place: Placement | None = None
    offload: OffloadOptions | None = None
    dispatchers: int = 1


def run_service(spec: LaunchSpec, service: ServiceSpec) -> int:
    """Run a service until it has ended, and return the launcher's exit status.

    A start that fails leaves its reason beside the config's path, for trainers that wait there.
    """
    progress = _Progress(has_reports=not service.place)
    if service.place:
        # The rank checks the path itself, and calls the other ranks off if it is refused.
        layout = lay_out_this_rank(spec, service.rank_command, service.place.launcher)
        return _run(spec, service, layout, progress)
    ownership.check_target(service.config)
    if spec.dry_run:
        return _launch(spec, service, progress)
    configfile.clear_failed_start(service.config)
    try:
        status = _launch(spec, service, progress)
    except DsrunError as error:
        if not progress.service_id:
            configfile.record_failed_start(service.config, str(error))
        raise
    # The service never became ready. Rank 0 has left a better reason already, if it could.
    if status == 1 and not progress.service_id:
        configfile.record_failed_start(
            service.config, "Its ranks ended before it was ready. See its log."
        )
    return status


def _launch(spec: LaunchSpec, service: ServiceSpec, progress: _Progress) -> int:
    """Choose the hosts, and run the service on them."""
    if spec.discovery_script:
        spec = discovery.first_hosts(spec, service.dispatchers)
    if spec.sync and spec.hosts and not spec.dry_run:
        return _run_on_copies(spec, service, progress)
    return _run(
        spec, service, lay_out_workers(spec, service.rank_command, service.timeout_s), progress
    )


def _run(spec: LaunchSpec, service: ServiceSpec, layout: LaunchPlan, progress: _Progress) -> int:
    """Run the service as `layout` says, or in a dry run only print that."""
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
        with _ranks_running(spec, service, layout, job, progress):
            # Rank 0 is on the first of the `sites`, which may be another host than this one.
            if layout.sites and service.command:
                _wait_for_file(job, service, layout.sites[0].report.name)
            return _serve(job, progress, service, _Trainers(service, job))


def _run_on_copies(spec: LaunchSpec, service: ServiceSpec, progress: _Progress) -> int:
    """Run the service under --sync, on hosts that first get a copy of this Python and project.

    It starts on the first host that has its copy, and the others are added. An offloaded command
    that can load by itself is started at once, and goes on if the service fails to come.
    """
    hosts = host_list.fill(spec.hosts, spec.num_proc)
    with contextlib.ExitStack() as stack:
        copies = stack.enter_context(contextlib.closing(Copies(spec)))
        preflight.refuse(copies.check([host.name for host in hosts]), len(hosts))
        logs.stop_blocking()
        job = Launch(None, stack.enter_context(contextlib.closing(SignalPipe(*STOP_SIGNALS))))
        trainers, offload = _Trainers(service, job), service.offload
        stack.callback(trainers.close)
        # With --require-offload or --local-workers 0, the command may not load by itself.
        if offload and not offload.is_required and offload.local_workers != 0:
            trainers.start(replace(offload, is_early=True))
        try:
            if not (first := _first_with_a_copy(job, copies, hosts, trainers.command)):
                if trainers.command:
                    return trainers.command.await_end()
                return _service_status(job, progress)
            # Only the first host is laid out. `_ranks_running` gets the whole spec, and adds the
            # rest.
            alone = replace(spec, hosts=(first,), num_proc=first.slots, min_np=None, max_np=None)
            layout = lay_out_workers(alone, service.rank_command, service.timeout_s)
        except DsrunError as error:
            if not trainers.command:
                raise
            LOGGER.error("%s\nThe command goes on without a service.", error)
            return trainers.command.await_end()
        announce(spec, replace(layout, size=spec.num_proc), **service.shown_options)
        with _ranks_running(spec, service, layout, job, progress, copies) as ranks:
            # Unless the command is running already, the config file is to appear only once all
            # workers have registered.
            if not trainers.command:
                limit_s = spec.start_timeout_s + service.timeout_s
                job.wait(
                    lambda: job.is_over() or len(ranks.with_framework()) >= spec.num_proc, limit_s
                )
            job.wait(lambda: job.is_over() or progress.succession.published)
            # A rank on another host has written the config into a private folder there, so the
            # launcher writes the user's file.
            if layout.sites and (config := progress.succession.published) and not job.is_over():
                ownership.check_target(service.config)
                config.write(service.config)
                LOGGER.info("config %s", service.config)
            return _serve(job, progress, service, trainers)


def _first_with_a_copy(
    job: Launch, copies: Copies, hosts: Sequence[Host], command: Command | None
) -> Host | None:
    """Copy to all hosts, and return the one to start on. None if a signal or the command's end
    comes first.

    If a `command` is already running, the first host that is ready will do, and this raises only if
    every copy fails. Otherwise it waits for all of them, and raises if any fails.
    """
    updates = {host: copies.update(host.name) for host in hosts}

    def ready() -> list[Host]:
        return [host for host, one in updates.items() if one.done() and not one.exception()]

    while not (all(update.done() for update in updates.values()) or (command and ready())):
        if job.wait(lambda: job.first_signal or (command and command.status is not None), _POLL_S):
            return None
    if not (command and ready()):
        errors = {host.name: update.exception() for host, update in updates.items()}
        preflight.refuse({name: str(error) for name, error in errors.items() if error}, len(hosts))
    return ready()[0]


@contextlib.contextmanager
def _ranks_running(
    spec: LaunchSpec,
    service: ServiceSpec,
    layout: LaunchPlan,
    job: Launch,
    progress: _Progress,
    copies: Copies | None = None,
) -> Iterator[Ranks]:
    """Start the ranks, and end them after the block. The block begins once the service is ready, or
    has failed to be.

    Meanwhile a `Succession` replaces a leader that is lost, and in an elastic service a `Fleet`
    starts and dismisses ranks. Both act whenever `job` waits.
    """
    ranks = Ranks(JobKind.SERVICE, layout, Output(spec, progress.should_show))
    job.ranks = progress.ranks = ranks
    ranks.on_report.append(progress.take_report)
    progress.succession = Succession(
        ranks, service.config, service.timeout_s, is_elastic=spec.is_elastic
    )
    with contextlib.ExitStack() as stack:
        try:
            _wait_until_ready(job, progress, spec.start_timeout_s, service.timeout_s)
            if progress.service_id:
                ranks.mark_ready()
                if spec.is_elastic:
                    fleet = Fleet(
                        spec, layout, ranks, service.rank_command, service.dispatchers, copies
                    )
                    stack.callback(fleet.close)
            yield ranks
        finally:
            progress.is_ending = True
            job.end_ranks()
            ownership.remove_if_owned(service.config, progress.service_id)


class _Trainers:
    """The user's command, once it has been started, and the summary of its loaders."""

    def __init__(self, service: ServiceSpec, job: Launch) -> None:
        self.command: Command | None = None
        self.has_loaders = False
        self._service, self._job = service, job
        self._folder = summaries_folder(service.config)

    def start(self, offload: OffloadOptions | None) -> Command:
        """Start the command, unless it is running already."""
        if not self.command:
            variables = added_variables(self._service.config, offload)
            variables[SUMMARIES_VARIABLE] = str(self._folder)
            self.command = Command(self._service.command, variables, self._job)
        return self.command

    def close(self) -> None:
        """End what is left of the command, and log the summary of its loaders, once."""
        command, self.command = self.command, None
        if command:
            command.close()
            self.has_loaders = log_summaries(self._folder, self._service.offload)


class _Progress:
    """How far a service has come, by its ranks' reports, and which of their log records to show.

    Records are chosen so that each failure is told once, and its consequences not at all.
    """

    ranks: Ranks  # Both are set once the ranks have been started.
    succession: Succession

    def __init__(self, has_reports: bool) -> None:
        """`has_reports` is false under another launcher, where rank 0 has no line for reports.

        Its progress is then read from its log records.
        """
        self.has_registered = False  # Whether any rank has registered with the coordinator.
        self.service_id = ""  # Empty until the service is ready.
        self.error_shown = False  # Whether a rank's log has said why the service fails.
        self.is_ending = False  # Whether the launcher has begun to end the ranks.
        self._has_reports = has_reports

    def take_report(self, rank: int, report: Message) -> None:
        if isinstance(report, launch.Registered):
            self.has_registered = True
        elif isinstance(report, launch.Leading) and report.is_published:
            self.service_id = TfDataServiceConfig.from_dict(report.config).service_id

    def should_show(self, rank: int, record: Record) -> bool:
        """Whether to show a rank's log record. Also notes what has then been said."""
        event = record.get("event")
        if event == "loading" and not self._has_reports:
            self.has_registered = True
        elif event == "ready" and not self._has_reports:
            self.service_id = record["service_id"]
        elif event == "lost" and (lost := self.ranks.records.get(record["worker"])):
            # The coordinator has warned of this loss, so the launcher need not warn again.
            lost.loss_was_logged = True
        if self.is_ending:
            # The launcher has given the reason. Ranks that it stops only report the cascade.
            return record["level"] == "DEBUG"
        if not self.service_id:
            if record["level"] in ("ERROR", "CRITICAL"):
                self.error_shown = True
        elif event == "failed":
            # A rank is about to exit with status 1, and the service can go on without it.
            if rank != self.ranks.leader or self.ranks.is_leader_replaceable(1):
                # Its error is held back and logged with the rank's loss. If the whole service turns
                # out to be ending, the error was only a consequence, and is never shown.
                self.ranks.records[rank].last_error = record["message"]
                return False
            self.error_shown = True
        return True


def _wait_until_ready(
    job: Launch, progress: _Progress, start_timeout_s: float, timeout_s: float
) -> None:
    """Wait until the service is ready or the job is over. Raises DsrunError if neither happens in
    time.
    """
    job.wait_for_start(start_timeout_s)
    # The coordinator keeps --timeout itself, but only from the time that the ranks have met.
    limit_s = start_timeout_s + timeout_s + _REPORT_S
    if not (
        job.wait(lambda: progress.has_registered or job.is_over(), limit_s)
        and job.wait(lambda: progress.service_id or job.is_over(), limit_s + LONGEST_IMPORT_S)
    ):
        raise DsrunError(
            f"The ranks started, but formed no service in {limit_s:g} s. MPI's start-up may hang; "
            "look for the cause with --verbose."
        )
    if job.ranks.failure and not job.first_signal:
        # Give rank 0 time to say why. Or the service turns out to have been ready, and goes on.
        job.wait_unless_hurried(
            lambda: job.ranks.finished or progress.error_shown or progress.service_id, _REPORT_S
        )


def _wait_for_file(job: Launch, service: ServiceSpec, writer: str) -> None:
    """Wait until the config file, which the host `writer` has written, can be seen from this
    one.
    """

    def is_here() -> bool:
        # Listing the folder makes an NFS client drop its cached "no such file".
        with contextlib.suppress(OSError):
            os.listdir(service.config.parent)
        return job.is_over() or service.config.exists()

    # Look every half second, for up to the service's timeout.
    if not any(job.wait(is_here, 0.5) for _ in range(math.ceil(2 * service.timeout_s))):
        raise DsrunError(
            f"Rank 0 wrote {service.config} on {writer}, but the command can't see it here. "
            "Choose a folder that both hosts share, or put this host first among the hosts."
        )


def _serve(job: Launch, progress: _Progress, service: ServiceSpec, trainers: _Trainers) -> int:
    """Wait for the service's end, with the user's command if there is one, and return the exit
    status.
    """
    if not trainers.command and (job.is_over() or not service.command):
        job.wait(job.is_over)
        return _service_status(job, progress)
    with contextlib.closing(trainers):
        status = _run_command(job, progress, service, trainers.start(service.offload))
    # Under --require-offload, a command in which no loader was seen has failed.
    if service.offload and service.offload.is_required and not trainers.has_loaders:
        return status or 1
    return status


def _run_command(job: Launch, progress: _Progress, service: ServiceSpec, command: Command) -> int:
    """Wait until the command or the service ends, end the other, and return the exit status."""
    outlives_service = False
    with contextlib.closing(command):
        job.wait(lambda: job.is_over() or command.status is not None)
        if job.first_signal:
            command.end(job.first_signal)
            return 128 + job.first_signal
        if command.status is None:
            outlives_service = service.offload is not None  # Its loaders then load locally.
            if (status := _service_status(job, progress)) and not outlives_service:
                command.end(signal.SIGTERM)
                return status
            # A program may call shutdown() itself, and then still has to finish.
            LOGGER.info("the service has stopped; waiting for the command to end")
            job.wait(lambda: job.first_signal or command.status is not None)
        if (own_status := command.status) is None:
            return command.await_end()

    # The command has ended. Stop the service in order and wait for that: if the command failed
    # because the service did, the service's own error must still be shown.
    if not job.is_over():
        _request_shutdown(service.config, progress.service_id)
        job.wait_unless_hurried(job.is_over)
    service_status = 0 if outlives_service else _service_status(job, progress)
    if own_status:
        LOGGER.error("the command exited with status %d", own_status)
    return own_status or service_status


def _request_shutdown(config_path: Path, service_id: str) -> None:
    """Ask the coordinator, in a thread, to stop the service. That also reaches ranks which another
    launcher started.
    """

    def request() -> None:
        # Where this fails, the ranks are signalled instead.
        with contextlib.suppress(DsrunError), calls.as_part_of_a_service():
            config = TfDataServiceConfig.read(config_path)
            if config.service_id == service_id:
                config.compute_client().shutdown()

    threading.Thread(target=request, name="dsrun-shutdown", daemon=True).start()


def _service_status(job: Launch, progress: _Progress) -> int:
    """The exit status of a service that is over. Logs its failure, unless a rank has done so."""
    if job.first_signal:
        return 128 + job.first_signal
    failure = job.ranks.failure
    if failure is None:
        return 0
    if failure.returncode in (128 + number for number in STOP_SIGNALS) and not progress.error_shown:
        return failure.returncode  # Someone signalled a rank, and the service stopped in order.
    # A rank that was killed or lost has a negative code, and can't have said why.
    if failure.returncode < 0 or not progress.error_shown:
        LOGGER.error("%s", failure.message)
    return 1
