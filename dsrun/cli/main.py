"""The dsrun command. Commands import what they need when they run, so that --help is quick."""

from __future__ import annotations

from typing import NoReturn

import click

from dsrun import __version__
from dsrun.cli.advise import advise
from dsrun.cli.commands import compute, doctor, join, offload, serve, status, stop
from dsrun.cli.entry import SETTINGS, run_and_exit
from dsrun.cli.launching import check_program, read_launch_options
from dsrun.cli.options import launch_options


class _AnyCommand(click.Group):
    """A group that takes any word which is not one of its subcommands for a command to run on every
    rank.
    """

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in self.commands:
            return super().resolve_command(ctx, args)
        # The "--" keeps click from reading the command's own options.
        return args[0], _every_rank, ["--", *args]


# Runs `dsrun -np N COMMAND...` for a COMMAND that is no subcommand.
@click.command()
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def _every_rank(context: click.Context, command: tuple[str, ...]) -> int:
    from dsrun.launch.job import run_on_every_rank

    spec = read_launch_options(context)
    check_program(command, spec.variables.get("PATH"), own_commands=dsrun.commands)
    return run_on_every_rank(spec, command)


@click.group(
    cls=_AnyCommand,
    commands=[advise, compute, offload, status, stop, join, serve, doctor],
    params=launch_options(),
    context_settings=SETTINGS,
    options_metavar="[LAUNCH OPTIONS]",
    subcommand_metavar="COMMAND...",
    invoke_without_command=True,
)
@click.option("-cb", "--check-build", is_flag=True, help="The same as the doctor command.")
@click.version_option(__version__, "-v", "--version", message="%(version)s")
@click.pass_context
def dsrun(context: click.Context, /, check_build: bool, **_: object) -> None:
    """Start a TensorFlow tf.data service over MPI ranks.

    \b
        dsrun advise -- python train.py
        dsrun -np 4 compute /tmp/compute.json
        dsrun -np 4 compute /tmp/compute.json -- python train.py
        dsrun -H a:4,b:4 compute /shared/compute.json

    Any other COMMAND runs on every rank, as under mpirun. The first rank that fails ends the rest.
    """
    if check_build:
        if context.invoked_subcommand:
            raise click.UsageError("--check-build takes no command")
        context.exit(context.invoke(doctor))
    if context.invoked_subcommand is None:
        raise click.UsageError("no command given; try 'dsrun -np 2 compute CONFIG', or --help")


def main() -> NoReturn:
    run_and_exit(dsrun, "dsrun")
