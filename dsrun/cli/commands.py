"""The subcommands `compute`, `offload`, `join`, `serve`, `status`, `stop` and `doctor`.

Each one's docstring is its help. They import what they need when they run, so that --help is quick.

A *rank* is one of a job's numbered processes, and `spec` holds the launch options, which say where
to start ranks. `place` is this process's own rank, where another launcher such as mpirun has
started it. An *elastic* service adds and removes ranks while it runs.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsrun.cli.entry import as_usage_error
from dsrun.cli.launching import (
    WithCommand,
    check_program,
    own_place,
    read_launch_options,
    read_log_options,
    refuse_launch_options,
)
from dsrun.cli.options import config_argument, offload_options, service_options
from dsrun.cli.rank import rank_command

if TYPE_CHECKING:
    from dsrun.config.service_options import ServiceOptions
    from dsrun.launch.hosts.preflight import HostReport
    from dsrun.launch.spec import LaunchSpec
    from dsrun.net.messages.status import Report

_OFFLOAD = click.Option(
    ["--offload"],
    is_flag=True,
    help="Run each torch DataLoader in COMMAND that has workers on the service.",
)

_LONGEST_PROFILE_S = 30  # A runner holds its whole trace in memory.
# --watch gives up on an answer after this long, or a stale screen would pass for a live one.
_WATCH_TIMEOUT_S = 5

_ANY_WIDTH = 100_000  # So wide that rich never wraps a line.
_DOCTOR_COLUMNS = ("kernel", "python", "dsrun", "tensorflow", "torch", "mpi", "link", "addresses")


@click.command(
    cls=WithCommand,
    params=[config_argument(), *service_options(), _OFFLOAD, *offload_options()],
    options_metavar="CONFIG [SERVICE OPTIONS] [-- COMMAND...]",
)
@click.pass_context
def compute(
    context: click.Context,
    config: Path,
    command: tuple[str, ...],
    offload: bool,
    local_workers: int | None,
    require_offload: bool,
    **service: Any,
) -> int:
    """Start a tf.data service, with one worker on each rank.

    The file CONFIG appears once every worker has registered, and goes when the service ends.
    Trainers find the service through it.

    With a COMMAND, the service lives as long as the command, which runs once and gets the file's
    path in DSRUN_CONFIG. dsrun exits with the command's status.

    Under mpirun, srun or horovodrun, and without -np or hosts, this process is one rank of that
    job.
    """
    from dsrun.config.offload_options import OffloadOptions
    from dsrun.config.service_options import ServiceOptions
    from dsrun.launch.service import ServiceSpec, run_service

    if offload and not command:
        raise click.UsageError(
            "--offload needs a command after '--'; for a trainer that is started apart, use "
            "'dsrun offload' or dsrun.torch.offload()"
        )
    if not offload and (require_offload or local_workers is not None):
        raise click.UsageError("--local-workers and --require-offload need --offload")
    offloading = OffloadOptions(local_workers, require_offload) if offload else None
    spec = read_launch_options(context)
    place = own_place(context)
    with as_usage_error():
        options = ServiceOptions(**service, interfaces=spec.interfaces)
        # This is called for its error, in case the ranks can't be divided among the dispatchers.
        options.workers_per_dispatcher(place.size if place else spec.num_proc)
    if spec.sync:
        spec = _as_elastic_for_sync(spec, options.dispatchers)
    if spec.is_elastic:
        if spec.least < options.dispatchers:
            raise click.UsageError(
                "--min-np must be at least --dispatchers, so that each keeps a rank"
            )
        options = dataclasses.replace(options, least_workers=spec.least, most_workers=spec.most)

    # Under another launcher, this process is itself a rank. The exception is rank 0 when there is a
    # command: it goes on below, and runs both its rank and the command as child processes.
    if place and not spec.dry_run and not (command and place.rank == 0):
        from dsrun.agent.rank_main import run_rank

        return run_rank(config, options, verbose=spec.verbose)

    if command:
        check_program(command)
    shown = _options_to_log(options)
    on_ranks = rank_command(config, options, spec.verbose)
    return run_service(
        spec,
        ServiceSpec(
            config,
            on_ranks,
            options.timeout_s,
            shown,
            command,
            place,
            offloading,
            options.dispatchers,
        ),
    )


def _options_to_log(options: ServiceOptions) -> dict[str, object]:
    """The dispatchers, the timeout, and each other service option that is not at its default."""
    shown: dict[str, object] = {"dispatchers": options.dispatchers, "timeout": options.timeout_s}
    defaults = type(options)()
    for option in service_options():
        assert option.name
        if (value := getattr(options, option.name)) != getattr(defaults, option.name):
            shown[option.opts[0].lstrip("-")] = list(value) if isinstance(value, tuple) else value
    return shown


def _as_elastic_for_sync(spec: LaunchSpec, dispatchers: int) -> LaunchSpec:
    """Return the spec for --sync, made elastic if it is not. Raises if the options don't fit.

    Under --sync the service starts on one host, and the others are added as their copies become
    ready. Only an elastic service can add hosts, so a fixed one gets -np as both of its limits.
    """
    from dsrun.launch import host_list

    hosts = tuple(host_list.fill(spec.hosts, spec.num_proc))
    if not (hosts or spec.discovery_script):
        raise click.UsageError("--sync needs hosts to copy to; name them with -H")
    if dispatchers > 1 and len(hosts) != 1:
        raise click.UsageError("--sync with several hosts takes one dispatcher")
    if spec.is_elastic:
        return spec
    return dataclasses.replace(spec, hosts=hosts, min_np=spec.num_proc, max_np=spec.num_proc)


@click.command(
    cls=WithCommand,
    params=[config_argument(), *offload_options()],
    options_metavar="CONFIG [OPTIONS] -- COMMAND...",
)
@click.pass_context
def offload(
    context: click.Context,
    config: Path,
    command: tuple[str, ...],
    local_workers: int | None,
    require_offload: bool,
) -> int:
    """Run each torch DataLoader in COMMAND that has workers on a running service.

    Many jobs can use one service. dsrun exits with the command's status, and the service goes on.
    """
    from dsrun.config.offload_options import OffloadOptions
    from dsrun.launch.command import run_offloaded

    read_log_options(context)
    check_program(command)
    return run_offloaded(config, command, OffloadOptions(local_workers, require_offload))


@click.command(params=[config_argument()])
@click.pass_context
def join(context: click.Context, config: Path) -> int:
    """Add workers to a running service, one on each rank.

    They take their options from the service, and help with the epoch that is under way. Ctrl-C or
    SIGTERM makes them leave, once trainers have read what they hold.
    """
    from dsrun.agent.rank_main import run_joiner
    from dsrun.config.service_config import TfDataServiceConfig
    from dsrun.config.service_options import ServiceOptions
    from dsrun.launch.job import run_joiners

    spec = read_launch_options(context)
    with as_usage_error():
        options = ServiceOptions(interfaces=spec.interfaces)
    # Under another launcher, this process is itself one of the workers to add.
    if own_place(context) and not spec.dry_run:
        return run_joiner(config, spec.interfaces, verbose=spec.verbose)
    timeout_s = TfDataServiceConfig.read(config).timeout
    return run_joiners(spec, [*rank_command(config, options, spec.verbose), "--join"], timeout_s)


@click.command(params=service_options(), options_metavar="[SERVICE OPTIONS]")
@click.pass_context
def serve(context: click.Context, **service: Any) -> int:
    """Serve as the dispatcher or the worker that the environment names.

    Reads DSRUN_DISPATCHER and DSRUN_ROLE, the-algorithm-ml's variables, or TF_CONFIG. The parts can
    start in any order. Set DSRUN_KEY to the same secret for them all and for the trainers, or give
    --allow. With --min-np, the dispatcher waits for so many workers. That and --max-np bound the
    metric dsrun_wanted_workers.
    """
    from dsrun.agent.role_main import run_role
    from dsrun.config.service_options import ServiceOptions

    refuse_launch_options(context, but=["interfaces", "min_np", "max_np"])
    spec = read_launch_options(context, starts_ranks=False)
    with as_usage_error():
        options = ServiceOptions(
            **service,
            interfaces=spec.interfaces,
            least_workers=spec.min_np,
            most_workers=spec.max_np,
        )
    return run_role(options, verbose=spec.verbose)


@click.command(params=[config_argument()])
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of tables.")
@click.option(
    "--watch",
    "is_live",
    is_flag=True,
    help="Update each second until Ctrl-C. With --json, print one document on each line.",
)
@click.option(
    "--profile",
    "profile_s",
    type=click.FloatRange(0, _LONGEST_PROFILE_S, min_open=True),
    metavar="S",
    help="Watch the workers for S seconds, and show which steps take the time.",
)
@click.pass_context
def status(
    context: click.Context, config: Path, as_json: bool, is_live: bool, profile_s: float | None
) -> int:
    """Show a service's workers and trainers, and whether the trainers wait for data."""
    read_log_options(context)
    if profile_s is not None and (is_live or not profile_s > 0):
        raise click.UsageError(
            "--profile needs a number of seconds, and measures once: no --watch."
        )
    if is_live:
        from dsrun.cli.status import watch

        updates = watch.documents(lambda: _report(config, _WATCH_TIMEOUT_S))
        (watch.as_json if as_json else watch.as_text)(updates)
    else:
        _show_once(config, as_json, profile_s)
    return 0


