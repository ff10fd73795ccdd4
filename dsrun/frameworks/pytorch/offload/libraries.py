"""What differs where a library, such as fastai or litdata, makes torch's iterator itself."""

from __future__ import annotations

import copy
from typing import Any

from dsrun.frameworks.pytorch import private

# An offloaded iterator has these too. torch's other methods handle its workers' queues.
_SHARED = {"__init__", "__del__", "_reset", "_next_data", "_shutdown_workers"}


def _is_from(obj: Any, library: str) -> bool:
    kind = obj if isinstance(obj, type) else type(obj)
    return any(base.__module__.partition(".")[0] == library for base in kind.__mro__)


def name_of(loader: Any) -> str:
    dataset = loader.dataset
    if dataset is loader and _is_from(loader, "fastai"):
        dataset = loader.d.dataset
    return type(dataset).__name__


def own_methods(kind: type) -> list[str]:
    """Those with which a subclass of torch's iterator changes how workers are used."""
    torchs = {name for name, value in vars(private.WorkersIterator).items() if callable(value)}
    known = _SHARED | ({"_try_put_index"} if _is_from(kind, "litdata") else set())
    bases = kind.__mro__[: kind.__mro__.index(private.WorkersIterator)]
    return [name for base in bases for name in vars(base) if name in torchs - known]


def first_stream(loader: Any) -> int:
    """A resumed litdata loader goes on with the worker whose turn it was."""
    is_resumed = _is_from(loader, "litdata") and getattr(loader, "restore", False)
    return loader._latest_worker_idx % loader.num_workers if is_resumed else 0


def collation_of(loader: Any) -> Any:
    """litdata's would leave each batch in the shared memory of the worker's host."""
    collate = loader.collate_fn
    if _is_from(collate, "litdata") and getattr(collate, "shm_coalesce", False):
        collate = copy.copy(collate)
        collate.shm_coalesce = False
    return collate
