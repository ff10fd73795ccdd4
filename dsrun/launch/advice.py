"""`dsrun advise`: watches a command's loaders, and works out whether dsrun would speed it up.

A *loader* is a torch DataLoader or a tf.data pipeline. Its `key` is the same in each *rank*, which
is one of the program's training processes. A training loop is *fed* if it does not wait for data,
and a *step* is its time between two batches.

`watch` runs the command, whose processes leave reports in a folder. They go through three stages.
In the *watch*, they time each loop as it is, and measure what its loader's work costs. In the
*trial*, they hold a loop until batches have piled up, and time it while it is fed. In the
*examination*, they find out whether the loader can be *offloaded* to a service. `advise` turns the
reports into a verdict for each loader.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from dsrun.config.offload_options import WATCH_FOLDER_VARIABLE, WATCH_SECONDS_VARIABLE
from dsrun.errors import DsrunError
from dsrun.launch.command import at_startup, running
from dsrun.net.messages import Message, advice
from dsrun.net.messages.advice import Examined, LoadCost, LoopTimes, Trainer
from dsrun.net.messages.status import ProfileEntry

_M = TypeVar("_M", bound=Message)

_POLL_S = 0.5
# The trial and the examinations may take as long as the watch, and this much more.
_PATIENCE_S = 90.0
# The verdicts: nothing can be gained; more parallel loading on this host would do; other hosts are
# needed; other hosts are needed, but the loader can't run there.
FED, RAISE, OFFLOAD, CANNOT = "fed", "raise_num_workers", "offload", "cannot_offload"
_LEAST_GAIN = 1.05  # A loop that could gain a smaller factor counts as fed.
_HEADROOM = 1.15  # The factor by which needs are rounded up.
# Even the busiest host is taken to have so much of a core for work that mostly waits.
_ALWAYS_SPARE_CORES = 0.15


class InterruptedWatchError(Exception):
    """A signal has come before any step. Its argument is the signal's number."""


@dataclasses.dataclass
class Findings:
    """All reports of the command's processes."""

    reports: list[Message]

    def of(self, kind: type[_M]) -> list[_M]:
        return [report for report in self.reports if isinstance(report, kind)]

    @property
    def trainers(self) -> list[Trainer]:
        """The reports of the processes that have taken a step."""
        return [one for one in self.of(Trainer) if any(loop.steps for loop in one.loops)]

    @property
    def loader_keys(self) -> set[str]:
        return {loop.key for trainer in self.trainers for loop in trainer.loops if loop.steps}

    @property
    def watched_s(self) -> float:
        return max((trainer.watched_s for trainer in self.trainers), default=0.0)

    def costs(self, key: str) -> list[LoadCost]:
        return [cost for cost in self.of(LoadCost) if cost.key == key and cost.batches]

    def examined(self, key: str) -> Examined | None:
        return next((one for one in self.of(Examined) if one.key == key), None)

    @property
    def is_complete(self) -> bool:
        """Whether every trainer has been measured, and every loader examined."""
        trainers = self.trainers
        keys = self.loader_keys
        return bool(keys) and all(one.is_done for one in trainers) and all(map(self.examined, keys))


