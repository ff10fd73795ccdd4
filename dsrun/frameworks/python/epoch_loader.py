"""What dsrun's two DataLoaders share: epochs, the state, and each pass's runners."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from dsrun.bounded import BoundedDict
from dsrun.client.loaders import state
from dsrun.client.loaders.batch_requests import PassOptions
from dsrun.client.loaders.batches import Batches, EpochPosition
from dsrun.client.loaders.other_ranks import OtherRanks
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.steps import Step
from dsrun.client.target import LoaderTarget, Target
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.python.batch_task import BatchTask
from dsrun.frameworks.python.exact_runners import ExactRunners

log = logging.getLogger("dsrun")

_LATEST_CHECK = 100  # The step at which a long pass compares its epoch with the other ranks'.

# The loader that first had each order that came from the default seed.
_orders_had: BoundedDict[tuple[Any, ...], str] = BoundedDict(10_000)


class _DefaultSeed(int):
    """Tells a seed that was left out from seed=0."""


DEFAULT_SEED: int = _DefaultSeed(0)


class Sampling(Protocol):
    """Which indices a rank's batches have. `name` tells apart orders, for the state."""

    rank: int
    size: int

    @property
    def name(self) -> str: ...
    @property
    def is_shuffled(self) -> bool: ...
    @property
    def is_fixed(self) -> bool:
        """Whether a pass's order is settled when it begins."""

    @property
    def furthest(self) -> int:
        """No state's position is beyond this."""

    def __len__(self) -> int: ...
    def steps(self, epoch: int, position: int) -> Iterator[Step]: ...


