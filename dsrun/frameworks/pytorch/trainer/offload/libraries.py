"""Adapts offloading to the libraries that load data in their own way.

To *offload* a DataLoader is to have a dsrun service do the work of its worker processes, by
replacing torch's iterator. fastai and litdata make torch's iterator themselves, or a subclass of
it. batchgenerators has *augmenters*, which load in processes of their own. Those processes are
replaced by an offloaded DataLoader.
"""

from __future__ import annotations

import copy
import functools
import inspect
import secrets
import sys
from collections.abc import Callable
from typing import Any

import torch.utils.data

from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.runner.augmenter import END, Augmenter

# The methods of torch's iterator with workers that an offloaded iterator has too. Its other methods
# handle the workers' queues.
_IN_BOTH = {"__init__", "__del__", "_reset", "_next_data", "_shutdown_workers"}

_AUGMENTERS = "batchgenerators.dataloading"
# The modules of the two augmenters. The first takes a batch from each process in turn, and the
# second takes whichever is ready.
_IN_TURN, _FIRST_COME = "multi_threaded_augmenter", "nondet_multi_threaded_augmenter"


def _is_from(obj: Any, library: str) -> bool:
    """Whether a class, or an object's class, is or derives from one of that library's."""
    kind = obj if isinstance(obj, type) else type(obj)
    return any(base.__module__.partition(".")[0] == library for base in kind.__mro__)


def name_of(loader: Any) -> str:
    """The name of the loader's dataset class, for messages. fastai's loader is its own dataset."""
    dataset = loader.dataset
    if dataset is loader and _is_from(loader, "fastai"):
        dataset = loader.d.dataset
    return type(dataset).__name__


def manages_workers(kind: type) -> bool:
    """Whether a subclass of torch's iterator handles the worker processes itself.

    It does if it defines or uses a private name that an offloaded iterator lacks, or replaces one
    of the common methods without calling `super()`. It can then not be offloaded.
    """
    bases = kind.__mro__[: kind.__mro__.index(private.WorkersIterator)]
    # litdata's subclass is exempt: it only chooses the worker that begins, which `first_stream`
    # does.
    members = [_members(base) for base in bases if not base.__module__.startswith("litdata.")]
    if not members:
        return False
    lacking = _private_names(private.WorkersIterator) - _private_names(private.LoaderIterator)
    lacking -= _IN_BOTH
    return any(
        name in lacking or used & lacking or (name in _IN_BOTH and "super" not in used)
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
    """The names with one leading underscore that a class defines, or that its code uses."""
    names = {each for name, used in _members(kind).items() for each in (name, *used)}
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def first_stream(loader: Any) -> int:
    """Which worker gives the pass's first batch: 0, unless a litdata loader is resumed."""
    is_resumed = _is_from(loader, "litdata") and getattr(loader, "restore", False)
    return loader._latest_worker_idx % loader.num_workers if is_resumed else 0


def collation_of(loader: Any) -> Any:
    """The loader's collate_fn, as the service is to run it.

    litdata's can leave batches in shared memory, which would be that of another host. So it is
    copied, with that option turned off.
    """
    collate = loader.collate_fn
    if _is_from(collate, "litdata") and getattr(collate, "shm_coalesce", False):
        collate = copy.copy(collate)
        collate.shm_coalesce = False
    return collate


class _AugmenterLoader:
    """An offloaded DataLoader that stands in for an augmenter's processes and queues."""

    def __init__(self, augmenter: Any, module: str) -> None:
        generator, self._count, self._ends = augmenter.generator, augmenter.num_processes, 0
        if hasattr(generator, "was_initialized"):
            generator.was_initialized = False
        is_in_turn = module.endswith(f".{_IN_TURN}")
        self._loader = torch.utils.data.DataLoader(
            Augmenter(module, generator, augmenter.transform, list(augmenter.seeds), is_in_turn),
            batch_size=None,
            num_workers=self._count,
            pin_memory=augmenter.pin_memory and torch.cuda.is_available(),
            # The program's own generator must not be drawn from.
            generator=torch.Generator().manual_seed(secrets.randbits(63)),
        )
        self._loader.in_order = is_in_turn
        self._iterator: Any = iter(self._loader)

    def next(self) -> Any:
        """Returns the next batch, or the END with which one process has ended an epoch.

        The augmenter counts those itself. Once every process has sent one, the first has the turn
        again.
        """
        batch = next(self._iterator).batch
        if isinstance(batch, str) and batch == END:
            self._ends += 1
            if self._ends % self._count == 0:
                self._iterator.turn_to(0)
        return batch


def offload_augmenters(is_on: Callable[[], bool]) -> None:
    """Has batchgenerators' augmenters patched, as soon as the program imports them."""
    for module, name, started in [
        (_IN_TURN, "MultiThreadedAugmenter", "was_initialized"),
        (_FIRST_COME, "NonDetMultiThreadedAugmenter", "initialized"),
    ]:
        path = f"{_AUGMENTERS}.{module}"
        when_imported(path, functools.partial(_patch_augmenter, path, name, started, is_on))


def _patch_augmenter(module: str, name: str, started: str, is_on: Callable[[], bool]) -> None:
    """Makes a class of augmenters read from an `_AugmenterLoader` whenever offloading `is_on`.

    `started` names the attribute that says whether an augmenter's processes run.
    """
    kind, getter = getattr(sys.modules[module], name), f"_{name}__get_next_item"
    own_start, own_finish, own_next = kind._start, kind._finish, getattr(kind, getter)

    def start(augmenter: Any) -> None:
        if getattr(augmenter, started) or not is_on():
            return own_start(augmenter)
        # `_end_ctr` is the augmenter's own count of the processes that have ended the epoch.
        augmenter._end_ctr, augmenter._dsrun_loader = 0, _AugmenterLoader(augmenter, module)
        setattr(augmenter, started, True)

    def finish(augmenter: Any, *arguments: Any, **options: Any) -> None:
        if vars(augmenter).pop("_dsrun_loader", None):
            setattr(augmenter, started, False)
        own_finish(augmenter, *arguments, **options)

    def get_next(augmenter: Any) -> Any:
        loader = vars(augmenter).get("_dsrun_loader")
        return loader.next() if loader else own_next(augmenter)

    kind._start, kind._finish = start, finish
    setattr(kind, getter, get_next)
