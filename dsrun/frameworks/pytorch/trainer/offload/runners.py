"""Starts an offloaded loader's runners, and finds out how they may share its batches.

A *runner* makes batches in place of one of torch's workers. It is a process on the service, or a
fork of the trainer, and a host of the service is used only once its samples have matched a fork's.
A *stream* is the series of batches that one of torch's workers would make, on one runner.

To run as streams is always right, but uses no more runners than num_workers. So *trials* in forks
show whether any runner can make any batch of a map-style dataset. A doubt decides for streams.

The *trainer* is the user's training process, and a *pass* is one iteration over the loader. The
*task* is the dataset with its collation, which is pickled for the hosts. The *provider* starts the
runners and checks the hosts, by giving a host and a fork the same *probe*, a request for a few
samples. A *reading* is one runner's answers to probes. A loader *stays local* if only forks load
it. A *path* says where an object lies in the dataset.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dsrun import randomness
from dsrun.client.loaders import probes
from dsrun.client.loaders.batch_requests import BatchRequest, few_samples
from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.probes import Probe, Reading
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.service import LoaderService
from dsrun.client.loaders.splits import LocalShare
from dsrun.client.target import Target
from dsrun.config.offload_options import OffloadOptions
from dsrun.errors import PipelineError
from dsrun.frameworks.python import packing
from dsrun.frameworks.python.local_image import LocalImage
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.requests import Findings, TorchWorker, Trial
from dsrun.frameworks.pytorch.runner.map_tasks import MapTask
from dsrun.frameworks.pytorch.runner.stream_task import Batching, StreamTask
from dsrun.frameworks.pytorch.trainer.offload import libraries, summary
from dsrun.net.payload import Arrival
from dsrun.process import templates

# In a loader's first pass, the work for the service waits for the first batch, but at most this
# long.
_HEAD_START_S = 1.0
_SHORT_S = 0.5  # About what it takes to pack a task, and to check a host.
_POLL_S = 0.01
_STAYS_LOCAL = "it stays local"
_SAMPLE_FAILS = "one of its first samples fails"


@dataclasses.dataclass
class PassHistory:
    """What a loader's earlier passes have shown. Threads that outlive the loader may update it."""

    has_begun: bool = False
    may_read_ahead: bool = True  # Until the sampler is seen to be changed by early reads.
    latest_s: float = 0.0  # How long the latest set of runners lasted, or 0 until it has ended.
    is_decided: bool = False  # Whether the trials have ever come to a result.
    streams_because: str = ""  # Why the latest result was to run as streams, or else nothing.


class OffloadedLoader:
    """What an offloaded loader keeps from pass to pass, such as its connection to the service.

    It must not refer to its loader, since it is dropped when that loader is collected. `key` holds
    the service's config, the options and the process id that it was made for, so that it can be
    replaced when one of them changes. `find` looks the service up.
    """

    def __init__(
        self, name: str, find: Callable[[], Target], options: OffloadOptions, key: object
    ) -> None:
        self.key, self.options, self.history = key, options, PassHistory()
        self.count_pass = itertools.count().__next__
        # `outlasts` lets the loader go on in forks while the service is away.
        self.service = LoaderService(find, name, outlasts=True)
        self.needs_torch_because = ""  # Why torch's own workers load it, or else nothing.
        summary.add(name, self.service.meter)
        weakref.finalize(self, self.service.close)


