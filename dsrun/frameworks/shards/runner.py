"""from_shards, the runner's side: it reads the next records of a shard, from any offset.

A *shard* is a file, or any value from which the user's `read_shard` yields *records*. A *runner* is
the process that calls it, for the trainer, which is the user's training process. The trainer asks
for the records in *chunks*, and a *chain* is the number of one shard's series of requests. A runner
keeps a shard open between them. One that takes a shard over reads up to the trainer's *offset*
again, and a running checksum shows whether it has met the same records. A shard's *spec* is its
`element_spec` if it is a tf.data.Dataset, and otherwise None.

`at` is told each record's offset before it is read, so that an error or a crash can be blamed on
it.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from dsrun import randomness
from dsrun.client.loaders.pace import SplitLimits
from dsrun.errors import PipelineError
from dsrun.frameworks.python import checksums, entropy
from dsrun.frameworks.python.cursor import At, Cursor
from dsrun.frameworks.python.packing import PythonTask
from dsrun.net import failures
from dsrun.net.codec import Frozen
from dsrun.net.messages.data import Failure
from dsrun.net.payload import Arrival
from dsrun.process import threads

# A chunk ends after so many seconds, bytes or records. The runner decides that, and not the trainer
# from earlier chunks' times, since a shard may have only one chunk.
_CHUNK_LIMITS = SplitLimits(0.1, 1 << 20, 1024)
_FEWEST_RECORDS = 4  # A trainer waits for the first records of many shards, so chunks start small.
_END = object()


class ShardRequest(NamedTuple):
    """Asks for a shard's next chunk, after `offset` records that had this `checksum`.

    With no `offset`, it asks for the shard's spec alone.
    """

    shard: Any
    seed: int
    offset: int | None = None
    checksum: int = 0
    # Asks only to read up to `offset`, so that this runner is ready to take the shard over.
    only_seeks: bool = False
    # When this pass first asked for the shard. A tf.data shard refuses to go on in a file that has
    # changed since.
    began_at_ns: int = 0


class Skipped(NamedTuple):
    """Takes the place of a record that failed. If it `is_last`, it may have cut the shard short."""

    failure: Failure
    is_last: bool = False


class Chunk(NamedTuple):
    """Some records of a shard, each with the shard's checksum up to and with it.

    `spec` is the `element_spec` of a shard that is a tf.data.Dataset, and otherwise None.
    """

    spec: Any
    records: list[tuple[Any, int]]
    is_last: bool


@dataclasses.dataclass
class ShardTask(PythonTask):
    """Answers ShardRequests with the user's `read_shard`. Each shard may have `skips` failures."""

    read_shard: Callable[[Any], Any]
    examples: list[Any]  # A shard of each type, so that the user's classes travel too.
    skips: int

    # A function such as `random.random` that the user's code holds draws from a copy of the global
    # generator. That must stay so, because saved states have checksums of records that were made
    # that way.
    copies_global_generators = True

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self._generators = [*arrival.generators, entropy.SOURCE]
        self._readers: dict[int, _ShardReader] = {}
        entropy.install()

    def make(self, request: ShardRequest, chain: int, at: At) -> tuple[Chunk, int]:
        """Returns the requested chunk and its number of records. It opens the shard if need be."""
        if chain in self._readers and not self._readers[chain].can_reach(request.offset or 0):
            self.release(chain)
        reader = self._readers.pop(chain, None)
        draws = reader.draws if reader else randomness.SeededDraws(request.seed, self._generators)
        with draws.in_use():  # Shards take turns, and each must draw the same numbers every time.
            if reader is None:
                records = self._records_of(request)
                if request.offset is None:
                    return Chunk(records.spec, [], True), 0
                reader = _ShardReader(records, draws, self.skips)
                reader.open_at(request.offset, request.checksum, request.began_at_ns, at)
            # Another runner may have made some chunks since this one's last.
            reader.catch_up(request.offset or 0, request.checksum, at)
            chunk = Chunk(None, [], False) if request.only_seeks else reader.chunk(at)
        if chunk.is_last:
            reader.close()
        else:
            self._readers[chain] = reader
        return chunk, len(chunk.records)

    def failure_in(self, made: Chunk) -> Failure | None:
        return next((one.failure for one, _ in made.records if type(one) is Skipped), None)

    def release(self, chain: int) -> None:
        """Closes a chain's shard, if it is open here."""
        if reader := self._readers.pop(chain, None):
            reader.close()

    def close(self) -> None:
        for chain in list(self._readers):
            self.release(chain)
        # tf.data's iterators are dropped in threads. Without this wait, the runner could end before
        # the user's generators have been closed.
        for thread in threading.enumerate():
            if thread.name == threads.CLOSING:
                thread.join()

    def _records_of(self, request: ShardRequest) -> Any:
        """Calls read_shard, and wraps the result as `_PlainRecords` or as a tf.data source.

        If that call imports TensorFlow, it is made again, so that TensorFlow's draws are seeded
        too.
        """
        had_tensorflow = sys.modules.get("tensorflow")
        read_shard = functools.partial(self._call_read_shard, request)
        if not had_tensorflow:
            records = read_shard()
            if not sys.modules.get("tensorflow"):
                return _PlainRecords(records)
            randomness.seed_all(request.seed, self._generators)  # read_shard has imported it.
        from dsrun.frameworks.tensorflow import shard_runner

        records = shard_runner.build(read_shard, request.seed)
        is_dataset = isinstance(records, shard_runner.DatasetSource)
        return records if is_dataset else _PlainRecords(records)

    def _call_read_shard(self, request: ShardRequest) -> Any:
        """Calls the user's read_shard for the request's shard.

        Where records may be skipped, an error that it raises is returned as the failure of the
        shard's first record. That does not apply to a request for the spec alone.
        """
        try:
            return self.read_shard(request.shard)
        except Exception as error:
            if not self.skips or request.offset is None:
                raise
            return _failing(error)


