"""Decides how many workers a service should have, as a pure function of what was measured.

It grows within seconds and shrinks after a minute, because a starved accelerator costs more than an
idle core. Each step is judged by what it does to the trainers' rate of elements.

Each sample has the status's *verdict*, which says what limits the trainers and how many more
workers would help. Trainers are *starved* while they wait for data and more workers would help, and
*fed* while they don't wait. A trainer's *need* is how many workers would feed it. The *patience* is
how long a lower need must last before the service shrinks. The rates in a sample are averages over
the last `window_s`, so decisions wait that long after any change.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dsrun.net.messages.status import Verdict
from dsrun.process.rates import window_s

SAMPLE_S = 1.0
PATIENCE_S = 60.0  # The first patience, in time spent reading. Each step that is undone doubles it.
_MOST_PATIENCE_S = 960.0
_STARVED_S = 2.0  # A shorter wait is ignored, since the start of an epoch causes one.
_MOST_FACTOR = 10  # The largest growth in one step, so that one which does not help wastes little.
# The margin that shrinking leaves. It is larger than the one that growth aims at, so that no load
# makes the service grow and shrink in turn.
_HEADROOM = 1.1
_LAG_S = 2.0  # Workers and trainers report once a second, and not at the same time.
_ARRIVAL_S = 60.0  # How long it waits for workers to come or go, before it decides regardless.
_TRIAL_S = 20.0  # How long new workers get to take over open files, and to show what they add.
_LEAST_GAIN = 0.5  # New workers must add this share of what as many old ones give.
# These three are multiples of the patience.
_RETRY_PATIENCES = 5  # Before a growth that did not help is tried again.
_REGRET_PATIENCES = 10  # A growth this soon after shrinking shows that to have been a mistake.
_GONE_PATIENCES = 2  # How long the needs of a trainer that has left still count.
_PROBE = 0.75  # The share of the workers that is kept where only a try can show the need.
_SAME = 0.75  # A rate above this share of another counts as no worse.
_CHEAPER = 0.6  # Below this share of its former CPU time, an element counts as cheaper.
# How long nobody may read before all spare workers go: with no trainer, and with one connected.
_ALONE_S, _PAUSED_S = 300.0, 1800.0


@dataclass(frozen=True)
class Limits:
    """The bounds on the number of workers. `most` is what --max-np and the hosts' slots allow."""

    least: int
    most: int
    has_unused_hosts: bool = True  # New workers could go to a host that has none yet.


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
    # False where a pipeline prefetches on the workers. They then work unasked, and `busy` is too
    # low.
    is_busy_known: bool = True
    unused: int = 0  # Workers that deliver nothing.
    cpu_cores: float = 0.0
    fitting: int | None = None  # How many more workers the hosts' idle cores would run.
    caching: int = 0  # How many workers it takes to hold the caches.


@dataclass(frozen=True)
class Demand:
    """What one trainer has needed while it read. A pause, as for an evaluation, changes nothing."""

    needs: tuple[int, ...] = ()  # One for each recent sample, as far back as the patience.
    read_at: float = 0.0  # When it was last reading.
    seen_at: float = 0.0  # When it was last connected.
    starved: Sample | None = None  # The last sample in which it was starved.


@dataclass(frozen=True)
class State:
    """All that the policy remembers."""

    wanted: int
    last: Sample | None = None
    changed_at: float = 0.0  # When workers last came or went, or a new one began to deliver.
    fewest_unused: int = 0  # The least `Sample.unused` since the number of workers last changed.
    readers_changed_at: float = 0.0
    active_at: float = 0.0  # When the service was last not idle.
    decided_at: float = -math.inf
    shrunk_at: float = -math.inf
    starved_since: float | None = None
    before: Sample | None = None  # The sample before the last growth, until that has been judged.
    tried: Sample | None = None  # The sample with more workers, of a growth that did not help.
    held_until: float = 0.0  # When such a growth may be tried again.
    patience_s: float = PATIENCE_S
    demands: Mapping[int, Demand] = field(default_factory=dict)  # By the trainer's id.
    # The kind of reason for staying that was last logged, so that it is logged once.
    obstacle: str = ""


Decision = tuple[State, str]  # With a line for the log, or an empty one.


