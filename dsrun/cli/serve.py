"""`dsrun serve`: the role that the environment names."""

from __future__ import annotations

from typing import Any

import click

from dsrun.cli.entry import as_usage_error
from dsrun.cli.launching import read_launch_options, refuse_launch_options
from dsrun.cli.options import service_options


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
