"""`dsrun join`: runs more workers for a service that is already up."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from dsrun import logs
from dsrun.launch.job import GRACE_S, Launch
from dsrun.launch.layout import announce, lay_out_workers
from dsrun.launch.output import Output, Record
from dsrun.launch.service_ranks import LossRecords, ServiceRanks
from dsrun.launch.spec import LaunchSpec
from dsrun.logs import LOGGER
from dsrun.process.signals import STOP_SIGNALS, SignalPipe


def run_joiners(spec: LaunchSpec, rank_command: Sequence[str], timeout_s: float) -> int:
    """`timeout_s` is the service's: a worker that leaves waits that long for its readers."""
    layout = lay_out_workers(spec, rank_command, timeout_s)
    announce(spec, layout)
    if spec.dry_run:
        return 0
    logs.stop_blocking()
    events: set[str | None] = set()

    def take(rank: int, record: Record) -> bool:
        events.add(record.get("event"))
        return True

    with contextlib.closing(SignalPipe(*STOP_SIGNALS)) as signals:
        ranks = ServiceRanks(layout, Output(spec, take), leader=None, reports=LossRecords())
        job = Launch(ranks, signals)
        try:
            job.wait_for_start(spec.start_timeout_s)
            job.wait(lambda: job.is_over() or "joined" in events)
            if "joined" in events and ranks.all_started:
                ranks.mark_ready()
                job.wait(job.is_over)
            failure, stop_signal = ranks.failure, job.first_signal
            if stop_signal:
                LOGGER.info("workers leave once trainers have their data; signal again to end now")
            elif failure and (failure.returncode < 0 or "failed" not in events):
                LOGGER.error("%s", failure.message)
        finally:
            job.end_ranks(timeout_s + GRACE_S)
    return 128 + stop_signal if stop_signal else int(failure is not None)
