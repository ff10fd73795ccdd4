"""Offloads batchgenerators' augmenters. Each of their processes becomes a stream of a loader."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import secrets
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch.utils.data

from dsrun.frameworks.imports import when_imported

_PACKAGE = "batchgenerators.dataloading"
_IN_TURN, _FIRST_COME = "multi_threaded_augmenter", "nondet_multi_threaded_augmenter"
_END = "end"  # What a process of the former sends at the end of each epoch.


@dataclasses.dataclass
class Augmenter(torch.utils.data.IterableDataset[Any]):
    """Does in each of torch's workers what one of the augmenter's processes does."""

    module: str
    generator: Any
    transform: Any
    seeds: list[int | None]

    def __iter__(self) -> Iterator[_Item]:
        library, worker = importlib.import_module(self.module), torch.utils.data.get_worker_info()
        assert worker
        if (seed := self.seeds[worker.id]) is not None:
            getattr(library, "init_worker", np.random.seed)(seed)
        library.threadpool_limits(1)
        self.generator.set_thread_id(worker.id)
        while True:
            try:
                batch = next(self.generator)
                yield _Item(batch if self.transform is None else self.transform(**batch))
            except StopIteration:
                if not self.module.endswith(f".{_IN_TURN}"):
                    raise
                yield _Item(_END)


@dataclasses.dataclass
class _Item:
    """Keeps torch from converting a batch, and from pinning more than its outermost tensors."""

    batch: Any

    def pin_memory(self) -> _Item:
        for key, value in self.batch.items() if isinstance(self.batch, dict) else ():
            self.batch[key] = value.pin_memory() if isinstance(value, torch.Tensor) else value
        return self


class _Streams:
    """Stands in for an augmenter's processes and queues, from its start to its finish."""

    def __init__(self, augmenter: Any, module: str) -> None:
        generator, self._count, self._ends = augmenter.generator, augmenter.num_processes, 0
        if hasattr(generator, "was_initialized"):
            generator.was_initialized = False
        self._loader = torch.utils.data.DataLoader(
            Augmenter(module, generator, augmenter.transform, list(augmenter.seeds)),
            batch_size=None,
            num_workers=self._count,
            pin_memory=augmenter.pin_memory and torch.cuda.is_available(),
            # The program's own generator must not be drawn from.
            generator=torch.Generator().manual_seed(secrets.randbits(63)),
        )
        self._loader.in_order = module.endswith(f".{_IN_TURN}")
        self._iterator: Any = iter(self._loader)

    def next(self) -> Any:
        batch = next(self._iterator).batch
        if isinstance(batch, str) and batch == _END:
            self._ends += 1
            if self._ends % self._count == 0:
                self._iterator.turn_to(0)
        return batch


def install(is_on: Callable[[], bool]) -> None:
    for module, name, started in [
        (_IN_TURN, "MultiThreadedAugmenter", "was_initialized"),
        (_FIRST_COME, "NonDetMultiThreadedAugmenter", "initialized"),
    ]:
        path = f"{_PACKAGE}.{module}"
        when_imported(path, functools.partial(_patch, path, name, started, is_on))


def _patch(module: str, name: str, started: str, is_on: Callable[[], bool]) -> None:
    """`started` names the attribute that says whether an augmenter's processes run."""
    kind, getter = getattr(sys.modules[module], name), f"_{name}__get_next_item"
    own_start, own_finish, own_next = kind._start, kind._finish, getattr(kind, getter)

    def start(augmenter: Any) -> None:
        if getattr(augmenter, started) or not is_on():
            return own_start(augmenter)
        augmenter._end_ctr, augmenter._dsrun_streams = 0, _Streams(augmenter, module)
        setattr(augmenter, started, True)

    def finish(augmenter: Any, *arguments: Any, **options: Any) -> None:
        if vars(augmenter).pop("_dsrun_streams", None):
            setattr(augmenter, started, False)
        own_finish(augmenter, *arguments, **options)

    def get_next(augmenter: Any) -> Any:
        streams = vars(augmenter).get("_dsrun_streams")
        return streams.next() if streams else own_next(augmenter)

    kind._start, kind._finish = start, finish
    setattr(kind, getter, get_next)