def decide(state: State, sample: Sample, limits: Limits) -> Decision:
    """Take in a sample, and return the next state and a line for the log.

    The state's `wanted` is the number of workers to have. Call it once every SAMPLE_S.
    """
    state, now = _observe(state, sample), sample.now
    # The last decision is not carried out yet.
    is_awaited = sample.workers != min(state.wanted, limits.most)
    if is_awaited and now - state.decided_at < _ARRIVAL_S:
        return state, ""
    # The verdict is "idle" when no trainer reads, as far as the service can tell.
    if not sample.reading and sample.verdict.kind == "idle":
        limit_s = _PAUSED_S if sample.connected else _ALONE_S
        if now - state.active_at < limit_s:
            return state, ""
        reason = f"no trainer has read for {limit_s / 60:g} minutes"
        return _want(state, sample, limits.least, reason)
    has_just_changed = now - state.changed_at <= window_s(sample.rate) + _LAG_S
    if has_just_changed or not (sample.workers and sample.reading):
        return state, ""
    if now - state.readers_changed_at < window_s(sample.rate):
        return state, ""  # The figures still hold a pause, or the work for other trainers.
    if _is_starved(sample):
        return _grow(state, sample, limits)
    state = replace(state, before=None)  # Nobody is starved, so the last growth needs no judging.
    # With these three kinds trainers wait, but the verdict asks for no more workers. The limit is a
    # pipeline that leaves some workers without work ("workers"), the network, or the trainer's own
    # side. That is logged once. Some workers may still be spare, so the service may shrink, as it
    # may when the trainers are "fed". The other kinds, such as "starting" and "unknown", give
    # nothing to decide on.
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
    """Update the state's clocks and its list of trainers from a sample. It decides nothing."""
    last, now = state.last, sample.now
    if not last:
        state = replace(state, active_at=now, decided_at=now)
    is_active = sample.reading or sample.verdict.kind != "idle"
    demands = {
        # A demand is dropped once its trainer has long been gone, or has long paused while others
        # read.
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
    same_workers = last and last.workers == sample.workers
    same_readers = last and last.reading == sample.reading
    # A new worker that begins to deliver changes the rate as much as one that arrives.
    is_steady = same_workers and sample.unused >= state.fewest_unused
    return replace(
        state,
        last=sample,
        demands=demands,
        changed_at=state.changed_at if is_steady else now,
        fewest_unused=min(state.fewest_unused, sample.unused) if same_workers else sample.unused,
        readers_changed_at=state.readers_changed_at if same_readers else now,
        active_at=now if is_active else state.active_at,
        starved_since=(state.starved_since or now) if _is_starved(sample) else None,
    )


def _grow(state: State, sample: Sample, limits: Limits) -> Decision:
    """Decide for starved trainers: wait, undo a growth that has not helped, or add workers."""
    now, workers, before = sample.now, sample.workers, state.before
    state = _note_need(state, sample, workers)
    starved_s = now - (state.starved_since or now)
    # A growth that did not help is not repeated for a while. But if the rate has fallen since it
    # was undone, those workers did help, and a change in the work had hidden that.
    is_held = state.tried and now < state.held_until and sample.rate > _SAME * state.tried.rate
    # Some new workers give nothing yet, because they are importing or catching up.
    is_warming = sample.unused and now - state.changed_at < _TRIAL_S
    if starved_s < _STARVED_S or is_held or is_warming:
        return state, ""
    if before and before.reading == sample.reading and before.workers < workers and before.rate:
        # How many workers of the former speed would give the present rate.
        worth = before.workers * sample.rate / before.rate
        if worth - before.workers < _LEAST_GAIN * (workers - before.workers):
            # Workers without work get longer, since the next epoch may give them some.
            trial_s = _TRIAL_S + state.patience_s if sample.unused else _TRIAL_S
            if now - state.changed_at < trial_s:
                return state, ""
            # It keeps as many as the rate is worth. A tenth of a worker is taken for noise.
            count = max(limits.least, before.workers, math.ceil(worth - 0.1))
            return _go_back(state, sample, before, count)
    return _add_workers(state, sample, limits, starved_s)


def _add_workers(state: State, sample: Sample, limits: Limits, starved_s: float) -> Decision:
    """Ask for the workers that the verdict calls for, as far as the limits and the cores allow."""
    now, workers = sample.now, sample.workers
    wait = f"trainers wait {sample.waiting:.0%} of the time"
    more = min(sample.verdict.more_workers or 0, (_MOST_FACTOR - 1) * workers)
    if workers >= limits.most:
        reason = f"{wait}, but --max-np or the hosts' slots allow no more"
        return _stay(state, sample, "most", reason)
    # With no other host to go to, only as many are added as the idle cores can run.
    if sample.fitting is not None and not limits.has_unused_hosts:
        if not sample.fitting:
            return _stay(state, sample, "cores", f"{wait}, but every host's cores are full")
        more = min(more, sample.fitting)
    count = min(workers + more, limits.most)
    if now - state.shrunk_at < _REGRET_PATIENCES * state.patience_s:
        state = replace(_more_patient(state), shrunk_at=-math.inf)
    # The next step is judged against this sample only if the trainers were starved for all of the
    # time that its rate covers.
    is_clean = starved_s >= window_s(sample.rate) - SAMPLE_S
    state = replace(state, before=sample if is_clean else None, tried=None, obstacle="")
    state = _note_need(state, sample, count)
    return _want(state, sample, count, wait)


def _go_back(state: State, sample: Sample, before: Sample, count: int) -> Decision:
    """Return to `count` workers after a growth that did not pay, and put off the next try."""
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
    if count == state.wanted:
        return state, _staying(sample, reason)
    return _want(state, sample, count, reason)


def _more_patient(state: State) -> State:
    return replace(state, patience_s=min(2 * state.patience_s, _MOST_PATIENCE_S))


def _shrink(state: State, sample: Sample, limits: Limits) -> Decision:
    """Lower the count to the most that any trainer has needed, over a whole patience of reading.

    It keeps enough workers for the caches.
    """
    state = _note_need(state, sample, _need(state, sample))
    count = max(limits.least, sample.caching, *(n for d in state.demands.values() for n in d.needs))
    count = min(count, max(sample.workers, limits.least))
    histories = [state.demands[trainer].needs for trainer in sample.reading]
    if count >= state.wanted or max(map(len, histories)) * SAMPLE_S < state.patience_s:
        return state, ""
    # The oldest needs are about to drop out. If they alone hold the count up, it waits for that, so
    # as to shrink in one step and not in two.
    ramp = round((window_s(sample.rate) + _LAG_S) / SAMPLE_S)
    if any(max(needs[ramp:] or needs) < count <= max(needs) for needs in histories):
        return state, ""
    reason = f"{count} would have fed the trainers for the last {state.patience_s:g} s of reading"
    if not sample.is_busy_known and not _last_starved(state, sample):
        reason = "the trainers are fed, and only a try can show whether fewer will do"
    # What was needed with more workers says little once they are gone.
    demands = {
        t: replace(d, needs=() if t in sample.reading else d.needs)
        for t, d in state.demands.items()
    }
    return _want(replace(state, shrunk_at=sample.now, demands=demands), sample, count, reason)


def _need(state: State, sample: Sample) -> int:
    """How many workers would feed the trainers at this sample, with some headroom.

    Where the workers' busy time is not known, it goes by what each worker gave when the trainers
    were last starved. Without such a sample, it tries a quarter fewer workers.
    """
    load = sample.busy
    if not sample.is_busy_known:
        if not (full := _last_starved(state, sample)):
            return max(math.ceil(_HEADROOM * load), math.floor(_PROBE * sample.workers))
        load = max(load, full.workers * sample.rate / full.rate)
    return math.ceil(_HEADROOM * load)


def _last_starved(state: State, sample: Sample) -> Sample | None:
    """The last starved sample of the reader with the lowest id. It shows what a worker can give.

    One reader stands for all, since `_note_need` gives such a sample to each that is reading. The
    result is None if that reader has none, or if elements cost less now, as from a cache.
    """
    full = state.demands[min(sample.reading)].starved
    if not (full and full.rate and sample.rate):
        return None
    is_cheaper = sample.cpu_cores / sample.rate < _CHEAPER * full.cpu_cores / full.rate
    return None if is_cheaper else full


def _note_need(state: State, sample: Sample, need: int) -> State:
    """Add a number of workers to the recent needs of each trainer that is reading."""
    demands, kept = dict(state.demands), round(state.patience_s / SAMPLE_S)
    for trainer in sample.reading:
        own = demands[trainer]
        starved = sample if _is_starved(sample) else own.starved
        demands[trainer] = replace(own, needs=(*own.needs, need)[-kept:], starved=starved)
    return replace(state, demands=demands)


def _want(state: State, sample: Sample, count: int, reason: str) -> Decision:
    """Set the wanted number of workers, with a line for the log if it changes."""
    if count == state.wanted:
        return state, ""
    verb = "growing" if count > sample.workers else "shrinking"
    line = f"{verb} from {sample.workers} to {count} workers: {reason}"
    state = replace(state, wanted=count, decided_at=sample.now)
    return state, _staying(sample, reason) if count == sample.workers else line


def _stay(state: State, sample: Sample, obstacle: str, reason: str) -> Decision:
    """Keep the count, with a line for the log unless the same kind of obstacle was named last."""
    if obstacle == state.obstacle:
        return state, ""
    return replace(state, obstacle=obstacle), _staying(sample, reason)


def _staying(sample: Sample, reason: str) -> str:
    noun = "worker" if sample.workers == 1 else "workers"
    return f"staying at {sample.workers} {noun}: {reason}"
