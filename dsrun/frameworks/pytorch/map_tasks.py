"""What runs on the workers for a map-style dataset of torch's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.utils.data

from dsrun import randomness
from dsrun.frameworks.python.batch_task import BatchTask
from dsrun.frameworks.pytorch import collation, private, trainer_state
from dsrun.frameworks.pytorch.trainer_state import TrainerState
from dsrun.net.payload import Arrival


@dataclasses.dataclass
class TorchBatches(BatchTask):
    """Batches as torch fetches and collates them."""

    def can_be_divided(self) -> bool:
        self.stacks = collation.is_torchs(self.collate)
        return super().can_be_divided()

    def collated(self, samples: Any) -> Any:
        return collation.apply(self.collate, samples, self.is_batched)

    def fetches_together(self) -> bool:
        dataset = self.dataset
        while type(dataset) is torch.utils.data.Subset:  # Its __getitems__ only passes the call on.
            dataset = dataset.dataset
        return bool(getattr(dataset, "__getitems__", None))


@dataclasses.dataclass
class SeededTask(TorchBatches):
    """dsrun.torch.DataLoader's. Every runner calls `worker_init` as worker 0, so that all make the
    same batches. Outside of that, there is no worker info.
    """

    worker_init: Callable[[int], None] | None
    users_seed: int

    def __getstate__(self) -> dict[str, Any]:
        return {"_": TrainerState(), **vars(self)}

    def user_code(self) -> list[Any]:
        return [*super().user_code(), self.worker_init]

    def start(self, arrival: Arrival) -> None:
        trainer_state.become_runner()
        if self.worker_init:
            randomness.seed_all(
                seed := randomness.derive(self.users_seed, "start"), arrival.generators
            )
            private.set_worker(0, 1, seed, self.dataset)
            self.worker_init(0)
            private.replace_worker_info(None)
        super().start(arrival)
