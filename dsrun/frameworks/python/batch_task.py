"""The task that makes a DataLoader's batches in a runner, by loading and collating samples.

A *runner* is a process on the service, or a fork of the trainer (the user's training process). It
unpickles the task, calls `start` once, and then `make` for each request. A request is for a batch,
or for a *piece* of a batch that several runners share.

The callback `at` is told the position of each sample in its request before that sample is loaded,
so that an error or a crash can be blamed on it. The position `WHOLE` stands for work that belongs
to no single sample, such as the collation.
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

    A block is a run of `request.block` samples, and `request.start` is the position in the batch at
    which a piece begins. Each block has its own seed, so a batch is the same however it is divided
    among runners. With a block size of 0, the whole request has one seed.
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

    # Whether a sample of None has been filtered out by the dataset, and is dropped from its batch.
    drops_none = False
    # Whether `collate` does nothing but stack each leaf of the samples.
    stacks = False
    # If this is set, generators that would seed themselves from the system are seeded from this
    # number and the request's seed.
    entropy = cast("int | None", None)

    def start(self, arrival: Arrival) -> None:
        """Prepares a new runner: finds the user's random generators, and watches for late imports.

        `arrival` lists the generators and the shared memory that were met as the task was pickled.
        """
        super().start(arrival)
        self.held = HeldGenerators(self.user_code(), arrival.generators)
        self._seed = 0
        # A sample may import one of these in mid-batch, and it must then get that batch's seed.
        for name in {"torch", "cv2"} - sys.modules.keys():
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
        """The failure of the first sample that was left out of a result, or None."""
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

        It returns an Incomplete if a sample has failed and was skipped, or if no sample is left. A
        partial request has only a few of a batch's samples, and serves to compare a host with the
        trainer. If the collation refuses so few, they are returned as Uncollated.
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
                # The seed has 63 bits, and OpenCV takes a signed 32-bit integer.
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
        """Loads the samples with one call of `__getitems__`.

        If that fails, each sample is tried alone to find those at fault, and the others are then
        loaded together. If none fails alone, the first error is raised.
        """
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
