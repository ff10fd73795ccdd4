"""torch's DataLoader, with the service's workers in place of its own."""

from __future__ import annotations

import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch.utils.data

from dsrun.client.loaders import state, steps
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.python.epoch_loader import DEFAULT_SEED, EpochLoader, check_indexable
from dsrun.frameworks.pytorch import callers, pinning
from dsrun.frameworks.pytorch.iterables.fetcher import Batching
from dsrun.frameworks.pytorch.iterables.seeded_pass import SeededPass
from dsrun.frameworks.pytorch.iterables.stream_task import StreamTask
from dsrun.frameworks.pytorch.map_tasks import SeededTask
from dsrun.frameworks.pytorch.sampling import Sampling
from dsrun.frameworks.pytorch.service_dataset import ServiceDataset
from dsrun.process import templates

log = logging.getLogger("dsrun")

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(EpochLoader, Generic[_Sample]):
    """Loads a dataset on the service's workers, and yields this rank's batches.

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
        name: Shown by `dsrun status`.
        skip_errors: How many failing samples a pass may leave out. Each is logged.
        num_workers: The number of streams in which an IterableDataset is read. Otherwise ignored.
        multiprocessing_context, generator, pin_memory_device, in_order: Ignored.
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
        seed: int = DEFAULT_SEED,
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
        name: str | None = None,
        skip_errors: int = 0,
    ) -> None:
        has_sampler = sampler is not None or batch_sampler is not None
        self._is_iterable = isinstance(dataset, torch.utils.data.IterableDataset)
        if self._is_iterable:
            _check_iterable(dataset, bool(shuffle) or has_sampler)
            num_workers = state.whole("num_workers", num_workers)
        else:
            check_indexable(dataset, needs_length=not has_sampler)
        _check_sampling(batch_size, bool(shuffle), sampler, batch_sampler, drop_last)
        if generator is not None:
            log.warning("DataLoader ignores generator: all ranks draw their order from seed.")
        self._is_batched = batch_size is not None
        if batch_size is not None:
            batch_size = state.whole("batch_size", batch_size, 1)
        default = (
            torch.utils.data.default_collate if batch_size else torch.utils.data.default_convert
        )
        self.sampler, self.batch_sampler, self._shuffle = sampler, batch_sampler, bool(shuffle)
        self.batch_size = batch_size if batch_sampler is None else None
        self.collate_fn = default if collate_fn is None else collate_fn
        self.drop_last, self.pin_memory = bool(drop_last), pin_memory
        self.worker_init_fn, self.num_workers = worker_init_fn, num_workers
        super().__init__(
            dataset,
            compute_config,
            rank,
            size,
            seed=seed,
            prefetch_factor=prefetch_factor,
            timeout=timeout,
            persistent_workers=persistent_workers,
            name=name,
            skip_errors=skip_errors,
            template=templates.TORCH,
        )
        self._is_lightnings = False
        self._order = self._new_sampling()
        self._order.offer_order(self._other_ranks())

    @property
    def dataset(self) -> Any:
        callers.refuse_rebuilding(sys._getframe(1))
        return self._dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        if self._is_iterable:
            return steps.count(len(self.dataset), self.batch_size or 1, self.drop_last)
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        caller, sampling = sys._getframe(1), self._sampling()
        callers.refuse_gathering(caller, sampling.size)
        epoch = callers.lightning_epoch(caller)
        self._follow_sampler()
        self._is_lightnings = epoch is not None
        if epoch is not None:
            self.set_epoch(epoch)
        sampling.set_epoch(self._next.epoch, by_user=False)
        return self._read_streams() if self._is_iterable else super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded state of that epoch keeps its place in it."""
        super().set_epoch(epoch)
        self._order.set_epoch(self._next.epoch, by_user=True)
        if self._is_iterable and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._next.epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the latest pass has got, as JSON values. Ranks in step have the same state."""
        self._follow_sampler()
        saved = super().state_dict()
        if self._is_lightnings and self._is_iterable and self._length() is None:
            saved["position"] = max(0, saved["position"] - 1)  # It holds one batch in hand.
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank of any size may have saved."""
        super().load_state_dict(state_dict)
        self._order.set_epoch(self._next.epoch, by_user=True)
        self._is_lightnings = False

    def __getstate__(self) -> dict[str, Any]:
        self._follow_sampler()
        return super().__getstate__()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._order.users_epoch()  # The copy of a sampler has lost the mark on its epoch.

    def _sampling(self) -> Sampling:
        if self._order.place != self._target.find().place:
            self._order = self._new_sampling()
        self._order.compare_order(self._other_ranks())
        return self._order

    def _new_sampling(self) -> Sampling:
        is_given = self.batch_sampler is not None
        sampler = self.batch_sampler if is_given else self.sampler
        batching = None if is_given else self.batch_size or 1, self.drop_last
        place = self._target.find().place
        return Sampling(self.dataset, self._shuffle, sampler, *batching, self._seed, place)

    def _task(self) -> SeededTask:
        batching = self.collate_fn, self._is_batched, bool(self.skip_errors)
        return SeededTask(self.dataset, *batching, self.worker_init_fn, self._seed)

    def _prepare(self) -> Callable[[Any], Any] | None:
        return pinning.pinner(self.pin_memory)

    def _is_led(self) -> bool:
        return self._is_lightnings

    def _identity(self) -> dict[str, Any]:
        identity, size = super()._identity(), self._order.size
        if not self._is_iterable:
            return identity
        order = f"{self.num_workers} streams, batches of {self.batch_size}, {size} ranks"
        return identity | {"length": None, "order": order}

    def _furthest(self) -> int:
        return sys.maxsize if self._is_iterable else self._sampling().furthest

    def _description(self) -> str:
        kind = type(self.dataset).__name__
        return f"{self.name}/{kind}" if self._is_iterable else super()._description()

    def _follow_sampler(self) -> None:
        """Lightning tells the sampler the epoch of a pass that has already begun."""
        if (epoch := self._order.users_epoch()) is not None and not self._is_lightnings:
            self._go_to(epoch)

    def _read_streams(self) -> Iterator[Any]:
        batching = Batching(self.batch_size, self.drop_last, self.skip_errors)
        task = StreamTask(
            self.dataset, self.collate_fn, self.worker_init_fn, batching, self.num_workers
        )
        target, streams = self._target.find(), self.num_workers or 1
        stream, progress = self._runners.open(task, streams), dataclasses.replace(self._next)
        self._begin(progress, stream)
        others = self._other_ranks() if target.place.size > 1 else None
        seed = self._seed, target.place.rank
        return SeededPass(stream, streams, progress, seed, self._options(), others)


def _check_prepared(accelerator: Any, obj: Any) -> None:
    if isinstance(obj, DataLoader):
        callers.refuse_preparing(accelerator)


def _check_iterable(dataset: Any, is_ordered: bool) -> None:
    if isinstance(dataset, ServiceDataset):
        raise ConfigError("A ServiceDataset is already read from the service. Iterate it itself.")
    if is_ordered:
        raise ConfigError(
            "An IterableDataset has its own order, so leave out shuffle and samplers."
        )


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


callers.watch_accelerate(_check_prepared)
