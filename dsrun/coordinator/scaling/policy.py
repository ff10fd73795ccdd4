"""The scaling policy: a pure function from what was measured to a number of workers.

It grows within seconds and shrinks after a minute, because a starved accelerator costs more than
an idle core. Each step is judged by what it does to the trainers' rate.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dsrun.net.messages.status import Verdict
from dsrun.process.rates import window_s

SAMPLE_S = 1.0
PATIENCE_S = 60.0  # Of reading, before a lower need counts. Each step that is undone doubles it.
_MOST_PATIENCE_S = 960.0
_STARVED_S = 2.0  # The start of an epoch passes sooner.
_MOST_FACTOR = 10  # So that a step which does not help wastes little.
_HEADROOM = 1.1  # More than growth aims at, so that no load lies on the edge of both.
_LAG_S = 2.0  # Workers and trainers report once a second, and not at the same time.
_ARRIVAL_S = 60.0
_TRIAL_S = 20.0  # For new workers to take over open files, and show what they add.
_LEAST_GAIN = 0.5  # Of what as many old workers would have added.
_RETRY_PATIENCES, _REGRET_PATIENCES, _GONE_PATIENCES = 5, 10, 2
_PROBE = 0.75  # Of the workers, kept in a try with fewer.
_SAME = 0.75  # Of a rate.
_CHEAPER = 0.6  # Of an element's CPU time.
_ALONE_S, _PAUSED_S = 300.0, 1800.0


@dataclass(frozen=True)
class Limits:
    """`most` is what --max-np and the hosts' slots allow."""

    least: int
    most: int
    has_unused_hosts: bool = True


@dataclass(frozen=True)
class Sample:
    """A service at one moment. Trainers are given by their ids."""

    now: float
    workers: int
    verdict: Verdict
    connected: frozenset[int] = frozenset()
    reading: frozenset[int] = frozenset()
    rate: float = 0.0  # Elements a second, over all trainers.
    waiting: float = 0.0  # The share of time of the trainer that waits most.
    busy: float = 0.0  # How many workers' time goes into the elements.
    is_busy_known: bool = True  # A pipeline that prefetches in its runner only looks idle.
    unused: int = 0  # Workers that deliver nothing.
    cpu_cores: float = 0.0
    fitting: int | None = None  # How many more workers the hosts' idle cores would run.
    caching: int = 0  # How many workers it takes to hold the caches.


@dataclass(frozen=True)
class Demand:
    """What one trainer has needed while it read. A pause, as for an evaluation, changes nothing."""

    needs: tuple[int, ...] = ()  # One for each sample.
    read_at: float = 0.0
    seen_at: float = 0.0
    starved: Sample | None = None  # The last in which every worker gave all that it could.


@dataclass(frozen=True)
class State:
    """All that the policy remembers."""

    wanted: int
    last: Sample | None = None
    changed_at: float = 0.0  # When workers last came or went, or a new one began to deliver.
    fewest_unused: int = 0  # Since they came.
    readers_changed_at: float = 0.0
    active_at: float = 0.0
    decided_at: float = -math.inf
    shrunk_at: float = -math.inf
    starved_since: float | None = None
    before: Sample | None = None  # The last growth, until that has been judged.
    tried: Sample | None = None  # With more workers, which did not help.
    held_until: float = 0.0
    patience_s: float = PATIENCE_S
    demands: Mapping[int, Demand] = field(default_factory=dict)
    obstacle: str = ""  # The kind that was last named, so that it is named once.


Decision = tuple[State, str]  # With a line for the log, or an empty one.