class LoaderRunners:
    """The runners that stand in for one set of torch's workers, and last as those would.

    Making it forks the trainer, as torch would. `stream_pool` has one runner for each of the
    `count` workers. `state_every` is as in StreamTask.
    """

    def __init__(self, loader: Any, offloaded: OffloadedLoader, state_every: int = 0) -> None:
        # It keeps no reference to `offloaded`, since its threads may outlive that.
        service, history, options = offloaded.service, offloaded.history, offloaded.options
        local_workers, self._is_required = options.local_workers, options.is_required
        self.count, self._has_init = loader.num_workers, loader.worker_init_fn is not None
        self._history, self._is_first, former_s = history, not history.has_begun, history.latest_s
        self.ran_as_streams = bool(history.streams_because)
        history.has_begun, history.latest_s = True, 0.0
        # Helpers are forks that load while the service is too slow. The second number is how many
        # forks load where the service can't be used at all, which is never 0.
        helpers = self.count if local_workers is None else local_workers
        self._local = LocalShare(helpers, local_workers or self.count, former_s)

        task = _task_for(loader, state_every)
        # This forks the trainer as it is now. All later forks for these runners are made from that
        # copy.
        image = LocalImage(task, Arrival([], []), functools.partial(_pack, task))
        service.begin_pass()
        self.provider = provider = CheckedRunners(service, image)
        self.close = weakref.finalize(self, _end, provider, history, time.monotonic())

        # A stream that has begun in a fork may be unable to move. So where offloading is required,
        # streams begin on the service.
        share = self._local._replace(helpers=0) if self._is_required else self._local
        if private.is_iterable(loader):
            # A host whose link is slower than so many streams in forks is not used.
            provider.streams = min(share.helpers, self.count)
        # If the last pass was over before a host could have helped, this one turns to the hosts
        # only once it has lasted longer.
        if 0 < former_s < _SHORT_S and share.helpers:
            provider.not_before = time.monotonic() + _SHORT_S
        self.stream_pool = RunnerPool(provider, self.count, share, ends_provider=False)
        # Pickling and checking hosts would compete with the forks for the very first batch. The
        # provider begins by itself once that batch is made, or else after the head start.
        if self._is_first and share.helpers:
            timer = threading.Timer(_HEAD_START_S, provider.begin)
            timer.daemon = True
            timer.start()
        else:
            provider.begin()

    def new_pool(self) -> RunnerPool:
        """Starts a pool in which any runner makes any batch, on all of the service's workers."""
        return RunnerPool(self.provider, 0, self._local, ends_provider=False)

    def decide(self, trials: Trials) -> str:
        """Runs the trials, and returns why this pass must run as streams, or else nothing."""
        service = self.provider.service
        if service.distrusted or service.cannot_travel:
            # A host has given a wrong batch, or the task could not be sent, so only forks load.
            why = _STAYS_LOCAL
        elif why := trials.need_for_streams(self.count, self._has_init, self._is_first):
            self.note_streams(why)
        self._history.streams_because, self._history.is_decided = why, True
        return why

    def note_streams(self, why: str) -> None:
        """Records why the loader runs as streams, for its next pass and for the user."""
        self._history.streams_because = why
        meter = self.provider.service.meter
        meter.note = meter.note or f"It runs as torch's {self.count} stream(s), because {why}."

    def await_offload(self) -> None:
        """With `required=True`, waits until a host has matched, and raises if none can.

        A service that is away is an error only in the loader's first pass. In later passes, forks
        load until it is back.
        """
        provider, service = self.provider, self.provider.service
        while self._is_required and not (provider.has_match or provider.obstacle):
            if service.absence:
                if self._is_first:
                    raise stays_local(service.name, service.absence)
                return
            self.stream_pool.check()
            time.sleep(_POLL_S)
        self.check_offload()

    def check_offload(self) -> None:
        """With `required=True`, raises if the service can no longer be used."""
        if self._is_required and (why := self.provider.obstacle):
            raise stays_local(self.provider.service.name, why)


def _end(provider: CheckedRunners, history: PassHistory, start: float) -> None:
    """Ends a set of runners, and records how long it has lasted."""
    history.latest_s = time.monotonic() - start
    provider.close()


def stays_local(name: str | None, why: str) -> PipelineError:
    """The error for a loader that can't be offloaded, although that is required."""
    return PipelineError(
        f"The loader of {name} would stay on this host, and offload is required. {why}"
    )


def _task_for(loader: Any, state_every: int) -> StreamTask:
    """The task that the runners get: the loader's dataset, collation and batching."""
    kind = StreamTask if private.is_iterable(loader) else MapTask
    size = (loader.batch_size or 1) if private.is_batched(loader) else None
    collate, batching = libraries.collation_of(loader), Batching(size, loader.drop_last)
    return kind(
        loader.dataset, collate, loader.worker_init_fn, batching, loader.num_workers, state_every
    )


def _pack(task: StreamTask, key: bytes, whole: list[str], on_code: Callable[[], object]) -> Any:
    return packing.pack(task, key, "the dataset", templates.TORCH, whole, on_code)


def _batches_in(findings: Findings) -> Any:
    return findings.batches


def first_samples_probe(worker: TorchWorker, requests: Sequence[BatchRequest]) -> Probe:
    """A request for a few of these batches' samples from a new `worker`, to compare hosts by."""
    return Probe(Trial(worker, [], few_samples(requests), worker.entropy), _batches_in)


