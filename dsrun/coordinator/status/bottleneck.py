"""Says whether trainers wait for data, what the cause is, and how many more workers would end it.

The figures are shares of time. A trainer's `waiting` is all of its time in getting data, and it is
`starved` for the part of that in which the data has not arrived. Both are exact only if dsrun sees
the training loop's own calls. Behind a prefetch, as under Keras, they are upper bounds. A trainer
that does not wait is *fed*. A worker is `making` while a trainer has asked and nothing is ready,
and `sending` while it compresses and sends.

A worker is *counted* if dsrun can measure its output, which it can't for TensorFlow's own server. A
*group* is the workers of one of TensorFlow's dispatchers, with their trainers. Rates reach back
over the last WINDOW_S.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence

import msgspec

from dsrun.net.messages.status import TrainerStats, Verdict, WorkerStats
from dsrun.process.rates import WINDOW_S

# Where dispatchers' groups differ, the service's verdict is the earliest of these kinds.
KINDS = ("workers", "network", "trainer", "unknown", "starting", "fed", "idle")
SPARE_CORES = 0.25  # Even a busy host has this much of a core for workers that mostly wait.

_NOTICED = 0.05  # A smaller share of waiting counts as none.
_SATURATED = 0.9  # Behind a prefetch, a larger share shows a wait, but not how long it is.
# The largest growth that is advised. A trainer that waits all the time does not show how much it
# could take.
_MOST_FACTOR = 20.0
_HEADROOM = 1.05  # A margin, since workers that just keep up leave nothing for a slow element.


def judge(
    state: str, workers: Sequence[WorkerStats], trainers: Sequence[TrainerStats], groups: int
) -> Verdict:
    """The verdict on a service in this `state`: that of the group which is worst off.

    `groups` is how many groups the service has.
    """
    if state == "starting":
        return Verdict("starting", "The service is starting.")
    if state != "ready":
        return Verdict("idle", "The service is stopping.")
    up = [worker for worker in workers if worker.is_running]
    if not trainers:
        if any(not worker.counted for worker in up):
            return _UNMEASURED
        return Verdict("idle", "No trainer is connected.", 0)
    verdicts = {
        group: _judge_group(
            # A group that has lost all of its workers borrows the others'.
            [worker for worker in up if worker.dispatcher == group] or up,
            [trainer for trainer in trainers if trainer.dispatcher == group],
        )
        for group in sorted({trainer.dispatcher for trainer in trainers})
    }
    group, worst = min(
        verdicts.items(), key=lambda item: (KINDS.index(item[1].kind), -(item[1].more_workers or 0))
    )
    if groups < 2 or worst.kind in ("fed", "idle"):
        return worst
    text, more = f"Dispatcher {group}: {worst.text}", worst.more_workers
    if more:
        more *= groups
        text += f" New workers are dealt to all {groups} dispatchers, so that takes {more} in all."
    return msgspec.structs.replace(worst, text=text, more_workers=more)


_UNMEASURED = Verdict(
    "unknown",
    "The trainers use TensorFlow's own reader, whose waiting dsrun can't see. Workers that keep "
    "their cores busy are likely to be the limit.",
)


def _judge_group(workers: Sequence[WorkerStats], trainers: Sequence[TrainerStats]) -> Verdict:
    """The verdict on one group of workers and the trainers that read from it."""
    reading = [trainer for trainer in trainers if trainer.state == "reading"]
    starved = [trainer for trainer in reading if (trainer.starved or 0) >= _NOTICED]
    states = {trainer.state for trainer in trainers}
    if not workers and (starved or "starting" in states):
        return Verdict("workers", "No worker is up, and trainers wait for one.")
    if starved:
        return _explain(workers, starved, len(reading))
    if starting := [trainer for trainer in trainers if trainer.state == "starting"]:
        has_begun = all(trainer.elements for trainer in starting)
        progress = "have just begun to read" if has_begun else "wait for their first elements"
        return Verdict("starting", f"Trainers {progress}: it is too early to tell.")
    # The data is there, yet the trainers spend a fifth of their time on taking it.
    if slow := [trainer for trainer in reading if (trainer.waiting or 0) >= 4 * _NOTICED]:
        return Verdict(
            "trainer",
            f"The trainer's own side is the limit: the data is there, yet taking it costs "
            f"{_mean(each.waiting for each in slow):.0%} of the time. Send larger batches, or add "
            "prefetch().",
            0,
        )
    if reading:
        return Verdict("fed", "Trainers are fed: they do not wait for data.", 0)
    if any(not worker.counted for worker in workers):
        return _UNMEASURED
    return Verdict("idle", "Trainers are connected, but none is reading.", 0)


def _explain(
    workers: Sequence[WorkerStats], starved: Sequence[TrainerStats], readers: int
) -> Verdict:
    """Find what the starved trainers wait for: the workers, the network or their own side.

    If the workers or the network are the cause, the workers must be making or sending data during
    the wait. So making or transit counts as the cause if it takes at least half as much time as the
    trainers wait. `readers` counts all trainers that are reading.
    """
    share = _mean(each.starved for each in starved)
    bound = "" if all(trainer.waiting_is_exact for trainer in starved) else "up to "
    who = (
        "trainers wait" if len(starved) == readers else f"{len(starved)} of {readers} trainers wait"
    )
    wait = f"{who} {bound}{share:.0%} of the time"
    if not any(trainer.elements_per_s for trainer in starved):
        return Verdict(
            "unknown",
            "Trainers wait, and no element has reached them lately. The pipeline is filling a "
            "buffer or is very slow, or another rank of a round_robin run is behind.",
        )
    if not any(worker.counted for worker in workers):
        more, is_guess = _missing_workers(workers, starved)
        return Verdict(
            "unknown",
            f"Workers or the network are the limit: {wait}, and TensorFlow's own server does not "
            f"say which. If the workers are busy, try {max(1, more)} more.",
            max(1, more),
            is_guess,
        )
    busy = [worker for worker in workers if worker.elements_per_s]
    if not busy:
        return Verdict("starting", "The workers are starting: it is too early to tell.")
    making = _mean(each.making for each in busy)
    # A trainer's figure is a sum over the workers that it reads from.
    receiving = max(trainer.receiving or 0 for trainer in starved) / len(busy)
    transit = max(_mean(each.sending for each in busy), receiving)
    if making >= max(share / 2, transit):
        return _short_of_workers(workers, busy, starved, wait)
    is_remote = len({w.host for w in busy} | {t.host for t in starved}) > 1
    if transit >= share / 2 and is_remote:
        cause = "while the data is on its way. Send fewer bytes, such as uint8 for float32"
    elif transit >= share / 2:
        cause = "while the data is copied. Send fewer bytes, such as uint8 for float32"
    elif len(starved) < readers:
        is_remote, cause = False, "though the workers keep up. A slower rank may hold them back"
    else:
        cause = "though the workers keep up. Send larger batches, or make epochs longer"
    kind, subject = ("network", "network") if is_remote else ("trainer", "trainer's own side")
    text = f"The {subject} is the limit: {wait} {cause}. More workers would not help."
    return Verdict(kind, text, 0)


def _short_of_workers(
    workers: Sequence[WorkerStats],
    busy: Sequence[WorkerStats],
    starved: Sequence[TrainerStats],
    wait: str,
) -> Verdict:
    """The verdict where the workers are the limit: whether more would help, how many, and where.

    `wait` is the clause that says how much the trainers wait.
    """
    settled = [worker for worker in workers if (worker.up_s or 0) > 2 * WINDOW_S]
    unused = [worker for worker in settled if worker.elements_per_s == 0]
    # At least half of the workers give nothing. That shows a lack of work only if the others give
    # an element a second or more. At a lower rate, a worker may just be in the middle of one.
    if len(unused) >= len(busy) and _mean(each.elements_per_s for each in busy) >= 1:
        return Verdict(
            "workers",
            f"Workers are the limit: {wait}. But only {len(busy)} of {len(workers)} have work, so "
            "more would not help. See dsrun.explain() for how the pipeline is divided.",
            0,
        )
    more, is_guess = _missing_workers(workers, starved)
    if more <= 0:
        return Verdict("starting", "Workers have just joined: it is too early to tell.")
    if is_guess:
        advice = f"Try {more} more, and look again: the wait does not show how many are missing."
    else:
        advice = f"About {more} more would do."
    text = f"Workers are the limit: {wait}. {advice}"
    idle = {w.host: w.idle_cores for w in workers if w.idle_cores is not None}
    room = sum(idle.values())
    is_full = bool(idle) and more * _mean(each.cpu_cores for each in busy) > room + SPARE_CORES
    if is_full:
        digits = 1 if room < 10 else 0
        left = "no idle cores" if room < 0.5 else f"only {round(room, digits):g} idle cores"
        text += f" The workers' hosts have {left}, so more workers must go on other hosts."
    return Verdict("workers", text, more, is_guess, is_full)


def _missing_workers(
    workers: Sequence[WorkerStats], starved: Sequence[TrainerStats]
) -> tuple[int, bool]:
    """How many workers are missing, and whether that is only a step to try."""
    factors, guesses = zip(*map(_shortfall, starved))
    # The trainers' figures reach back to before the newest workers came, so each worker counts by
    # the share of that time for which it was up.
    at_work = sum(min(1.0, (worker.up_s or 0) / WINDOW_S) for worker in workers)
    needed = at_work * statistics.fmean(factors)
    staying = sum(worker.state == "up" for worker in workers)
    # Without the rounding, an error in a float's last digit could add a worker.
    return math.ceil(round(needed, 6) - staying), any(guesses)


def _shortfall(trainer: TrainerStats) -> tuple[float, bool]:
    """By what factor a trainer's supply of data must grow, and whether that is a guess.

    A trainer that waits for half of its time needs twice the supply. Where the share does not show
    how long it waits, the factor comes from a higher rate at which it was once fed. Without such a
    rate, doubling is a step to try.
    """
    share, rate, fed_rate = trainer.starved or 0, trainer.elements_per_s, trainer.fed_per_s
    if trainer.waiting_is_exact or share < _SATURATED:
        if share < 1 - 1 / _MOST_FACTOR:
            return _HEADROOM / (1 - share), False
        return _MOST_FACTOR, True
    if rate and fed_rate and fed_rate > rate * _HEADROOM:
        return min(_HEADROOM * fed_rate / rate, _MOST_FACTOR), False
    return 2.0, True


def _mean(figures: Iterable[float | None]) -> float:
    """The mean of the figures that are known, or 0 if none is."""
    return statistics.fmean([figure for figure in figures if figure is not None] or [0])