class EpochLoader:
    """Each iteration is the next epoch. A subclass gives the sampling and the task."""

    def __init__(
        self,
        dataset: Any,
        compute_config: TfDataServiceConfig | str | os.PathLike[str] | None,
        rank: int | None,
        size: int | None,
        *,
        seed: int,
        prefetch_factor: int | None,
        timeout: float,
        persistent_workers: bool,
        name: str | None,
        skip_errors: int,
        template: str | None = None,
    ) -> None:
        if not isinstance(timeout, (int, float)) or not timeout >= 0:
            raise ConfigError(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
        self.dataset, self.timeout, self.persistent_workers = dataset, timeout, persistent_workers
        depth = 2 if prefetch_factor is None else prefetch_factor
        self.prefetch_factor = state.whole("prefetch_factor", depth, 1)
        self.name, self.skip_errors = state.name(name), state.whole("skip_errors", skip_errors)
        self._seed = state.whole("seed", seed, None)
        # Until the user has chosen a seed or an epoch, a repeated order is probably not meant.
        self._mark = secrets.token_hex(8) if isinstance(seed, _DefaultSeed) else None
        self._target = LoaderTarget(compute_config, rank, size)
        self._runners = ExactRunners(self._target, self.name, "the dataset", template)
        self._stream: RunnerPool | None = None  # That of persistent workers.
        self._streams_target: Target | None = None
        self._others: OtherRanks | None = None
        self._next = self._shown = EpochPosition(0)  # Where a new pass starts; what the state says.

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return len(self._sampling())

    def __iter__(self) -> Iterator[Any]:
        sampling, progress = self._sampling(), dataclasses.replace(self._next)
        stream, steps = self._open(), sampling.steps(progress.epoch, progress.position)
        self._warn_of_a_repeat(sampling, progress)
        others = self._other_ranks() if sampling.size > 1 else None
        seed = self._seed, sampling.rank, sampling.size
        on_step = functools.partial(_compare, others, _check_step(sampling))
        options = dataclasses.replace(
            self._options(),
            can_divide=self._task().can_be_divided(),
            has_fixed_order=sampling.is_fixed,
        )
        batches = Batches(stream, steps, progress, seed, options, on_step)
        if progress.position and batches.is_done and not self._is_led():
            log.warning(
                "This pass is empty, because the state was saved after the last batch of epoch %d. "
                "Begin the loop at state_dict()['epoch'], or call set_epoch() before each pass.",
                progress.epoch,
            )
        self._begin(progress, stream)
        if others:
            others.begin(progress.epoch)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded state of that epoch keeps its place in it."""
        self._go_to(state.whole("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """How far the latest pass has got, as JSON values. Ranks in step have the same state."""
        return state.write("DataLoader", self._identity(), **vars(self._shown))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank of any size may have saved."""
        state.check(state_dict, "DataLoader", self._identity())
        epoch, position = state.count(state_dict, "epoch"), state.count(state_dict, "position")
        if position > self._furthest():
            raise state.past_the_end(position)
        self._next = self._shown = EpochPosition(epoch, position)
        self._mark = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stream": None, "_others": None}

    def _sampling(self) -> Sampling:
        raise NotImplementedError

    def _task(self) -> BatchTask:
        raise NotImplementedError

    def _prepare(self) -> Callable[[Any], Any] | None:
        return None

    def _options(self) -> PassOptions:
        options = self.prefetch_factor, self.timeout, self.skip_errors, self._prepare()
        return PassOptions(*options, is_persistent=self.persistent_workers)

    def _furthest(self) -> int:
        return self._sampling().furthest

    def _is_led(self) -> bool:
        """Whether a framework counts the epochs."""
        return False

    def _length(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def _identity(self) -> dict[str, Any]:
        return {"length": self._length(), "seed": self._seed, "order": self._sampling().name}

    def _go_to(self, epoch: int) -> None:
        self._next = self._shown = self._next if epoch == self._next.epoch else EpochPosition(epoch)
        self._mark = None

    def _begin(self, progress: EpochPosition, stream: RunnerPool) -> None:
        self._next, self._shown = EpochPosition(progress.epoch + 1), progress
        stream.meter.epoch = progress.epoch

    def _open(self) -> RunnerPool:
        """As in torch, only persistent workers keep their copies. Shared memory needs new ones."""
        old, target = self._stream, self._target.find()
        if (
            old
            and old.is_usable
            and target == self._streams_target
            and not old.provider.may_share_memory
        ):
            return old
        stream, self._streams_target = self._runners.open(self._task()), target
        self._stream = stream if self.persistent_workers else None
        return stream

    def _other_ranks(self) -> OtherRanks:
        target: Target = self._target.find()
        if not (self._others and (self._others.target, self._others.pid) == (target, os.getpid())):
            self._others = OtherRanks(target, self._description())
        return self._others

    def _description(self) -> str:
        return f"{self.name}/{type(self.dataset).__name__}/{self._length()}"

    def _warn_of_a_repeat(self, sampling: Sampling, progress: EpochPosition) -> None:
        if self._mark and sampling.is_shuffled:
            order = self._description(), sampling.name, sampling.rank, sampling.size, progress.epoch
            if _orders_had.setdefault(order, self._mark) != self._mark:
                self._mark = None
                log.warning(
                    "This new loader repeats the order that an earlier one had in epoch %d, since "
                    "both have the default seed. Keep one loader, call set_epoch(), or pass seed.",
                    progress.epoch,
                )


def check_indexable(dataset: Any, needs_length: bool = True) -> None:
    name = type(dataset).__name__
    if not hasattr(dataset, "__getitem__"):
        raise ConfigError(
            f"DataLoader needs a dataset that gives samples by index, and a {name} does not. For a "
            "stream, use dsrun.from_shards or a torch IterableDataset."
        )
    if needs_length and not hasattr(dataset, "__len__"):
        raise ConfigError(f"A {name} has no len(). Give it __len__.")


def _check_step(sampling: Sampling) -> int:
    try:
        return min(len(sampling) // 2 + 1, _LATEST_CHECK)
    except (TypeError, NotImplementedError):
        return 3


def _compare(others: OtherRanks | None, check_step: int, step: int, is_last: bool) -> None:
    if others and step == check_step:
        others.check_epoch()
    if others and is_last:
        others.check_company()
