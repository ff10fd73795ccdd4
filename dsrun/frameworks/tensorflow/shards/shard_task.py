"""What from_shards runs on the workers: the next records of a shard, from any offset."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dsrun import randomness
from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.shards import repeatable

_CHUNK_BYTES = 1 << 20
_CHUNK_S = 0.1
_AUTOTUNE_BYTES = 64 << 20
# A trainer waits for the first records of many shards, so those come in small chunks.
_FEWEST_RECORDS, _MOST_RECORDS = 4, 1024


class ShardRequest(NamedTuple):
    """`checksum` is that of the `offset` records before. No `offset` asks for the spec alone."""

    shard: Any
    seed: int
    offset: int | None = None
    checksum: int = 0


class Chunk(NamedTuple):
    """Each record is its tensors as NumPy values, and the shard's checksum up to and with it."""

    spec: Any
    records: list[tuple[list[Any], int]]
    is_last: bool


@dataclasses.dataclass
class ShardTask:
    """read_shard, and the shards that are open in this runner, by their pins."""

    read_shard: Callable[[Any], tf.data.Dataset]
    examples: list[Any]  # A shard of each type, so that the user's classes travel too.

    def start(self, generators: Sequence[Any]) -> None:
        self._generators = generators
        self._builder = repeatable.RepeatableBuilder()
        self._readings: dict[int, _OpenShard] = {}

    def make(self, request: ShardRequest, pin: int, at: Callable[[int], None]) -> tuple[Chunk, int]:
        if pin in self._readings and self._readings[pin].offset != request.offset:
            self.release(pin)  # Another runner has made the splits in between.
        reading = self._readings.pop(pin, None)
        draws = reading.draws if reading else randomness.SeededDraws(request.seed, self._generators)
        with draws.in_use():  # Shards take turns, and each must draw the same numbers every time.
            if reading is None:
                dataset = self._dataset(request)
                if request.offset is None:
                    return Chunk(dataset.element_spec, [], True), 0
                reading = _OpenShard(dataset, draws)
                reading.skip(request.offset, request.checksum, at)
            chunk = reading.chunk(at)
        if chunk.is_last:
            reading.close()
        else:
            self._readings[pin] = reading
        return chunk, len(chunk.records)

    def release(self, pin: int) -> None:
        if reading := self._readings.pop(pin, None):
            reading.close()

    def _dataset(self, request: ShardRequest) -> tf.data.Dataset:
        dataset = self._builder.build(lambda: self.read_shard(request.shard), request.seed)
        if not isinstance(dataset, tf.data.Dataset):
            raise PipelineError(
                f"read_shard must return a tf.data.Dataset, not a {type(dataset).__name__}."
            )
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise PipelineError(
                "read_shard returns an endless dataset, so the epoch would never end. Leave out "
                "repeat(), or apply it to as_dataset()."
            )
        if any(isinstance(s, tf.data.DatasetSpec) for s in tf.nest.flatten(dataset.element_spec)):
            raise PipelineError(
                "The records are datasets, as window() makes them, and those can't cross a "
                "network. Turn them into tensors first: flat_map(lambda w: w.batch(size))."
            )
        return dataset


class _OpenShard:
    """A shard's iterator, with its offset and the checksum of its records so far."""

    def __init__(self, dataset: tf.data.Dataset, draws: randomness.SeededDraws) -> None:
        self.draws = draws
        self._dataset = dataset  # Its Python callbacks live as long as it does.
        self._add = repeatable.checksum_for(dataset)
        self._iterator = iter(dataset.with_options(_frugal()))
        self.offset = self._checksum = 0
        self._error: Exception | None = None

    def skip(self, offset: int, checksum: int, at: Callable[[int], None]) -> None:
        while self.offset < offset and self._next(at) is not None:
            pass
        if (self.offset, self._checksum) != (offset, checksum):
            raise PipelineError(
                f"Its first {offset} records are not those of the earlier reading, so going on "
                "would lose some records and repeat others. Either its files have changed, or "
                "read_shard has no repeatable order: sort listings, and seed any random generator "
                "that it creates."
            )

    def chunk(self, at: Callable[[int], None]) -> Chunk:
        if self._error:
            at(self.offset)
            raise self._error
        spec, deadline = self._dataset.element_spec, time.monotonic() + _CHUNK_S
        most = min(max(_FEWEST_RECORDS, 4 * self.offset), _MOST_RECORDS)
        records: list[tuple[list[Any], int]] = []
        size_bytes = 0
        while True:
            try:
                record = self._next(at)
            except Exception as error:  # The trainer first gets the records before it.
                self._error = error
                return Chunk(spec, records, False)
            if record is None:
                return Chunk(spec, records, True)
            records.append((record, self._checksum))
            size_bytes += sum(map(_size_bytes, record))
            if len(records) >= most or size_bytes >= _CHUNK_BYTES or time.monotonic() > deadline:
                return Chunk(spec, records, False)

    def close(self) -> None:
        """In another thread: on a busy host, dropping a tuned iterator can take up to a minute."""
        threading.Thread(target=self._drop, name="dsrun-close", daemon=True).start()

    def _drop(self) -> None:
        self._error = None  # Its traceback holds the iterator too.
        del self._iterator

    def _next(self, at: Callable[[int], None]) -> list[Any] | None:
        at(self.offset)
        try:
            element = next(self._iterator)
        except StopIteration:
            return None
        parts = tf.nest.flatten(element, expand_composites=True)
        record = [part.numpy() for part in parts if part is not None]
        self.offset, self._checksum = self.offset + 1, self._add(self._checksum, record)
        return record


def _frugal() -> tf.data.Options:
    """Many shards are open at once, and each would read ahead as if it had the host to itself."""
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.autotune.ram_budget = _AUTOTUNE_BYTES
    return options


def _size_bytes(value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    return sum(map(len, value.flat)) if value.dtype == object else value.nbytes
