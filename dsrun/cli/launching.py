"""What the commands that start processes share."""

from __future__ import annotations

import difflib
import os
import shutil
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from dsrun.cli.entry import as_usage_error

if TYPE_CHECKING:
    from dsrun.launch.spec import LaunchSpec


def read_launch_options(context: click.Context) -> LaunchSpec:
    """The spec that the options before the command's name give. Also sets logging up."""
    from dsrun import logs
    from dsrun.launch.spec import LaunchSpec

    given = {name: value for name, value in context.find_root().params.items() if value is not None}
    with as_usage_error():
        spec = LaunchSpec(**given)
    level = "DEBUG" if spec.verbose else spec.log_level
    logs.configure(level, spec.log_format, timestamps=spec.timestamps)
    return spec


def check_program(
    command: Sequence[str], path: str | None = None, own_commands: Iterable[str] = ()
) -> None:
    """Refuse a command that can't run now, rather than after seconds of start-up."""
    program = command[0]
    if shutil.which(program, path=path):
        return
    if os.path.isfile(program):
        how = "python " if program.endswith(".py") else "./"
        fix = f"write '{how}{program}'" if os.sep not in program or how != "./" else "chmod +x it"
        raise click.UsageError(f"{program!r} can't be run as a program; {fix}")
    similar = difflib.get_close_matches(program, list(own_commands), n=1)
    fix = f"did you mean '{similar[0]}'?" if similar else "check its spelling and PATH"
    raise click.UsageError(f"command not found: {program!r}; {fix}")
