"""The private names of torch that dsrun uses, kept in one place.

A test uses each of them with both the oldest and the newest supported release of torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from dsrun.frameworks.imports import needing_private_names

with needing_private_names("torch", torch.__version__):
    from torch.utils.data._utils import fetch, worker
    from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map
    from torch.utils.data._utils.pin_memory import pin_memory as pin_memory
    from torch.utils.data._utils.worker import WorkerInfo, _generate_state
    from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseIterator
    from torch.utils.data.dataloader import _DatasetKind, _MultiProcessingDataLoaderIter

    # This name is otherwise only assigned to, which would not fail if torch had moved it.
    _ = worker._worker_info
    FETCHERS: Any = fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher

# The base class of all of torch's loader iterators, and the subclass that has worker processes.
LoaderIterator: Any = BaseIterator
WorkersIterator: Any = _MultiProcessingDataLoaderIter


def replace_worker_info(info: Any) -> Any:
    """Makes `get_worker_info()` give `info`, and returns what it gave before."""
    former, worker._worker_info = worker._worker_info, info
    return former


def set_worker(worker_id: int, workers: int, seed: int, dataset: Any) -> None:
    """Makes `get_worker_info()` describe this process as one of a DataLoader's workers."""
    worker._worker_info = WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)


def numpy_seed(base_seed: int, worker_id: int) -> Any:
    """What torch seeds NumPy with in a worker."""
    return _generate_state(base_seed, worker_id)


def wrap_get_iterator(kind: Any, wrapper: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    """Has a class of loaders make its iterators by calling `wrapper(loader, original_method)`."""
    original = kind._get_iterator
    kind._get_iterator = lambda loader: wrapper(loader, original)


def after_each_iterator(action: Callable[[Any, Any], None]) -> None:
    """Has `action(iterator, loader)` called for each new iterator, before its workers start."""
    original = BaseIterator.__init__

    @functools.wraps(original)
    def start(iterator: Any, loader: Any) -> None:
        original(iterator, loader)
        action(iterator, loader)

    LoaderIterator.__init__ = start


def pretend_process_group(rank: int, size: int, backend: str) -> None:
    """Makes torch.distributed report this rank, size and backend. It can send nothing."""
    dist: Any = torch.distributed
    if dist.is_available():
        world, group = dist.distributed_c10d._world, dist.ProcessGroup(rank, size)
        world.default_pg, world.pg_map[group] = group, (backend, None)
        world.pg_group_ranks[group] = {number: number for number in range(size)}


def is_at_start(iterator: Any) -> bool:
    """Whether a loader's iterator has yielded no batch in this pass."""
    return not iterator._num_yielded


def new_iterator(loader: Any) -> Any:
    """Makes an iterator with workers, as the loader or its library would."""
    return loader._get_iterator() if hasattr(loader, "_get_iterator") else WorkersIterator(loader)


def is_iterable(loader: Any) -> bool:
    """Whether torch treats the loader's dataset as an IterableDataset."""
    return loader._dataset_kind == _DatasetKind.Iterable


def is_batched(loader: Any) -> bool:
    """Whether the loader gathers samples into batches, as opposed to `batch_size=None`."""
    return loader._auto_collation


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse tensor, also of one that is not coalesced."""
    return tensor._indices(), tensor._values()
