"""What a DataLoader runs on the workers: samples by index, and their collation."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, cast

from dsrun import randomness
from dsrun.client.loaders.batch_requests import BatchRequest, Incomplete
from dsrun.client.loaders.probes import Uncollated
from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.python import entropy
from dsrun.frameworks.python.generators import HeldGenerators
from dsrun.frameworks.python.packing import PythonTask
from dsrun.net import failures
from dsrun.net.messages.data import Failure
from dsrun.net.payload import WHOLE, Arrival


def seeding_blocks(
    request: BatchRequest, at: Callable[[int], None], seed: Callable[[int], None]
) -> Callable[[int], None]:
    """Seeds for the first sample. Returns an `at` that does so for each later block of samples."""

    def seed_for(position: int) -> None:
        seed(randomness.derive(request.seed, position) if position else request.seed)

    def at_sample(position: int) -> None:
        at(position)
        if position > 0 and position % request.block == 0:
            seed_for(request.start + position)

    seed_for(request.start)
    return at_sample if request.block else at


@dataclasses.dataclass
class BatchTask(PythonTask):
    """A dataset with its collation. If it `skips`, failing samples are reported and left out."""

    dataset: Any
    collate: Callable[[Any], Any]
    is_batched: bool
    skips: bool

    drops_none = False  # None stands for a sample that has been filtered out.
    stacks = False  # Its collation only stacks each leaf of the samples.
    entropy = cast("int | None", None)  # With it, a seed also decides the system's entropy.

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self.held = HeldGenerators(self.user_code(), arrival.generators)
        self._seed = 0
        for name in {"torch", "cv2"} - sys.modules.keys():  # A sample may import them.
            when_imported(name, functools.partial(self._seed_library, name))

    def user_code(self) -> list[Any]:
        return [self.dataset, self.collate]

    def make(self, request: BatchRequest, chain: int, at: Callable[[int], None]) -> tuple[Any, int]:
        at = seeding_blocks(request, at, self.seed)
        with self.held.seeding_new_ones():
            return self.fetch(request, at), 1

    def failure_in(self, made: Any) -> Failure | None:
        return next(iter(made.failures), None) if type(made) is Incomplete else None

    def collated(self, samples: Any) -> Any:
        return self.collate(samples)

    def fetches_together(self) -> bool:
        return bool(getattr(self.dataset, "__getitems__", None))

    def can_be_divided(self) -> bool:
        """Whether a batch is its pieces, joined leaf by leaf."""
        return self.is_batched and self.stacks and not (self.fetches_together() or self.drops_none)

    def seed(self, seed: int) -> None:
        self._seed = seed
        randomness.seed_all(seed, self.arrival.generators)
        self.held.seed(seed)
        self._seed_library("cv2")
        if self.entropy is not None:
            entropy.SOURCE.seed(randomness.derive(self.entropy, seed))

    def fetch(self, request: BatchRequest, at: Callable[[int], None]) -> Any:
        failed: list[Failure] = []
        if self.is_batched and self.fetches_together():
            samples = self._together(request.indices, at, failed)
        else:
            samples = self._each(lambda index: self.dataset[index], request.indices, at, failed)
        at(WHOLE)
        is_empty = bool(failed) and len(failed) == len(request.indices)
        if self.drops_none:
            is_empty = not (samples := [sample for sample in samples if sample is not None])
        if is_empty:
            return Incomplete(None, failed, is_empty=True)
        try:
            batch = self.collated(samples if self.is_batched else samples[0])
        except Exception as error:
            if not request.is_partial:
                raise
            batch = Uncollated(samples, type(error).__name__)
        return Incomplete(batch, failed) if failed else batch

    def _seed_library(self, name: str) -> None:
        if module := sys.modules.get(name):
            if name == "cv2":
                module.setRNGSeed(self._seed >> 32)
            else:
                module.default_generator.manual_seed(self._seed + 2)  # As seed_all does.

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
