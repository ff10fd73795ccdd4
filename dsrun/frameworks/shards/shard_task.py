"""What from_shards runs on the workers: the next records of a shard, from any offset."""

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
from dsrun.errors import PipelineError
from dsrun.frameworks.python import checksums, entropy
from dsrun.frameworks.python.packing import PythonTask
from dsrun.net import failures
from dsrun.net.codec import Frozen
from dsrun.net.messages.data import Failure
from dsrun.net.payload import Arrival
from dsrun.process import threads

_CHUNK_BYTES = 1 << 20
_CHUNK_S = 0.1
# A trainer waits for the first records of many shards, so those come in small chunks.
_FEWEST_RECORDS, _MOST_RECORDS = 4, 1024
_END = object()


class ShardRequest(NamedTuple):
    """`checksum` is that of the `offset` records before. No `offset` asks for the spec alone."""

    shard: Any
    seed: int
    offset: int | None = None
    checksum: int = 0
    only_seeks: bool = False  # For a runner that is to take the shard over.
    began_at_ns: int = 0  # When this pass first asked for the shard.


class Skipped(NamedTuple):
    """In place of a record that failed. If it `is_last`, it may have cut the shard short."""

    failure: Failure
    is_last: bool = False


class Chunk(NamedTuple):
    """Each record comes with the shard's checksum up to and with it. Only tf.data has a `spec`."""

    spec: Any
    records: list[tuple[Any, int]]
    is_last: bool


@dataclasses.dataclass
class ShardTask(PythonTask):
    """read_shard, and the shards that are open in this runner, by their pins."""

    read_shard: Callable[[Any], Any]
    examples: list[Any]  # A shard of each type, so that the user's classes travel too.
    skips: int

    copies_global_generators = True  # Stored states have checksums of what such a copy drew.

    def start(self, arrival: Arrival) -> None:
        super().start(arrival)
        self._generators = [*arrival.generators, entropy.SOURCE]
        self._readings: dict[int, _OpenShard] = {}
        entropy.install()

    def make(self, request: ShardRequest, pin: int, at: Callable[[int], None]) -> tuple[Chunk, int]:
        if pin in self._readings and not self._readings[pin].can_reach(request.offset or 0):
            self.release(pin)
        reading = self._readings.pop(pin, None)
        draws = reading.draws if reading else randomness.SeededDraws(request.seed, self._generators)
        with draws.in_use():  # Shards take turns, and each must draw the same numbers every time.
            if reading is None:
                source = self._source(request)
                if request.offset is None:
                    return Chunk(source.spec, [], True), 0
                reading = _OpenShard(source, draws, self.skips)
                reading.open_at(request.offset, request.checksum, request.began_at_ns, at)
            # Another runner may have made the splits in between.
            reading.skip_to(request.offset or 0, request.checksum, at)
            chunk = Chunk(None, [], False) if request.only_seeks else reading.chunk(at)
        if chunk.is_last:
            reading.close()
        else:
            self._readings[pin] = reading
        return chunk, len(chunk.records)

    def failure_in(self, made: Chunk) -> Failure | None:
        return next((one.failure for one, _ in made.records if type(one) is Skipped), None)

    def release(self, pin: int) -> None:
        if reading := self._readings.pop(pin, None):
            reading.close()

    def close(self) -> None:
        for pin in list(self._readings):
            self.release(pin)
        for thread in threading.enumerate():  # Or the runner would end before its generators have.
            if thread.name == threads.CLOSING:
                thread.join()

    def _source(self, request: ShardRequest) -> Any:
        had_tensorflow = sys.modules.get("tensorflow")
        made = functools.partial(self._call, request)
        if not had_tensorflow:
            records = made()
            if not sys.modules.get("tensorflow"):
                return _PlainSource(records)
            randomness.seed_all(request.seed, self._generators)  # read_shard has imported it.
        from dsrun.frameworks.tensorflow import shard_runner

        records = shard_runner.build(made, request.seed)
        is_dataset = isinstance(records, shard_runner.DatasetSource)
        return records if is_dataset else _PlainSource(records)

    def _call(self, request: ShardRequest) -> Any:
        try:
            return self.read_shard(request.shard)
        except Exception as error:
            if not self.skips or request.offset is None:
                raise
            return _failing(error)


