"""One pass over a rank's shards: a record from each of the open ones in turn."""

from __future__ import annotations

import collections
import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dsrun.client.loaders.shard_progress import Mark, ShardProgress
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.loaders.splits import Pin, Split
from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.shards.shard_task import Chunk, ShardRequest
from dsrun.net.payload import WHOLE

# Fixed, so that the order is the same on any number of workers. A rank can use no more than these.
OPEN_SHARDS = 16


class RecordStructure:
    """How a shard's elements are put together from their plain tensors."""

    def __init__(self, spec: Any) -> None:
        self.parts: list[tf.TensorSpec] = tf.nest.flatten(spec, expand_composites=True)
        self._spec = spec
        self._is_plain = all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec))

    def pack(self, parts: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(self._spec, parts, expand_composites=not self._is_plain)


@dataclasses.dataclass(eq=False)
class _Cursor:
    """At most two chunks of a shard: the one that is being consumed, and the next `split`."""

    pin: Pin
    split: Split | None = None
    structure: RecordStructure | None = None
    records: collections.deque[Any] = dataclasses.field(default_factory=collections.deque)


class Records:
    """`progress` changes only as records are taken. `request` names a shard in this epoch."""

    def __init__(
        self,
        stream: SplitStream,
        progress: ShardProgress,
        queue: list[Mark],
        request: Callable[[int], ShardRequest],
        spec: Any,
    ) -> None:
        self._spec = spec
        self._stream, self._progress, self._queue, self._request = stream, progress, queue, request
        self._cursors: dict[Mark, _Cursor] = {}
        self._has_ended = False
        self.close = weakref.finalize(self, _cancel, self._cursors)
        joining = queue[progress.begun :][: max(0, OPEN_SHARDS - len(progress.open))]
        progress.open.extend(joining)
        progress.begun += len(joining)
        self._asked = progress.begun
        for mark in progress.open:
            self._open(mark)

    def poll(self, timeout_s: float) -> tuple[RecordStructure, list[Any]] | None:
        """The next record's structure and values, or None if it is not there yet."""
        turns = self._progress.open
        while turns:
            mark = turns[0]
            cursor = self._cursors[mark]
            if cursor.structure and cursor.records:
                with self._progress.lock:
                    values, mark.checksum = cursor.records.popleft()
                    mark.offset += 1
                    turns.rotate(-1)
                self._stream.meter.elements += 1
                return cursor.structure, values
            if cursor.split is None:
                self._replace_first()
            elif self._stream.wait(cursor.split, timeout_s):
                self._refill(mark, cursor, cursor.split)
            else:
                return None
        if not self._has_ended:
            self._has_ended, progress = True, self._progress
            with progress.lock:
                progress.epoch, progress.begun, progress.dealt = progress.epoch + 1, 0, None
        raise StopIteration

    def _open(self, mark: Mark) -> None:
        self._cursors[mark] = cursor = _Cursor(self._stream.pin())
        self._ask(cursor, mark)

    def _ask(self, cursor: _Cursor, at: Mark) -> None:
        request = self._request(at.shard)._replace(offset=at.offset, checksum=at.checksum)
        cursor.split = self._stream.ask(request, functools.partial(name, request.shard), cursor.pin)

    def _refill(self, mark: Mark, cursor: _Cursor, split: Split) -> None:
        if self._spec is not None and cursor.structure is None and not split.error:
            _check_spec(split.name(WHOLE), split.value.spec, self._spec)
        chunk: Chunk = split.take()
        cursor.structure, cursor.split = cursor.structure or RecordStructure(chunk.spec), None
        cursor.records.extend(chunk.records)
        if not chunk.is_last:
            checksum = chunk.records[-1][1] if chunk.records else mark.checksum
            self._ask(cursor, Mark(mark.shard, mark.offset + len(chunk.records), checksum))
            return
        cursor.pin.is_released = True
        if self._asked < len(self._queue):  # Its successor is opened while it is being consumed.
            self._asked += 1
            self._open(self._queue[self._asked - 1])

    def _replace_first(self) -> None:
        progress = self._progress
        with progress.lock:
            del self._cursors[progress.open.popleft()]
            if progress.begun < len(self._queue):
                progress.open.appendleft(self._queue[progress.begun])
                progress.begun += 1


def name(shard: Any, position: int) -> str:
    shown = repr(shard)[:300]
    return f"Shard {shown}" if position == WHOLE else f"Record {position} of shard {shown}"


def _check_spec(shard: str, spec: Any, first: Any) -> None:
    try:
        tf.nest.assert_same_structure(first, spec, check_types=False)
        pairs = zip(tf.nest.flatten(spec), tf.nest.flatten(first))
        fits = all(own.is_subtype_of(other) for own, other in pairs)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise PipelineError(
            f"{shard} has elements of {spec}, and the first shard of {first}. A tf.data.Dataset "
            "has one element_spec, so make read_shard give all shards the same."
        )


def _cancel(cursors: dict[Mark, _Cursor]) -> None:
    for cursor in list(cursors.values()):
        cursor.pin.is_released = True
        if cursor.split:
            cursor.split.cancel()
