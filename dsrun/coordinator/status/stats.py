"""Builds the report of `dsrun status`: adds measurements to the coordinator's list of servers.

The servers are the workers and TensorFlow's dispatchers, and a *group* is the workers of one
dispatcher. Each rank's *agent*, the process that runs its servers, reports their CPU time and
memory. Each worker reports the totals of its *runners*, the processes that run the user's
pipelines. Data for TensorFlow's own (*stock*) reader goes through TensorFlow's own server, which
counts nothing.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Mapping, Sequence

from dsrun.coordinator.registry import Registry
from dsrun.coordinator.status import bottleneck
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.coordinator.streams.runner_calls import RunnerCalls
from dsrun.net.messages import extend
from dsrun.net.messages.agents import DISPATCHER, WORKER, AgentHeartbeat, ServerUsage
from dsrun.net.messages.status import (
    CacheStats,
    CacheUse,
    DispatcherInfo,
    DispatcherStats,
    Report,
    Status,
    TrainerStats,
    WorkerInfo,
    WorkerStats,
)


@dataclasses.dataclass(frozen=True)
class Sources:
    """The parts of the coordinator that the figures come from."""

    registry: Registry
    epochs: Epochs
    runners: RunnerCalls
    heartbeats: Mapping[int, AgentHeartbeat]  # Of the agents, by rank.

    def heartbeat(self, rank: int | None) -> AgentHeartbeat:
        """The latest heartbeat of a rank's agent, or an empty one."""
        return (None if rank is None else self.heartbeats.get(rank)) or AgentHeartbeat()


def report(
    status: Status, trainers: Sequence[TrainerStats], sources: Sources, now: float
) -> Report:
    """Add each server's measurements, the trainers', and the verdict on them to a status."""
    registry = sources.registry
    ranks = {a.group: a.rank for a in registry.agents.values() if a.runs_dispatcher}
    dispatchers = [
        _dispatcher(info, sources.heartbeat(ranks.get(info.index))) for info in status.dispatchers
    ]
    workers = [_worker(info, sources, now) for info in status.workers]
    stock = _groups_read_by_tensorflow(workers, trainers, sources.epochs)
    # A worker that serves only stock readers gets unknown rates, in place of a misleading 0.
    for worker in workers:
        is_stock = worker.dispatcher in stock or sources.heartbeat(worker.rank).relayed
        if is_stock and registry.has_tensorflow and not worker.elements_per_s:
            worker.counted = False
            worker.elements_per_s = worker.bytes_per_s = worker.making = worker.sending = None
    verdict = bottleneck.judge(status.state, workers, trainers, len(dispatchers))
    figures = {"dispatchers": dispatchers, "workers": workers, "trainers": trainers}
    whole = extend(status, Report, **figures, verdict=verdict, time=round(time.time(), 3))
    whole.caches = _caches(each.caches for each in sources.runners.heartbeats.values())
    return whole


def _caches(by_worker: Iterable[Sequence[CacheUse]]) -> list[CacheStats]:
    """Sum up each cache over the workers that hold some of it."""
    caches: dict[str, CacheStats] = {}
    for uses in by_worker:
        for use in uses:
            total = caches.setdefault(use.name, CacheStats(use.name, workers=0, hit_rate=None))
            total.size_bytes += use.size_bytes
            total.hits, total.misses = total.hits + use.hits, total.misses + use.misses
            if total.hits or total.misses:
                total.hit_rate = round(total.hits / (total.hits + total.misses), 3)
        for name in {use.name for use in uses}:
            caches[name].workers += 1
    return [caches[name] for name in sorted(caches)]


def _dispatcher(info: DispatcherInfo, heartbeat: AgentHeartbeat) -> DispatcherStats:
    """A dispatcher's entry, with its use of CPU and memory."""
    stats, used = extend(info, DispatcherStats), heartbeat.usage.servers.get(DISPATCHER)
    if used:
        stats.cpu_cores, stats.memory_bytes = used.cpu_cores, used.memory_bytes
        stats.cpu_s = used.cpu_s
    return stats


def _worker(info: WorkerInfo, sources: Sources, now: float) -> WorkerStats:
    """A worker's entry, with its use of CPU and memory, its totals and its recent rates."""
    stats, usage = extend(info, WorkerStats), sources.heartbeat(info.rank).usage
    used = usage.servers.get(WORKER, ServerUsage())
    stats.cpu_cores, stats.memory_bytes = used.cpu_cores, used.memory_bytes
    stats.cpu_s, stats.idle_cores = used.cpu_s, usage.idle_cores
    window = sources.runners.windows.get(info.incarnation)
    if window and window.since is not None:
        stats.up_s = round(now - window.since, 1)
        totals = window.latest
        stats.elements, stats.bytes = int(totals["elements"]), int(totals["bytes"])
        stats.making_s, stats.sending_s = (round(totals[n], 3) for n in ("making_s", "sending_s"))
    if rates := window and window.rates(now):
        stats.elements_per_s = round(rates["elements"], 3)
        stats.bytes_per_s = round(rates["bytes"], 3)
        # These two are sums over all of the worker's connections, and so can exceed 1.
        stats.making = min(1.0, round(rates["making_s"], 3))
        stats.sending = min(1.0, round(rates["sending_s"], 3))
    return stats


def _groups_read_by_tensorflow(
    workers: Sequence[WorkerStats], trainers: Sequence[TrainerStats], epochs: Epochs
) -> set[int]:
    """The groups whose data goes through TensorFlow's own server, which counts nothing.

    Those are the groups with an open epoch that says so, and those whose trainers receive data
    while all of their workers report none.
    """
    known = {e.stream.dispatcher for e in epochs.open.values() if e.stream.by_tensorflow}
    receiving = {trainer.dispatcher for trainer in trainers if trainer.bytes_per_s}
    sending = {worker.dispatcher for worker in workers if worker.elements_per_s != 0}
    return known | (receiving - sending)
