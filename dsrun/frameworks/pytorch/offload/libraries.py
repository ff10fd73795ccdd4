"""What differs where a library, such as fastai or litdata, makes torch's iterator itself."""

from __future__ import annotations

import copy
import inspect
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


def manages_workers(kind: type) -> bool:
    """Whether a subclass of torch's iterator needs more of it than an offloaded one has."""
    bases = kind.__mro__[: kind.__mro__.index(private.WorkersIterator)]
    # litdata's only chooses the first stream.
    members = [_members(base) for base in bases if not base.__module__.startswith("litdata.")]
    if not members:
        return False
    lacking = _private_names(private.WorkersIterator) - _private_names(private.LoaderIterator)
    lacking -= _SHARED
    return any(
        name in lacking or used & lacking or (name in _SHARED and "super" not in used)
        for own in members
        for name, used in own.items()
    )


def _members(kind: type) -> dict[str, set[str]]:
    """Maps each name in a class to the names that its code uses."""
    found = {}
    for name, member in vars(kind).items():
        function = inspect.unwrap(getattr(member, "fget", member))
        found[name] = set(function.__code__.co_names) if inspect.isfunction(function) else set()
    return found


def _private_names(kind: type) -> set[str]:
    names = {each for name, used in _members(kind).items() for each in (name, *used)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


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
