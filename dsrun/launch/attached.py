"""`dsrun offload`: runs a command on a service that something else has started."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dsrun.config.offload_options import SUMMARIES_VARIABLE, OffloadOptions
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.launch import summaries
from dsrun.launch.command import Command, added_variables
from dsrun.launch.job import Launch
from dsrun.process.signals import STOP_SIGNALS, SignalPipe


@contextlib.contextmanager
def running(argv: Sequence[str], variables: Mapping[str, str]) -> Iterator[tuple[Launch, Command]]:
    """A command without ranks. If another launcher started this process, it takes its place."""
    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        job = Launch(None, signals)
        with contextlib.closing(Command(argv, {**os.environ, **variables}, job)) as command:
            yield job, command


def run_offloaded(config: Path, argv: Sequence[str], options: OffloadOptions) -> int:
    """Returns the command's exit status. The service goes on."""
    TfDataServiceConfig.read(config)
    is_writable = os.access(config.parent, os.W_OK)
    folder = summaries.folder_beside(config if is_writable else Path(tempfile.gettempdir(), "any"))
    variables = added_variables(config, options) | {SUMMARIES_VARIABLE: str(folder)}
    try:
        with running(argv, variables) as (_, command):
            status = command.await_end()
    finally:
        has_loaders = summaries.tell(folder, options)
    return status or int(options.is_required and not has_loaders)
