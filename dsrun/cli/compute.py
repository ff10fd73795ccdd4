"""`dsrun compute`: start a service, or be one rank of one."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dsrun.cli.entry import as_usage_error
from dsrun.cli.launching import WithCommand, check_program, own_place, read_launch_options
from dsrun.cli.options import config_argument, offload_options, service_options
from dsrun.cli.rank import rank_command

if TYPE_CHECKING:
    from dsrun.launch.spec import LaunchSpec

_OFFLOAD = click.Option(
    ["--offload"],
    is_flag=True,
    help="Run each torch DataLoader in COMMAND that has workers on the service.",
)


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
    wishes = OffloadOptions(local_workers, require_offload) if offload else None
    spec = read_launch_options(context)
    place = own_place(context)
    with as_usage_error():
        options = ServiceOptions(**service, interfaces=spec.interfaces)
        options.workers_per_dispatcher(place.size if place else spec.num_proc)
    if spec.sync:
        spec = _joined_one_by_one(spec, options.dispatchers)
    if spec.is_elastic:
        if spec.least < options.dispatchers:
            raise click.UsageError(
                "--min-np must be at least --dispatchers, so that each keeps a rank"
            )
        options = dataclasses.replace(options, least_workers=spec.least, most_workers=spec.most)

    # Only rank 0 has a command to look after.
    if place and not spec.dry_run and not (command and place.rank == 0):
        from dsrun.agent.rank_main import run_rank

        return run_rank(config, options, verbose=spec.verbose)

    if command:
        check_program(command)
    shown: dict[str, object] = {"dispatchers": options.dispatchers, "timeout": options.timeout_s}
    chosen = {"port": options.port, "allow": list(options.allow), "import": list(options.imports)}
    chosen |= {"encrypt": options.encrypt, "no-encrypt": options.no_encrypt}
    chosen |= {"metrics-allow": list(options.metrics_allow)}
    shown |= {name: value for name, value in chosen.items() if value}
    usual = ServiceOptions()
    for name, field in [
        ("affinity", "affinity"),
        ("dispatcher-side", "dispatcher_side"),
        ("cache-size", "cache_bytes"),
        ("work-dir", "work_dir"),
        ("max-restarts", "max_restarts"),
        ("max-runners", "max_runners"),
        ("idle-timeout", "idle_timeout_s"),
        ("metrics-port", "metrics_port"),
    ]:
        if getattr(options, field) != getattr(usual, field):
            shown[name] = getattr(options, field)
    on_ranks = rank_command(config, options, spec.verbose)
    return run_service(
        spec,
        ServiceSpec(
            config, on_ranks, options.timeout_s, shown, command, place, wishes, options.dispatchers
        ),
    )


def _joined_one_by_one(spec: LaunchSpec, dispatchers: int) -> LaunchSpec:
    """Under --sync, hosts are added as those of an elastic service are."""
    from dsrun.launch import host_list

    hosts = tuple(host_list.fill(spec.hosts, spec.num_proc))
    if not (hosts or spec.discovery_script):
        raise click.UsageError("--sync needs hosts to copy to; name them with -H")
    if dispatchers > 1 and len(hosts) != 1:
        raise click.UsageError("--sync with several hosts takes one dispatcher")
    if spec.is_elastic:
        return spec
    return dataclasses.replace(spec, hosts=hosts, min_np=spec.num_proc, max_np=spec.num_proc)