class _PlainRecords:
    """The records of a shard that is any iterable. tf.data's are a `DatasetSource`."""

    spec = None
    add_to_checksum = staticmethod(checksums.add)

    def __init__(self, records: Any) -> None:
        is_iterable = isinstance(records, Iterable) or hasattr(records, "__getitem__")
        if not is_iterable or isinstance(records, (str, bytes)):
            raise PipelineError(
                "read_shard must yield the records, or return an iterable or a tf.data.Dataset of "
                f"them, not a {type(records).__name__}."
            )
        self._records = records

    def open(self, offset: int, checksum: int, began_at_ns: int, *, may_seek: bool) -> bool:
        """Starts reading, and returns False: an iterable can't seek to `offset`."""
        self.next = iter(self._records).__next__
        return False

    def for_sending(self, record: Any) -> tuple[Frozen, int]:
        """Returns a serialized copy of a record, and its size in bytes.

        A generator may change what it has yielded while it makes the next record.
        """
        frozen = Frozen(record, is_copied=True)
        return frozen, frozen.size_bytes

    def close(self) -> None:
        vars(self).clear()


class _ShardSource:
    """Gives a shard's records to a cursor, with a `Skipped` for each of up to `skips` that fail."""

    def __init__(self, records: Any, skips: int) -> None:
        self.records, self.skips = records, skips
        self.has_ended = False
        self.ahead: list[Any] = []  # The next record, if it has been fetched already.

    def read(self, offset: int, at: At) -> Any:
        at(offset)
        record = self.ahead.pop() if self.ahead else self._fetch(offset)
        # A generator ends at its first error. Looking at the next record shows whether this failure
        # was the shard's last item.
        if type(record) is Skipped:
            self.fetch_ahead(offset + 1)
            record = record._replace(is_last=self.ahead[0] is _END)
        self.has_ended = record is _END
        return record

    def add_to_checksum(self, checksum: int, item: Any) -> int:
        return checksum if type(item) is Skipped else self.records.add_to_checksum(checksum, item)

    def fetch_ahead(self, offset: int) -> None:
        self.ahead.append(self._fetch(offset))

    def _fetch(self, offset: int) -> Any:
        try:
            return self.records.next()
        except StopIteration:
            return _END
        except Exception as error:
            if not self.skips:
                raise
            self.skips -= 1
            return Skipped(failures.describe(error, offset))


