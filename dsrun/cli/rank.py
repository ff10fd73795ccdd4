"""`python -m dsrun.compute_worker`: this process as one rank of a service."""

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
    # The launcher reads JSON records, and itself chooses which to show and how.
    level = "DEBUG" if verbose or for_launcher else "INFO"
    logs.configure(level, "json" if for_launcher else "text")
    if join:
        return rank_main.run_joiner(config, options.interfaces, verbose=verbose)
    return rank_main.run_rank(config, options, verbose=verbose, added_as=added_as)


def rank_command(config: Path, options: ServiceOptions, verbose: bool) -> list[str]:
    """What the launcher runs on every rank of a service."""
    argv = [sys.executable, "-m", "dsrun.compute_worker", str(config), "--for-launcher"]
    argv += ["--dispatchers", str(options.dispatchers), "--timeout", str(options.timeout_s)]
    argv += [f"--affinity={options.affinity}"] * (options.affinity != "none")
    argv += ["--dispatcher-side=training"] * (options.dispatcher_side == "training")
    argv += [f"--cache-size={options.cache_bytes}"]
    argv += [f"--max-restarts={options.max_restarts}"]
    argv += [f"--max-runners={options.max_runners}"] * (options.max_runners is not None)
    argv += [f"--work-dir={options.work_dir}"] * (options.work_dir is not None)
    argv += [f"--idle-timeout={options.idle_timeout_s}"] * (options.idle_timeout_s is not None)
    argv += [f"--metrics-port={options.metrics_port}"] * (options.metrics_port is not None)
    argv += [f"--min-np={options.least_workers}"] * (options.least_workers is not None)
    argv += [f"--max-np={options.most_workers}"] * (options.most_workers is not None)
    argv += [f"--port={options.port}"] * (options.port is not None)
    argv += [f"--allow={network}" for network in options.allow]
    argv += [f"--metrics-allow={network}" for network in options.metrics_allow]
    argv += ["--encrypt"] * options.encrypt + ["--no-encrypt"] * options.no_encrypt
    argv += [f"--import={module}" for module in options.imports]
    argv += [f"--network-interface={name}" for name in options.interfaces]
    return argv + ["--verbose"] * verbose


def main() -> NoReturn:
    from dsrun.launch.mpi.shim import exit_without_mpi

    with exit_without_mpi():
        run_and_exit(compute_worker, "python -m dsrun.compute_worker")
