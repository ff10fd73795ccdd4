"""Reads the streams of an IterableDataset in the trainer: a batch from each in turn, as torch does.

A *stream* is the series of batches that one of torch's workers would make. Here a *runner* makes
it, which is a process on the service or a fork of the trainer. The trainer asks for a *chunk* of
batches at a time, and each such request is a *split*. A stream's *bookmark* says how far it has
got, so that another runner can take it over. A *probe* is a request that is given both to a host
and to a fork of the trainer, to check that the host's batches are right.

A *pass* is one iteration over the loader, and a *pool* is its runners. The pool's *provider* starts
and checks them. A stream's *window* holds its splits that are under way, and its *chain* keeps all
of them on one runner. A stream *moves* when another runner reads up to its bookmark and takes it
over. Chunks are *recalled* when a host turns out to be wrong: those not yet consumed are made again
in forks. Between passes, a persistent runner may send a *snapshot*, a pickle of its dataset, so
that a new runner need not repeat the earlier passes.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dsrun.client.loaders.batch_requests import PassOptions, SkipBudget
from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.pace import Pace, SplitLimits
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.splits import Split
from dsrun.client.loaders.window import Window
from dsrun.frameworks.pytorch.requests import Bookmark, Chunk, ChunkRequest, Item, Pass, StreamState
from dsrun.net import failures
from dsrun.net.payload import WHOLE

# Quick batches travel together, in chunks of up to so many seconds, bytes and batches.
_CHUNK_LIMITS = SplitLimits(0.05, 1 << 20, 256)
_FEWEST_CHUNKS = 2  # One being made and one waiting, so that a runner never waits for a request.
_PROBED_BATCHES = 2
# A probe looks at the offset that is 1/200 of the stream's, and must read up to there. Each probe
# goes at least twice as far as the last, so all together read about 1% of the stream.
_CHECKED_SHARE = 200


class WorkerStream:
    """The trainer's end of one stream: it asks for chunks, takes them, and keeps the bookmark.

    `prepare` is applied to each batch as it arrives.
    """

    def __init__(
        self, pool: RunnerPool, bookmark: Bookmark, prepare: Callable[[Any], Any] | None
    ) -> None:
        self.number, self.bookmark = bookmark.worker_id, bookmark
        self.name = functools.partial(_name, self.number)
        # `bookmark` follows the chunks as they arrive, and this copy follows them as they are
        # consumed.
        self._taken = taken = dataclasses.replace(bookmark)
        self._chain = pool.new_chain(self.number, lambda: bookmark)
        # A recall puts the bookmark back to what has been consumed. That came from a wrong host, so
        # the fork that takes over is not required to reach its checksum.
        self._chain.on_recall = lambda: vars(bookmark).update(vars(taken), is_strict=False)
        self.window = Window(pool, self._chain)
        self._prepare = prepare and functools.partial(_prepared, prepare)
        self._allocate = getattr(prepare, "allocate", None)
        self._passes: list[Pass] = []
        self._asked = 0

    def begin(self, begun: Pass, batches: int = 0) -> None:
        """Starts a pass, and forgets those that a snapshot of the dataset has made needless.

        `batches` is the stream's length in this pass, or 0 if that is unknown.
        """
        self.window.cancel()
        self._chain.splits_in_a_pass = batches
        # In a new pass the stream may not move until `take` allows it, its runner is sent the
        # bookmark again, and an earlier failure no longer ties it to the forks or to the service.
        self._chain.warm_up, self._chain.last_asked, self._chain.side = None, "", None
        if self._passes:
            self._passes[-1] = self._passes[-1]._replace(length=self._asked)
        since = self._taken.snapshot_pass
        self._passes = [*(one for one in self._passes if one.number >= since), begun]
        self._asked, self._may_move = 0, False
        # Other threads pickle the bookmark under this lock.
        with self.window.pool.provider.changed:
            for number in [number for number in self.bookmark.indices if number < since]:
                del self.bookmark.indices[number]

    def ask(
        self,
        count: int,
        probe: Callable[[], Probe | None],
        indices: Any = None,
        name: Callable[[int], str] | None = None,
    ) -> Split:
        """Asks for the next `count` batches, or for the map-style batch with these `indices`.

        `name` says what is at a position in the chunk, for errors. `probe` is called when a check
        of the chunk's host is due, and returns the probe for that, or None.
        """
        request = ChunkRequest(self._passes, self._asked, count, indices)
        with self.window.pool.provider.changed:
            if indices is not None:
                self.bookmark.indices.setdefault(self._passes[-1].number, {})[self._asked] = indices
        self._asked += count
        return self.window.ask(
            request,
            name or self.name,
            prepare=self._prepare,
            allocate=self._allocate,
            on_made=self.bookmark.advance,
            probe=probe,
        )

    def take(self, split: Split) -> Chunk:
        """Returns a finished split's chunk, or raises its error, which ends the stream.

        It also lets the stream move to another worker, once a second reading is known to be safe.
        """
        chunk: Chunk = self.window.take(split)
        self._taken.advance(chunk)
        provider = self.window.pool.provider
        assert isinstance(provider, CheckedRunners)
        # A move reads the stream a second time, which would lose samples if it reads from a queue.
        # A checkpoint (the dataset's own state_dict) shows that it can be read again. A stream in a
        # fork, whose worker number is negative, may move too: no host is used before a probe in
        # another fork, which keeps the loader on this host if it seems to read a queue.
        if not self._may_move and (chunk.checkpoint or split.worker < 0):
            self._may_move = True
            seek = functools.partial(_seek_request, provider, self._passes, self.bookmark)
            self.window.let_move(self.name, seek)
        return chunk


def _seek_request(
    provider: CheckedRunners, passes: list[Pass], bookmark: Bookmark
) -> ChunkRequest | None:
    """The request that brings another runner to the bookmark, or None if the stream must stay.

    It must stay until a chunk of the current pass has arrived, and if two forks have given
    different batches.
    """
    can_move = bookmark.pass_number == passes[-1].number and provider.is_repeatable
    return ChunkRequest(passes, bookmark.offset, 0) if can_move else None


def _name(stream: int, position: int) -> str:
    return f"Stream {stream}" if position == WHOLE else f"Batch {position} of stream {stream}"


def _prepared(prepare: Callable[[Any], Any], chunk: Chunk) -> Chunk:
    """The chunk, with `prepare` applied to each of its batches."""
    return chunk._replace(items=[item._replace(batch=prepare(item.batch)) for item in chunk.items])


class StreamReader:
    """Merges the streams of one set of torch's workers into the loader's series of batches.

    Only persistent workers `begin` a second pass. `states` holds the latest `state_dict()` that
    each stream has sent, for StatefulDataLoader.
    """

    def __init__(
        self, pool: RunnerPool, bookmarks: Sequence[Bookmark], options: PassOptions
    ) -> None:
        assert isinstance(pool.provider, CheckedRunners)
        self.pool, self._provider, self._options = pool, pool.provider, options
        self._streams = [_BufferedStream(pool, mark, options) for mark in bookmarks]
        self._provider.check_with([self._streams[0].probes.at(0)])
        self._turns: collections.deque[_BufferedStream] = collections.deque()
        self._passes, self._has_counted_idle = 0, False
        self.states: list[StreamState | None] = [bookmark.restored for bookmark in bookmarks]
        # For each stream, whether its entry in `states` came with its latest batch.
        self.is_fresh = [True] * len(bookmarks)
        self.latest = len(bookmarks) - 1  # The stream that gave the latest batch.
        # Whether the service, and not a fork, made the latest batch.
        self.was_remote = False
        self.close = weakref.finalize(self, _close, self._streams)

    def begin(self, first: int = 0) -> None:
        """Starts a pass, in which the stream `first` has the first turn."""
        # Runners that are kept for a later pass need what the dataset's shared memory holds by now.
        shared = self._provider.shared_contents() if self._passes else []
        for stream in self._streams:
            stream.begin(Pass(self._passes, shared))
        if self._passes:
            self.states, self.is_fresh = [None] * len(self._streams), [True] * len(self._streams)
        self._passes += 1
        self._budget = SkipBudget(self._options.skip_errors)
        self._turns = collections.deque(self._streams)
        self.turn_to(first)

    def turn_to(self, number: int) -> None:
        """Gives the next turn to this stream, which must not have ended."""
        self._turns.rotate(-self._turns.index(self._streams[number]))
        self.latest = (number - 1) % len(self._streams)

    def next(self) -> Any:
        """Returns the next batch, or raises the error in its place. StopIteration ends the pass."""
        while self._turns:
            if not self._options.is_in_order:
                self._turn_to_a_ready_stream()
            stream = self._turns[0]
            item, split = stream.next_item()
            self._turns.rotate(-1)
            if item.is_end:
                self._turns.pop()
            self.is_fresh[stream.number] = item.state is not None
            self.states[stream.number] = item.state or self.states[stream.number]
            for failure, is_fatal in item.skipped:
                what = f"A sample of stream {stream.number}"
                error = failures.rebuild(failure, what, split.where)
                self._budget.spend(error, ", with the rest of its stream" if is_fatal else "")
            if item.failure:
                raise failures.rebuild(item.failure, split.name(item.failure.position), split.where)
            if not item.is_end:
                self.latest, self.was_remote = stream.number, split.worker >= 0
                if self.was_remote and not self._has_counted_idle:
                    self._say_if_workers_idle()
                return item.batch
        raise StopIteration

    def _say_if_workers_idle(self) -> None:
        """Warns if the service has more workers than there are streams. It is called only once."""
        self._has_counted_idle = True
        if idle := self.pool.idle_workers:
            self._provider.service.warn(
                f"An IterableDataset is read in as many streams as num_workers says, which leaves "
                f"{idle} of the service's workers idle. Raise num_workers, as far as the dataset "
                "has shards."
            )

    def _turn_to_a_ready_stream(self) -> None:
        """For `in_order=False`: gives the turn to the first stream to have a batch."""
        ready = [bool(stream.items) or stream.window.first.is_done for stream in self._turns]
        if not any(ready):
            firsts = [stream.window.first for stream in self._turns]
            done = self.pool.insist(firsts, self._options.timeout_s)
            ready = [split is done for split in firsts]
        self._turns.rotate(-ready.index(True))


class _BufferedStream(WorkerStream):
    """An IterableDataset's stream, which keeps chunks under way and hands out single items."""

    def __init__(self, pool: RunnerPool, bookmark: Bookmark, options: PassOptions) -> None:
        super().__init__(pool, bookmark, options.prepare)
        self._options, self.probes = options, _ProbeSchedule(bookmark)
        self.items: collections.deque[tuple[Item, Split]] = collections.deque()

    def begin(self, begun: Pass, batches: int = 0) -> None:
        self.items.clear()
        super().begin(begun, batches)
        self._pace = Pace(_CHUNK_LIMITS)  # The first batch of a pass must not wait for others.
        self._fill()

    def next_item(self) -> tuple[Item, Split]:
        """Waits for the stream's next item, and returns it with the split in which it came."""
        while not self.items:
            split = self.window.pool.insist([self.window.first], self._options.timeout_s)
            chunk = self.take(split)
            self.items.extend((item, split) for item in chunk.items)
            if chunk.items and not chunk.items[-1].is_end:
                self._pace.note(len(chunk.items), chunk.making_s, chunk.size_bytes)
                self._fill()
        return self.items.popleft()

    def _fill(self) -> None:
        """Asks for chunks until the window is full."""
        # Where the dataset may have shared memory, a chunk is one batch. Batches that were made
        # further ahead than torch makes them would miss the trainer's writes to that memory.
        count = 1 if self.window.pool.provider.may_share_memory else self._pace.count
        while self.window.has_room(max(_FEWEST_CHUNKS, self._options.depth)):
            self.ask(count, self.probes.next_if_due)


class _ProbeSchedule:
    """Makes the probes for one stream. They get ever rarer, since each reads it from its start."""

    def __init__(self, bookmark: Bookmark) -> None:
        self._bookmark, self._start, self._checked = bookmark, dataclasses.replace(bookmark), 0

    def at(self, offset: int) -> Probe:
        """A probe of a few batches from `offset` on."""
        return Probe(ChunkRequest([Pass(0, [])], offset, _PROBED_BATCHES), _batches_in, self._start)

    def next_if_due(self) -> Probe | None:
        """A probe further into the stream, or None if it has not got far enough to afford one."""
        offset = self._bookmark.offset // _CHECKED_SHARE
        if offset < max(_PROBED_BATCHES, 2 * self._checked):
            return None
        self._checked = offset
        return self.at(offset)


def _batches_in(chunk: Chunk) -> Any:
    return [item.batch for item in chunk.items]


def _close(streams: list[_BufferedStream]) -> None:
    for stream in streams:
        stream.items.clear()
        stream.window.close()
