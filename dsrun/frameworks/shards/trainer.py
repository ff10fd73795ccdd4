"""from_shards, the trainer's side: it reads files on the service, exactly once and resumably.

A *shard* is a file, or any value from which the user's `read_shard` yields *records*. Each rank
gets whole shards, keeps several open, and takes a record from each in turn. A *runner* on the
service reads a shard, and sends it in *chunks* of records. A *mark* is the place in one shard: the
count of the records taken, and their checksum. A shard's *spec* is its `element_spec` if it is a
tf.data.Dataset, and otherwise None.

A *pass* is one iteration over the shards, and its *pool* is its runners. A *split* is one request
for a chunk, with its answer, and a shard's *window* holds the split that is under way. A *probe* is
a request that is given both to a host and to a fork of the trainer, to check that the host reads
the same records.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import logging
import math
import os
import sys
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dsrun import randomness
from dsrun.client import states
from dsrun.client.loaders.batch_requests import SkipBudget
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.splits import Split
from dsrun.client.loaders.window import Window
from dsrun.client.target import LoaderTarget
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError
from dsrun.frameworks.python.epoch_loader import ExactRunners
from dsrun.frameworks.shards import progress
from dsrun.frameworks.shards.progress import Mark, ShardProgress
from dsrun.frameworks.shards.runner import Chunk, ShardRequest, ShardTask, Skipped
from dsrun.net import failures
from dsrun.net.payload import WHOLE

log = logging.getLogger("dsrun")

# How many shards a rank reads in turn. It is fixed so that the order of the records is the same on
# any number of workers. It also limits how many workers one rank can keep busy.
_OPEN_SHARDS = 16
_PROBED_SHARDS = 2
_PATHS = str, bytes, os.PathLike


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
    listed = _as_list(shards)
    if not callable(read_shard):
        raise ConfigError(f"read_shard must be a function of one shard, not {read_shard!r}.")
    seed, skip_errors = states.whole("seed", seed, None), states.whole("skip_errors", skip_errors)
    # The task gets one shard of each type, so that the runners are sent those classes.
    task = ShardTask(read_shard, list({type(one): one for one in listed}.values()), skip_errors)
    target = LoaderTarget(compute_config, rank, size)
    return Shards(listed, task, target, bool(shuffle), seed, states.name(name))


class Shards:
    """What from_shards returns. Each iteration is the next epoch of this rank's records."""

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
        self._identity = {"shards": len(shards), "names": _checksum_of_names(shards)}
        self._identity.update(shuffle=shuffle, seed=seed)
        self._contents = _checksum_of_contents(shards)
        self._task, self._runners = task, ExactRunners(target, name, "read_shard")
        self._loaded: list[ShardProgress] = []  # The states that the next pass goes on from.
        # Where a new pass starts, and what `state_dict` reports.
        self._next_start = self._reported = self._start_of(0)
        self._warn_if_idle()

    def __iter__(self) -> Iterator[Any]:
        return self._open_pass(_element_converter)

    def as_dataset(self) -> Any:
        """The same records, epochs and state as a `tf.data.Dataset`, for Keras."""
        # A request without an offset asks only for the spec, here that of the first shard.
        pool, request = self._runners.open(self._task), self._request(0, 0)
        pool.provider.check_with([Probe(request)])
        window = Window(pool)
        split = window.ask(request, functools.partial(_name_at, request.shard))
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
        if (epoch := states.whole("epoch", epoch)) != self._next_start.epoch:
            self._next_start, self._loaded = self._start_of(epoch), []
        self._reported = self._next_start

    def state_dict(self) -> dict[str, Any]:
        """How far this rank's latest pass has got, as JSON values."""
        self._follow_rank()
        # "contents" is optional: states of dsrun 1 lack it, and it is left out where it equals
        # "names".
        more = {"contents": self._contents} if self._contents != self._identity["names"] else {}
        return states.write("from_shards", self._identity | more, **self._reported.to_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass go on from this rank's state, or from a list of all ranks' states.

        With the list, the number of ranks may differ from that which saved it.
        """
        count, saved = len(self._shards), []
        for one in states.listed(state_dict):
            states.check(one, "from_shards", self._identity)
            if "contents" in one:
                states.check(one, "from_shards", {"contents": self._contents})
            saved.append(ShardProgress.from_dict(one, count))
            saved[-1].check(count, self._shuffle_seed)
        self._resume(saved)

    def _resume(self, saved: list[ShardProgress]) -> None:
        """Makes the next pass go on from these ranks' progress, as the present rank and size."""
        place = self._target.find().place
        self._next_start = self._reported = progress.resumed(
            saved, place.rank, place.size, len(self._shards), self._shuffle_seed
        )
        self._loaded = saved

    def _follow_rank(self) -> None:
        """Adapts the next pass if this process's rank or the number of ranks has changed.

        The program may have made this object before it initialized torch.distributed or Horovod.
        """
        place = self._target.find().place
        if (place.rank, place.size) != (self._next_start.rank, self._next_start.size):
            self._resume(self._loaded or [self._next_start])
            self._warn_if_idle()

    def _warn_if_idle(self) -> None:
        if self._next_start.rank >= len(self._shards):
            log.warning(
                "Rank %d gets no records: ranks get whole shards, and there are only %d.",
                self._next_start.rank,
                len(self._shards),
            )

    def _start_of(self, epoch: int) -> ShardProgress:
        place = self._target.find().place
        return ShardProgress(epoch, place.rank, place.size)

    def _request(self, epoch: int, shard: int) -> ShardRequest:
        """The request for the shard at this index, with its seed for the epoch."""
        return ShardRequest(
            self._shards[shard], randomness.derive(self._seed, epoch, shard, "read")
        )

    def _open_pass(self, converter: Callable[[str, Any], Callable[[Any], Any]]) -> Records:
        """Begins the next pass. `converter` is as in Records."""
        self._follow_rank()
        pool = self._runners.open(self._task)
        # The pass gets a copy, which it updates as records are taken.
        progress = ShardProgress.from_dict(self._next_start.to_dict(), len(self._shards))
        queue = progress.queue(len(self._shards), self._shuffle_seed)
        request = functools.partial(self._request, progress.epoch)
        opened = Records(pool, progress, queue, request, converter, self._skip_errors)
        self._next_start, self._reported, self._loaded = (
            self._start_of(progress.epoch + 1),
            progress,
            [],
        )
        pool.meter.epoch = progress.epoch
        return opened


def _element_converter(shard: str, spec: Any) -> Callable[[Any], Any]:
    """The function that gives a shard's records their final form. Only tf.data's need any work."""
    if spec is None:
        return lambda record: record
    from dsrun.frameworks.tensorflow.trainer.shard_dataset import RecordStructure

    return RecordStructure(spec).element


def _as_list(shards: Any) -> list[Any]:
    """The user's shards as a list. Raises ConfigError if they are none, or have no fixed order."""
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


@dataclasses.dataclass(eq=False)
class _OpenShard:
    """A shard that is being read: the `records` that have arrived, and the next chunk's `window`.

    Each record is paired with the shard's checksum up to it. `convert` gives a record its final
    form, and is known once the first chunk has come. `where` names the runner, for errors. The
    shard's *successor* is the next one of the queue, which is opened as soon as this one's last
    chunk has come.
    """

    window: Window
    began_at_ns: int = dataclasses.field(default_factory=time.time_ns)
    convert: Callable[[Any], Any] | None = None
    where: str = ""
    has_successor: bool = False
    records: collections.deque[Any] = dataclasses.field(default_factory=collections.deque)


class Records:
    """One pass over a rank's shards, which gives a record from each of the open ones in turn.

    `progress` changes only as records are taken. `queue` has the marks of the shards in the order
    in which they are opened, and `request` gives the request for a shard's index.
    """

    def __init__(
        self,
        pool: RunnerPool,
        progress: ShardProgress,
        queue: list[Mark],
        request: Callable[[int], ShardRequest],
        converter: Callable[[str, Any], Callable[[Any], Any]],
        skip_errors: int,
    ) -> None:
        """`converter` gets a shard's name and spec, and returns a function for its records."""
        self._converter, self._budget = converter, SkipBudget(skip_errors)
        self._pool, self._progress, self._queue, self._request = pool, progress, queue, request
        self._shards: dict[Mark, _OpenShard] = {}
        self._has_ended = False
        self.close = weakref.finalize(self, _cancel, self._shards)
        joining = queue[progress.begun :][: max(0, _OPEN_SHARDS - len(progress.open))]
        progress.open.extend(joining)
        progress.begun += len(joining)
        self._asked = progress.begun  # How many shards of the queue have been opened.
        for mark in progress.open:
            self._open(mark)
        first = [request(mark.shard) for mark in progress.open][:_PROBED_SHARDS]
        pool.provider.check_with(list(map(_probe, first)))

    def __iter__(self) -> Records:
        return self

    def __next__(self) -> Any:
        """Waits for the next record.

        This class is no generator, because after an error a generator would look like an epoch that
        has ended.
        """
        return self.poll(math.inf)

    def poll(self, timeout_s: float) -> Any:
        """The next record, or None if it has not come in time. StopIteration ends the epoch.

        Only the shard whose turn it is may give a record, so the order does not depend on timing.
        """
        turns = self._progress.open
        while turns:
            mark = turns[0]
            shard = self._shards[mark]
            if shard.convert and shard.records:
                if type(record := shard.records[0][0]) is Skipped:
                    self._leave_out(record, mark, shard.where)
                with self._progress.lock:
                    _, mark.checksum = shard.records.popleft()
                    mark.offset += 1
                    turns.rotate(-1)
                if type(record) is Skipped:
                    continue
                self._pool.meter.elements += 1
                return shard.convert(record)
            # A shard with no records left and no chunk under way is finished.
            if not shard.window:
                self._replace_finished_shard()
                continue
            if not (split := shard.window.first).is_done:
                self._open_successors()
            if not shard.window.wait(split, timeout_s):
                return None
            self._refill(mark, shard, split)
        if not self._has_ended:
            self._has_ended, progress = True, self._progress
            self._pool.close()
            with progress.lock:
                progress.epoch, progress.begun, progress.dealt = progress.epoch + 1, 0, None
        raise StopIteration

    def _leave_out(self, skipped: Skipped, mark: Mark, where: str) -> None:
        """Logs a record that has failed, or raises its error if no more may be skipped."""
        what = _name_at(self._request(mark.shard).shard, mark.offset)
        also = ", with any records after it in its shard" if skipped.is_last else ""
        self._budget.spend(failures.rebuild(skipped.failure, what, where), also)

    def _open(self, mark: Mark) -> None:
        """Begins to read a shard at its mark. One runner keeps it open from chunk to chunk."""
        self._shards[mark] = shard = _OpenShard(Window(self._pool, self._pool.new_chain()))
        self._ask(shard, mark)

    def _ask(self, shard: _OpenShard, at: Mark) -> None:
        """Asks for the shard's chunk that begins at the mark `at`.

        It also allows the shard to move to another runner, which first reads up to that mark.
        """
        request = self._request(at.shard)._replace(
            offset=at.offset, checksum=at.checksum, began_at_ns=shard.began_at_ns
        )
        named = functools.partial(_name_at, request.shard)
        shard.window.let_move(named, lambda: request._replace(only_seeks=True))
        shard.window.ask(request, named, probe=functools.partial(_probe, request))

    def _refill(self, mark: Mark, shard: _OpenShard, split: Split) -> None:
        """Takes a chunk that has arrived, and asks for the next one, or opens the next shard."""
        if shard.convert is None and not split.error:
            shard.convert = self._converter(split.name(WHOLE), split.value.spec)
        chunk: Chunk = shard.window.take(split)
        shard.where = split.where
        shard.records.extend(chunk.records)
        if not chunk.is_last:
            checksum = chunk.records[-1][1] if chunk.records else mark.checksum
            self._ask(shard, Mark(mark.shard, mark.offset + len(chunk.records), checksum))
        else:
            self._open_successor(shard)

    def _open_successors(self) -> None:
        """Opens the successor of each shard whose last chunk has arrived but has not been taken.

        It is called before a wait, so that those successors load together and not one after
        another.
        """
        for shard in [self._shards[mark] for mark in self._progress.open]:
            if shard.window and (chunk := shard.window.first.value) and chunk.is_last:
                self._open_successor(shard)

    def _open_successor(self, shard: _OpenShard) -> None:
        """Frees the runner of a shard that is all read, and opens the queue's next shard, once.

        That shard loads ahead, and takes no turn until `_replace_finished_shard` gives it one.
        """
        shard.window.release()
        if not shard.has_successor and self._asked < len(self._queue):
            shard.has_successor = True
            self._asked += 1
            self._open(self._queue[self._asked - 1])

    def _replace_finished_shard(self) -> None:
        """Drops the shard whose turn it is, and gives that turn to the next one in the queue."""
        progress = self._progress
        with progress.lock:
            del self._shards[progress.open.popleft()]
            if progress.begun < len(self._queue):
                progress.open.appendleft(self._queue[progress.begun])
                progress.begun += 1


def _probe(request: ShardRequest) -> Probe:
    """The request with which a host is checked against a fork of the trainer: a shard's start.

    Only the first record is compared, since how many follow it in a chunk depends on the time.
    """
    return Probe(request._replace(offset=0, checksum=0), _first_record)


def _first_record(chunk: Chunk) -> Any:
    return [record for record, _ in chunk.records[:1]]


def _name_at(shard: Any, position: int) -> str:
    """Names a record, or with WHOLE its shard, for errors."""
    shown = repr(shard)[:300]
    return f"Shard {shown}" if position == WHOLE else f"Record {position} of shard {shown}"


def _cancel(shards: dict[Mark, _OpenShard]) -> None:
    for shard in list(shards.values()):
        shard.window.close()


def _checksum_of_names(shards: list[Any]) -> int:
    """A checksum of the shards' file names and whole numbers, by which a state is recognised.

    It leaves out the folders, since the data may have moved. Saved states hold it, so it is fixed.
    """
    return _checksum(shards, os.path.basename, lambda shard: shard if _is_list(shard) else None)


def _checksum_of_contents(shards: list[Any]) -> int:
    """Like `_checksum_of_names`, but also of dicts, dataclasses, and folders that differ.

    For example, it tells `train/0.tar, val/0.tar` from `val/0.tar, train/0.tar`, but not `/a/0.tar,
    /a/1.tar` from `/b/0.tar, /b/1.tar`.
    """
    rows = [list(_paths(shard)) for shard in shards]
    # The n-th paths of all shards are taken to lie under one folder, which is left out.
    folders = {_common_folder(column) for column in zip(*rows)}
    by_length = sorted(folders, key=len, reverse=True)

    def shortened(path: str) -> str:
        folder = next((folder for folder in by_length if path.startswith(folder)), None)
        return os.path.basename(path) if folder is None else path[len(folder) :]

    return _checksum(shards, shortened, _parts)


def _checksum(shards: list[Any], shorten: Callable[[str], str], parts: Callable[[Any], Any]) -> int:
    """Checksums the shards as text. `shorten` is for a path, and `parts` opens up a container."""

    def name(shard: Any) -> str:
        if isinstance(shard, _PATHS):
            return shorten(_path_text(shard))
        if (inner := parts(shard)) is not None:
            return ",".join(map(name, inner))
        return str(shard) if isinstance(shard, (int, np.integer)) else ""

    return zlib.crc32(os.fsencode("/".join(map(name, shards))))


def _parts(shard: Any) -> Any:
    """What a shard holds, or None if it is no container."""
    if isinstance(shard, Mapping):
        return [shard[key] for key in sorted(shard, key=str)]
    if isinstance(shard, (range, slice)):
        return shard.start, shard.stop, shard.step
    if dataclasses.is_dataclass(shard):
        return [getattr(shard, field.name, None) for field in dataclasses.fields(shard)]
    return shard if _is_list(shard) else None


def _paths(shard: Any) -> Iterator[str]:
    """Yields every path in a shard, however deeply it is nested."""
    if isinstance(shard, _PATHS):
        yield _path_text(shard)
    for part in _parts(shard) or ():
        yield from _paths(part)


def _common_folder(paths: tuple[str, ...]) -> str:
    start = os.path.commonprefix(paths)  # noqa: RUF071, commonpath mangles URLs
    return start[: start.rfind("/") + 1]


def _is_list(shard: Any) -> bool:
    return isinstance(shard, (list, tuple))


def _path_text(path: Any) -> str:
    return os.fsdecode(path).rstrip("/")