def watch(
    argv: Sequence[str],
    seconds: float,
    serve: Callable[[Path], AbstractContextManager[object]],
    show: Callable[[float], object],
) -> Findings:
    """Run a command until its loaders have been measured and examined, and return its reports.

    The command is then stopped as by Ctrl-C. `seconds` is the length of the watch, and `show` is
    told how much of it has passed. `serve` runs a service with the given config path, for the
    examination of torch's loaders. Raises DsrunError if the command fails early or has no loader.
    """
    with (
        tempfile.TemporaryDirectory(prefix="dsrun-advise-") as name,
        contextlib.ExitStack() as stack,
    ):
        folder, has_service, began_at = Path(name), False, None
        variables = {WATCH_FOLDER_VARIABLE: name, WATCH_SECONDS_VARIABLE: str(seconds)}
        job, command = stack.enter_context(running(argv, at_startup("advise") | variables))
        while not job.wait(lambda: job.first_signal or command.status is not None, _POLL_S):
            found = Findings(advice.read_all(folder))
            show(found.watched_s)
            began_at = began_at or (time.monotonic() if found.trainers else None)
            is_late = began_at and time.monotonic() > began_at + 2 * seconds + _PATIENCE_S
            if found.is_complete or is_late:
                command.interrupt()
                break
            # A process creates a claim file when it takes on the examination of a loader. Only
            # torch's loaders need a service for that, so it is started at the first such file.
            if not has_service and (has_service := any(folder.glob(f"torch*{advice.CLAIM}"))):
                stack.enter_context(serve(folder / advice.SERVICE_CONFIG))
        status = command.status
        if job.first_signal:
            command.end(job.first_signal)
        else:
            job.wait_unless_hurried(lambda: command.status is not None)
        found = Findings(advice.read_all(folder))
    if job.first_signal and not found.trainers:
        raise InterruptedWatchError(job.first_signal)
    is_measured = found.trainers and all(one.is_done for one in found.trainers)
    if status and not job.first_signal and not is_measured:
        raise DsrunError(f"The command exited with status {status} before it had been measured.")
    if not found.trainers:
        raise DsrunError(
            "No process of the command was seen to take three batches from a torch DataLoader or a "
            "tf.data iterator. Those are what dsrun can watch. Check that the command's Python has "
            "dsrun, and that a script passes its environment on."
        )
    return found


@dataclasses.dataclass
class LoaderAdvice:
    """The verdict on one loader, with the figures behind it.

    Rates are those of one rank, and needs are those of all ranks together.
    """

    name: str
    verdict: str
    waiting: float  # The share of the loop's time.
    batches_per_s: float
    best_batches_per_s: float  # The rate if the loop were fed.
    workers_needed: int  # Processes that load at once, whether they compute or wait.
    cores_needed: int
    bytes_per_s: int
    ranks: int
    num_workers: int | None  # None for tf.data.
    is_iterable: bool
    is_in_streams: bool  # Offloaded, it would use no more workers than its num_workers.
    can_offload: bool | None  # None if it could not be examined.
    why: str  # Why it can't be offloaded, or else a limit that would hold if it were.
    lost_s: float  # The time that the best rate would have saved during the watch.
    starting: float  # The share of the waiting that is for each pass's first batch.
    entries: list[ProfileEntry]  # Where the loading time of one batch goes.


def advise(found: Findings) -> list[LoaderAdvice]:
    """The advice for each loader. The one that costs the most time comes first."""
    loaders = [_for_loader(found, key) for key in sorted(found.loader_keys)]
    return sorted(loaders, key=lambda one: -one.lost_s)


def overall(loaders: list[LoaderAdvice], watched_s: float) -> LoaderAdvice:
    """The advice of the loader that decides the program's verdict.

    That is the first of `loaders` which is not fed and costs a notable share of the watched time.
    So a short validation loop that waits does not decide. If there is none, the verdict is FED.
    """
    costly = [one for one in loaders if one.lost_s > (1 - 1 / _LEAST_GAIN) * watched_s]
    return next(
        (one for one in costly if one.verdict != FED), dataclasses.replace(loaders[0], verdict=FED)
    )


