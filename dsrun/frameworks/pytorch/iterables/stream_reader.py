"""The trainer's side of an IterableDataset: a batch from each stream in turn, as in torch."""

from __future__ import annotations

import collections
import functools
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dsrun.client.loaders.batches import PassOptions
from dsrun.client.loaders.skipping import SkipBudget
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.loaders.splits import Split
from dsrun.frameworks.python.inheritance.memory import as_array
from dsrun.frameworks.pytorch.iterables.requests import (
    Bookmark,
    Chunk,
    ChunkRequest,
    Item,
    Pass,
    StreamState,
)
from dsrun.net import failures
from dsrun.net.payload import WHOLE

log = logging.getLogger("dsrun")

# Quick batches travel together, up to these limits.
_CHUNK_S, _CHUNK_BYTES, _CHUNK_BATCHES = 0.05, 1 << 20, 256
_SHARED_BYTES = 1 << 16  # Up to this size, shared memory is sent to persistent streams again.
_FEWEST_CHUNKS = 2  # One being made and one waiting, so that a runner never waits for a request.


class StreamReader:
    """The streams of one set of torch's workers. Only persistent ones `begin` a second pass.

    `states` holds each stream's state after its latest batch, or None if that batch had none.
    """

    def __init__(
        self, stream: SplitStream, bookmarks: Sequence[Bookmark], options: PassOptions
    ) -> None:
        self.stream = stream
        self._payload, self._options = stream.payload, options
        self._lanes = [_Lane(stream, bookmark, options) for bookmark in bookmarks]
        self._turns: collections.deque[_Lane] = collections.deque()
        self._passes = 0
        self.states: list[StreamState | None] = [bookmark.restored for bookmark in bookmarks]
        self.is_fresh = [True] * len(bookmarks)  # Whether its state is that of its latest batch.
        self.latest = len(bookmarks) - 1  # The stream that gave the latest batch.
        self.close = weakref.finalize(self, _close, self._lanes)

    def begin(self, first: int = 0) -> None:
        """Start a pass, in which the stream `first` has the first turn."""
        arrays = map(as_array, self._payload.shared if self._passes else ())
        shared = [array.tobytes() if array.nbytes <= _SHARED_BYTES else b"" for array in arrays]
        for lane in self._lanes:
            lane.begin(Pass(self._passes, shared))
        if self._passes:
            self.states, self.is_fresh = [None] * len(self._lanes), [True] * len(self._lanes)
        self._passes += 1
        self._budget = SkipBudget(self._options.skip_errors)
        self._turns = collections.deque(self._lanes)
        self._turns.rotate(-first)
        self.latest = (first - 1) % len(self._lanes)

    def next(self) -> Any:
        while self._turns:
            lane = self._turns[0]
            item, where = lane.take()
            self._turns.rotate(-1)
            if item.is_end:
                self._turns.pop()
            self.is_fresh[lane.number] = item.state is not None
            self.states[lane.number] = item.state or self.states[lane.number]
            for failure, is_fatal in item.skipped:
                error = failures.rebuild(failure, f"A sample of stream {lane.number}", where)
                self._budget.spend(error, ", with the rest of its stream" if is_fatal else "")
            if item.failure:
                raise failures.rebuild(item.failure, lane.name(item.failure.position), where)
            if not item.is_end:
                self.latest = lane.number
                return item.batch
        raise StopIteration


class _Lane:
    """One stream, with the chunks that are under way and the batches that have arrived."""

    def __init__(self, stream: SplitStream, bookmark: Bookmark, options: PassOptions) -> None:
        self.number = bookmark.worker_id
        self.name = functools.partial(_name, self.number)
        self._stream, self._payload = stream, stream.payload
        self._bookmark, self._options = bookmark, options
        self._pin = stream.pin(self.number, lambda: bookmark)
        self._prepare = options.prepare and functools.partial(_prepared, options.prepare)
        self._passes: list[Pass] = []
        self._splits: collections.deque[Split] = collections.deque()
        self._items: collections.deque[Item] = collections.deque()
        self._where = ""
        self._asked, self._count = 0, 1

    def begin(self, begun: Pass) -> None:
        self._cancel()
        self._pin.warm_up = None
        if self._passes:
            self._passes[-1] = self._passes[-1]._replace(length=self._asked)
        since = self._bookmark.snapshot_number
        self._passes = [*(one for one in self._passes if one.number >= since), begun]
        self._asked, self._count = 0, 1
        self._may_move = False
        self._fill()

    def take(self) -> tuple[Item, str]:
        while not self._items:
            split = self._splits[0]
            self._stream.insist(split, self._options.timeout_s)
            chunk: Chunk = split.take()  # After its error, the stream can't go on.
            self._splits.popleft()
            self._items.extend(chunk.items)
            self._where = split.where
            # Only a state shows that reading a stream twice takes nothing from a queue.
            if chunk.checkpoint and not self._may_move:
                self._may_move = True
                self._stream.let_move(
                    self._pin,
                    self._payload,
                    self.name,
                    functools.partial(_seek, self._passes, self._bookmark),
                )
            if chunk.items and not chunk.items[-1].is_end:
                share = max(chunk.making_s / _CHUNK_S, chunk.size_bytes / _CHUNK_BYTES, 0.25)
                self._count = min(max(1, int(len(chunk.items) / share)), _CHUNK_BATCHES)
                self._fill()
        return self._items.popleft(), self._where

    def close(self) -> None:
        self._pin.is_released = True
        self._cancel()

    def _fill(self) -> None:
        while len(self._splits) < max(_FEWEST_CHUNKS, self._options.depth):
            request = ChunkRequest(self._passes, self._asked, self._count)
            self._splits.append(
                self._stream.ask(
                    self._payload, request, self.name, self._pin, self._prepare, self._bookmark.note
                )
            )
            self._asked += self._count

    def _cancel(self) -> None:
        self._items.clear()
        while self._splits:
            self._splits.pop().cancel()


def say_if_workers_idle(stream: SplitStream) -> None:
    if idle := stream.idle_workers:
        log.warning(
            "An IterableDataset is read in as many streams as num_workers says, which leaves %d of "
            "the service's workers idle. Raise num_workers, as far as the dataset has shards.",
            idle,
        )


def _seek(passes: list[Pass], bookmark: Bookmark) -> ChunkRequest | None:
    return (
        ChunkRequest(passes, bookmark.offset, 0) if bookmark.number == passes[-1].number else None
    )


def _name(stream: int, position: int) -> str:
    return f"Stream {stream}" if position == WHOLE else f"Batch {position} of stream {stream}"


def _prepared(prepare: Callable[[Any], Any], chunk: Chunk) -> Chunk:
    return chunk._replace(items=[item._replace(batch=prepare(item.batch)) for item in chunk.items])


def _close(lanes: list[_Lane]) -> None:
    for lane in lanes:
        lane.close()
