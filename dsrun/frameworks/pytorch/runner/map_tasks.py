"""The tasks that make a map-style dataset's batches in a runner.

A *runner* is a process that makes batches in place of one of torch's workers. A *task* is pickled
in the trainer, the user's training process. A runner calls its `start` once, and then `make` for
each request. `make` returns the result and how many batches that holds, and tells `at` the position
of each sample before loading it, so that an error or a crash can be blamed on that sample.

A *stream* is the series of batches that one of torch's workers would make, and its *bookmark* says
how far the trainer has read it. A *snapshot* is a pickle of a persistent worker's dataset between
two passes. A *path* says where an object lies in the user's code, such as in which attribute of the
dataset. *Entropy* seeds the generators that would otherwise seed themselves from the system.
"""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Callable, Collection
from typing import Any

import torch.utils.data

from dsrun import randomness
from dsrun.client.loaders.batch_requests import BatchRequest
from dsrun.frameworks.python import entropy, generators
from dsrun.frameworks.python.batch_task import BatchTask, seeding_blocks
from dsrun.frameworks.python.cursor import At
from dsrun.frameworks.python.inheritance.outlines import SCALARS
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.requests import (
    AnyRunnerBatch,
    Findings,
    Item,
    NeedsItsStream,
    Pass,
    TorchWorker,
    Trial,
)
from dsrun.frameworks.pytorch.runner import collation, worker_setup
from dsrun.frameworks.pytorch.runner.stream_task import Fetcher, StreamTask
from dsrun.frameworks.pytorch.runner.worker_setup import ProcessGroupCopy
from dsrun.net import blobs, failures
from dsrun.net.payload import WHOLE, Arrival


@dataclasses.dataclass
class TorchBatchTask(BatchTask):
    """Fetches and collates a batch by its indices, as torch's DataLoader does."""

    def can_be_divided(self) -> bool:
        """Whether several runners can each make some rows of a batch, as under default_collate."""
        self.stacks = collation.is_default(self.collate)
        return super().can_be_divided()

    def collated(self, samples: Any) -> Any:
        return collation.apply(self.collate, samples, self.is_batched)

    def fetches_together(self) -> bool:
        dataset = self.dataset
        while type(dataset) is torch.utils.data.Subset:  # Its __getitems__ only passes the call on.
            dataset = dataset.dataset
        return bool(getattr(dataset, "__getitems__", None))


@dataclasses.dataclass
class SeededTask(TorchBatchTask):
    """The task of dsrun.torch.DataLoader, whose batches depend on their seeds alone.

    Every runner calls `worker_init` as worker 0, so that all make the same batches. Outside of that
    call, there is no worker info.
    """

    worker_init: Callable[[int], None] | None
    users_seed: int

    def __getstate__(self) -> dict[str, Any]:
        """Puts torch.distributed's rank first, since the user's objects may need it to load."""
        return {"_": ProcessGroupCopy(), **vars(self)}

    def user_code(self) -> list[Any]:
        return [*super().user_code(), self.worker_init]

    def start(self, arrival: Arrival) -> None:
        worker_setup.become_runner()
        if self.worker_init:
            seed = randomness.derive(self.users_seed, "start")
            randomness.seed_all(seed, arrival.generators)
            private.set_worker(0, 1, seed, self.dataset)
            self.worker_init(0)
            private.replace_worker_info(None)
        super().start(arrival)


@dataclasses.dataclass
class MapTask(StreamTask):
    """The task of torch's own DataLoader, when it is offloaded with a map-style dataset.

    A runner gets requests of only one of three kinds:

    - A `ChunkRequest`: it stands in for one of torch's workers, and makes that worker's batches in
      order, as `StreamTask` does.
    - An `AnyRunnerBatch`: it makes whichever batches it is given.
    - A `Trial`: it watches the dataset make a few samples, to show which of those two is right.
    """

    may_read_a_queue = False
    # A runner that takes over from a lost one need not reach the same checksum: the indices are
    # given, so no sample can be lost or repeated.
    must_repeat_after_a_loss = False

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self._batch_task: TorchBatchTask | None = None

    def make(self, request: Any, chain: int, at: At) -> tuple[Any, int]:
        """Answers a request of any of the three kinds, and returns how many batches that has made.

        If an `AnyRunnerBatch` draws from one of its `unseeded` generators, which torch's seed does
        not reach, the answer is NeedsItsStream in place of the batch.
        """
        if isinstance(request, Trial):
            return self._run_trial(request, at), 0
        if not isinstance(request, AnyRunnerBatch):
            return super().make(request, chain, at)
        task = self._batch_task or self._start_as(request.worker)
        self.take_shared(request.shared)
        task.entropy = request.worker.entropy
        if not request.unseeded:
            return task.make(request.batch, chain, at)
        made, drawn = _made_and_drawn(task, request.batch, at, request.unseeded)
        return (NeedsItsStream(min(drawn)) if drawn else made), 1

    def _new_fetcher(self, begun: Pass, state: Any) -> Fetcher:
        return _IndexedFetcher(
            self._new_batch_task(),
            lambda offset: self._bookmark.indices[begun.number][offset],
            # The checksum is compared only after a snapshot, and the first pass has none.
            keeps_checksum=begun.number > 0,
        )

    def _must_repeat_to_move(self) -> bool:
        """Whether a stream may move to this runner only if it reaches the bookmark's checksum.

        That is so after a snapshot, which may lack some of the dataset's state. Only the checksum
        would show that.
        """
        return self._bookmark.snapshot is not None

    def _new_batch_task(self) -> TorchBatchTask:
        is_batched = self.batching.size is not None
        return TorchBatchTask(self.dataset, self.collate, is_batched, skips=False)

    def _start_as(self, worker: TorchWorker) -> TorchBatchTask:
        """Sets this process up as one of torch's workers, and returns the task for its batches."""
        worker_setup.become_worker(worker.id, self.workers, worker.base_seed, self.dataset)
        entropy.SOURCE.seed(worker.entropy)
        if self.worker_init:
            self.worker_init(worker.id)
        self._batch_task = self._new_batch_task()
        # No generator is listed as known, so the task finds and seeds all of them by their paths.
        self._batch_task.start(Arrival([], []))
        return self._batch_task

    def _run_trial(self, trial: Trial, at: At) -> Findings:
        """Makes the trial's batches, and reports what the dataset did meanwhile."""
        self._batch_task = None
        task = self._start_as(trial.worker)
        started, values = _generator_checksums(task), _scalars(task)
        spy = _WorkerInfoSpy(private.replace_worker_info(None))
        private.replace_worker_info(spy)
        made, sizes, drawn = [], [], set[str]()
        task.entropy = trial.entropy
        for request in *trial.earlier, *trial.shown:
            batch, paths = _made_and_drawn(task, request, at, started)
            made.append(batch)
            drawn |= paths
            sizes.append(_sizes(task))
        shown = made[len(trial.earlier) :]
        # Three batches are enough to show what grows.
        return Findings(shown, started, values, _growing_paths(sizes[:3]), spy.was_asked, drawn)


