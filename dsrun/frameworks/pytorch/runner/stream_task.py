"""The task that makes a stream's batches in a runner, and takes over a stream from another runner.

A *stream* is the series of batches that one of torch's workers would make in a *pass* over the
dataset, and an *offset* counts them. A *runner* is the process that makes them instead. The trainer
(the user's training process) asks for a stream in *chunks* of batches, under a number that is
called its *chain*, and keeps a *bookmark* of how far it has got.

A stream goes to a new runner if its runner is lost, or if it *moves* to a better place. The new
runner reads up to the bookmark again, and a running checksum shows whether it has met the same
batches. Two things shorten that way: a *checkpoint* holds the dataset's `state_dict()` within a
pass, and a *snapshot* is a pickle of a persistent worker's dataset between passes.

`at` is told each position before the work on it, so that an error or a crash can be blamed on it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import pickle
import sys
import time
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from dsrun import randomness
from dsrun.errors import PipelineError
from dsrun.frameworks.python import checksums, entropy, packing
from dsrun.frameworks.python.cursor import At, Cursor
from dsrun.frameworks.python.packing import PythonTask
from dsrun.frameworks.pytorch.requests import (
    Bookmark,
    Checkpoint,
    Chunk,
    ChunkRequest,
    Item,
    Pass,
    StreamState,
)
from dsrun.frameworks.pytorch.runner import collation, worker_setup
from dsrun.frameworks.pytorch.runner.worker_setup import ProcessGroupCopy
from dsrun.net import codec, failures
from dsrun.net.codec import Frozen
from dsrun.net.messages.data import Failure
from dsrun.net.payload import WHOLE, Arrival
from dsrun.process import offsets

log = logging.getLogger("dsrun")
_WORK_PER_CHECKPOINT = 50  # Checkpoints take no more than about 1/50 of a runner's time.
_POLL_S = 0.01
_LARGEST_SNAPSHOT_BYTES = 32 << 20


class Batching(NamedTuple):
    """How samples are gathered into batches.

    A `size` of None gives each sample on its own. Up to `skips` failing samples are left out.
    """

    size: int | None
    drop_last: bool
    skips: int = 0


class Fetcher:
    """Reads one pass over an IterableDataset in batches, as torch's worker does.

    A Cursor counts and checksums what it reads. A batch that fails is returned as a failure, and
    has an offset like any other. With a `state`, the dataset and its iterator resume from that.
    """

    def __init__(
        self, dataset: Any, collate: Any, batching: Batching, state: StreamState | None = None
    ) -> None:
        self._dataset, self._collate, self._batching = dataset, collate, batching
        if state and state.dataset is not None and _has_state(dataset):
            dataset.load_state_dict(state.dataset)
        self._iterator = iter(dataset)
        if state and state.iterator is not None and _has_state(self._iterator):
            self._iterator.load_state_dict(state.iterator)
        self._skipped = 0
        self.has_ended = self._is_exhausted = False

    @property
    def is_stateful(self) -> bool:
        return _has_state(self._dataset) or _has_state(self._iterator)

    def state(self) -> StreamState:
        """The present `state_dict()` of the dataset and of its iterator.

        A dataset that is its own iterator is asked only once, as the iterator.
        """
        of_dataset = None if self._iterator is self._dataset else _state_of(self._dataset)
        return StreamState(of_dataset, _state_of(self._iterator), self._is_exhausted)

    def read(self, offset: int, at: At) -> Item:
        """Returns the next batch, the failure in its place, or the end."""
        skipped: list[tuple[Failure, bool]] = []
        size = self._batching.size
        try:
            samples = self._next_samples(size or 1, offset, at, skipped)
            if not samples or (self._batching.drop_last and len(samples) < (size or 1)):
                self.has_ended = True
                return Item(skipped=tuple(skipped), is_end=True)
            batch = collation.apply(self._collate, samples if size else samples[0], bool(size))
            return Item(batch, skipped=tuple(skipped))
        except Exception as error:
            return Item(failure=failures.describe(error, offset), skipped=tuple(skipped))

    def add_to_checksum(self, checksum: int, item: Item) -> int:
        return checksums.add(checksum, item.batch)

    def _next_samples(
        self, count: int, offset: int, at: At, skipped: list[tuple[Failure, bool]]
    ) -> list[Any]:
        """Reads up to `count` samples, and adds the failures that it leaves out to `skipped`."""
        samples: list[Any] = []
        while len(samples) < count and not self._is_exhausted:
            at(offset)
            try:
                samples.append(next(self._iterator))
            except StopIteration:
                self._is_exhausted = True
            except Exception as error:
                if self._skipped >= self._batching.skips:
                    raise
                self._skipped += 1
                # A generator ends at its first error, so the rest of the stream is lost with this
                # sample.
                is_fatal = isinstance(self._iterator, types.GeneratorType)
                skipped.append((failures.describe(error, offset), is_fatal))
        return samples


def _has_state(obj: Any) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")


def _state_of(obj: Any) -> Any:
    return obj.state_dict() if _has_state(obj) else None


@dataclasses.dataclass
class StreamTask(PythonTask):
    """Stands in for one of a DataLoader's `workers`, or for the trainer itself if that is 0.

    With `state_every`, each so many batches come with the dataset's state, for StatefulDataLoader.
    """

    dataset: Any
    collate: Callable[[Any], Any]
    worker_init: Callable[[int], None] | None
    batching: Batching
    workers: int
    state_every: int = 0

    # An IterableDataset may take its samples from a queue. A fork that reads a few only to check a
    # host must then be kept from using them up.
    may_read_a_queue = True
    # A runner that takes over from a lost one raises unless it reaches the bookmark's checksum.
    must_repeat_after_a_loss = True

    def __getstate__(self) -> dict[str, Any]:
        """Puts torch.distributed's rank first, since the user's objects may need it to load."""
        return {"_": ProcessGroupCopy(), **vars(self)}

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self._generators = arrival.generators
        self._chain: int | None = None
        self._cursor: Cursor[Fetcher] | None = None
        self._error: BaseException | None = None
        self._pass_number, self._checkpoint_at = 0, 0.0
        self._can_snapshot = True
        # The datasets that a snapshot has replaced. They are kept so that their finalizers don't
        # run.
        self._replaced: list[Any] = []
        entropy.install()
        worker_setup.become_runner()

    def open(self, opening: Bookmark) -> None:
        """Receives the bookmark, before the first request that this runner gets for a stream."""
        self._bookmark = opening

    def release(self, chain: int) -> None:
        """Drops the dataset's iterator, once the trainer has no more use for that stream."""
        if chain == self._chain:
            self.close()

    def close(self) -> None:
        self._cursor = None

    def make(self, request: ChunkRequest, chain: int, at: At) -> tuple[Any, int]:
        """Returns the requested chunk and its number of batches. An error ends the stream."""
        if self._error:
            raise self._error
        self._chain = chain
        # A map-style dataset's indices come with each request, and its fetcher finds them here.
        if request.indices is not None:
            listed = self._bookmark.indices.setdefault(request.passes[-1].number, {})
            listed[request.start] = request.indices
        try:
            cursor, snapshot = self._cursor_at(request, at)
            chunk = self._read_chunk(cursor, request.batches, snapshot, at)
        except BaseException as error:
            self._error = error
            raise
        return chunk, sum(not item.is_end for item in chunk.items)

    def failure_in(self, made: Any) -> Failure | None:
        """The first failure in a chunk, of a batch or of a skipped sample, or None."""
        items = made.items if type(made) is Chunk else []
        found = [one for item in items for one in (item.failure, *(f for f, _ in item.skipped))]
        return next(filter(None, found), None)

    def _cursor_at(self, request: ChunkRequest, at: At) -> tuple[Cursor[Fetcher], bytes | None]:
        """Returns a cursor that stands where the request starts, and perhaps a snapshot.

        A snapshot is taken just before any pass but the first begins.
        """
        *earlier, current = request.passes
        is_new_runner, snapshot = self._cursor is None, None
        if is_new_runner:
            self._set_up()
        self._finish_passes(earlier, at)
        if not self._cursor:
            if current.number:
                snapshot = self._take_snapshot()
            if is_new_runner and self._bookmark.pass_number == current.number:
                self._cursor = self._take_over(current, at)
            else:
                self._cursor = self._begin_pass(current)
        cursor, self._pass_number = self._cursor, current.number
        cursor.skip_to(request.start, at)
        # A request for no batches prepares a move. The old runner still works, so an error here
        # only keeps the stream where it is.
        is_moving = not request.batches and request.start == self._bookmark.offset
        if is_moving and self._must_repeat_to_move() and not _reaches(cursor, self._bookmark, at):
            raise PipelineError("It is not the same in a second reading, so it can't be moved.")
        return cursor, snapshot

    def _finish_passes(self, earlier: list[Pass], at: At) -> None:
        """Reads what this runner has missed of earlier passes, which may change the dataset."""
        for one in earlier:
            if one.number >= self._pass_number:
                (self._cursor or self._begin_pass(one)).skip_to(one.length, at)
                self._cursor, self._pass_number = None, one.number + 1

    def _set_up(self) -> None:
        """Becomes the bookmark's worker, from its snapshot or else by calling worker_init_fn."""
        mark = self._bookmark
        worker_setup.become_worker(mark.worker_id, self.workers, mark.base_seed, self.dataset)
        entropy.SOURCE.seed(mark.entropy)
        if mark.snapshot:
            self._load_snapshot(mark.snapshot)
            self._pass_number = mark.snapshot_pass
        elif self.worker_init:
            self.worker_init(mark.worker_id)

    def _begin_pass(self, begun: Pass, state: Any = None) -> Cursor[Fetcher]:
        """Returns a cursor at the start of a pass, or at `state` if one is given."""
        self.take_shared(begun.shared)
        # OpenCV's random state can't be saved in a snapshot, so each pass seeds it anew.
        if cv2 := sys.modules.get("cv2"):
            mark = self._bookmark
            cv2.setRNGSeed(randomness.derive(mark.base_seed, mark.worker_id, begun.number) >> 32)
        # A state that the user has loaded applies only to the first pass.
        restored = None if begun.number else self._bookmark.restored
        return Cursor(self._new_fetcher(begun, state or restored))

    def _must_repeat_to_move(self) -> bool:
        """Whether the stream may move to this runner only if it reaches the bookmark's checksum."""
        return True

    def _new_fetcher(self, begun: Pass, state: Any) -> Fetcher:
        return Fetcher(self.dataset, self.collate, self.batching, state)

    def _take_over(self, current: Pass, at: At) -> Cursor[Fetcher]:
        """Returns a cursor at the bookmark, reached from a checkpoint or from the pass's start.

        A checkpoint may leave out a part of the state, such as a shuffle's buffer. So it is used
        only if, in a fork, the batches after it lead to the bookmark's checksum. It raises
        PipelineError if a reading from the start does not reach that checksum either, unless the
        task does not require that.
        """
        mark = self._bookmark
        usable = [checkpoint for checkpoint in mark.checkpoints if checkpoint.offset < mark.offset]

        def from_the_state(at: At) -> Cursor[Fetcher] | None:
            state, draws = pickle.loads(usable[-1].data)
            cursor = self._begin_pass(current, state)
            cursor.offset, cursor.checksum = usable[-1].offset, usable[-1].checksum
            randomness.restore_all(draws, [entropy.SOURCE, *self._generators])
            return cursor if _reaches(cursor, mark, at) else None

        if usable and _works_in_a_fork(from_the_state, at) and (resumed := from_the_state(at)):
            return resumed
        cursor = self._begin_pass(current)
        if not _reaches(cursor, mark, at) and self.must_repeat_after_a_loss:
            at(WHOLE)
            raise PipelineError(
                f"Its runner was lost, and its first {mark.offset} batches are not the same in a "
                "second reading, so going on would lose some samples and repeat others. Either "
                "its files have changed, or it has no repeatable order: sort listings, and seed "
                "from get_worker_info().seed rather than from the time."
            )
        return cursor

    def _take_snapshot(self) -> bytes | None:
        """Pickles the dataset and the random state. It gives up if that fails or is large.

        It also gives up if the dataset holds shared memory, and does not try again in later passes.
        Without a snapshot, a runner that takes over reads all earlier passes again.
        """
        held = self.dataset, self.collate, self._generators, randomness.save_all([entropy.SOURCE])
        data = None
        if self._can_snapshot and not self.arrival.shared:
            with contextlib.suppress(PipelineError):
                data = packing.snapshot(held)
        self._can_snapshot = data is not None and len(data) <= _LARGEST_SNAPSHOT_BYTES
        return data if self._can_snapshot else None

    def _load_snapshot(self, snapshot: bytes) -> None:
        """Replaces the dataset, the collation and the random state with those of a snapshot."""
        self._replaced.append(self.dataset)
        self.dataset, self.collate, self._generators, draws = packing.restored(snapshot)
        mark = self._bookmark
        worker_setup.become_worker(mark.worker_id, self.workers, mark.base_seed, self.dataset)
        randomness.restore_all(draws, [entropy.SOURCE])

    def _read_chunk(
        self, cursor: Cursor[Fetcher], count: int, snapshot: bytes | None, at: At
    ) -> Chunk:
        """Reads up to `count` items, and returns them with the stream's place after them."""
        start, items, size_bytes = time.perf_counter(), [], 0
        for left in reversed(range(count)):
            if cursor.source.has_ended:
                break
            item = self._frozen(cursor.next(at), cursor, is_last=not left)
            size_bytes += item.batch.size_bytes if item.batch else 0
            items.append(item)
        making_s = time.perf_counter() - start
        place = self._pass_number, cursor.offset, cursor.checksum
        return Chunk(items, *place, making_s, size_bytes, self._checkpoint_if_due(cursor), snapshot)

    def _frozen(self, item: Item, cursor: Cursor[Fetcher], is_last: bool) -> Item:
        """Serializes an item's batch at once, and adds the stream's state if that is due.

        The dataset may change what it has yielded while it makes the next batch. So all but a
        chunk's last batch are copied.
        """
        every = self.state_every
        try:
            batch = Frozen(item.batch, is_copied=not is_last)
            is_due = every and (item.is_end or cursor.offset % every == 0)
            state: Any = Frozen(cursor.source.state(), is_copied=True) if is_due else None
        except Exception as error:
            return item._replace(batch=None, failure=failures.describe(error, cursor.offset - 1))
        return item._replace(batch=batch, state=state)

    def _checkpoint_if_due(self, cursor: Cursor[Fetcher]) -> Checkpoint | None:
        """Saves the stream's state, if it has one and enough time has passed since the last."""
        start = time.monotonic()
        if cursor.source.has_ended or start < self._checkpoint_at or not cursor.source.is_stateful:
            return None
        try:
            draws = randomness.save_all([entropy.SOURCE, *self._generators])
            data = codec.dumps((cursor.source.state(), draws))
        except Exception as error:
            log.debug("The stream gives no state, so it would be read again: %r", error)
            self._checkpoint_at = float("inf")
            return None
        self._checkpoint_at = start + _WORK_PER_CHECKPOINT * (time.monotonic() - start)
        return Checkpoint(cursor.offset, cursor.checksum, data)


def _works_in_a_fork(attempt: Callable[[At], object], at: At) -> bool:
    """Whether `attempt` gives a true result in a fork. This process's dataset stays untouched."""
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
    """Reads up to the bookmark, and says whether the stream may go on from there.

    It may if this reading has the bookmark's checksum, or if the bookmark is not strict. The
    trainer makes it so when it discards a host's batches, and has them made again.
    """
    return cursor.catch_up(mark.offset, mark.checksum, at) or not mark.is_strict