def decide(state: State, sample: Sample, limits: Limits) -> Decision:
    """Call it once every SAMPLE_S."""
    state, now = _observe(state, sample), sample.now
    is_awaited = sample.workers != min(state.wanted, limits.most)
    if is_awaited and now - state.decided_at < _ARRIVAL_S:
        return state, ""
    if not sample.reading and sample.verdict.kind == "idle":
        limit_s = _PAUSED_S if sample.connected else _ALONE_S
        if now - state.active_at < limit_s:
            return state, ""
        reason = f"no trainer has read for {limit_s / 60:g} minutes"
        return _want(state, sample, limits.least, reason)
    if (
        not (sample.workers and sample.reading)
        or now - state.changed_at <= window_s(sample.rate) + _LAG_S
    ):
        return state, ""
    if now - state.readers_changed_at < window_s(sample.rate):
        return state, ""  # The figures still hold a pause, or the work for other trainers.
    if _is_starved(sample):
        return _grow(state, sample, limits)
    state = replace(state, before=None)
    if sample.verdict.kind in ("workers", "network", "trainer"):
        state, line = _stay(state, sample, sample.verdict.kind, sample.verdict.text)
        if line:
            return state, line
    elif sample.verdict.kind != "fed":
        return state, ""
    return _shrink(state, sample, limits)


def _is_starved(sample: Sample) -> bool:
    return bool(sample.verdict.more_workers)


def _observe(state: State, sample: Sample) -> State:
    last, now = state.last, sample.now
    if not last:
        state = replace(state, active_at=now, decided_at=now)
    is_active = sample.reading or sample.verdict.kind != "idle"
    demands = {
        trainer: replace(demand, seen_at=now) if trainer in sample.connected else demand
        for trainer, demand in state.demands.items()
        if now - demand.seen_at < _GONE_PATIENCES * state.patience_s
        and (now - demand.read_at < _PAUSED_S or not sample.reading)
    }
    # A program that makes a new loader for each epoch goes on where the former one was.
    gone = sorted(demands.keys() - sample.connected)
    for trainer in sample.reading - demands.keys():
        demands[trainer] = demands.pop(gone.pop()) if gone else Demand()
    for trainer in sample.reading:
        demands[trainer] = replace(demands[trainer], read_at=now, seen_at=now)
    is_same = last and last.workers == sample.workers
    return replace(
        state,
        last=sample,
        demands=demands,
        changed_at=state.changed_at if is_same and sample.unused >= state.fewest_unused else now,
        fewest_unused=min(state.fewest_unused, sample.unused) if is_same else sample.unused,
        readers_changed_at=state.readers_changed_at
        if last and last.reading == sample.reading
        else now,
        active_at=now if is_active else state.active_at,
        starved_since=(state.starved_since or now) if _is_starved(sample) else None,
    )


def _grow(state: State, sample: Sample, limits: Limits) -> Decision:
    now, workers, before = sample.now, sample.workers, state.before
    state = _note_need(state, sample, workers)
    starved_s = now - (state.starved_since or now)
    # If going back has cost speed, the work had changed during the try, and not the workers' worth.
    is_held = state.tried and now < state.held_until and sample.rate > _SAME * state.tried.rate
    is_warming = sample.unused and now - state.changed_at < _TRIAL_S  # Importing, or catching up.
    if starved_s < _STARVED_S or is_held or is_warming:
        return state, ""
    wait = f"trainers wait {sample.waiting:.0%} of the time"
    if before and before.reading == sample.reading and before.workers < workers and before.rate:
        worth = before.workers * sample.rate / before.rate  # In workers as they were before.
        if worth - before.workers < _LEAST_GAIN * (workers - before.workers):
            if now - state.changed_at < _TRIAL_S + state.patience_s * bool(sample.unused):
                return state, ""
            return _go_back(
                state, sample, before, max(limits.least, before.workers, math.ceil(worth - 0.1))
            )
    more = min(sample.verdict.more_workers or 0, (_MOST_FACTOR - 1) * workers)
    if workers >= limits.most:
        return _stay(
            state, sample, "most", f"{wait}, but --max-np or the hosts' slots allow no more"
        )
    if sample.fitting is not None and not limits.has_unused_hosts:
        if not sample.fitting:
            return _stay(state, sample, "cores", f"{wait}, but every host's cores are full")
        more = min(more, sample.fitting)
    count = min(workers + more, limits.most)
    if now - state.shrunk_at < _REGRET_PATIENCES * state.patience_s:
        state = replace(_more_patient(state), shrunk_at=-math.inf)
    # Figures that reach back to a time of plenty are nothing to judge a step by.
    is_clean = starved_s >= window_s(sample.rate) - SAMPLE_S
    state = replace(state, before=sample if is_clean else None, tried=None, obstacle="")
    state = _note_need(state, sample, count)
    return _want(state, sample, count, wait)


