"""What a DataLoader runs on the workers: samples by index, and their collation."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from dsrun import randomness
from dsrun.client.loaders.batches import BatchRequest, Incomplete
from dsrun.frameworks.python.generators import LateGenerators
from dsrun.frameworks.python.packing import PythonTask
from dsrun.net import failures
from dsrun.net.messages.data import Failure
from dsrun.net.payload import WHOLE, Arrival

_SEEDED_LIBRARIES = "torch", "cv2"


@dataclasses.dataclass
class BatchTask(PythonTask):
    """A dataset with its collation. If it `skips`, failing samples are reported and left out."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    skips: bool

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self.late = LateGenerators(self.user_code(), arrival.generators)

    def user_code(self) -> list[Any]:
        return [self.dataset, self.collate]

    def make(self, request: BatchRequest, pin: int, at: Callable[[int], None]) -> tuple[Any, int]:
        imported = _imported()
        made = self._make(request, at)
        # Such a generator began the same on every worker, or at random. Now it can be seeded.
        if self.late.search() or imported != _imported():
            made = self._make(request, at)
        return made, 1

    def collated(self, samples: Any) -> Any:
        return self.collate(samples)

    def fetches_together(self) -> bool:
        return bool(getattr(self.dataset, "__getitems__", None))

    def _make(self, request: BatchRequest, at: Callable[[int], None]) -> Any:
        randomness.seed_all(request.seed, self.arrival.generators)
        self.late.seed(request.seed)
        if cv2 := sys.modules.get("cv2"):
            cv2.setRNGSeed(request.seed >> 32)
        failed: list[Failure] = []
        if self.is_batched and self.fetches_together():
            samples = self._together(request.indices, at, failed)
        else:
            samples = self._each(lambda index: self.dataset[index], request.indices, at, failed)
        at(WHOLE)
        if failed and len(failed) == len(request.indices):
            return Incomplete(None, failed)
        batch = self.collated(samples if self.is_batched else samples[0])
        return Incomplete(batch, failed) if failed else batch

    def _each(
        self,
        load: Callable[[Any], Any],
        indices: list[Any],
        at: Callable[[int], None],
        failed: list[Failure],
    ) -> list[Any]:
        samples = []
        for position, index in enumerate(indices):
            at(position)
            try:
                samples.append(load(index))
            except Exception as error:
                if not self.skips:
                    raise
                failed.append(failures.describe(error, position))
        return samples

    def _together(
        self, indices: list[Any], at: Callable[[int], None], failed: list[Failure]
    ) -> Any:
        fetch = self.dataset.__getitems__
        try:
            return fetch(indices)
        except Exception:
            self._each(lambda index: fetch([index]), indices, at, failed)  # Finds those at fault.
            at(WHOLE)
            if not failed:
                raise
        bad = {failure.position for failure in failed}
        good = [index for position, index in enumerate(indices) if position not in bad]
        return fetch(good) if good else []


def _imported() -> list[bool]:
    return [bool(sys.modules.get(name)) for name in _SEEDED_LIBRARIES]
