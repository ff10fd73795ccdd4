"""dsrun.torch.DataLoader: like torch's DataLoader, with the service's workers in place of its own.

Unlike torch's loader under dsrun.torch.offload(), it shuffles, divides among the ranks and resumes
by itself. A *pass* is one iteration over it. A *position* says how far a pass has got. The
*sampling* decides which indices each of a rank's batches has, and depends on the rank's *place*:
its rank and the number of ranks.

An IterableDataset is read in *streams*, one for each worker that torch would have had. A stream's
*bookmark* holds its seeds and how far it has been read, and a *pool* is the processes that read the
streams.
"""

from __future__ import annotations

import dataclasses
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import torch.utils.data

from dsrun import randomness
from dsrun.client import states
from dsrun.client.loaders import steps
from dsrun.client.loaders.batches import EpochPosition
from dsrun.client.loaders.other_ranks import OtherRanks
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.python import checksums, epoch_loader
from dsrun.frameworks.python.epoch_loader import DEFAULT_SEED, EpochLoader
from dsrun.frameworks.pytorch.requests import Bookmark
from dsrun.frameworks.pytorch.runner.map_tasks import SeededTask
from dsrun.frameworks.pytorch.runner.stream_task import Batching, StreamTask
from dsrun.frameworks.pytorch.trainer import callers, pinning
from dsrun.frameworks.pytorch.trainer.sampling import Sampling
from dsrun.frameworks.pytorch.trainer.service_dataset import ServiceDataset
from dsrun.frameworks.pytorch.trainer.streams import StreamReader
from dsrun.process import templates

log = logging.getLogger("dsrun")

_Sample = TypeVar("_Sample", covariant=True)

_COMPARED_BATCHES = 4  # Ranks whose first batches are all the same are taken to read the same data.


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
            num_workers = states.whole("num_workers", num_workers)
        else:
            epoch_loader.check_indexable(dataset, needs_length=not has_sampler)
        _check_sampling(batch_size, bool(shuffle), sampler, batch_sampler, drop_last)
        batch_size = epoch_loader.checked_batch_size(batch_size, drop_last)
        if generator is not None:
            log.warning("DataLoader ignores generator: all ranks draw their order from seed.")
        self._is_batched = batch_size is not None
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
        self._is_run_by_lightning = False
        self._latest_sampling = self._new_sampling()
        # Ranks compare their samplers' orders at the first use. Publishing this rank's now saves
        # them a wait.
        self._latest_sampling.offer_order(self._other_ranks())

    @property
    def dataset(self) -> Any:
        """The dataset. This raises if accelerate reads it in order to rebuild the loader."""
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
        """Begins a pass.

        Its epoch is Lightning's if Lightning is the caller, or else one that the user has set on
        the sampler, or else the loader's own next one.
        """
        caller, sampling = sys._getframe(1), self._sampling()
        callers.refuse_gathering(caller, sampling.size)
        epoch = callers.lightning_epoch(caller)
        self._follow_sampler()
        self._is_run_by_lightning = epoch is not None
        if epoch is not None:
            self.set_epoch(epoch)
        sampling.set_epoch(self._next_start.epoch, by_user=False)
        return self._read_streams() if self._is_iterable else super().__iter__()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded state of that epoch keeps its place in it."""
        super().set_epoch(epoch)
        self._latest_sampling.set_epoch(self._next_start.epoch, by_user=True)
        if self._is_iterable and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._next_start.epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the latest pass has got, as JSON values. Ranks in step have the same state."""
        self._follow_sampler()
        saved = super().state_dict()
        if self._is_run_by_lightning and self._is_iterable and self._length() is None:
            # Where a loader has no length, Lightning reads one batch ahead, and has not trained on
            # that.
            saved["position"] = max(0, saved["position"] - 1)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank of any size may have saved."""
        super().load_state_dict(state_dict)
        self._latest_sampling.set_epoch(self._next_start.epoch, by_user=True)
        self._is_run_by_lightning = False

    def __getstate__(self) -> dict[str, Any]:
        self._follow_sampler()
        return super().__getstate__()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Restores a copy, and marks its sampler's epoch as one that the loader knows of.

        Pickling drops that mark, so the epoch would otherwise look as if the user had just set it.
        """
        vars(self).update(attributes)
        self._latest_sampling.take_users_epoch()

    def _sampling(self) -> Sampling:
        """The sampling for the current rank and size, which may have changed."""
        if self._latest_sampling.place != self._target.find().place:
            self._latest_sampling = self._new_sampling()
        self._latest_sampling.compare_order(self._other_ranks())
        return self._latest_sampling

    def _new_sampling(self) -> Sampling:
        sampler, batch_size = self.batch_sampler, None
        if sampler is None:
            sampler, batch_size = self.sampler, self.batch_size or 1
        place = self._target.find().place
        return Sampling(
            self.dataset, self._shuffle, sampler, batch_size, self.drop_last, self._seed, place
        )

    def _task(self) -> SeededTask:
        skips = bool(self.skip_errors)
        return SeededTask(
            self.dataset, self.collate_fn, self._is_batched, skips, self.worker_init_fn, self._seed
        )

    def _prepare(self) -> Callable[[Any], Any] | None:
        return pinning.pinner(self.pin_memory)

    def _framework_counts_epochs(self) -> bool:
        return self._is_run_by_lightning

    def _identity(self) -> dict[str, Any]:
        """What a saved state must have in common with the loader that loads it.

        An IterableDataset's position counts one rank's batches, so it means the same only with the
        same streams, batch size and number of ranks.
        """
        identity, size = super()._identity(), self._latest_sampling.size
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
        """Adopts an epoch that the user has set on the sampler.

        Under Lightning the sampler's epoch is ignored, since Lightning sets it for a pass that has
        already begun.
        """
        if (
            epoch := self._latest_sampling.take_users_epoch()
        ) is not None and not self._is_run_by_lightning:
            self._choose_epoch(epoch)

    def _read_streams(self) -> Iterator[Any]:
        """Begins a pass over an IterableDataset."""
        batching = Batching(self.batch_size, self.drop_last, self.skip_errors)
        task = StreamTask(
            self.dataset, self.collate_fn, self.worker_init_fn, batching, self.num_workers
        )
        place, streams = self._target.find().place, self.num_workers or 1
        pool, progress = self._runners.open(task, streams), dataclasses.replace(self._next_start)
        self._note_pass(progress, pool)
        others = self._other_ranks() if place.size > 1 else None
        # All ranks have the same base seed, so that a dataset can shuffle and then divide itself.
        # What it leaves unseeded is seeded from the bookmark's last argument, which differs by
        # rank.
        base_seed = randomness.derive(self._seed, progress.epoch) >> 1
        bookmarks = [
            Bookmark(n, base_seed, randomness.derive(self._seed, place.rank, progress.epoch, n))
            for n in range(streams)
        ]
        return _IterablePass(StreamReader(pool, bookmarks, self._options()), progress, others)


