"""Turns the measures of a command's loaders into a verdict, and into what they would need."""

from __future__ import annotations

import dataclasses
import math
import statistics

from dsrun.launch.advice.watch import Findings
from dsrun.net.messages.advice import LoadCost, LoopTimes, Trainer
from dsrun.net.messages.status import ProfileEntry

FED, RAISE, OFFLOAD, CANNOT = "fed", "raise_num_workers", "offload", "cannot_offload"

_LEAST_GAIN = 1.05
_HEADROOM = 1.15
_ALWAYS_SPARE_CORES = 0.15  # Work that mostly waits finds so much on the busiest host.


@dataclasses.dataclass
class LoaderAdvice:
    """Rates are those of one rank, and needs are those of all ranks together."""

    name: str
    verdict: str
    waiting: float
    batches_per_s: float
    best_batches_per_s: float
    workers_needed: int  # Processes that load at once, whether they compute or wait.
    cores_needed: int
    bytes_per_s: int
    ranks: int
    num_workers: int | None
    is_iterable: bool
    is_in_streams: bool
    can_offload: bool | None  # None if it could not be examined.
    why: str
    lost_s: float  # What the watched steps would have taken less at the best rate.
    starting: float  # The share of the waiting that is for each pass's first batch.
    entries: list[ProfileEntry]


def advise(found: Findings) -> list[LoaderAdvice]:
    """The loader that costs most comes first."""
    keys = {loop.key for trainer in found.trainers for loop in trainer.loops if loop.steps}
    return sorted((_for_loader(found, key) for key in sorted(keys)), key=lambda one: -one.lost_s)


def overall(loaders: list[LoaderAdvice], watched_s: float) -> LoaderAdvice:
    """The one that decides. A short evaluation that waits costs the program next to nothing."""
    costly = [one for one in loaders if one.lost_s > (1 - 1 / _LEAST_GAIN) * watched_s]
    return next(
        (one for one in costly if one.verdict != FED), dataclasses.replace(loaders[0], verdict=FED)
    )


def _for_loader(found: Findings, key: str) -> LoaderAdvice:
    ranks = [
        (t, loop) for t in found.trainers for loop in t.loops if loop.key == key and loop.steps
    ]
    # Ranks in step wait for the slowest one inside their own steps.
    trainer, loop = max(ranks, key=lambda pair: pair[1].lost_s)
    waiting_s, step_s = loop.waiting_s / max(loop.batches, 1), loop.stepping_s / loop.steps
    rate = 1 / (waiting_s + step_s)
    best = max(rate, 1 / max(_fed_step_s(loop), 1e-6))
    costs, examined = found.costs(key), found.examined(key)
    computing_s, idling_s = _each(costs, loop)
    cores = len(ranks) * best * computing_s
    if best < _LEAST_GAIN * rate:
        verdict = FED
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
    """The watch has seen the rare slow steps, and the trial those that run asynchronously."""
    if not loop.fed_step_s:
        return loop.stepping_s / loop.steps
    return max(loop.fed_step_s, (loop.stepping_s - loop.queued_s) / loop.steps)


def _batches(cost: LoadCost, costs: list[LoadCost], loop: LoopTimes) -> float:
    """torch's workers each make other batches. tf.data's measures are of parts of the same ones."""
    is_torch = loop.workers is not None
    return sum(
        one.batches for one in costs if is_torch or one.holds_the_lock == cost.holds_the_lock
    )


def _each(costs: list[LoadCost], loop: LoopTimes) -> tuple[float, float]:
    """How long a batch computes, and how long it waits."""
    computing_s = sum(cost.computing_s / _batches(cost, costs, loop) for cost in costs)
    return computing_s, sum(cost.waiting_s / _batches(cost, costs, loop) for cost in costs)


def _for_one_batch(
    entry: ProfileEntry, cost: LoadCost, costs: list[LoadCost], loop: LoopTimes
) -> ProfileEntry:
    count = _batches(cost, costs, loop)
    return ProfileEntry(
        entry.step, entry.detail, entry.computing_s / count, entry.waiting_s / count
    )


def _fits_here(trainer: Trainer, more_per_s: float, computing_s: float, rate: float) -> bool:
    """Whether the idle cores can make so many more batches, and take the steps for them."""
    own_s = trainer.own_cpu_s / max(trainer.watched_s * rate, 1e-9)
    needed = more_per_s * max(computing_s, own_s)
    return _HEADROOM * needed <= max(trainer.idle_cores, _ALWAYS_SPARE_CORES)