@click.command(params=[config_argument()])
@click.pass_context
def stop(context: click.Context, config: Path) -> int:
    """Stop a service, which removes its config file."""
    from dsrun.config.service_config import TfDataServiceConfig

    read_log_options(context)
    TfDataServiceConfig.read(config).compute_client().shutdown()
    return 0


def _show_once(path: Path, as_json: bool, profile_s: float | None) -> None:
    """Print the status once, with a profile of `profile_s` seconds if that is given."""
    import msgspec

    from dsrun.cli.status import profile, view
    from dsrun.config.service_config import TfDataServiceConfig

    report, measured = _report(path), None
    if profile_s:
        measured = profile.measure(TfDataServiceConfig.read(path), report.workers, profile_s)
    if as_json:
        more = {"profile": msgspec.to_builtins(measured)} if measured else {}
        click.echo(json.dumps(msgspec.to_builtins(report) | more, indent=2))
        return
    console = view.new_console()
    console.print(view.render(report, console.width))
    if measured:
        console.print("", profile.render(measured, console.width), sep="\n")


def _report(path: Path, timeout_s: float | None = None) -> Report:
    """Ask the service for its status.

    Reads the file each time, since a service that is started again writes a new one.
    """
    from dsrun.config.service_config import TfDataServiceConfig
    from dsrun.net.calls import Connection
    from dsrun.net.messages.status import GetReport

    config = TfDataServiceConfig.read(path)
    with Connection(dataclasses.replace(config, timeout=timeout_s or config.timeout)) as connection:
        return connection.call(GetReport())


@click.command()
@click.pass_context
def doctor(context: click.Context) -> int:
    """Check the hosts as a launch does, and start nothing.

    Prints each host's versions, the speed of its link to here, and what is wrong with it.
    Exits with 1 if anything is.
    """
    from dsrun.launch.diagnosis import examine

    spec = read_launch_options(context)
    if spec.dry_run:
        raise click.UsageError("--dry-run does not apply to 'doctor'")
    host_reports = examine(spec)
    _print_hosts(host_reports)
    return 1 if any(report.problem for report in host_reports) else 0


def _print_hosts(host_reports: Sequence[HostReport]) -> None:
    """Print a table with one line for each host, however long its problem is."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table("HOST", *map(str.upper, _DOCTOR_COLUMNS), "RESULT", box=None, pad_edge=False)
    for report in host_reports:
        cells = [report.answer.get(column) or "-" for column in _DOCTOR_COLUMNS]
        table.add_row(*map(Text, [report.name, *cells, report.problem or "ok"]))
    console = Console()
    for line in console.render_lines(table, console.options.update_width(_ANY_WIDTH), pad=False):
        click.echo("".join(segment.text for segment in line).rstrip())
