"""`dsrun status` and `dsrun stop`: commands for a running service."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsrun.cli.launching import read_launch_options, refuse_launch_options
from dsrun.cli.options import config_argument
from dsrun.cli.table import format_table

if TYPE_CHECKING:
    from dsrun.protocol.compute_client import ComputeClient

_COLUMNS = ("address", "host", "pid", "state", "restarts")


@click.command(params=[config_argument()])
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead of a table.")
@click.pass_context
def status(context: click.Context, config: Path, as_json: bool) -> int:
    """Show a service's dispatchers and workers."""
    document = _client(context, config).status()
    click.echo(json.dumps(document, indent=2) if as_json else format_status(document))
    return 0


@click.command(params=[config_argument()])
@click.pass_context
def stop(context: click.Context, config: Path) -> int:
    """Stop a service, which removes its config file."""
    _client(context, config).shutdown()
    return 0


def format_status(document: Mapping[str, Any]) -> str:
    servers = [(f"dispatcher {item['index']}", item) for item in document["dispatchers"]]
    servers += [(f"worker {item['rank']}", item) for item in document["workers"]]
    rows = [["SERVER", *map(str.upper, _COLUMNS)]]
    rows += [[name, *(str(item[column]) for column in _COLUMNS)] for name, item in servers]
    return f"state: {document['state']}\n{format_table(rows)}"


def _client(context: click.Context, config: Path) -> ComputeClient:
    from dsrun.protocol.config import TfDataServiceConfig

    refuse_launch_options(context)
    read_launch_options(context, starts_ranks=False)
    return TfDataServiceConfig.read(config).compute_client()
