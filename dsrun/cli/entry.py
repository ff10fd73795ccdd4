"""Runs a click command so that every failure is one message and the documented exit status."""

from __future__ import annotations

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import click

from dsrun import logs
from dsrun.cli import horovod_flags
from dsrun.errors import ConfigError, DsrunError
from dsrun.process.signals import act_as_an_ordinary_process

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def run_and_exit(command: click.Command, name: str) -> NoReturn:
    act_as_an_ordinary_process()
    try:
        status = command.main(prog_name=name, standalone_mode=False)
    except click.UsageError as error:
        click.echo(f"dsrun: error: {_explain(error, command)}", err=True)
        status = 2
    except DsrunError as error:
        # Once logging is set up, the error takes the chosen format like every other line.
        if logging.getLogger("dsrun").handlers:
            logging.getLogger("dsrun").error("%s", error, extra=logs.event("failed"))
        else:
            click.echo(f"dsrun: error: {error}", err=True)
        status = 1
    except click.Abort:
        status = 128 + signal.SIGINT
    logs.drain(patiently=(status or 0) < 128)  # After a signal, nobody is kept waiting.
    sys.exit(status)


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Around building options from flags: a value that they refuse is wrong usage."""
    try:
        yield
    except ConfigError as error:
        raise click.UsageError(str(error)) from error


def _explain(error: click.UsageError, root: click.Command) -> str:
    if isinstance(error, click.NoSuchOption):
        flag = error.option_name
        if flag in horovod_flags.TRAINING_FLAGS:
            return horovod_flags.refusal(flag)
        # click names only the first letter of an unknown word with one dash.
        meant = [name for name in _flags(root) if flag in (name, name[:2])]
        if meant and error.ctx and error.ctx.parent:
            return f"{meant[0]} is a launch option: put it before '{error.ctx.info_name}'"
        for name, command in getattr(root, "commands", {}).items():
            if flag in _flags(command):
                return f"{flag} belongs after '{name} CONFIG'"
    return " ".join(error.format_message().split())


def _flags(command: click.Command) -> list[str]:
    return [flag for parameter in command.params for flag in parameter.opts]
