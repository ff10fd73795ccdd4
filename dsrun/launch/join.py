"""`dsrun join`: runs more workers for a service that is already up."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from dsrun.launch.job import GRACE_S, Job
from dsrun.launch.layout import announce, lay_out
from dsrun.launch.output import Output, Record
from dsrun.launch.ranks import Ranks
from dsrun.launch.signals import STOP_SIGNALS, SignalPipe
from dsrun.launch.spec import LaunchSpec
from dsrun.logs import LOGGER


def run_joiners(spec: LaunchSpec, rank_command: Sequence[str], timeout_s: float) -> int:
    """`timeout_s` is the service's: a worker that leaves waits that long for its readers."""
    layout = lay_out(spec, rank_command, workers=True)
    announce(spec, layout)
    if spec.dry_run:
        return 0
    errors: list[Record] = []

    def take(record: Record) -> bool:
        if record["level"] in ("ERROR", "CRITICAL"):
            errors.append(record)
        return True

    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        ranks = Ranks(layout, Output(spec, take), share_stdin=False)
        job = Job(ranks, signals)
        try:
            job.wait_for_start(spec.start_timeout_s)
            job.wait(job.is_over)
            failure, stop_signal = ranks.failure, job.first_signal
            if stop_signal:
                LOGGER.info("workers leave once trainers have their data; signal again to end now")
            # One worker that was asked to leave is no reason for the others to.
            while failure and failure.returncode - 128 in STOP_SIGNALS and not stop_signal:
                ranks.failure = None
                job.wait(job.is_over)
                failure, stop_signal = ranks.failure, job.first_signal
            if failure and not stop_signal and (failure.returncode < 0 or not errors):
                LOGGER.error("%s", failure.message)
        finally:
            job.end_ranks(timeout_s + GRACE_S)
    return 128 + stop_signal if stop_signal else int(failure is not None)
