"""`dsrun status` and `dsrun stop`: commands for a running service."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dsrun.cli.launching import read_launch_options, refuse_launch_options
from dsrun.cli.options import config_argument

if TYPE_CHECKING:
    from dsrun.net.messages.status import Report

_LONGEST_PROFILE_S = 30  # A runner holds its whole trace in memory.
_WATCH_TIMEOUT_S = 5  # A screen that stands still for longer would pass for a live one.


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
    _check_options(context)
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

    _check_options(context)
    TfDataServiceConfig.read(config).compute_client().shutdown()
    return 0


def _show_once(path: Path, as_json: bool, profile_s: float | None) -> None:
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
    """Reads the file each time, since a service that is started again writes a new one."""
    from dsrun.config.service_config import TfDataServiceConfig
    from dsrun.net.calls import Connection
    from dsrun.net.messages.status import GetReport

    config = TfDataServiceConfig.read(path)
    with Connection(dataclasses.replace(config, timeout=timeout_s or config.timeout)) as connection:
        return connection.call(GetReport())


def _check_options(context: click.Context) -> None:
    refuse_launch_options(context)
    read_launch_options(context, starts_ranks=False)