def draws_from(path: str) -> str:
    """The reason for streams, where samples draw from the unseeded generator at `path`."""
    return f"it draws from {path}, which does not follow torch's seed"


class Trials:
    """Experiments that show whether a dataset's batches depend on which runner makes them.

    They are for one pass, whose first batches are `requests`. `first` is the plain trial, with
    which the others are compared, and with which hosts are checked.
    """

    def __init__(
        self, provider: CheckedRunners, worker: TorchWorker, requests: Sequence[BatchRequest]
    ) -> None:
        self._provider, self._worker = provider, worker
        self.first = first_samples_probe(worker, requests)
        self.unseeded: list[str] = []  # Paths of the generators that ignore torch's seed.
        # These requests have other samples and other seeds. A trial makes them first, to see
        # whether that changes the samples that follow.
        self._others = few_samples([r._replace(indices=r.indices[::-1]) for r in requests[::-1]])
        self._others = [request._replace(seed=request.seed + 1) for request in self._others]

    def need_for_streams(self, workers: int, has_init: bool, is_first_pass: bool) -> str:
        """Runs the trials, and returns why the loader must run as streams, or else nothing.

        `workers` is the loader's num_workers, and `has_init` says that it has a worker_init_fn. In
        the first pass, this may also wait to see whether the dataset can be sent to the service.
        """
        provider, worker, trial = self._provider, self._worker, self.first.request
        provider.await_begin()
        # The second trial shows the same samples as the plain one, but in a worker with another
        # base seed, and after making other samples and one of the very same requests.
        reseeded = worker._replace(
            base_seed=randomness.derive(worker.base_seed), entropy=worker.entropy + 1
        )
        again = trial._replace(worker=reseeded, earlier=[*self._others[:2], trial.shown[-1]])
        reading = provider.in_thread(functools.partial(self._read, again))
        could_fork = provider.sides.has_local
        # A sample may fail only in forks. A host's check shows that, and hosts then answer the
        # trials.
        if any(provider.reference().failures):
            provider.await_host()
        if any((plain := provider.reference()).failures):
            return _SAMPLE_FAILS
        # If forks have been given up meanwhile, the second trial is repeated on a host.
        used = reading.result() if provider.sides.has_local == could_fork else self._read(again)
        if any(used.failures):
            return _SAMPLE_FAILS
        before, after = plain.values[0], used.values[0]
        if before.asks_for_worker or after.asks_for_worker:
            return "its samples ask for their worker's id or seed"
        # A generator that starts in the same state under both base seeds does not follow torch's
        # seed.
        self.unseeded = [
            path for path, _ in sorted(before.generators.items() & after.generators.items())
        ]
        if drawn := (before.drawn | after.drawn).intersection(self.unseeded):
            return draws_from(min(drawn))
        if after.growing:
            return f"{after.growing[0]} grows with each sample"
        if self._differs(plain, used):
            return "its samples depend on those before them"
        if has_init and workers > 1 and self._differs_as_worker(workers - 1, plain):
            return "worker_init_fn makes its workers differ"
        # If the samples draw random numbers and the dataset can't be sent, only forks will load it.
        # As streams they draw exactly what torch's workers would.
        return _STAYS_LOCAL if before.drawn and is_first_pass and not provider.travels() else ""

    def _differs_as_worker(self, worker_id: int, plain: Reading) -> bool:
        """Whether another worker differs from worker 0, even when it is given the same seed."""
        # torch seeds a worker with the base seed plus its id, so this gives it the seed of worker
        # 0.
        base_seed = (self._worker.base_seed - worker_id) % 2**63
        worker = self._worker._replace(id=worker_id, base_seed=base_seed)
        other = self._read(self.first.request._replace(worker=worker))
        if any(other.failures) or other.values[0].values != plain.values[0].values:
            return True
        return self._differs(plain, other)

    def _read(self, trial: Trial) -> Reading:
        return self._provider.read([self.first._replace(request=trial)])

    def _differs(self, plain: Reading, other: Reading) -> bool:
        """Whether two trials gave different samples.

        Fields that also differ between repeats of the plain trial, such as a time, do not count.
        """
        again = self.first.request
        return probes.compare(plain, other, lambda: self._read(again)).field is not None