class _PlainSource:
    """A shard that is any iterable."""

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
        self.next = iter(self._records).__next__
        return False

    def for_sending(self, record: Any) -> tuple[Frozen, int]:
        """A generator may change what it has yielded while it makes the next record."""
        frozen = Frozen(record, is_copied=True)
        return frozen, frozen.size_bytes

    def close(self) -> None:
        vars(self).clear()


class _OpenShard:
    """A shard's records, with its offset and the checksum of those so far."""

    def __init__(self, source: Any, draws: randomness.SeededDraws, skips: int) -> None:
        self.draws, self._source, self._skips = draws, source, skips
        self.offset = self._checksum = 0
        self._ahead: list[Any] = []
        self._error: Exception | None = None

    def open_at(
        self, offset: int, checksum: int, began_at_ns: int, at: Callable[[int], None]
    ) -> None:
        # A record that fails takes a place among the others, so with skips all must be made.
        if self._source.open(offset, checksum, began_at_ns, may_seek=not self._skips):
            at(offset)
            if self.draws.undo_any_by(lambda: self._ahead.append(self._read(offset))):
                self._ahead.clear()  # Python's generators get to their place only by drawing.
                self._source.open(offset, checksum, began_at_ns, may_seek=False)
            else:
                self.offset, self._checksum = offset, checksum

    def can_reach(self, offset: int) -> bool:
        return offset == self.offset or (offset > self.offset and not self._error)

    def skip_to(self, offset: int, checksum: int, at: Callable[[int], None]) -> None:
        if self._error:  # Its checksum may have the record that failed to be sent.
            return
        while self.offset < offset and self._next(at) is not _END:
            pass
        if (self.offset, self._checksum) != (offset, checksum):
            raise PipelineError(
                f"Its first {offset} records are not those of the earlier reading, so going on "
                "would lose some records and repeat others. Either its files have changed, or "
                "read_shard has no repeatable order: sort listings, and seed nothing from the time."
            )

    def chunk(self, at: Callable[[int], None]) -> Chunk:
        if self._error:
            at(self.offset)
            raise self._error
        spec, deadline = self._source.spec, time.monotonic() + _CHUNK_S
        most = min(max(_FEWEST_RECORDS, 4 * self.offset), _MOST_RECORDS)
        records: list[tuple[Any, int]] = []
        first, size_bytes = self.offset, 0
        while True:
            try:
                if (record := self._next(at)) is _END:
                    return Chunk(spec, records, True)
                sent, size = (
                    (record, 0) if type(record) is Skipped else self._source.for_sending(record)
                )
            except Exception as error:  # The trainer first gets the records before it.
                self._error, self.offset = error, first + len(records)
                return Chunk(spec, records, False) if records else self.chunk(at)
            records.append((sent, self._checksum))
            size_bytes += size
            if len(records) >= most or size_bytes >= _CHUNK_BYTES or time.monotonic() > deadline:
                return Chunk(spec, records, False)

    def close(self) -> None:
        if self._error:  # Its traceback holds the iterator too.
            traceback.clear_frames(self._error.__traceback__)
        self._source.close()

    def _next(self, at: Callable[[int], None]) -> Any:
        at(self.offset)
        record = self._ahead.pop() if self._ahead else self._read(self.offset)
        if type(record) is Skipped:
            self._ahead.append(self._read(self.offset + 1))
            record = record._replace(is_last=self._ahead[0] is _END)
        elif record is not _END:
            self._checksum = self._source.add_to_checksum(self._checksum, record)
        self.offset += record is not _END
        return record

    def _read(self, position: int) -> Any:
        try:
            return self._source.next()
        except StopIteration:
            return _END
        except Exception as error:
            if not self._skips:
                raise
            self._skips -= 1
            return Skipped(failures.describe(error, position))


def _failing(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
