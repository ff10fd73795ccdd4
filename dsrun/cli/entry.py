"""Runs a click command so that every failure is one message and the documented exit status.

The status is 1 for a failure, 2 for a usage error, and 128 plus the number of a signal. dsrun takes
the flags of horovodrun, Horovod's launcher, where they apply to a data service.
"""

from __future__ import annotations

import contextlib
import logging
import signal
import sys
from collections.abc import Iterator
from typing import NoReturn

import click

from dsrun import logs
from dsrun.errors import ConfigError, DsrunError
from dsrun.process.signals import act_as_an_ordinary_process

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
# horovodrun's flags that mean nothing to a data service.
_TRAINING = """
    --fusion-threshold-mb --cycle-time-ms --cache-capacity
    --hierarchical-allreduce --no-hierarchical-allreduce
    --hierarchical-allgather --no-hierarchical-allgather --torus-allreduce --no-torus-allreduce
    --autotune --no-autotune --autotune-log-file --autotune-warmup-samples
    --autotune-steps-per-sample --autotune-bayes-opt-max-samples --autotune-gaussian-process-noise
    --elastic-timeout --reset-limit
    --timeline-filename --timeline-mark-cycles --no-timeline-mark-cycles
    --stall-check --no-stall-check
    --stall-check-warning-time-seconds --stall-check-shutdown-time-seconds
    --mpi-threads-disable --no-mpi-threads-disable --tcp --num-nccl-streams --thread-affinity
    --gloo --gloo-timeout-seconds --jsrun --disable-cache --config-file
    --log-with-timestamp --log-without-timestamp --log-hide-timestamp --no-log-hide-timestamp
"""
TRAINING_FLAGS = frozenset(_TRAINING.split())


def run_and_exit(command: click.Command, name: str) -> NoReturn:
    """Run a command under the program name `name`, and exit with its status."""
    # As process 1 of a container, this process would otherwise ignore the signals that stop it.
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
    # Write out the queued log. After a signal, don't wait for a reader that has stalled.
    logs.drain(patiently=(status or 0) < 128)
    sys.exit(status)


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Turn a ConfigError into a usage error. For building options from flags."""
    try:
        yield
    except ConfigError as error:
        raise click.UsageError(str(error)) from error


def _explain(error: click.UsageError, root: click.Command) -> str:
    """A usage error in one line, which says where a misplaced option belongs.

    Launch options belong to `root` and go before the subcommand, as in `dsrun -np 2 compute
    CONFIG`.
    """
    if isinstance(error, click.NoSuchOption):
        flag = error.option_name
        if flag in TRAINING_FLAGS:
            return (
                f"{flag} is a horovodrun flag that tunes training, which dsrun does not do; "
                "leave it out"
            )
        # For an unknown word with one dash, such as -np, click names only the first letter: -n.
        meant = [name for name in _flags(root) if flag in (name, name[:2])]
        if meant and error.ctx and error.ctx.parent:
            return f"{meant[0]} is a launch option: put it before '{error.ctx.info_name}'"
        for name, command in getattr(root, "commands", {}).items():
            if flag in _flags(command):
                return f"{flag} belongs after '{name} CONFIG'"
    return " ".join(error.format_message().split())


def _flags(command: click.Command) -> list[str]:
    return [flag for parameter in command.params for flag in parameter.opts]
