"""What a DataLoader runs on the workers: samples by index, and their collation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch.utils.data

from dsrun import randomness
from dsrun.frameworks.pytorch import collation, private
from dsrun.net.payload import WHOLE


@dataclasses.dataclass
class BatchTask:
    """A dataset with its collation. A split is a seed and a batch's indices."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    worker_init: Callable[[int], None] | None
    seed: int
    dtype: torch.dtype = dataclasses.field(default_factory=torch.get_default_dtype)
    generators: Sequence[Any] = ()

    def start(self, generators: Sequence[Any]) -> None:
        self.generators = generators
        torch.set_default_dtype(self.dtype)
        torch.set_num_threads(1)
        if self.worker_init is None:
            return
        seed = randomness.derive(self.seed, "start")
        randomness.seed_all(seed, generators)
        # Every worker is "worker 0 of 1", so that none makes other batches than the rest.
        with private.as_only_worker(seed, self.dataset):
            self.worker_init(0)

    def make(self, request: Any, pin: int, at: Callable[[int], None]) -> tuple[Any, int]:
        seed, indices = request
        randomness.seed_all(seed, self.generators)
        if self.is_batched and _fetches_together(self.dataset):
            samples = self._together(indices, at)
        else:
            samples = []
            for position, index in enumerate(indices):
                at(position)
                samples.append(self.dataset[index])
        at(WHOLE)
        if self.is_batched and self.collate is torch.utils.data.default_collate:
            return collation.collate(samples), 1
        return self.collate(samples if self.is_batched else samples[0]), 1

    def release(self, pin: int) -> None:
        """A batch leaves nothing behind."""

    def _together(self, indices: list[Any], at: Callable[[int], None]) -> Any:
        try:
            return self.dataset.__getitems__(indices)
        except Exception:
            for position, index in enumerate(indices):  # To name the sample that is at fault.
                at(position)
                self.dataset.__getitems__([index])
            at(WHOLE)
            raise


def _fetches_together(dataset: Any) -> bool:
    while type(dataset) is torch.utils.data.Subset:  # Its __getitems__ only passes the call on.
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))