class _IndexedFetcher(Fetcher):
    """Reads a map-style dataset as a stream, under the worker's running random state.

    `indices` returns the indices of the batch at an offset in the stream.
    """

    is_stateful = False

    def __init__(
        self, task: TorchBatchTask, indices: Callable[[int], Any], keeps_checksum: bool
    ) -> None:
        self._task, self._indices, self._keeps_checksum = task, indices, keeps_checksum
        self.has_ended = False

    def read(self, offset: int, at: At) -> Item:
        latest = WHOLE  # The position of the sample that is being loaded.
        # The seed of 0 is not used, since `fetch` does not seed.
        request = BatchRequest(0, self._indices(offset))

        def note(position: int) -> None:
            nonlocal latest
            latest = position
            at(position)

        try:
            return Item(self._task.fetch(request, note))
        except Exception as error:
            return Item(failure=failures.describe(error, latest))

    def add_to_checksum(self, checksum: int, item: Item) -> int:
        return super().add_to_checksum(checksum, item) if self._keeps_checksum else checksum


class _WorkerInfoSpy:
    """Stands in for `get_worker_info()`'s result, and notes if the id or the seed is read.

    Those differ between workers, while `dataset` and `num_workers` are alike in all.
    """

    def __init__(self, info: Any) -> None:
        self._info, self.was_asked = info, False

    def __getattr__(self, name: str) -> Any:
        self.was_asked |= name not in ("dataset", "num_workers")
        return getattr(self._info, name)


def _generator_checksums(
    task: TorchBatchTask, paths: Collection[str] | None = None
) -> dict[str, str]:
    """A checksum of each random generator's state, by its path. `paths` selects among them."""
    held = dict(zip(["random", "numpy.random", "torch"], randomness.global_generators()))
    return {
        path: blobs.name_of([randomness.state_bytes(generator)])
        for path, generator in (held | task.held.found).items()
        if paths is None or path in paths
    }


def _made_and_drawn(
    task: TorchBatchTask, request: BatchRequest, at: At, paths: Collection[str]
) -> tuple[Any, set[str]]:
    """Makes a batch. Also returns those `paths` whose generators it has drawn from.

    A batch may be seeded again every few samples. So the generators' states are recorded after each
    seeding, and compared before the next one and at the end.
    """
    seeded, drawn = dict[str, str](), set[str]()

    def note_draws() -> None:
        drawn.update(path for path, _ in _generator_checksums(task, paths).items() ^ seeded.items())

    def seed(number: int) -> None:
        if seeded:
            note_draws()
        task.seed(number)
        seeded.update(_generator_checksums(task, paths))

    made = task.fetch(request, seeding_blocks(request, at, seed))
    note_draws()
    return made, drawn


def _scalars(task: TorchBatchTask) -> dict[str, str]:
    """Each plain value that the user's code holds, by its path, and this process's cores.

    These are what a worker_init_fn may have set.
    """
    walked = generators.walk(task.user_code())
    values = {path: repr(obj)[:100] for path, obj in walked if type(obj) in SCALARS}
    return values | {"cores": str(os.sched_getaffinity(0))}


def _sizes(task: TorchBatchTask) -> dict[str, tuple[int, bool]]:
    """The value of each integer that the user's code holds, and the length of each collection.

    Each comes with whether it is an integer. A dict that grows is most often a cache, and left out.
    """
    return {
        path: (obj, True) if type(obj) is int else (len(obj), False)
        for path, obj in generators.walk(task.user_code())
        if type(obj) in (int, list, set, collections.deque)
    }


def _growing_paths(sizes: list[dict[str, tuple[int, bool]]]) -> list[str]:
    """The paths of the collections and counters that have grown over three results of `_sizes`."""
    if len(sizes) < 3:
        return []
    growing = []
    for path, (first, is_integer) in sizes[0].items():
        second, third = (later.get(path, (0, False))[0] for later in sizes[1:])
        # A number that is drawn anew for each sample seldom grows by even steps.
        if first < second < third and (not is_integer or second - first == third - second):
            growing.append(path)
    return growing