def _for_loader(found: Findings, key: str) -> LoaderAdvice:
    """Give the verdict on one loader, by comparing its loop's rate with the rate when fed."""
    ranks = [
        (t, loop) for t in found.trainers for loop in t.loops if loop.key == key and loop.steps
    ]
    # Judge by the rank that loses the most time. Ranks that train in lockstep wait for that one
    # inside their own steps, where it does not show as waiting for data.
    trainer, loop = max(ranks, key=lambda pair: pair[1].lost_s)
    waiting_s, step_s = loop.waiting_s / max(loop.batches, 1), loop.stepping_s / loop.steps
    rate = 1 / (waiting_s + step_s)
    best = max(rate, 1 / max(_fed_step_s(loop), 1e-6))
    costs, examined = found.costs(key), found.examined(key)
    computing_s, idling_s = _seconds_per_batch(costs, loop)
    cores = len(ranks) * best * computing_s
    if best < _LEAST_GAIN * rate:
        verdict = FED
    # This host will do if it has the idle cores. But Python code in the trainer's own process holds
    # the interpreter lock, so that part must not need more than one core at the best rate.
    elif _fits_here(trainer, len(ranks) * (best - rate), computing_s, rate) and not any(
        cost.holds_the_lock and best * cost.computing_s > cost.batches for cost in costs
    ):
        verdict = RAISE
    else:
        verdict = CANNOT if examined and examined.obstacle else OFFLOAD
    return LoaderAdvice(
        loop.name,
        verdict,
        waiting=round(waiting_s * rate, 3),
        batches_per_s=round(rate, 3),
        best_batches_per_s=round(best, 3),
        workers_needed=len(ranks) * max(1, math.ceil(_HEADROOM * best * (computing_s + idling_s))),
        cores_needed=max(1, math.ceil(_HEADROOM * cores)),
        bytes_per_s=round(
            len(ranks) * best * statistics.fmean(one.batch_bytes for _, one in ranks)
        ),
        ranks=len(ranks),
        num_workers=loop.workers,
        is_iterable=loop.is_iterable,
        is_in_streams=bool(examined and examined.is_in_streams),
        can_offload=not examined.obstacle if examined and examined.is_known else None,
        why=examined.obstacle or examined.note if examined else "",
        lost_s=round(loop.batches * (1 / rate - 1 / best), 3),
        starting=round(loop.starting_s / max(loop.waiting_s, 1e-9), 3),
        entries=[_for_one_batch(e, cost, costs, loop) for cost in costs for e in cost.entries],
    )


def _fed_step_s(loop: LoopTimes) -> float:
    """How long a step would take if the loop never waited for data.

    Two measures can each be too low, so the larger counts. The short trial misses rare slow steps.
    The watch misses work that a GPU does while the loop waits. From the watch's measure, the time
    in which the loop had no core (`queued_s`) is taken off.
    """
    if not loop.fed_step_s:
        return loop.stepping_s / loop.steps
    return max(loop.fed_step_s, (loop.stepping_s - loop.queued_s) / loop.steps)


def _batches(cost: LoadCost, costs: list[LoadCost], loop: LoopTimes) -> float:
    """The number of batches over which `cost`, one of a loader's `costs`, is spread.

    Each of torch's workers makes different batches, so all their counts add up. A tf.data pipeline
    has two kinds of cost for the same batches, for its Python functions (`holds_the_lock`) and for
    TensorFlow's operations. So only the counts of the same kind add up.
    """
    is_torch = loop.workers is not None
    return sum(
        one.batches for one in costs if is_torch or one.holds_the_lock == cost.holds_the_lock
    )


def _seconds_per_batch(costs: list[LoadCost], loop: LoopTimes) -> tuple[float, float]:
    """How long a batch computes, and how long it waits."""
    computing_s = sum(cost.computing_s / _batches(cost, costs, loop) for cost in costs)
    return computing_s, sum(cost.waiting_s / _batches(cost, costs, loop) for cost in costs)


def _for_one_batch(
    entry: ProfileEntry, cost: LoadCost, costs: list[LoadCost], loop: LoopTimes
) -> ProfileEntry:
    """A profile entry, with its times scaled to one batch."""
    count = _batches(cost, costs, loop)
    return ProfileEntry(
        entry.step, entry.detail, entry.computing_s / count, entry.waiting_s / count
    )


def _fits_here(trainer: Trainer, more_per_s: float, computing_s: float, rate: float) -> bool:
    """Whether the trainer's idle cores are enough for `more_per_s` more batches a second.

    A batch costs the larger of `computing_s`, which is the CPU time of its loading, and the CPU
    time that the trainer's own process has used for each batch at the present `rate`.
    """
    own_s = trainer.own_cpu_s / max(trainer.watched_s * rate, 1e-9)
    needed = more_per_s * max(computing_s, own_s)
    return _HEADROOM * needed <= max(trainer.idle_cores, _ALWAYS_SPARE_CORES)
