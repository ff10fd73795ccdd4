"""torch's DataLoader, with the service's workers in place of its own."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch.utils.data

from dsrun.client.loaders import state
from dsrun.client.loaders.batches import Batches, EpochPosition
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.target import Target
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.batch_task import BatchTask
from dsrun.frameworks.pytorch.sampling import Sampling
from dsrun.net.payload import TaskPayload
from dsrun.process import templates

log = logging.getLogger("dsrun")

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(Generic[_Sample]):
    """Loads a map-style dataset on the service's workers, and yields this rank's batches.

    The batches and their order depend on the seed, the epoch, the rank and the size alone. The
    arguments that are not listed here are those of `torch.utils.data.DataLoader`.

    Args:
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
        rank: This trainer's rank. By default that of torch.distributed, Horovod or the launcher.
        size: The number of ranks, with the same default. They get disjoint shares.
        seed: Decides the order and all random draws of the dataset. The same on every rank.
        prefetch_factor: How many batches are under way for each worker, by default 2.
        persistent_workers: True promises that the dataset does not change between epochs, which
            saves pickling it to find out.
        num_workers, multiprocessing_context, generator, pin_memory_device, in_order: Ignored.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        *,
        compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
        rank: int | None = None,
        size: int | None = None,
        seed: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        persistent_workers: bool = False,
        num_workers: int = 0,
        multiprocessing_context: Any = None,
        generator: Any = None,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        _check_dataset(dataset, needs_length=sampler is None and batch_sampler is None)
        _check_sampling(batch_size, bool(shuffle), sampler, batch_sampler, drop_last)
        if not isinstance(timeout, (int, float)) or not timeout >= 0:
            raise ConfigError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
        if generator is not None:
            log.warning("DataLoader ignores generator: all ranks draw their order from seed.")
        self._is_batched = batch_size is not None
        if batch_size is not None:
            batch_size = state.whole("batch_size", batch_size, 1)
        default = (
            torch.utils.data.default_collate if batch_size else torch.utils.data.default_convert
        )
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size = batch_size if batch_sampler is None else None
        self.collate_fn = default if collate_fn is None else collate_fn
        self.drop_last, self.pin_memory, self.timeout = bool(drop_last), pin_memory, timeout
        self.worker_init_fn, self.persistent_workers = worker_init_fn, persistent_workers
        self.num_workers = num_workers
        depth = 2 if prefetch_factor is None else prefetch_factor
        self.prefetch_factor = state.whole("prefetch_factor", depth, 1)
        self._seed = state.whole("seed", seed, None)
        self._target = Target.of_loader(compute_config, rank, size)
        self._sampling = Sampling(
            dataset,
            bool(shuffle),
            sampler if batch_sampler is None else batch_sampler,
            (batch_size or 1) if batch_sampler is None else None,
            self.drop_last,
            self._seed,
            self._target.place,
        )
        self._stream: SplitStream | None = None
        self._next = self._shown = EpochPosition(0)  # Where a new pass starts; what the state says.

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return len(self._sampling)

    def __iter__(self) -> Iterator[Any]:
        self._follow_sampler()
        stream, sampling, progress = self._open(), self._sampling, dataclasses.replace(self._next)
        sampling.set_epoch(progress.epoch, by_user=False)
        steps = sampling.steps(progress.epoch, progress.position)
        self._next, self._shown = EpochPosition(progress.epoch + 1), progress
        stream.meter.epoch = progress.epoch
        seed = self._seed, sampling.rank, sampling.size
        return Batches(stream, steps, progress, seed, self.prefetch_factor, self.timeout)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded state of that epoch keeps its place in it."""
        epoch = state.whole("epoch", epoch)
        self._sampling.set_epoch(epoch, by_user=True)
        self._go_to(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the latest pass has got, as JSON values. Ranks in step have the same state."""
        self._follow_sampler()
        return state.write("DataLoader", self._identity(), **vars(self._shown))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank of any size may have saved."""
        state.check(state_dict, "DataLoader", self._identity())
        progress = EpochPosition(
            state.count(state_dict, "epoch"), state.count(state_dict, "position")
        )
        self._sampling.set_epoch(progress.epoch, by_user=True)
        self._next = self._shown = progress

    def __getstate__(self) -> dict[str, Any]:
        self._follow_sampler()
        return {**vars(self), "_stream": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._sampling.users_epoch()  # The copy of a sampler has lost the mark on its epoch.

    def _identity(self) -> dict[str, Any]:
        length = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        return {"length": length, "seed": self._seed, "order": self._sampling.name}

    def _follow_sampler(self) -> None:
        if (epoch := self._sampling.users_epoch()) is not None:
            self._go_to(epoch)

    def _go_to(self, epoch: int) -> None:
        self._next = self._shown = self._next if epoch == self._next.epoch else EpochPosition(epoch)

    def _open(self) -> SplitStream:
        """torch's workers see what was changed in a dataset between epochs, so ours must too."""
        stream = self._stream if self._stream and self._stream.is_usable else None
        if stream and self.persistent_workers:
            return stream
        task = BatchTask(
            self.dataset, self.collate_fn, self._is_batched, self.worker_init_fn, self._seed
        )
        payload = TaskPayload.of(task, "the dataset", templates.TORCH, self._target.config.key)
        if stream is None or stream.payload != payload:
            self._stream = stream = SplitStream(
                self._target, payload, _preparation(self.pin_memory)
            )
        return stream


def _preparation(pin_memory: bool) -> Callable[[Any], Any]:
    if pin_memory and torch.cuda.is_available():
        return functools.partial(_pin, torch.cuda.current_device())
    return lambda batch: batch


def _pin(device: int, batch: Any) -> Any:
    torch.cuda.set_device(device)  # Or this thread would take memory on GPU 0, from every rank.
    return private.pin_memory(batch)


def _check_dataset(dataset: Any, needs_length: bool) -> None:
    name = type(dataset).__name__
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise ConfigError(
            f"DataLoader needs a map-style dataset, which gives samples by index, and a {name} is "
            "none. For a stream, use dsrun.from_shards or dsrun.torch.ServiceDataset."
        )
    if needs_length and not hasattr(dataset, "__len__"):
        raise ConfigError(f"A {name} has no len(). Give it __len__, or pass a sampler.")


def _check_sampling(
    batch_size: int | None, shuffle: bool, sampler: Any, batch_sampler: Any, drop_last: bool
) -> None:
    for name, given in ("sampler", sampler), ("batch_sampler", batch_sampler):
        if given is not None and not (hasattr(given, "__iter__") or hasattr(given, "__getitem__")):
            raise ConfigError(f"{name} must be iterable, not {given!r}.")
    if sampler is not None and shuffle:
        raise ConfigError("A sampler decides the order, so leave out shuffle.")
    if batch_sampler is not None and (
        batch_size != 1 or shuffle or drop_last or sampler is not None
    ):
        raise ConfigError(
            "A batch_sampler decides the batches, so leave out batch_size, shuffle, sampler and "
            "drop_last."
        )
    if batch_size is None and drop_last:
        raise ConfigError("batch_size=None makes no batches, so leave out drop_last.")
