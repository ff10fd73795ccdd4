"""What runs on a worker for one stream: its next batches, also after another runner was lost."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import pickle
import sys
import time
from collections.abc import Callable
from typing import Any

from dsrun import randomness
from dsrun.errors import PipelineError
from dsrun.frameworks.python import entropy, packing
from dsrun.frameworks.python.cursor import At, Cursor
from dsrun.frameworks.python.packing import PythonTask
from dsrun.frameworks.pytorch import trainer_state
from dsrun.frameworks.pytorch.iterables.fetcher import Batching, Fetcher
from dsrun.frameworks.pytorch.iterables.requests import (
    Bookmark,
    Checkpoint,
    Chunk,
    ChunkRequest,
    Item,
    Pass,
)
from dsrun.frameworks.pytorch.trainer_state import TrainerState
from dsrun.net import codec, failures
from dsrun.net.codec import Frozen
from dsrun.net.messages.data import Failure
from dsrun.net.payload import WHOLE, Arrival
from dsrun.process import offsets

log = logging.getLogger("dsrun")

_WORK_PER_CHECKPOINT = 50
_POLL_S = 0.01
_LARGEST_SNAPSHOT_BYTES = 32 << 20


@dataclasses.dataclass
class StreamTask(PythonTask):
    """One of `workers` streams, or with 0 the only one. Each `state_every`-th batch has a state."""

    dataset: Any
    collate: Callable[[Any], Any]
    worker_init: Callable[[int], None] | None
    batching: Batching
    workers: int
    state_every: int = 0

    may_read_a_queue = True

    def __getstate__(self) -> dict[str, Any]:
        return {"_": TrainerState(), **vars(self)}

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self._generators = arrival.generators
        self._chain: int | None = None
        self._cursor: Cursor[Fetcher] | None = None
        self._error: BaseException | None = None
        self._number, self._checkpoint_due = 0, 0.0
        self._takes_snapshots = True
        self._replaced: list[Any] = []  # No copy of the dataset is ever finalized.
        entropy.install()
        trainer_state.become_runner()

    def open(self, opening: Bookmark) -> None:
        self._bookmark = opening

    def release(self, chain: int) -> None:
        if chain == self._chain:
            self.close()

    def close(self) -> None:
        self._cursor = None

    def make(self, request: ChunkRequest, chain: int, at: At) -> tuple[Any, int]:
        if self._error:
            raise self._error
        self._chain = chain
        if request.indices is not None:
            listed = self._bookmark.indices.setdefault(request.passes[-1].number, {})
            listed[request.start] = request.indices
        try:
            cursor, snapshot = self._go_to(request, at)
            chunk = self._chunk(cursor, request.batches, snapshot, at)
        except BaseException as error:
            self._error = error
            raise
        return chunk, sum(not item.is_end for item in chunk.items)

    def failure_in(self, made: Any) -> Failure | None:
        items = made.items if type(made) is Chunk else []
        found = [one for item in items for one in (item.failure, *(f for f, _ in item.skipped))]
        return next(filter(None, found), None)

    def _go_to(self, request: ChunkRequest, at: At) -> tuple[Cursor[Fetcher], bytes | None]:
        """Also gives a snapshot, where it has begun a pass on a dataset that earlier ones used."""
        *earlier, current = request.passes
        is_new, snapshot = self._cursor is None, None
        if is_new:
            self._set_up()
        for passed in (one for one in earlier if one.number >= self._number):
            (self._cursor or self._begin(passed)).skip_to(passed.length, at)
            self._cursor, self._number = None, passed.number + 1
        if not (cursor := self._cursor):
            snapshot = self._snapshot() if current.number else None
            is_resumed = is_new and self._bookmark.number == current.number
            cursor = self._resume(current, at) if is_resumed else self._begin(current)
        self._cursor, self._number = cursor, current.number
        cursor.skip_to(request.start, at)
        mark = self._bookmark
        is_compared = not request.batches and request.start == mark.offset
        if is_compared and self._must_repeat(True) and not _reaches(cursor, mark, at):
            raise PipelineError("It is not the same in a second reading, so it can't be moved.")
        return cursor, snapshot

    def _set_up(self) -> None:
        mark = self._bookmark
        trainer_state.become_worker(mark.worker_id, self.workers, mark.base_seed, self.dataset)
        entropy.SOURCE.seed(mark.entropy)
        if mark.snapshot:
            self._load(mark.snapshot)
            self._number = mark.snapshot_number
        elif self.worker_init:
            self.worker_init(mark.worker_id)

    def _begin(self, begun: Pass, state: Any = None) -> Cursor[Fetcher]:
        self.take_shared(begun.shared)
        if cv2 := sys.modules.get("cv2"):  # Its state can't be saved.
            mark = self._bookmark
            cv2.setRNGSeed(randomness.derive(mark.base_seed, mark.worker_id, begun.number) >> 32)
        restored = None if begun.number else self._bookmark.restored
        return Cursor(self._new_fetcher(begun, state or restored))

    def _must_repeat(self, is_moving: bool) -> bool:
        """Whether a second reading must have the first one's checksum."""
        return True

    def _new_fetcher(self, begun: Pass, state: Any) -> Fetcher:
        return Fetcher(self.dataset, self.collate, self.batching, state)

    def _resume(self, current: Pass, at: At) -> Cursor[Fetcher]:
        """A state may leave out a part, such as a shuffle's buffer, so what follows is checked."""
        mark = self._bookmark
        usable = [checkpoint for checkpoint in mark.checkpoints if checkpoint.offset < mark.offset]

        def from_the_state(at: At) -> Cursor[Fetcher] | None:
            state, draws = pickle.loads(usable[-1].data)
            cursor = self._begin(current, state)
            cursor.offset, cursor.checksum = usable[-1].offset, usable[-1].checksum
            randomness.restore_all(draws, [entropy.SOURCE, *self._generators])
            return cursor if _reaches(cursor, mark, at) else None

        if usable and _works_in_a_fork(from_the_state, at) and (resumed := from_the_state(at)):
            return resumed
        cursor = self._begin(current)
        if not _reaches(cursor, mark, at) and self._must_repeat(False):
            at(WHOLE)
            raise PipelineError(
                f"Its runner was lost, and its first {mark.offset} batches are not the same in a "
                "second reading, so going on would lose some samples and repeat others. Either "
                "its files have changed, or it has no repeatable order: sort listings, and seed "
                "from get_worker_info().seed rather than from the time."
            )
        return cursor

    def _snapshot(self) -> bytes | None:
        """Without one, a successor reads all earlier passes again."""
        held = self.dataset, self.collate, self._generators, randomness.save_all([entropy.SOURCE])
        data = None
        if self._takes_snapshots and not self.arrival.shared:
            with contextlib.suppress(PipelineError):
                data = packing.snapshot(held)
        self._takes_snapshots = data is not None and len(data) <= _LARGEST_SNAPSHOT_BYTES
        return data if self._takes_snapshots else None

    def _load(self, snapshot: bytes) -> None:
        self._replaced.append(self.dataset)
        self.dataset, self.collate, self._generators, draws = packing.restored(snapshot)
        mark = self._bookmark
        trainer_state.become_worker(mark.worker_id, self.workers, mark.base_seed, self.dataset)
        randomness.restore_all(draws, [entropy.SOURCE])

    def _chunk(self, cursor: Cursor[Fetcher], count: int, snapshot: bytes | None, at: At) -> Chunk:
        start, items, size_bytes = time.perf_counter(), [], 0
        for left in reversed(range(count)):
            if cursor.source.has_ended:
                break
            item = self._frozen(cursor.next(at), cursor, is_last=not left)
            size_bytes += item.batch.size_bytes if item.batch else 0
            items.append(item)
        making_s = time.perf_counter() - start
        place = self._number, cursor.offset, cursor.checksum
        return Chunk(items, *place, making_s, size_bytes, self._checkpoint(cursor), snapshot)

    def _frozen(self, item: Item, cursor: Cursor[Fetcher], is_last: bool) -> Item:
        """The dataset may change what it has yielded while it makes the next batch."""
        every = self.state_every
        try:
            batch = Frozen(item.batch, is_copied=not is_last)
            has_state = every and (item.is_end or cursor.offset % every == 0)
            state: Any = Frozen(cursor.source.state(), is_copied=True) if has_state else None
        except Exception as error:
            return item._replace(batch=None, failure=failures.describe(error, cursor.offset - 1))
        return item._replace(batch=batch, state=state)

    def _checkpoint(self, cursor: Cursor[Fetcher]) -> Checkpoint | None:
        start = time.monotonic()
        if cursor.source.has_ended or start < self._checkpoint_due or not cursor.source.is_stateful:
            return None
        try:
            draws = randomness.save_all([entropy.SOURCE, *self._generators])
            data = codec.dumps((cursor.source.state(), draws))
        except Exception as error:
            log.debug("The stream gives no state, so it would be read again: %r", error)
            self._checkpoint_due = float("inf")
            return None
        self._checkpoint_due = start + _WORK_PER_CHECKPOINT * (time.monotonic() - start)
        return Checkpoint(cursor.offset, cursor.checksum, data)


def _works_in_a_fork(attempt: Callable[[At], object], at: At) -> bool:
    """This process's dataset stays untouched."""
    files = offsets.of_open_files()
    if not (pid := os.fork()):
        try:
            offsets.make_own(files)
            os._exit(0 if attempt(lambda _: None) else 1)
        finally:
            os._exit(1)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        at(WHOLE)
        time.sleep(_POLL_S)
    return not ended[1]


def _reaches(cursor: Cursor[Fetcher], mark: Bookmark, at: At) -> bool:
    """Reads up to the bookmark, and says whether that is a place from which to go on."""
    return cursor.catch_up(mark.offset, mark.checksum, at) or not mark.is_strict
