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

_WATCH_TIMEOUT_S = 5  # A screen that stands still for longer would pass for a live one.


@click.command(params=[config_argument()])
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of tables.")
@click.option(
    "--watch",
    "is_live",
    is_flag=True,
    help="Update each second until Ctrl-C. With --json, print one document on each line.",
)
@click.pass_context
def status(context: click.Context, config: Path, as_json: bool, is_live: bool) -> int:
    """Show a service's workers and trainers, and whether the trainers wait for data."""
    _check_options(context)
    if is_live:
        from dsrun.cli.status import watch

        updates = watch.documents(lambda: _report(config, _WATCH_TIMEOUT_S))
        (watch.as_json if as_json else watch.as_text)(updates)
    elif as_json:
        import msgspec

        click.echo(json.dumps(msgspec.to_builtins(_report(config)), indent=2))
    else:
        from dsrun.cli.status import view

        console = view.new_console()
        console.print(view.render(_report(config), console.width))
    return 0


@click.command(params=[config_argument()])
@click.pass_context
def stop(context: click.Context, config: Path) -> int:
    """Stop a service, which removes its config file."""
    from dsrun.config.service_config import TfDataServiceConfig

    _check_options(context)
    TfDataServiceConfig.read(config).compute_client().shutdown()
    return 0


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
