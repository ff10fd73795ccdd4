"""What the two kinds of torch loader run on the workers for a map-style dataset."""

from __future__ import annotations

import dataclasses
import multiprocessing
from collections.abc import Callable
from typing import Any

import torch.utils.data

from dsrun import randomness
from dsrun.client.loaders.batches import BatchRequest
from dsrun.frameworks.python.batch_task import BatchTask
from dsrun.frameworks.pytorch import collation, private
from dsrun.frameworks.pytorch.trainer_state import TrainerState
from dsrun.net.payload import Arrival


@dataclasses.dataclass
class _TorchTask(BatchTask):
    """Every runner calls `worker_init` as worker 0, so that all make the same batches."""

    worker_init: Callable[[int], None] | None

    def __getstate__(self) -> dict[str, Any]:
        return {"_": TrainerState(), **vars(self)}

    def user_code(self) -> list[Any]:
        return [*super().user_code(), self.worker_init]

    def collated(self, samples: Any) -> Any:
        return collation.apply(self.collate, samples, self.is_batched)

    def fetches_together(self) -> bool:
        dataset = self.dataset
        while type(dataset) is torch.utils.data.Subset:  # Its __getitems__ only passes the call on.
            dataset = dataset.dataset
        return bool(getattr(dataset, "__getitems__", None))

    def initialize(self, seed: int, workers: int) -> None:
        if self.worker_init:
            randomness.seed_all(seed, self.arrival.generators)
            with private.no_worker():
                private.set_worker(0, workers, seed, self.dataset)
                self.worker_init(0)
            self.late.search()


@dataclasses.dataclass
class SeededTask(_TorchTask):
    """dsrun.torch.DataLoader's. Outside `worker_init`, there is no worker info."""

    seed: int

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self.initialize(randomness.derive(self.seed, "start"), 1)


@dataclasses.dataclass
class OffloadedTask(_TorchTask):
    """An offloaded loader's. A batch has the id of torch's worker for it, and a seed of its own."""

    workers: int

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self._is_initialized = False
        name_as_worker()

    def make(self, request: BatchRequest, pin: int, at: Callable[[int], None]) -> tuple[Any, int]:
        worker_id, base_seed = request.worker
        if not self._is_initialized:
            self.initialize(base_seed, self.workers)
            self._is_initialized = True
        with private.no_worker():
            private.set_worker(worker_id, self.workers, request.seed, self.dataset)
            return super().make(request, pin, at)


def name_as_worker() -> None:
    """Hugging Face's collators tell a worker by its name."""
    multiprocessing.current_process().name = "Process-1"
