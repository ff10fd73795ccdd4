"""dsrun.DataLoader, which loads any indexable source on the service and yields NumPy batches.

It runs in the trainer, the user's training process. Epochs, the saved state and the reading are
those of `EpochLoader`. This module adds the order of the samples, which all `size` ranks compute
alike and divide among them, and the task that the service's processes run to make a batch.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dsrun import randomness
from dsrun.client.loaders import steps
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.frameworks.numpy import runner
from dsrun.frameworks.python import epoch_loader
from dsrun.frameworks.python.batch_task import BatchTask
from dsrun.frameworks.python.epoch_loader import DEFAULT_SEED, EpochLoader

# The shuffle is a Feistel network with so many rounds, which permutes numbers by mixing their two
# halves. It computes `_BLOCK` positions at a time.
_ROUNDS = 8
_FEWEST_HALF_BITS = 4  # A narrower network reaches some permutations far more often than others.
_BLOCK = 4096


class DataLoader(EpochLoader):
    """Loads samples on the service's workers, and yields this rank's batches as NumPy arrays.

    The batches and their order depend on the seed, the epoch, the rank and the size alone.

    Args:
        source: Anything with `__len__` and `__getitem__`.
        batch_size: Samples in a batch. With None, each sample comes as it is.
        shuffle: Put the samples in another order in each epoch.
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
        rank: This trainer's rank. By default that of the framework or the launcher.
        size: The number of ranks, with the same default. They get disjoint shares.
        seed: Decides the order and all random draws of the source. The same on every rank.
        collate_fn: Makes a batch from a list of samples. By default each leaf is stacked.
        drop_last: Leave out a last step that is not full.
        prefetch_factor: How many batches are under way for each worker, by default 2.
        timeout: Seconds to wait for a batch, where 0 means no limit.
        persistent_workers: True promises that the source does not change between epochs, which
            saves pickling it to find out.
        name: Shown by `dsrun status`.
        skip_errors: How many failing samples a pass may leave out. Each is logged.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
        rank: int | None = None,
        size: int | None = None,
        seed: int = DEFAULT_SEED,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        persistent_workers: bool = False,
        name: str | None = None,
        skip_errors: int = 0,
    ) -> None:
        epoch_loader.check_indexable(source)
        self.batch_size = epoch_loader.checked_batch_size(batch_size, drop_last)
        default = _as_it_is if batch_size is None else runner.stack
        self.collate_fn = default if collate_fn is None else collate_fn
        self.drop_last, self._shuffle = bool(drop_last), bool(shuffle)
        self._padding = steps.Padding()
        super().__init__(
            source,
            compute_config,
            rank,
            size,
            seed=seed,
            prefetch_factor=prefetch_factor,
            timeout=timeout,
            persistent_workers=persistent_workers,
            name=name,
            skip_errors=skip_errors,
        )

    def _sampling(self) -> _RangeSampling:
        place, seed = self._target.find().place, self._seed if self._shuffle else None
        batching = self.batch_size or 1, self.drop_last, self._padding
        return _RangeSampling(len(self.dataset), seed, place.rank, place.size, *batching)

    def _task(self) -> BatchTask:
        is_batched = self.batch_size is not None
        task = BatchTask(self.dataset, self.collate_fn, is_batched, bool(self.skip_errors))
        task.stacks = self.collate_fn is runner.stack
        task.drops_none = any(  # Grain gives None for a row that it has filtered out.
            kind.__name__ == "MapDataset" and kind.__module__.startswith("grain")
            for kind in type(self.dataset).__mro__
        )
        return task


@dataclasses.dataclass
class _RangeSampling:
    """Deals the indices below `furthest` out to the ranks, shuffled if there is a `seed`.

    `furthest` is the dataset's length. `name` identifies the order in a saved state, and `padding`
    repeats samples where the last step has too few for each rank to get one.
    """

    furthest: int
    seed: int | None
    rank: int
    size: int
    batch_size: int
    drop_last: bool
    padding: steps.Padding

    is_fixed = True

    @property
    def is_shuffled(self) -> bool:
        return self.seed is not None

    @property
    def name(self) -> str:
        # dsrun.torch.DataLoader calls its different order "shuffled", so neither loads the other's
        # state.
        return "permuted" if self.is_shuffled else "sequential"

    def __len__(self) -> int:
        return steps.count(self.furthest, self.batch_size * self.size, self.drop_last)

    def steps(self, epoch: int, position: int) -> Iterator[steps.Step]:
        """This rank's batches of indices, after all ranks have taken `position` samples."""
        first = list(itertools.islice(self._order(epoch, 0), self.size))
        pad = self.padding.of(first, self.rank, self.size)
        order = self._order(epoch, position)
        return steps.of_samples(order, self.rank, self.size, self.batch_size, self.drop_last, pad)

    def _order(self, epoch: int, start: int) -> Iterator[int]:
        if self.seed is None:
            return iter(range(start, self.furthest))
        return shuffled(self.furthest, randomness.derive(self.seed, epoch), start)


def _as_it_is(sample: Any) -> Any:
    return sample


def shuffled(length: int, seed: int, start: int = 0) -> Iterator[int]:
    """Yields a permutation of range(length) from position `start` on, in constant memory.

    Saved states depend on this order, so it must never change.
    """
    half = max(_FEWEST_HALF_BITS, ((length - 1).bit_length() + 1) // 2)
    keys = [np.uint64(randomness.derive(seed, number)) for number in range(_ROUNDS)]
    for first in range(start, length, _BLOCK):
        values = np.arange(min(_BLOCK, length - first), dtype=np.uint64) + np.uint64(first)
        outside = np.arange(len(values))
        while len(outside):  # The network permutes a larger range, so go on until back inside.
            values[outside] = _feistel(values[outside], half, keys)
            outside = outside[values[outside] >= np.uint64(length)]
        yield from values.tolist()


def _feistel(values: np.ndarray, half: int, keys: list[np.uint64]) -> np.ndarray:
    """Permutes numbers of `2 * half` bits with a Feistel network, one round for each key."""
    shift, mask = np.uint64(half), np.uint64((1 << half) - 1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_mixed(right ^ key) & mask)
    return left << shift | right


def _mixed(values: np.ndarray) -> np.ndarray:
    """Scrambles each number's bits, with the constants of SplitMix64."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values ^ values >> np.uint64(31)
