"""One pass over a rank's shards: a record from each of the open ones in turn."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any

from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.shard_progress import Mark, ShardProgress
from dsrun.client.loaders.skipping import SkipBudget
from dsrun.client.loaders.splits import Split
from dsrun.client.loaders.window import Window
from dsrun.frameworks.shards.shard_task import Chunk, ShardRequest, Skipped
from dsrun.net import failures
from dsrun.net.payload import WHOLE

# Fixed, so that the order is the same on any number of workers. A rank can use no more than these.
OPEN_SHARDS = 16
_PROBED_SHARDS = 2


@dataclasses.dataclass(eq=False)
class _OpenShard:
    """At most two chunks of a shard: the one being consumed, and the next in the `window`."""

    window: Window
    began_at_ns: int = dataclasses.field(default_factory=time.time_ns)
    convert: Callable[[Any], Any] | None = None
    where: str = ""
    has_successor: bool = False
    records: collections.deque[Any] = dataclasses.field(default_factory=collections.deque)


class Records:
    """`progress` changes only as records are taken. `request` names a shard in this epoch."""

    def __init__(
        self,
        pool: RunnerPool,
        progress: ShardProgress,
        queue: list[Mark],
        request: Callable[[int], ShardRequest],
        converter: Callable[[str, Any], Callable[[Any], Any]],
        skip_errors: int,
    ) -> None:
        """`converter` gets a shard's name and spec, and says what becomes of its records."""
        self._converter, self._budget = converter, SkipBudget(skip_errors)
        self._pool, self._progress, self._queue, self._request = pool, progress, queue, request
        self._shards: dict[Mark, _OpenShard] = {}
        self._has_ended = False
        self.close = weakref.finalize(self, _cancel, self._shards)
        joining = queue[progress.begun :][: max(0, OPEN_SHARDS - len(progress.open))]
        progress.open.extend(joining)
        progress.begun += len(joining)
        self._asked = progress.begun
        for mark in progress.open:
            self._open(mark)
        first = [request(mark.shard) for mark in progress.open][:_PROBED_SHARDS]
        pool.provider.check_with(list(map(_probe, first)))

    def __iter__(self) -> Records:
        return self

    def __next__(self) -> Any:
        """A generator would look, after an error, like an epoch that has ended."""
        return self.poll(math.inf)

    def poll(self, timeout_s: float) -> Any:
        """The next record, or None if it is not there yet."""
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
            if not shard.window:
                self._replace_first()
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
        what = name(self._request(mark.shard).shard, mark.offset)
        also = ", with any records after it in its shard" if skipped.is_last else ""
        self._budget.spend(failures.rebuild(skipped.failure, what, where), also)

    def _open(self, mark: Mark) -> None:
        self._shards[mark] = shard = _OpenShard(Window(self._pool, self._pool.new_chain()))
        self._ask(shard, mark)

    def _ask(self, shard: _OpenShard, at: Mark) -> None:
        request = self._request(at.shard)._replace(
            offset=at.offset, checksum=at.checksum, began_at_ns=shard.began_at_ns
        )
        named = functools.partial(name, request.shard)
        shard.window.let_move(named, lambda: request._replace(only_seeks=True))
        shard.window.ask(request, named, probe=functools.partial(_probe, request))

    def _refill(self, mark: Mark, shard: _OpenShard, split: Split) -> None:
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
        """Opens a further shard for each one whose last chunk has come, so they start together."""
        for shard in [self._shards[mark] for mark in self._progress.open]:
            if shard.window and (chunk := shard.window.first.value) and chunk.is_last:
                self._open_successor(shard)

    def _open_successor(self, shard: _OpenShard) -> None:
        """Gives the runner of a shard that is all read the next one in the queue."""
        shard.window.release()
        if not shard.has_successor and self._asked < len(self._queue):
            shard.has_successor = True
            self._asked += 1
            self._open(self._queue[self._asked - 1])

    def _replace_first(self) -> None:
        progress = self._progress
        with progress.lock:
            del self._shards[progress.open.popleft()]
            if progress.begun < len(self._queue):
                progress.open.appendleft(self._queue[progress.begun])
                progress.begun += 1


def _probe(request: ShardRequest) -> Probe:
    """A shard's first record. How many follow it in a chunk depends on the time."""
    return Probe(request._replace(offset=0, checksum=0), _first_record)


def _first_record(chunk: Chunk) -> Any:
    return [record for record, _ in chunk.records[:1]]


def name(shard: Any, position: int) -> str:
    shown = repr(shard)[:300]
    return f"Shard {shown}" if position == WHOLE else f"Record {position} of shard {shown}"


def _cancel(shards: dict[Mark, _OpenShard]) -> None:
    for shard in list(shards.values()):
        shard.window.close()
