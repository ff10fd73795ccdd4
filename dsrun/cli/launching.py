"""Reads and checks the launch options and the user's command.

In `dsrun -np 4 compute CONFIG -- python train.py`, the *launch options* are those before the
subcommand's name, and the *command* is what follows `--`. Launch options say where and how to start
*ranks*, the job's numbered processes. A host has a *slot* for each rank that it may run. An
*elastic* service changes its number of ranks while it runs.
"""

from __future__ import annotations

import difflib
import os
import shutil
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from dsrun.cli.entry import as_usage_error

if TYPE_CHECKING:
    from dsrun.config.placement import Placement
    from dsrun.launch.host_list import Host
    from dsrun.launch.spec import LaunchSpec

_LOG_OPTIONS = ("log_level", "log_format", "timestamps", "verbose")
_ELASTIC_OPTIONS = ("min_np", "max_np", "discovery_script", "cooldown_range")


class WithCommand(click.Command):
    """A subcommand that runs a command of the user's.

    Takes what follows `--` as the command, and so can refuse stray words before it.
    """

    allow_extra_args = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        command = tuple(args[end + 1 :])
        if end < len(args) and not command:
            raise click.UsageError("a command must follow '--'")
        if stray := super().parse_args(ctx, args[:end]):
            raise click.UsageError(f"unexpected {stray[0]!r}; a command goes after '--'")
        ctx.params["command"] = command
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        """Use `options_metavar` as the whole usage line, since it names the arguments too."""
        return [self.options_metavar or ""]


def read_launch_options(context: click.Context, *, starts_ranks: bool = True) -> LaunchSpec:
    """Check the launch options, set logging up, and return the options as a spec.

    Hosts are looked up only for a subcommand that `starts_ranks`.
    """
    from dsrun import logs
    from dsrun.launch.spec import LaunchSpec

    given = {name: value for name, value in context.find_root().params.items() if value is not None}
    given.pop("check_build")
    # The root's own name stands for `dsrun --check-build`, which runs `doctor`.
    elastic_commands = "compute", "doctor", context.find_root().info_name
    if starts_ranks and context.info_name not in elastic_commands:
        _refuse(context, _ELASTIC_OPTIONS)
    if context.info_name not in ("compute", "doctor"):
        _refuse(context, ("sync", "sync_paths"))
    listed, hostfile = given.pop("host_list", None), given.pop("hostfile", None)
    groups = given.pop("het_groups", ())
    host_sources = [listed is not None, hostfile, groups, given.get("discovery_script")]
    if len([source for source in host_sources if source]) > 1:
        raise click.UsageError(
            "give only one of -H, --hostfile, --host-discovery-script and --het-group"
        )
    with as_usage_error():
        ranks = least = given.get("min_np", 1)
        if starts_ranks and "discovery_script" not in given:
            given["hosts"] = _hosts(
                listed,
                hostfile,
                groups,
                given.get("num_proc", given.get("min_np")),
                given.get("slots_per_host", 1),
            )
            ranks = sum(host.slots for host in given["hosts"]) or 1
        # Without -np there is a rank for each slot, within --min-np and --max-np.
        given.setdefault("num_proc", max(least, min(ranks, given.get("max_np", ranks)), 1))
        spec = LaunchSpec(**given)
    level = "DEBUG" if spec.verbose else spec.log_level
    logs.configure(level, spec.log_format, timestamps=spec.timestamps)
    return spec


def read_log_options(context: click.Context) -> None:
    """Set logging up for a subcommand that starts no ranks, and refuse all other launch options."""
    refuse_launch_options(context)
    read_launch_options(context, starts_ranks=False)


def _hosts(
    listed: str | None, hostfile: Path | None, groups: Sequence[int], ranks: int | None, slots: int
) -> tuple[Host, ...]:
    """The hosts that -H names, or else the hostfile's, or else the Slurm allocation's, if any.

    `groups` are those of --het-group, and `ranks` is the number asked for, if any. `slots` is for
    hosts that are named without a number.
    """
    from dsrun.config.placement import from_environment
    from dsrun.launch import host_list
    from dsrun.launch.hosts import allocation

    if listed is not None:
        return host_list.parse_list(listed, slots)
    if hostfile:
        return host_list.read_file(hostfile, slots)
    # A process that is itself a task of srun or another launcher keeps its ranks on its own node,
    # unless --het-group asks for others.
    return allocation.hosts(os.environ, ranks, groups) if groups or not from_environment() else ()


def own_place(context: click.Context) -> Placement | None:
    """This process's rank in another launcher's job, unless it is asked to start its own ranks.

    Returns None also if no launcher has started it. Raises a usage error for options that only
    apply when dsrun starts the ranks.
    """
    from dsrun.config.placement import from_environment

    given = context.find_root().params
    starting = "num_proc", "host_list", "hostfile", "het_groups", *_ELASTIC_OPTIONS
    if any(given[name] not in (None, ()) for name in starting):
        return None
    place = from_environment()
    idle = ("mpi_args", "binding_args", "variables", "output_folder")
    if place and any(given[name] for name in (*idle, "ssh_port", "ssh_identity_file")):
        raise click.UsageError(
            f"{place.launcher} started this rank, so --mpi-args, --binding-args, -x, -p, -i and "
            "--output-filename have no effect; use its own options, or give -np"
        )
    return place


def refuse_launch_options(context: click.Context, but: Sequence[str] = ()) -> None:
    """Refuse every launch option but those for logging and those in `but`.

    This is for commands that start no ranks. Above all, `--dry-run stop` must not stop anything.
    """
    _refuse(context, context.find_root().params.keys() - {*_LOG_OPTIONS, *but})


def _refuse(context: click.Context, names: Collection[str]) -> None:
    """Raise a usage error if the command line has one of the launch options with these `names`."""
    root = context.find_root()
    for option in root.command.params:
        given = root.get_parameter_source(option.name or "") == ParameterSource.COMMANDLINE
        if given and option.name in names:
            raise click.UsageError(f"{option.opts[0]} does not apply to '{context.info_name}'")


def check_program(
    command: Sequence[str], path: str | None = None, own_commands: Iterable[str] = ()
) -> None:
    """Raise a usage error at once if the command can't run, rather than after seconds of start-up.

    `path` replaces PATH. `own_commands` are dsrun's subcommands, which are suggested for a typo.
    """
    if not command:
        raise click.UsageError("a command is missing; give it after '--'")
    program = command[0]
    if shutil.which(program, path=path):
        return
    if os.path.isfile(program):
        if program.endswith(".py"):
            fix = f"write 'python {program}'"
        else:
            fix = "chmod +x it" if os.sep in program else f"write './{program}'"
        raise click.UsageError(f"{program!r} can't be run as a program; {fix}")
    similar = difflib.get_close_matches(program, list(own_commands), n=1)
    fix = f"did you mean '{similar[0]}'?" if similar else "check its spelling and PATH"
    raise click.UsageError(f"command not found: {program!r}; {fix}")
