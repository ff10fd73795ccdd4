"""`dsrun offload`: run a command's torch loaders on a running service."""

from __future__ import annotations

from pathlib import Path

import click

from dsrun.cli.launching import (
    WithCommand,
    check_program,
    read_launch_options,
    refuse_launch_options,
)
from dsrun.cli.options import config_argument, offload_options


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
    from dsrun.launch.attached import run_offloaded

    refuse_launch_options(context)
    read_launch_options(context, starts_ranks=False)
    check_program(command)
    return run_offloaded(config, command, OffloadOptions(local_workers, require_offload))
