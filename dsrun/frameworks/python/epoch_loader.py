"""What dsrun's own loaders share in the trainer: epochs, the saved state, and each pass's runners.

The *trainer* is the user's training process, and a job has `size` of them, each with a `rank`. A
*pass* is one iteration over a loader. A *task* is the pickled object that makes its batches, in
*runners*: processes on the service, or forks of the trainer. A *pool* is the runners of one pass. A
*target* is the service to use, together with this trainer's rank and size.

In each *step*, every rank takes one batch. A *position* counts what all ranks together have taken
of an epoch's order, so any number of ranks can resume from it.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from dsrun.bounded import BoundedDict
from dsrun.client import states
from dsrun.client.loaders.batch_requests import PassOptions
from dsrun.client.loaders.batches import Batches, EpochPosition
from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.other_ranks import OtherRanks
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.service import LoaderService
from dsrun.client.loaders.splits import LocalShare
from dsrun.client.loaders.steps import Step
from dsrun.client.target import LoaderTarget, Target
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.python import packing
from dsrun.frameworks.python.batch_task import BatchTask
from dsrun.frameworks.python.inheritance.memory import TooMuchSharedError
from dsrun.frameworks.python.local_image import LocalImage
from dsrun.frameworks.python.packing import PythonTask
from dsrun.net.payload import Arrival
from dsrun.process import templates

log = logging.getLogger("dsrun")

# A pass compares its epoch with the other ranks' halfway through, or at the latest at this step.
_LATEST_CHECK = 100

# For each shuffled order that came from the default seed, the id of the first loader that had it.
_first_with_order: BoundedDict[tuple[Any, ...], str] = BoundedDict(10_000)

# The most forks of the trainer that load at once, where the service's workers can't be used.
_MOST_STAND_INS = 8


class _DefaultSeed(int):
    """The type of the default seed, by which it can be told from an explicit seed=0."""


DEFAULT_SEED: int = _DefaultSeed(0)


class Sampling(Protocol):
    """Decides which indices a rank's batches have. `name` identifies the order in a saved state."""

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
    """The base of dsrun's two DataLoaders, for which each iteration is the next epoch.

    A subclass gives the sampling and the task.
    """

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
        self.prefetch_factor = states.whole("prefetch_factor", depth, 1)
        self.name, self.skip_errors = states.name(name), states.whole("skip_errors", skip_errors)
        self._seed = states.whole("seed", seed, None)
        # Until the user has chosen a seed or an epoch, a repeated order is probably not meant. This
        # id marks such a loader for `_warn_of_a_repeat`, and is None once there is no need to warn.
        self._default_seed_id = secrets.token_hex(8) if isinstance(seed, _DefaultSeed) else None
        self._target = LoaderTarget(compute_config, rank, size)
        self._runners = ExactRunners(self._target, self.name, "the dataset", template)
        self._persistent_pool: RunnerPool | None = None
        self._pool_target: Target | None = None
        self._others: OtherRanks | None = None
        # Where a new pass starts, and what `state_dict` reports.
        self._next_start = self._reported = EpochPosition(0)

    def __len__(self) -> int:
        """The number of batches in a whole epoch, which is the same on every rank."""
        return len(self._sampling())

    def __iter__(self) -> Iterator[Any]:
        """Begins a pass over the next epoch, or over the rest of the epoch of a loaded state."""
        sampling, progress = self._sampling(), dataclasses.replace(self._next_start)
        pool, steps = self._pool_for_pass(), sampling.steps(progress.epoch, progress.position)
        self._warn_of_a_repeat(sampling, progress)
        others = self._other_ranks() if sampling.size > 1 else None
        seed = self._seed, sampling.rank, sampling.size
        on_step = functools.partial(_compare_ranks, others, _step_to_compare(sampling))
        options = dataclasses.replace(
            self._options(),
            can_divide=self._task().can_be_divided(),
            has_fixed_order=sampling.is_fixed,
        )
        batches = Batches(pool, steps, progress, seed, options, on_step)
        if progress.position and batches.is_done and not self._framework_counts_epochs():
            log.warning(
                "This pass is empty, because the state was saved after the last batch of epoch %d. "
                "Begin the loop at state_dict()['epoch'], or call set_epoch() before each pass.",
                progress.epoch,
            )
        self._note_pass(progress, pool)
        if others:
            others.begin(progress.epoch)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded state of that epoch keeps its place in it."""
        self._choose_epoch(states.whole("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """How far the latest pass has got, as JSON values. Ranks in step have the same state."""
        return states.write("DataLoader", self._identity(), **vars(self._reported))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state, which any rank of any size may have saved."""
        states.check(state_dict, "DataLoader", self._identity())
        epoch, position = states.count(state_dict, "epoch"), states.count(state_dict, "position")
        if position > self._furthest():
            raise states.past_the_end(position)
        self._next_start = self._reported = EpochPosition(epoch, position)
        self._default_seed_id = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_persistent_pool": None, "_others": None}

    def _sampling(self) -> Sampling:
        raise NotImplementedError

    def _task(self) -> BatchTask:
        raise NotImplementedError

    def _prepare(self) -> Callable[[Any], Any] | None:
        """A function to apply to each batch as it arrives, such as pinning, or None."""
        return None

    def _options(self) -> PassOptions:
        options = self.prefetch_factor, self.timeout, self.skip_errors, self._prepare()
        return PassOptions(*options, is_persistent=self.persistent_workers)

    def _furthest(self) -> int:
        """The highest position that a loaded state may have."""
        return self._sampling().furthest

    def _framework_counts_epochs(self) -> bool:
        """Whether a framework sets each pass's epoch, so that an empty pass is no mistake."""
        return False

    def _length(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def _identity(self) -> dict[str, Any]:
        """What a saved state must have in common with the loader that loads it."""
        return {"length": self._length(), "seed": self._seed, "order": self._sampling().name}

    def _choose_epoch(self, epoch: int) -> None:
        """Makes the next pass be of `epoch`. If it was of that epoch already, its place is kept."""
        if epoch != self._next_start.epoch:
            self._next_start = EpochPosition(epoch)
        self._reported, self._default_seed_id = self._next_start, None

    def _note_pass(self, progress: EpochPosition, pool: RunnerPool) -> None:
        """Makes the state follow a pass that has begun, and the next pass be of the next epoch."""
        self._next_start, self._reported = EpochPosition(progress.epoch + 1), progress
        pool.meter.epoch = progress.epoch

    def _pool_for_pass(self) -> RunnerPool:
        """Starts runners for a pass, or returns the persistent ones if they can still be used.

        As in torch, only persistent workers keep their copies of the dataset. A dataset that may
        hold shared memory gets new runners all the same, because those on the service have only a
        copy of that memory, which the trainer may have changed since.
        """
        old, target = self._persistent_pool, self._target.find()
        is_usable = old and old.is_usable and target == self._pool_target
        if old and is_usable and not old.provider.may_share_memory:
            return old
        pool, self._pool_target = self._runners.open(self._task()), target
        self._persistent_pool = pool if self.persistent_workers else None
        return pool

    def _other_ranks(self) -> OtherRanks:
        """The means to compare this loader with other ranks', for this service and process."""
        target: Target = self._target.find()
        if not (self._others and (self._others.target, self._others.pid) == (target, os.getpid())):
            self._others = OtherRanks(target, self._description())
        return self._others

    def _description(self) -> str:
        """Names this loader in the same words on every rank."""
        return f"{self.name}/{type(self.dataset).__name__}/{self._length()}"

    def _warn_of_a_repeat(self, sampling: Sampling, progress: EpochPosition) -> None:
        """Warns if another loader with the default seed has had this same shuffled order.

        That happens where a program makes a new loader for each epoch.
        """
        if self._default_seed_id and sampling.is_shuffled:
            order = self._description(), sampling.name, sampling.rank, sampling.size, progress.epoch
            if _first_with_order.setdefault(order, self._default_seed_id) != self._default_seed_id:
                self._default_seed_id = None
                log.warning(
                    "This new loader repeats the order that an earlier one had in epoch %d, since "
                    "both have the default seed. Keep one loader, call set_epoch(), or pass seed.",
                    progress.epoch,
                )


def check_indexable(dataset: Any, needs_length: bool = True) -> None:
    """Raises ConfigError unless the dataset gives samples by index."""
    name = type(dataset).__name__
    if not hasattr(dataset, "__getitem__"):
        raise ConfigError(
            f"DataLoader needs a dataset that gives samples by index, and a {name} does not. For a "
            "stream, use dsrun.from_shards or a torch IterableDataset."
        )
    if needs_length and not hasattr(dataset, "__len__"):
        raise ConfigError(f"A {name} has no len(). Give it __len__.")


def checked_batch_size(batch_size: int | None, drop_last: bool) -> int | None:
    """Returns the batch size as an int, or None for single samples. Raises if it is invalid."""
    if batch_size is None and drop_last:
        raise ConfigError("batch_size=None makes no batches, so leave out drop_last.")
    return None if batch_size is None else states.whole("batch_size", batch_size, 1)


def _step_to_compare(sampling: Sampling) -> int:
    """The step at which ranks compare epochs: well inside a pass, where they must agree.

    Where the pass's length is unknown, an early step is taken.
    """
    try:
        return min(len(sampling) // 2 + 1, _LATEST_CHECK)
    except (TypeError, NotImplementedError):
        return 3


def _compare_ranks(others: OtherRanks | None, check_step: int, step: int, is_last: bool) -> None:
    """Warns if other ranks are in another epoch, or never read at all. It is called at each step.

    The epochs are compared at `check_step`. After the last step, it checks that some other rank has
    read this loader, since this rank has otherwise seen only its share of the data.
    """
    if others and step == check_step:
        others.check_epoch()
    if others and is_last:
        others.check_company()


class ExactRunners:
    """Starts the runners for each pass of one of dsrun's own loaders.

    They are exact in that a host of the service is used only once its samples have matched those of
    a fork of the trainer. Forks also do the loading where no host can be used. `what` names the
    user's code in errors. `template` names the framework that runners have imported in advance, and
    by default follows from the task. The connection to the service ends with this object and the
    last of its pools.
    """

    def __init__(
        self, target: LoaderTarget, name: str | None, what: str, template: str | None = None
    ) -> None:
        self._target, self._name, self._what, self._template = target, name, what, template
        self._service: LoaderService | None = None

    def open(self, task: PythonTask, streams: int = 0) -> RunnerPool:
        """Pickles the task, and returns a new pool of runners for it.

        With `streams`, the pool has exactly that many runners, each of which reads an
        IterableDataset as one of torch's workers would. The task is pickled in the trainer itself,
        since TensorFlow and JAX may hang in a fork. A task with too much shared memory to send is
        loaded by forks alone.
        """
        if not self._service or self._service.pid != os.getpid():
            self._service = LoaderService(self._target.find, self._name)
            weakref.finalize(self, self._service.close)
        service, key, obstacle = self._service, self._target.config.key, ""
        service.begin_pass()
        payload: Any = None
        try:
            payload = packing.pack(task, key, self._what, self._template, service.whole)
        except TooMuchSharedError as error:
            obstacle = str(error)
        generators = payload.generators if payload else []
        # Forks are of no use if they would draw other random numbers than a runner, which
        # `generators` of None says, or if the task needs TensorFlow, whose template is SHARDS.
        can_fork = generators is not None and (not payload or payload.template != templates.SHARDS)
        # This forks the trainer as it is now. All forks for this pass are made from that copy.
        image = LocalImage(task, Arrival(generators or [], []), lambda *_: payload)
        provider = CheckedRunners(service, image, can_fork)
        provider.begin()
        if obstacle:
            provider.stay_local(obstacle)
        stand_ins = min(len(os.sched_getaffinity(0)), _MOST_STAND_INS)
        pool = RunnerPool(provider, streams, LocalShare(0, stand_ins))
        # The pool keeps this object alive, and with it the connection to the service.
        pool.needs = self
        return pool

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_service": None}