def _check_prepared(accelerator: Any, obj: Any) -> None:
    """Raises if accelerate is asked to prepare this loader, and would leave something undone."""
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
    """Raises ConfigError for the combinations of arguments that torch refuses too."""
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


callers.watch_accelerate(_check_prepared)


class _IterablePass:
    """One pass over an IterableDataset, which keeps `progress` up to date.

    Its position counts this rank's batches. On a resume, those before it are read again, and
    dropped.
    """

    def __init__(
        self, reader: StreamReader, progress: EpochPosition, others: OtherRanks | None
    ) -> None:
        self._pool, self._reader = reader.pool, reader
        self._progress, self._epoch, self._others = progress, progress.epoch, others
        self._taken, self._resumed_at, self._checksum = 0, progress.position, 0
        reader.begin()

    def __iter__(self) -> _IterablePass:
        return self

    def __next__(self) -> Any:
        with self._pool.in_next():
            try:
                while self._taken < self._resumed_at:
                    self._take()
                batch = self._take()
            except StopIteration:
                if self._taken < self._resumed_at:
                    raise states.past_the_end(self._resumed_at) from None
                self._reader.close()
                self._pool.close()
                self._refuse_same_batches()
                self._progress.epoch, self._progress.position = self._epoch + 1, 0
                raise
        self._progress.position = self._taken
        return batch

    def _take(self) -> Any:
        """Takes the next batch, and adds the first few to the checksum that ranks compare."""
        batch = self._reader.next()
        self._taken += 1
        if self._others:
            self._checksum = checksums.add(self._checksum, batch)
            if self._taken == _COMPARED_BATCHES:
                self._refuse_same_batches()
        return batch

    def _refuse_same_batches(self) -> None:
        """Raises if another rank has had the same first batches. It compares only once."""
        others, self._others = self._others, None
        if others and self._taken and others.have_same(self._checksum):
            raise ConfigError(
                "The ranks get the same batches, because this IterableDataset does not divide "
                "itself by rank. Divide it in __iter__, or use torch's own DataLoader with "
                "dsrun.torch.offload(). If each rank is to get everything, pass rank=0, size=1."
            )
