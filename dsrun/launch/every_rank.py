"""`dsrun -np N COMMAND`: any command, on every rank."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Sequence

from dsrun.launch.job import Launch
from dsrun.launch.layout import announce, lay_out
from dsrun.launch.output import Output
from dsrun.launch.rank_group import RankGroup
from dsrun.launch.spec import LaunchSpec
from dsrun.logs import LOGGER
from dsrun.process.signals import STOP_SIGNALS, SignalPipe


def run_on_every_rank(spec: LaunchSpec, command: Sequence[str]) -> int:
    """Return 0, or the status of the first rank that fails, which ends the others."""
    layout = lay_out(spec, command)
    announce(spec, layout)
    if spec.dry_run:
        return 0
    output = Output(spec)
    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        ranks = RankGroup(layout, output)
        job = Launch(ranks, signals)
        try:
            job.wait_for_start(spec.start_timeout_s)
            job.wait(lambda: job.is_over() or output.reader_left)
            failure, stop_signal = ranks.failure, job.first_signal
        finally:
            job.end_ranks()
    if stop_signal:
        return 128 + stop_signal
    if failure:
        LOGGER.error("%s", failure.message)
        return failure.status
    # As in `dsrun ... | head`.
    return 128 + signal.SIGPIPE if output.reader_left else 0
