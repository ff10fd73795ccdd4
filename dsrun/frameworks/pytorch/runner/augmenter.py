"""The dataset that stands in for the processes of an augmenter of the batchgenerators library.

An augmenter runs a data generator and a transform in several processes of its own. Written as an
IterableDataset, that work can be offloaded to a dsrun service like any DataLoader's.
"""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch.utils.data

END = "end"  # What each process of a MultiThreadedAugmenter sends at the end of an epoch.


@dataclasses.dataclass
class Augmenter(torch.utils.data.IterableDataset[Any]):
    """Does in each of torch's workers what one of the augmenter's processes does.

    `module` names the module of the augmenter's class. `generator`, `transform` and `seeds`, of
    which there is one for each process, are the augmenter's own.
    """

    module: str
    generator: Any
    transform: Any
    seeds: list[int | None]
    marks_ends: bool  # Whether it yields END after each epoch and goes on, or has no epochs.

    def __iter__(self) -> Iterator[_Item]:
        library, worker = importlib.import_module(self.module), torch.utils.data.get_worker_info()
        assert worker
        if (seed := self.seeds[worker.id]) is not None:
            # Where the library has no function of its own for seeding, it seeds only NumPy.
            getattr(library, "init_worker", np.random.seed)(seed)
        library.threadpool_limits(1)
        self.generator.set_thread_id(worker.id)
        while True:
            try:
                batch = next(self.generator)
                yield _Item(batch if self.transform is None else self.transform(**batch))
            except StopIteration:
                if not self.marks_ends:
                    raise
                yield _Item(END)


@dataclasses.dataclass
class _Item:
    """Wraps a batch, so that torch does not convert it, and pins only its outermost tensors."""

    batch: Any

    def pin_memory(self) -> _Item:
        for key, value in self.batch.items() if isinstance(self.batch, dict) else ():
            self.batch[key] = value.pin_memory() if isinstance(value, torch.Tensor) else value
        return self