def _go_back(state: State, sample: Sample, before: Sample, count: int) -> Decision:
    hold_s = _RETRY_PATIENCES * state.patience_s
    if sample.unused:
        cause = f"{sample.unused} of them get no work; see dsrun.explain()"
    elif sample.fitting == 0:
        cause = "their hosts' cores are full"
    else:
        cause = "they may all wait for one disk or server"
    reason = (
        f"going from {before.workers} to {sample.workers} made the trainers only "
        f"{sample.rate / before.rate:.1f} times as fast: {cause}. The next try is in "
        f"{hold_s / 60:g} minutes"
    )
    state = replace(_more_patient(state), before=None, tried=sample, held_until=sample.now + hold_s)
    return (
        _want(state, sample, count, reason)
        if count != state.wanted
        else (state, _staying(sample, reason))
    )


def _more_patient(state: State) -> State:
    return replace(state, patience_s=min(2 * state.patience_s, _MOST_PATIENCE_S))


def _shrink(state: State, sample: Sample, limits: Limits) -> Decision:
    state = _note_need(state, sample, _need(state, sample))
    count = max(limits.least, sample.caching, *(n for d in state.demands.values() for n in d.needs))
    count = min(count, max(sample.workers, limits.least))
    histories = [state.demands[trainer].needs for trainer in sample.reading]
    if count >= state.wanted or max(map(len, histories)) * SAMPLE_S < state.patience_s:
        return state, ""
    ramp = round((window_s(sample.rate) + _LAG_S) / SAMPLE_S)
    if any(max(needs[ramp:] or needs) < count <= max(needs) for needs in histories):
        return state, ""  # The need is about to count as lower still, and one step is enough.
    reason = f"{count} would have fed the trainers for the last {state.patience_s:g} s of reading"
    if not sample.is_busy_known and not _measured(state, sample):
        reason = "the trainers are fed, and only a try can show whether fewer will do"
    # What was needed with more workers says little once they are gone.
    demands = {
        t: replace(d, needs=() if t in sample.reading else d.needs)
        for t, d in state.demands.items()
    }
    return _want(replace(state, shrunk_at=sample.now, demands=demands), sample, count, reason)


def _need(state: State, sample: Sample) -> int:
    load = sample.busy
    if not sample.is_busy_known:
        if not (full := _measured(state, sample)):
            return max(math.ceil(_HEADROOM * load), math.floor(_PROBE * sample.workers))
        load = max(load, full.workers * sample.rate / full.rate)
    return math.ceil(_HEADROOM * load)


def _measured(state: State, sample: Sample) -> Sample | None:
    """When these trainers were last starved, unless elements cost less now, as from a cache."""
    full = state.demands[min(sample.reading)].starved
    if not (full and full.rate and sample.rate):
        return None
    is_cheaper = sample.cpu_cores / sample.rate < _CHEAPER * full.cpu_cores / full.rate
    return None if is_cheaper else full


def _note_need(state: State, sample: Sample, need: int) -> State:
    demands, kept = dict(state.demands), round(state.patience_s / SAMPLE_S)
    for trainer in sample.reading:
        own = demands[trainer]
        starved = sample if _is_starved(sample) else own.starved
        demands[trainer] = replace(own, needs=(*own.needs, need)[-kept:], starved=starved)
    return replace(state, demands=demands)


def _want(state: State, sample: Sample, count: int, reason: str) -> Decision:
    if count == state.wanted:
        return state, ""
    verb = "growing" if count > sample.workers else "shrinking"
    line = f"{verb} from {sample.workers} to {count} workers: {reason}"
    state = replace(state, wanted=count, decided_at=sample.now)
    return state, _staying(sample, reason) if count == sample.workers else line


def _stay(state: State, sample: Sample, obstacle: str, reason: str) -> Decision:
    if obstacle == state.obstacle:
        return state, ""
    return replace(state, obstacle=obstacle), _staying(sample, reason)


def _staying(sample: Sample, reason: str) -> str:
    return f"staying at {sample.workers} worker{'s' * (sample.workers != 1)}: {reason}"
