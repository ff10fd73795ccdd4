"""What runs in a runner for an offloaded map-style dataset: a stream, any batches, or a trial."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from dsrun import randomness
from dsrun.client.loaders.batch_requests import BatchRequest
from dsrun.frameworks.python import entropy, generators
from dsrun.frameworks.python.batch_task import seeding_blocks
from dsrun.frameworks.python.cursor import At
from dsrun.frameworks.python.inheritance.outlines import SCALARS
from dsrun.frameworks.pytorch import private, trainer_state
from dsrun.frameworks.pytorch.iterables.fetcher import Fetcher
from dsrun.frameworks.pytorch.iterables.requests import Item, Pass
from dsrun.frameworks.pytorch.iterables.stream_task import StreamTask
from dsrun.frameworks.pytorch.map_tasks import TorchBatches
from dsrun.net import blobs, failures
from dsrun.net.payload import WHOLE, Arrival


class Worker(NamedTuple):
    """One of torch's workers. `entropy` stands in for the system's."""

    id: int
    base_seed: int
    entropy: int


class AnyBatch(NamedTuple):
    """A batch that any runner can make. A new runner starts as `worker`, and stays that.

    The `fixed` generators do not follow torch's seed, and no sample was seen to draw from them.
    """

    batch: BatchRequest
    worker: Worker
    shared: list[bytes]
    fixed: list[str]


class Drew(NamedTuple):
    """In place of a batch that has drawn from a fixed generator. Only its stream can make it."""

    path: str


class Trial(NamedTuple):
    """For a runner that is thrown away: it makes the `earlier` batches, and then the `shown`."""

    worker: Worker
    earlier: list[BatchRequest]
    shown: list[BatchRequest]
    entropy: int


class Findings(NamedTuple):
    """`generators` and `values` are checksums by path, as they were after worker_init_fn."""

    batches: list[Any]
    generators: dict[str, str]
    values: dict[str, str]
    growing: list[str]  # The paths of counters and lists that have grown with each batch.
    asks_who: bool  # For its worker's id or seed.
    drawn: set[str]  # The paths of generators.


@dataclasses.dataclass
class MapTask(StreamTask):
    """A runner does only one of the three."""

    may_read_a_queue = False

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self._any: TorchBatches | None = None

    def make(self, request: Any, chain: int, at: At) -> tuple[Any, int]:
        if isinstance(request, Trial):
            return self._try(request, at), 0
        if not isinstance(request, AnyBatch):
            return super().make(request, chain, at)
        batches = self._any or self._start_as(request.worker)
        self.take_shared(request.shared)
        batches.entropy = request.worker.entropy
        if not request.fixed:
            return batches.make(request.batch, chain, at)
        made, drawn = _made_and_drawn(batches, request.batch, at, request.fixed)
        return Drew(min(drawn)) if drawn else made, 1

    def _new_fetcher(self, begun: Pass, state: Any) -> Fetcher:
        return _Listed(
            self._batches(), lambda n: self._bookmark.indices[begun.number][n], bool(begun.number)
        )

    def _must_repeat(self, is_moving: bool) -> bool:
        """Indices lose and repeat nothing. A snapshot may lack some state, which this shows."""
        return is_moving and self._bookmark.snapshot is not None

    def _batches(self) -> TorchBatches:
        is_batched = self.batching.size is not None
        return TorchBatches(self.dataset, self.collate, is_batched, skips=False)

    def _start_as(self, worker: Worker) -> TorchBatches:
        trainer_state.become_worker(worker.id, self.workers, worker.base_seed, self.dataset)
        entropy.SOURCE.seed(worker.entropy)
        if self.worker_init:
            self.worker_init(worker.id)
        self._any = self._batches()
        self._any.start(Arrival([], []))
        return self._any

    def _try(self, trial: Trial, at: At) -> Findings:
        self._any = None
        batches = self._start_as(trial.worker)
        started, values = _checksums(batches), _values(batches)
        watched = _Watched(private.replace_worker_info(None))
        private.replace_worker_info(watched)
        made, sizes, drawn = [], [], set[str]()
        batches.entropy = trial.entropy
        for request in *trial.earlier, *trial.shown:
            batch, paths = _made_and_drawn(batches, request, at, started)
            made.append(batch)
            drawn |= paths
            sizes.append(_sizes(batches))
        shown = made[len(trial.earlier) :]
        return Findings(shown, started, values, _growing(sizes[:3]), watched.was_asked, drawn)


class _Listed(Fetcher):
    """A stream of a map-style dataset. The trainer tells it each batch's indices."""

    is_stateful = False

    def __init__(
        self, batches: TorchBatches, indices: Callable[[int], Any], keeps_checksum: bool
    ) -> None:
        self._batches, self._indices, self._keeps_checksum = batches, indices, keeps_checksum
        self.has_ended = False

    def read(self, offset: int, at: At) -> Item:
        places = [WHOLE]
        request = BatchRequest(0, self._indices(offset))

        def note(position: int) -> None:
            places[0] = position
            at(position)

        try:
            return Item(self._batches.fetch(request, note))
        except Exception as error:
            return Item(failure=failures.describe(error, places[0]))

    def add_to_checksum(self, checksum: int, item: Item) -> int:
        return super().add_to_checksum(checksum, item) if self._keeps_checksum else checksum


class _Watched:
    """Stands in for the worker's info."""

    def __init__(self, info: Any) -> None:
        self._info, self.was_asked = info, False

    def __getattr__(self, name: str) -> Any:
        self.was_asked |= name not in ("dataset", "num_workers")
        return getattr(self._info, name)


def _checksums(batches: TorchBatches, paths: Collection[str] | None = None) -> dict[str, str]:
    held = dict(zip(["random", "numpy.random", "torch"], randomness.global_generators()))
    return {
        path: blobs.name_of([randomness.state_bytes(generator)])
        for path, generator in (held | batches.held.found).items()
        if paths is None or path in paths
    }


def _made_and_drawn(
    batches: TorchBatches, request: BatchRequest, at: At, paths: Collection[str]
) -> tuple[Any, set[str]]:
    """A batch, and those of these generators that it has drawn from."""
    seeded, drawn = dict[str, str](), set[str]()

    def note_draws() -> None:
        drawn.update(path for path, _ in _checksums(batches, paths).items() ^ seeded.items())

    def seed(number: int) -> None:
        if seeded:
            note_draws()
        batches.seed(number)
        seeded.update(_checksums(batches, paths))

    made = batches.fetch(request, seeding_blocks(request, at, seed))
    note_draws()
    return made, drawn


def _values(batches: TorchBatches) -> dict[str, str]:
    walked = generators.walk(batches.user_code())
    values = {path: repr(obj)[:100] for path, obj in walked if type(obj) in SCALARS}
    return values | {"cores": str(os.sched_getaffinity(0))}


def _sizes(batches: TorchBatches) -> dict[str, tuple[int, bool]]:
    """Each with whether it is a number. A dict that grows is most often a cache, and left out."""
    return {
        path: (obj, True) if type(obj) is int else (len(obj), False)
        for path, obj in generators.walk(batches.user_code())
        if type(obj) in (int, list, set, collections.deque)
    }


def _growing(sizes: list[dict[str, tuple[int, bool]]]) -> list[str]:
    """A number that is drawn anew for each sample seldom grows by even steps."""
    if len(sizes) < 3:
        return []
    rows = {path: [one.get(path, (0, False))[0] for one in sizes] for path in sizes[0]}
    return [
        path
        for path, (first, second, third) in rows.items()
        if first < second < third and (not sizes[0][path][1] or second - first == third - second)
    ]
