"""The runners of an offloaded loader, and what that loader keeps from pass to pass."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.service import LoaderService
from dsrun.client.loaders.splits import LocalShare
from dsrun.client.target import Target
from dsrun.errors import PipelineError
from dsrun.frameworks.python import packing
from dsrun.frameworks.python.local_image import LocalImage
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.iterables.fetcher import Batching
from dsrun.frameworks.pytorch.iterables.stream_task import StreamTask
from dsrun.frameworks.pytorch.offload import libraries, summary
from dsrun.frameworks.pytorch.offload.map_task import MapTask
from dsrun.frameworks.pytorch.offload.read_ahead import Verdict
from dsrun.frameworks.pytorch.offload.trials import Trials
from dsrun.frameworks.pytorch.private import is_iterable
from dsrun.net.payload import Arrival
from dsrun.process import templates

_HEAD_START_S = 1.0
_SHORT_S = 0.5  # About what it takes to pack a task, and to check a host.
_POLL_S = 0.01


class Wishes(NamedTuple):
    """The options of `offload`."""

    local_workers: int | None
    is_required: bool


class OffloadedLoader:
    """It must not refer to its loader, with which it ends."""

    def __init__(
        self, name: str, find: Callable[[], Target], wishes: Wishes, chosen: object
    ) -> None:
        """`chosen` is how the user named the service."""
        self.chosen, self.wishes, self.sampler_verdict = chosen, wishes, Verdict()
        self.count_pass = itertools.count().__next__
        self.service = LoaderService(find, name, outlasts=True)
        self.lengths_s: list[float] = []  # Of the latest pass, once one has begun.
        self.verdicts: list[str] = []  # Why the latest pass ran as streams, once that is known.
        self.torchs_because = ""  # Why torch's own workers load it.
        summary.count(name, self.service.meter)
        weakref.finalize(self, self.service.close)


class Workers:
    """Stands in for one set of torch's workers. Making it forks the trainer, as torch would."""

    def __init__(self, loader: Any, offloaded: OffloadedLoader, state_every: int = 0) -> None:
        """It keeps no reference to `offloaded`, since its threads may outlive that."""
        self.count, lengths_s = loader.num_workers, offloaded.lengths_s
        service, (local, self._is_required) = offloaded.service, offloaded.wishes
        self._is_first = not lengths_s
        former_s = next(filter(math.isfinite, lengths_s), 0.0)
        lengths_s[:] = [math.inf]
        self._verdicts, self.were_streams = offloaded.verdicts, any(offloaded.verdicts)
        self._has_init = loader.worker_init_fn is not None
        helpers = self.count if local is None else local
        self._local = LocalShare(helpers, local or self.count, former_s)
        task = _task(loader, state_every)
        image = LocalImage(task, Arrival([], []), functools.partial(_pack, task))
        service.begin_pass()
        self.provider = provider = CheckedRunners(service, image)
        self.close = weakref.finalize(self, _end, provider, lengths_s, time.monotonic())
        # A stream that has begun here may have to stay, so one that must not begins on the service.
        share = self._local._replace(helpers=0) if self._is_required else self._local
        provider.streams = min(share.helpers, self.count) * is_iterable(loader)
        if 0 < former_s < _SHORT_S and share.helpers:
            provider.not_before = time.monotonic() + _SHORT_S
        self.streams = RunnerPool(provider, self.count, share, ends_provider=False)
        if self._is_first and share.helpers:  # Nothing competes with the very first batch.
            (timer := threading.Timer(_HEAD_START_S, provider.begin)).daemon = True
            timer.start()
        else:
            provider.begin()

    def any_runners(self) -> RunnerPool:
        return RunnerPool(self.provider, 0, self._local, ends_provider=False)

    def decide(self, trials: Trials) -> str:
        """Why this pass must run as streams, or else nothing."""
        service = self.provider.service
        if service.distrusted or service.is_stuck:
            self._verdicts[:] = ["it stays local"]
        elif why := trials.need_for_streams(self.count, self._has_init, self._is_first):
            self.note_streams(why)
        else:
            self._verdicts[:] = [""]
        return self._verdicts[0]

    def note_streams(self, why: str) -> str:
        self._verdicts[:] = [why]
        meter = self.provider.service.meter
        meter.note = meter.note or f"It runs as torch's {self.count} stream(s), because {why}."
        return why

    def await_offload(self) -> None:
        """Where it is required: until a host has matched, or none can."""
        provider, service = self.provider, self.provider.service
        while self._is_required and not (provider.has_match or provider.obstacle):
            if service.absence:
                if self._is_first:
                    raise stays_local(service.name, service.absence)
                return
            self.streams.check()
            time.sleep(_POLL_S)
        self.check_offload()

    def check_offload(self) -> None:
        if self._is_required and (why := self.provider.obstacle):
            raise stays_local(self.provider.service.name, why)


def _end(provider: CheckedRunners, lengths_s: list[float], start: float) -> None:
    lengths_s[0] = time.monotonic() - start
    provider.close()


def stays_local(name: str | None, why: str) -> PipelineError:
    return PipelineError(
        f"The loader of {name} would stay on this host, and offload is required. {why}"
    )


def _task(loader: Any, state_every: int) -> StreamTask:
    size = (loader.batch_size or 1) if private.is_batched(loader) else None
    parts = (
        loader.dataset,
        libraries.collation_of(loader),
        loader.worker_init_fn,
        Batching(size, loader.drop_last),
    )
    return (StreamTask if is_iterable(loader) else MapTask)(*parts, loader.num_workers, state_every)


def _pack(task: StreamTask, key: bytes, whole: list[str], on_code: Callable[[], object]) -> Any:
    return packing.pack(task, key, "the dataset", templates.TORCH, whole, on_code)
