"""from_shards: files, read exactly once and resumably."""

from __future__ import annotations

import functools
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun import randomness
from dsrun.client.loaders import shard_progress, state
from dsrun.client.loaders.shard_progress import ShardProgress
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.target import Target
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow.shards import records, shard_dataset
from dsrun.frameworks.tensorflow.shards.records import Records
from dsrun.frameworks.tensorflow.shards.shard_task import ShardRequest, ShardTask
from dsrun.net.payload import TaskPayload
from dsrun.process import templates

log = logging.getLogger("dsrun")


def from_shards(
    shards: Iterable[Any],
    read_shard: Callable[[Any], tf.data.Dataset],
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None = None,
    rank: int | None = None,
    size: int | None = None,
    *,
    shuffle: bool = False,
    seed: int = 0,
) -> Shards:
    """Read shards on the service's workers. Each record reaches one rank, once in each epoch.

    Args:
        shards: Names of files, or any other picklable values, in the same order on every rank.
        read_shard: Returns the `tf.data.Dataset` of one shard. It is called on the workers.
        compute_config: The service: a config, its path, or None for the DSRUN_CONFIG variable.
        rank: This trainer's rank. By default that of torch.distributed, Horovod or the launcher.
        size: The number of ranks, with the same default. Each gets whole shards.
        shuffle: Put the shards in another order, and so on other ranks, in each epoch.
        seed: Decides that order, and all that `read_shard` leaves unseeded.
    """
    listed = _listed(shards)
    if not callable(read_shard):
        raise ConfigError(f"read_shard must be a function of one shard, not {read_shard!r}.")
    target = Target.of_loader(compute_config, rank, size)
    if target.place.rank >= len(listed):
        log.warning(
            "Rank %d gets no records: ranks get whole shards, and there are only %d.",
            target.place.rank,
            len(listed),
        )
    return Shards(listed, read_shard, target, bool(shuffle), state.whole("seed", seed, None))


class Shards:
    """Each iteration is the next epoch of this rank's records."""

    def __init__(
        self,
        shards: list[Any],
        read: Callable[[Any], Any],
        target: Target,
        shuffle: bool,
        seed: int,
    ) -> None:
        self._shards, self._target, self._seed = shards, target, seed
        self._shuffle_seed = seed if shuffle else None
        self._identity = {"shards": len(shards), "names": _names(shards)}
        self._identity.update(shuffle=shuffle, seed=seed)
        task = ShardTask(read, list({type(shard): shard for shard in shards}.values()))
        self._payload = TaskPayload.of(task, "read_shard", templates.SHARDS, target.config.key)
        self._stream: SplitStream | None = None
        self._next = self._shown = self._start_of(0)  # Where a new pass starts; what a state says.

    def __iter__(self) -> Iterator[Any]:
        return shard_dataset.ElementIterator(self._open_pass())

    def as_dataset(self) -> tf.data.Dataset:
        """The same records, epochs and state as a dataset, for Keras."""
        stream, request = self._open_stream(), self._request(0, 0)
        split = stream.ask(request, functools.partial(records.name, request.shard))
        stream.wait(split, math.inf)
        spec = split.take().spec
        return shard_dataset.dataset_of(functools.partial(self._open_pass, spec), spec)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. A loaded state of that epoch keeps its place in it."""
        epoch = state.whole("epoch", epoch)
        self._next = self._shown = (
            self._next if epoch == self._next.epoch else self._start_of(epoch)
        )

    def state_dict(self) -> dict[str, Any]:
        """How far this rank's latest pass has got, as JSON values."""
        return state.write("from_shards", self._identity, **self._shown.to_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from this rank's state, or from a list of all ranks' states.

        With the list, the number of ranks may differ from that which saved it.
        """
        given = state_dict if isinstance(state_dict, (list, tuple)) and state_dict else [state_dict]
        count, place, saved = len(self._shards), self._target.place, []
        for one in given:
            state.check(one, "from_shards", self._identity)
            saved.append(ShardProgress.from_dict(one, count))  # type: ignore[arg-type]
        self._next = self._shown = shard_progress.resumed(
            saved, place.rank, place.size, count, self._shuffle_seed
        )

    def _start_of(self, epoch: int) -> ShardProgress:
        return ShardProgress(epoch, self._target.place.rank, self._target.place.size)

    def _request(self, epoch: int, shard: int) -> ShardRequest:
        return ShardRequest(
            self._shards[shard], randomness.derive(self._seed, epoch, shard, "read")
        )

    def _open_stream(self) -> SplitStream:
        if not (self._stream and self._stream.is_usable):
            self._stream = SplitStream(self._target, self._payload)
        return self._stream

    def _open_pass(self, spec: Any = None) -> Records:
        """With a `spec`, every shard's must fit it."""
        stream = self._open_stream()
        progress = ShardProgress.from_dict(self._next.to_dict(), len(self._shards))
        queue = progress.queue(len(self._shards), self._shuffle_seed)
        request = functools.partial(self._request, progress.epoch)
        opened = Records(stream, progress, queue, request, spec)
        self._next, self._shown = self._start_of(progress.epoch + 1), progress
        stream.meter.epoch = progress.epoch
        return opened


def _listed(shards: Any) -> list[Any]:
    if isinstance(shards, (str, bytes, os.PathLike)) or not isinstance(shards, Iterable):
        raise ConfigError(
            f"shards must be a list, not {shards!r}. For a pattern, pass sorted(glob(pattern))."
        )
    if isinstance(shards, (set, frozenset, tf.data.Dataset)):
        raise ConfigError(
            f"A {type(shards).__name__} may have another order on each rank. Pass the shards as a "
            "sorted list."
        )
    shards = np.asarray(shards) if tf.is_tensor(shards) else shards
    listed = shards.tolist() if isinstance(shards, np.ndarray) else list(shards)
    if not listed:
        raise ConfigError("shards is empty. Check the pattern or the folder that it comes from.")
    return listed


def _names(shards: list[Any]) -> int:
    """A checksum of the list. Without folders, because data may be elsewhere in the next run."""

    def name(shard: Any) -> str:
        if isinstance(shard, (str, bytes, os.PathLike)):
            return os.path.basename(os.fsdecode(shard).rstrip("/"))
        if isinstance(shard, (list, tuple)):
            return ",".join(map(name, shard))
        return str(shard) if isinstance(shard, (int, np.integer)) else ""

    return zlib.crc32(os.fsencode("/".join(map(name, shards))))