class _ShardReader:
    """Cuts one open shard into chunks. `draws` are its own random numbers."""

    def __init__(self, records: Any, draws: randomness.SeededDraws, skips: int) -> None:
        self.draws, self._records = draws, records
        self._cursor = Cursor(_ShardSource(records, skips))
        self._error: Exception | None = None  # Of the record at the cursor.

    def open_at(self, offset: int, checksum: int, began_at_ns: int, at: At) -> None:
        """Opens the shard at `offset` if it can seek there, and otherwise at its start.

        Only a tf.data shard can seek. It does not if its records draw from Python's, NumPy's or
        torch's generators, since those reach their right state only by making all the earlier
        records. The first record after the seek shows whether it draws.
        """
        source = self._cursor.source
        # A skipped record counts towards the offset, and only making the records shows which fail.
        # So a shard that may skip records does not seek.
        if self._records.open(offset, checksum, began_at_ns, may_seek=not source.skips):
            at(offset)
            if self.draws.undo_any_by(lambda: source.fetch_ahead(offset)):
                # The record has drawn random numbers, so the shard is opened again at its start.
                source.ahead.clear()
                self._records.open(offset, checksum, began_at_ns, may_seek=False)
            else:
                self._cursor = Cursor(source, offset, checksum)

    def can_reach(self, offset: int) -> bool:
        """Whether it can get to `offset` without opening the shard again."""
        return offset == self._cursor.offset or (offset > self._cursor.offset and not self._error)

    def catch_up(self, offset: int, checksum: int, at: At) -> None:
        """Reads up to the trainer's place, and raises if it meets other records on the way."""
        # After an error, the checksum may include the record that failed to be sent.
        if not (self._error or self._cursor.catch_up(offset, checksum, at)):
            raise PipelineError(
                f"Its first {offset} records are not those of the earlier reading, so going on "
                "would lose some records and repeat others. Either its files have changed, or "
                "read_shard has no repeatable order: sort listings, and seed nothing from the time."
            )

    def chunk(self, at: At) -> Chunk:
        """The next records. An error is raised only once those before it have been returned."""
        cursor, spec = self._cursor, self._records.spec
        if self._error:
            at(cursor.offset)
            raise self._error
        most_s, most_bytes, most = _CHUNK_LIMITS
        # Chunks grow quickly from the smallest size: each may hold four times all before it.
        most = min(max(_FEWEST_RECORDS, 4 * cursor.offset), most)
        first, size_bytes, deadline = cursor.offset, 0, time.monotonic() + most_s
        records: list[tuple[Any, int]] = []
        while True:
            try:
                if (record := cursor.next(at)) is _END:
                    return Chunk(spec, records, True)
                if type(record) is not Skipped:
                    record, size = self._records.for_sending(record)
                    size_bytes += size
            except Exception as error:
                # The cursor goes back to the failing record. If no record came before that, the
                # call below raises the error at once.
                self._error, cursor.offset = error, first + len(records)
                return Chunk(spec, records, False) if records else self.chunk(at)
            records.append((record, cursor.checksum))
            if len(records) >= most or size_bytes >= most_bytes or time.monotonic() > deadline:
                return Chunk(spec, records, False)

    def close(self) -> None:
        # The error's traceback refers to the shard's iterator, and would keep it open.
        if self._error:
            traceback.clear_frames(self._error.__traceback__)
        self._records.close()


def _failing(error: Exception) -> Iterator[Any]:
    """An iterator that raises this error at its first step."""
    yield from ()
    raise error
