"""Gives the scaling policy its samples, and passes its decisions to the log and the launcher.

An *elastic* service grows and shrinks between --min-np and --max-np. `scaling_policy` decides how
many workers it should have, from a *sample* of the status once a second. The launcher, which is the
`dsrun` command that started the service, then starts or dismisses workers. Workers that someone has
added with `dsrun join` count too, but are not the launcher's.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import sys
from collections.abc import Callable

from dsrun import logs
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator import scaling_policy
from dsrun.coordinator.registry import Registry
from dsrun.coordinator.scaling_policy import Limits, Sample, State
from dsrun.coordinator.status.bottleneck import SPARE_CORES
from dsrun.net.messages.launch import Room, Wanted
from dsrun.net.messages.status import Report

_log = logging.getLogger(__name__)

# The least CPU that a worker is taken to use, so that idle workers don't seem to cost nothing.
_LEAST_CORES = 0.01


class Scaler:
    """Keeps track of how many workers the service should have. It starts and stops none itself.

    It runs where the service is elastic, or has metrics that an outside autoscaler may act on.
    """

    def __init__(
        self, options: ServiceOptions, registry: Registry, report: Callable[[], Report]
    ) -> None:
        self._options, self._registry, self._report = options, registry, report
        self._is_elastic = bool(options.least_workers or options.most_workers)
        # Sends a message to the launcher. It is None unless `dsrun` has started an elastic service.
        self._tell = registry.appointment.tell if self._is_elastic else None
        self._room: Room | None = None  # How many workers the launcher could start.
        self._state: State | None = None
        self._joined = 0  # How many workers of `dsrun join` are up.
        self._due = 0.0  # When the next sample is.

    @property
    def wanted(self) -> int | None:
        return self._state.wanted if self._state else None

    def set_room(self, room: Room) -> None:
        """Note how many workers the launcher could start. The first call begins the scaling."""
        self._room = room
        self._state = self._state or State(room.wanted)

    def tick(self) -> None:
        """Take a sample if one is due, let the policy decide, and tell the launcher any change."""
        now, options = self._registry.clock(), self._options
        # If there is a launcher to tell, scaling begins once that has reported its room. If there
        # is none, the wanted number is only shown in the status and the metrics. It is then worked
        # out only for a service that is elastic or has a metrics port.
        is_used = self._room if self._tell else self._is_elastic or options.metrics_port
        if not is_used or now < self._due:
            return
        # Samples keep a steady rhythm, but after a delay they don't come in a burst.
        self._due = max(self._due + scaling_policy.SAMPLE_S, now + scaling_policy.SAMPLE_S / 2)
        sample = sample_of(self._report(), now, options.cache_bytes)
        limits = Limits(options.least_workers or 1, options.most_workers or sys.maxsize)
        before = self._state or State(max(sample.workers, limits.least))
        # The workers of `dsrun join` are added to the wanted number and to the limits, and taken
        # off again in what the launcher is told.
        if room := self._room:
            launched = self._registry.launched
            joined = sum(
                w.state == "up" and r not in launched for r, w in self._registry.workers.items()
            )
            before = dataclasses.replace(before, wanted=before.wanted + joined - self._joined)
            limits = Limits(limits.least + joined, room.most + joined, room.has_unused_hosts)
            self._joined = joined
        self._state, line = scaling_policy.decide(before, sample, limits)
        if line:
            event = logs.event("scaling", workers=sample.workers, wanted=self._state.wanted)
            _log.log(logging.INFO if self._is_elastic else logging.DEBUG, "%s", line, extra=event)
        if self._tell and self._state.wanted != before.wanted:
            self._tell(Wanted(self._state.wanted - self._joined))


def sample_of(report: Report, now: float, cache_bytes: int) -> Sample:
    """Reduce a status report to what the policy needs.

    `cache_bytes` is one worker's room for caches.
    """
    up = [worker for worker in report.workers if worker.state == "up"]
    serving = [worker for worker in report.workers if worker.is_running]
    reading = [trainer for trainer in report.trainers if trainer.state == "reading"]
    cpu_cores = sum(worker.cpu_cores or 0 for worker in serving)
    # Workers on one host report the same idle cores, so each host counts once.
    idle = {worker.host: worker.idle_cores for worker in up if worker.idle_cores is not None}
    cores_each = max(cpu_cores / max(len(serving), 1), _LEAST_CORES)
    # `fitting` below is how many more workers the idle cores could run, at `cores_each` for each.
    # Adding half of `cores_each` rounds that to the nearest whole worker. At least SPARE_CORES is
    # added, since even a busy host has that much left for workers that mostly wait.
    spare_cores = sum(idle.values()) + max(cores_each / 2, SPARE_CORES)
    return Sample(
        now=now,
        workers=len(up),
        verdict=report.verdict,
        connected=frozenset(trainer.id for trainer in report.trainers),
        reading=frozenset(trainer.id for trainer in reading),
        rate=sum(trainer.elements_per_s or 0 for trainer in reading),
        waiting=max((trainer.starved or 0 for trainer in reading), default=0),
        # A worker is not `counted` if TensorFlow's own server sends its data, which dsrun can't
        # measure. It is then taken to be fully busy.
        busy=sum(min(1, (w.making or 0) + (w.sending or 0)) if w.counted else 1 for w in serving),
        # The report lists epochs only for tf.data streams that prefetch on the workers. Those
        # workers also work while no trainer is asking, so `busy` comes out too low.
        is_busy_known=not report.epochs,
        # These workers are up but deliver nothing, as when they are still importing.
        unused=sum(worker.counted and not worker.elements_per_s for worker in up),
        cpu_cores=cpu_cores,
        fitting=int(spare_cores / cores_each) if idle else None,
        # It takes this many workers to hold the largest cache.
        caching=max(
            (math.ceil(cache.size_bytes / cache_bytes) for cache in report.caches), default=0
        ),
    )
