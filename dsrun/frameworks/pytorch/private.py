"""The private torch names that dsrun uses. A test reaches each on both supported ends."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dsrun.frameworks.moved import needing

with needing("torch", torch.__version__):
    from torch.utils.data._utils import worker
    from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map
    from torch.utils.data._utils.pin_memory import pin_memory as pin_memory
    from torch.utils.data._utils.worker import WorkerInfo, _generate_state
    from torch.utils.data.dataloader import _BaseDataLoaderIter as BaseIterator

    _no_worker = worker._worker_info  # Setting a name that has moved would fail in silence.
    _get_iterator = torch.utils.data.DataLoader._get_iterator

LoaderIterator: Any = BaseIterator


@contextlib.contextmanager
def no_worker() -> Iterator[None]:
    """Within this, `get_worker_info()` gives None, or what `set_worker` has set there."""
    outer, worker._worker_info = worker._worker_info, None
    try:
        yield
    finally:
        worker._worker_info = outer


def set_worker(worker_id: int, workers: int, seed: int, dataset: Any) -> None:
    worker._worker_info = WorkerInfo(id=worker_id, num_workers=workers, seed=seed, dataset=dataset)


def numpy_seed(base_seed: int, worker_id: int) -> Any:
    """What torch seeds NumPy with in a worker."""
    return _generate_state(base_seed, worker_id)


def wrap_get_iterator(kind: Any, wrapper: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    """`wrapper` gets each loader that needs an iterator, and the method that would have made it.

    accelerate replaces a loader with a plain one, so neither a subclass nor __iter__ would do.
    """
    original = kind._get_iterator
    kind._get_iterator = lambda loader: wrapper(loader, original)


def is_batched(loader: Any) -> bool:
    return loader._auto_collation


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse tensor, also of one that is not coalesced."""
    return tensor._indices(), tensor._values()
