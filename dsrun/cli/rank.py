"""`python -m dsrun.compute_worker`: runs this process as one rank of a service.

A *rank* is one of the job's numbered processes. Users may run this under their own mpirun. The
hidden options are for dsrun's launcher: `--for-launcher` makes the log JSON, `--join` adds a worker
to a service that another launcher runs, and `--added-as` gives the number of a rank that the
launcher adds to its own running service.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from dsrun.cli.entry import SETTINGS, as_usage_error, run_and_exit
from dsrun.cli.options import config_argument, service_options

if TYPE_CHECKING:
    from dsrun.config.service_options import ServiceOptions


@click.command(params=[config_argument(), *service_options()], context_settings=SETTINGS)
@click.option("--for-launcher", is_flag=True, hidden=True)
@click.option("--join", is_flag=True, hidden=True)
@click.option("--added-as", type=int, hidden=True)
@click.option("--min-np", "least_workers", type=int, hidden=True)
@click.option("--max-np", "most_workers", type=int, hidden=True)
@click.option("--network-interface", "interfaces", multiple=True, hidden=True)
@click.option("--verbose", is_flag=True, help="Show debug messages and TensorFlow's own output.")
def compute_worker(
    config: Path,
    for_launcher: bool,
    join: bool,
    added_as: int | None,
    verbose: bool,
    **service: Any,
) -> int:
    """Serve as one rank of a service, in a job that mpirun or another launcher started."""
    from dsrun import logs
    from dsrun.agent import rank_main
    from dsrun.config.service_options import ServiceOptions

    with as_usage_error():
        options = ServiceOptions(**service)
    # The launcher gets all records as JSON, and itself chooses which to show and how.
    level = "DEBUG" if verbose or for_launcher else "INFO"
    logs.configure(level, "json" if for_launcher else "text")
    if join:
        return rank_main.run_joiner(config, options.interfaces, verbose=verbose)
    return rank_main.run_rank(config, options, verbose=verbose, added_as=added_as)


def rank_command(config: Path, options: ServiceOptions, verbose: bool) -> list[str]:
    """The argument list that runs `compute_worker` with these options, on every rank of a
    service.
    """
    argv = [sys.executable, "-m", "dsrun.compute_worker", str(config), "--for-launcher"]
    for option in compute_worker.params:
        # An option that is no field of `options`, such as --join, gives None and is left out.
        flag, value = option.opts[0], getattr(options, option.name or "", None)
        if value is True:
            argv.append(flag)
        elif isinstance(value, tuple):
            argv += [f"{flag}={one}" for one in value]
        elif value is not None and value is not False:
            argv.append(f"{flag}={value}")
    return [*argv, "--verbose"] if verbose else argv


def main() -> NoReturn:
    from dsrun.launch.mpi.shim import exit_without_mpi

    # A rank outlives its mpiexec, so MPICH's exit handler must not try to reach that.
    with exit_without_mpi():
        run_and_exit(compute_worker, "python -m dsrun.compute_worker")
