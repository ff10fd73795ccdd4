"""`dsrun join`: add workers to a running service."""

from __future__ import annotations

from pathlib import Path

import click

from dsrun.cli.entry import as_usage_error
from dsrun.cli.launching import own_place, read_launch_options
from dsrun.cli.options import config_argument
from dsrun.cli.rank import rank_command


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
    from dsrun.launch.joiners import run_joiners

    spec = read_launch_options(context)
    with as_usage_error():
        options = ServiceOptions(interfaces=spec.interfaces)
    if own_place(context) and not spec.dry_run:
        return run_joiner(config, spec.interfaces, verbose=spec.verbose)
    timeout_s = TfDataServiceConfig.read(config).timeout
    return run_joiners(spec, [*rank_command(config, options, spec.verbose), "--join"], timeout_s)
