"""The task that makes a DataLoader's batches in a runner, by loading and collating samples.

A *runner* is a process on the service, or a fork of the trainer. It unpickles the task, calls
`start` once, and then `make` for each request. `at` is told the position of each sample in its
batch before that is loaded, so that an error or a crash can be blamed on it.
"""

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
    """Calls `seed` for the request's first sample, and returns an `at` that seeds later blocks.

    Each block of samples has its own seed, so a batch is the same however it is divided among
    runners.
    """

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
    """Makes batches of a map-style dataset, each under the seed of its request.

    If it `skips`, failing samples are reported and left out. Unless it `is_batched`, a request has
    one index, and `collate` gets that sample and not a list.
    """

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
        """The user's objects, which are searched for random generators."""
        return [self.dataset, self.collate]

    def make(self, request: BatchRequest, chain: int, at: Callable[[int], None]) -> tuple[Any, int]:
        """Seeds and fetches one batch. Returns it with its count of elements, which is 1."""
        at = seeding_blocks(request, at, self.seed)
        with self.held.seeding_new_ones():
            return self.fetch(request, at), 1

    def failure_in(self, made: Any) -> Failure | None:
        return next(iter(made.failures), None) if type(made) is Incomplete else None

    def collated(self, samples: Any) -> Any:
        return self.collate(samples)

    def fetches_together(self) -> bool:
        """Whether the dataset loads a whole batch in one call of `__getitems__`."""
        return bool(getattr(self.dataset, "__getitems__", None))

    def can_be_divided(self) -> bool:
        """Whether several runners can each make a piece of a batch, to be joined leaf by leaf."""
        return self.is_batched and self.stacks and not (self.fetches_together() or self.drops_none)

    def seed(self, seed: int) -> None:
        """Seeds the global random generators, and those that the user's code holds."""
        self._seed = seed
        randomness.seed_all(seed, self.arrival.generators)
        self.held.seed(seed)
        self._seed_library("cv2")
        if self.entropy is not None:
            entropy.SOURCE.seed(randomness.derive(self.entropy, seed))

    def fetch(self, request: BatchRequest, at: Callable[[int], None]) -> Any:
        """Loads and collates the request's samples, without seeding.

        It returns an Incomplete if any were left out. A partial request, which only checks a host,
        gets its samples as Uncollated if the collation refuses them.
        """
        failed: list[Failure] = []
        if self.is_batched and self.fetches_together():
            samples = self._load_together(request.indices, at, failed)
        else:
            samples = self._load_each(
                lambda index: self.dataset[index], request.indices, at, failed
            )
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
        """Gives torch or cv2 the current seed, if it has been imported."""
        if module := sys.modules.get(name):
            if name == "cv2":
                module.setRNGSeed(self._seed >> 32)
            else:
                module.default_generator.manual_seed(self._seed + 2)  # As seed_all does.

    def _load_each(
        self,
        load: Callable[[Any], Any],
        indices: list[Any],
        at: Callable[[int], None],
        failed: list[Failure],
    ) -> list[Any]:
        """Loads the samples one by one, and adds those that it skips to `failed`."""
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

    def _load_together(
        self, indices: list[Any], at: Callable[[int], None], failed: list[Failure]
    ) -> Any:
        """Loads the samples with `__getitems__`. If that fails, it finds the bad ones singly."""
        fetch = self.dataset.__getitems__
        try:
            return fetch(indices)
        except Exception:
            self._load_each(
                lambda index: fetch([index]), indices, at, failed
            )  # Finds those at fault.
            at(WHOLE)
            if not failed:
                raise
        bad = {failure.position for failure in failed}
        good = [index for position, index in enumerate(indices) if position not in bad]
        return fetch(good) if good else []
