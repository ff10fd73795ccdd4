"""The trainer's side of an IterableDataset: a batch from each stream in turn, as in torch."""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from dsrun.client.loaders.batch_requests import PassOptions
from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.pace import Pace, SplitLimits
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.skipping import SkipBudget
from dsrun.client.loaders.splits import Split
from dsrun.frameworks.pytorch.iterables.lanes import Lane
from dsrun.frameworks.pytorch.iterables.requests import (
    Bookmark,
    Chunk,
    ChunkRequest,
    Item,
    Pass,
    StreamState,
)
from dsrun.net import failures

_CHUNK_LIMITS = SplitLimits(0.05, 1 << 20, 256)  # Quick batches travel together, up to these.
_FEWEST_CHUNKS = 2  # One being made and one waiting, so that a runner never waits for a request.
_PROBED_BATCHES = 2
_CHECKED_SHARE = 200  # Probes read to twice as far each time, so all together read 1%.


class StreamReader:
    """The streams of one set of torch's workers. Only persistent ones `begin` a second pass.

    `states` holds each stream's state after its latest batch, or None if that batch had none.
    """

    def __init__(
        self, stream: RunnerPool, bookmarks: Sequence[Bookmark], options: PassOptions
    ) -> None:
        assert isinstance(stream.provider, CheckedRunners)
        self.stream, self._provider, self._options = stream, stream.provider, options
        self._lanes = [_Chunks(Lane(stream, mark, options.prepare), options) for mark in bookmarks]
        self._provider.check_with([self._lanes[0].probe(0)])
        self._turns: collections.deque[_Chunks] = collections.deque()
        self._passes, self._has_counted_idle = 0, False
        self.states: list[StreamState | None] = [bookmark.restored for bookmark in bookmarks]
        self.is_fresh = [True] * len(bookmarks)  # Whether its state is that of its latest batch.
        self.latest = len(bookmarks) - 1  # The stream that gave the latest batch.
        self.was_remote = False  # Whether the service made that.
        self.close = weakref.finalize(self, _close, self._lanes)

    def begin(self, first: int = 0) -> None:
        """Start a pass, in which the stream `first` has the first turn."""
        shared = self._provider.shared_contents() if self._passes else []
        for lane in self._lanes:
            lane.begin(Pass(self._passes, shared))
        if self._passes:
            self.states, self.is_fresh = [None] * len(self._lanes), [True] * len(self._lanes)
        self._passes += 1
        self._budget = SkipBudget(self._options.skip_errors)
        self._turns = collections.deque(self._lanes)
        self.turn_to(first)

    def turn_to(self, number: int) -> None:
        """The next batch is that of this stream, which has not ended."""
        self._turns.rotate(-self._turns.index(self._lanes[number]))
        self.latest = (number - 1) % len(self._lanes)

    def next(self) -> Any:
        while self._turns:
            if not self._options.is_in_order:
                self._turn_to_a_ready_one()
            lane = self._turns[0]
            item, split = lane.take()
            self._turns.rotate(-1)
            if item.is_end:
                self._turns.pop()
            self.is_fresh[lane.number] = item.state is not None
            self.states[lane.number] = item.state or self.states[lane.number]
            for failure, is_fatal in item.skipped:
                error = failures.rebuild(failure, f"A sample of stream {lane.number}", split.where)
                self._budget.spend(error, ", with the rest of its stream" if is_fatal else "")
            if item.failure:
                raise failures.rebuild(item.failure, split.name(item.failure.position), split.where)
            if not item.is_end:
                self.latest, self.was_remote = lane.number, split.worker >= 0
                if self.was_remote and not self._has_counted_idle:
                    self._say_if_workers_idle()
                return item.batch
        raise StopIteration

    def _say_if_workers_idle(self) -> None:
        self._has_counted_idle = True
        if idle := self.stream.idle_workers:
            self._provider.service.warn(
                f"An IterableDataset is read in as many streams as num_workers says, which leaves "
                f"{idle} of the service's workers idle. Raise num_workers, as far as the dataset "
                "has shards."
            )

    def _turn_to_a_ready_one(self) -> None:
        ready = [bool(lane.items) or lane.window.first.is_done for lane in self._turns]
        if not any(ready):
            firsts = [lane.window.first for lane in self._turns]
            done = self.stream.insist(firsts, self._options.timeout_s)
            ready = [split is done for split in firsts]
        self._turns.rotate(-ready.index(True))


class _Chunks:
    """One stream, with the chunks that are under way and the batches that have arrived."""

    def __init__(self, lane: Lane, options: PassOptions) -> None:
        self.lane, self.number, self._options = lane, lane.number, options
        self.window = lane.window
        self.items: collections.deque[tuple[Item, Split]] = collections.deque()
        self._probes = _Probes(lane.bookmark)
        self.probe = self._probes.at
        self._pace = Pace(_CHUNK_LIMITS)

    def begin(self, begun: Pass) -> None:
        self.items.clear()
        self.lane.begin(begun)
        self._pace = Pace(_CHUNK_LIMITS)  # The first batch of a pass must not wait for others.
        self._fill()

    def take(self) -> tuple[Item, Split]:
        """The stream's next item, and the split in which it came."""
        while not self.items:
            split = self.window.pool.insist([self.window.first], self._options.timeout_s)
            chunk = self.lane.take(split)
            self.items.extend((item, split) for item in chunk.items)
            if chunk.items and not chunk.items[-1].is_end:
                self._pace.note(len(chunk.items), chunk.making_s, chunk.size_bytes)
                self._fill()
        return self.items.popleft()

    def _fill(self) -> None:
        # Reading further ahead than torch would miss a write to shared memory.
        count = 1 if self.window.pool.provider.may_share_memory else self._pace.count
        while self.window.has_room(max(_FEWEST_CHUNKS, self._options.depth)):
            self.lane.ask(count, self._probes.later)


class _Probes:
    """A probe has to read its stream from the start."""

    def __init__(self, bookmark: Bookmark) -> None:
        self._bookmark, self._start, self._checked = bookmark, dataclasses.replace(bookmark), 0

    def at(self, offset: int) -> Probe:
        return Probe(ChunkRequest([Pass(0, [])], offset, _PROBED_BATCHES), _batches, self._start)

    def later(self) -> Probe | None:
        offset = self._bookmark.offset // _CHECKED_SHARE
        if offset < max(_PROBED_BATCHES, 2 * self._checked):
            return None
        self._checked = offset
        return self.at(offset)


def _batches(chunk: Chunk) -> Any:
    return [item.batch for item in chunk.items]


def _close(lanes: list[_Chunks]) -> None:
    for chunks in lanes:
        chunks.items.clear()
        chunks.window.close()
