"""from_shards: files, read exactly once and resumably."""

from __future__ import annotations

import functools
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dsrun import randomness
from dsrun.client.loaders import shard_progress, state
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.shard_progress import ShardProgress
from dsrun.client.loaders.window import Window
from dsrun.client.target import LoaderTarget
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.python.exact_runners import ExactRunners
from dsrun.frameworks.shards import names, records
from dsrun.frameworks.shards.records import Records
from dsrun.frameworks.shards.shard_task import ShardRequest, ShardTask

log = logging.getLogger("dsrun")


def from_shards(
    shards: Iterable[Any],
    read_shard: Callable[[Any], Iterable[Any]],
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    shuffle: bool = False,
    seed: int = 0,
    name: str | None = None,
    skip_errors: int = 0,
) -> Shards:
    """Read shards on the service's workers. Each record reaches one rank, once in each epoch.

    Args:
        shards: Names of files, or any other picklable values, in the same order on every rank.
        read_shard: Yields one shard's records, or returns an iterable or a `tf.data.Dataset` of
            them. It is called on the workers.
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
        rank: This trainer's rank. By default that of torch.distributed, Horovod or the launcher.
        size: The number of ranks, with the same default. Each gets whole shards.
        shuffle: Put the shards in another order, and so on other ranks, in each epoch.
        seed: Decides that order, and all that `read_shard` leaves unseeded.
        name: Shown by `dsrun status`.
        skip_errors: How many failing records a pass may leave out. Each is logged.
    """
    listed = _listed(shards)
    if not callable(read_shard):
        raise ConfigError(f"read_shard must be a function of one shard, not {read_shard!r}.")
    seed, skip_errors = state.whole("seed", seed, None), state.whole("skip_errors", skip_errors)
    task = ShardTask(read_shard, list({type(one): one for one in listed}.values()), skip_errors)
    target = LoaderTarget(compute_config, rank, size)
    return Shards(listed, task, target, bool(shuffle), seed, state.name(name))


class Shards:
    """Each iteration is the next epoch of this rank's records."""

    def __init__(
        self,
        shards: list[Any],
        task: ShardTask,
        target: LoaderTarget,
        shuffle: bool,
        seed: int,
        name: str | None,
    ) -> None:
        self._shards, self._target, self._seed, self._name = shards, target, seed, name
        self._shuffle_seed, self._skip_errors = seed if shuffle else None, task.skips
        self._identity = {"shards": len(shards), "names": names.of_files(shards)}
        self._identity.update(shuffle=shuffle, seed=seed)
        self._contents = names.of_contents(shards)
        self._task, self._runners = task, ExactRunners(target, name, "read_shard")
        self._loaded: list[ShardProgress] = []  # The states that the next pass goes on from.
        self._next = self._shown = self._start_of(0)  # Where a new pass starts; what a state says.
        self._warn_if_idle()

    def __iter__(self) -> Iterator[Any]:
        return self._open_pass(_as_elements)

    def as_dataset(self) -> Any:
        """The same records, epochs and state as a `tf.data.Dataset`, for Keras."""
        pool, request = self._runners.open(self._task), self._request(0, 0)
        pool.provider.check_with([Probe(request)])
        window = Window(pool)
        split = window.ask(request, functools.partial(records.name, request.shard))
        window.wait(split, math.inf)
        if (spec := window.take(split).spec) is None:
            raise ConfigError(
                "as_dataset() needs a read_shard that returns a tf.data.Dataset. For plain "
                "records, use tf.data.Dataset.from_generator(lambda: shards, ...)."
            )
        from dsrun.frameworks.tensorflow.trainer import shard_dataset

        return shard_dataset.dataset_of(self._open_pass, spec)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded state of that epoch keeps its place in it."""
        if (epoch := state.whole("epoch", epoch)) != self._next.epoch:
            self._next, self._loaded = self._start_of(epoch), []
        self._shown = self._next

    def state_dict(self) -> dict[str, Any]:
        """How far this rank's latest pass has got, as JSON values."""
        self._follow_rank()
        # Release 1's states lack it, and so do those in which it would say no more than "names".
        more = {"contents": self._contents} if self._contents != self._identity["names"] else {}
        return state.write("from_shards", self._identity | more, **self._shown.to_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from this rank's state, or from a list of all ranks' states.

        With the list, the number of ranks may differ from that which saved it.
        """
        count, saved = len(self._shards), []
        for one in state.listed(state_dict):
            state.check(one, "from_shards", self._identity)
            if "contents" in one:
                state.check(one, "from_shards", {"contents": self._contents})
            saved.append(ShardProgress.from_dict(one, count))
            saved[-1].check(count, self._shuffle_seed)
        self._resume(saved)

    def _resume(self, saved: list[ShardProgress]) -> None:
        place = self._target.find().place
        self._next = self._shown = shard_progress.resumed(
            saved, place.rank, place.size, len(self._shards), self._shuffle_seed
        )
        self._loaded = saved

    def _follow_rank(self) -> None:
        """The ranks may have come into being since this object did."""
        place = self._target.find().place
        if (place.rank, place.size) != (self._next.rank, self._next.size):
            self._resume(self._loaded or [self._next])
            self._warn_if_idle()

    def _warn_if_idle(self) -> None:
        if self._next.rank >= len(self._shards):
            log.warning(
                "Rank %d gets no records: ranks get whole shards, and there are only %d.",
                self._next.rank,
                len(self._shards),
            )

    def _start_of(self, epoch: int) -> ShardProgress:
        place = self._target.find().place
        return ShardProgress(epoch, place.rank, place.size)

    def _request(self, epoch: int, shard: int) -> ShardRequest:
        return ShardRequest(
            self._shards[shard], randomness.derive(self._seed, epoch, shard, "read")
        )

    def _open_pass(self, converter: Callable[[str, Any], Callable[[Any], Any]]) -> Records:
        self._follow_rank()
        pool = self._runners.open(self._task)
        progress = ShardProgress.from_dict(self._next.to_dict(), len(self._shards))
        queue = progress.queue(len(self._shards), self._shuffle_seed)
        request = functools.partial(self._request, progress.epoch)
        opened = Records(pool, progress, queue, request, converter, self._skip_errors)
        self._next, self._shown, self._loaded = self._start_of(progress.epoch + 1), progress, []
        pool.meter.epoch = progress.epoch
        return opened


def _as_elements(shard: str, spec: Any) -> Callable[[Any], Any]:
    if spec is None:
        return lambda record: record
    from dsrun.frameworks.tensorflow.trainer.shard_dataset import RecordStructure

    return RecordStructure(spec).element


def _listed(shards: Any) -> list[Any]:
    if isinstance(shards, (str, bytes, os.PathLike)) or not isinstance(shards, Iterable):
        raise ConfigError(
            f"shards must be a list, not {shards!r}. For a pattern, pass sorted(glob(pattern))."
        )
    tf = sys.modules.get("tensorflow")
    if isinstance(shards, (set, frozenset)) or (tf and isinstance(shards, tf.data.Dataset)):
        raise ConfigError(
            f"A {type(shards).__name__} may have another order on each rank. Pass the shards as a "
            "sorted list."
        )
    shards = np.asarray(shards) if tf and tf.is_tensor(shards) else shards
    listed = shards.tolist() if isinstance(shards, np.ndarray) else list(shards)
    if not listed:
        raise ConfigError("shards is empty. Check the pattern or the folder that it comes from.")
    return listed
