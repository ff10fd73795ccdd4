"""A shard that is a tf.data.Dataset, as a runner reads it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.runner import stamps
from dsrun.frameworks.tensorflow.shards import repeatable
from dsrun.process import threads

_AUTOTUNE_BYTES = 64 << 20

_builder = functools.cache(repeatable.RepeatableBuilder)


def build(make: Callable[[], Any], seed: int) -> Any:
    """What `make` returns, with a DatasetSource in place of a dataset."""
    made = _builder().build(make, seed)
    return DatasetSource(made) if isinstance(made, tf.data.Dataset) else made


class DatasetSource:
    """Each record is its tensors as NumPy values."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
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
        self.spec = dataset.element_spec
        self._dataset = dataset  # Its Python callbacks live as long as it does.

    def open(self, offset: int, checksum: int, began_at_ns: int, *, may_seek: bool) -> bool:
        """Whether it starts at `offset`, whose records before have the `checksum`, or else at 0."""
        reading = repeatable.Reading(self._dataset)
        if offset and (changed := reading.file_changed_since(began_at_ns)):
            raise stamps.error_about(changed)
        self.add_to_checksum = reading.checksum_like(checksum if offset else None)
        rest = reading.after(offset, checksum) if offset and may_seek else None
        self._iterator = iter((self._dataset if rest is None else rest).with_options(_frugal()))
        return rest is not None

    def next(self) -> list[Any]:
        parts = tf.nest.flatten(next(self._iterator), expand_composites=True)
        return [part.numpy() for part in parts if part is not None]

    def for_sending(self, record: list[Any]) -> tuple[list[Any], int]:
        return record, sum(map(_size_bytes, record))

    def close(self) -> None:
        """In another thread: on a busy host, dropping a tuned iterator can take up to a minute."""
        threading.Thread(target=vars(self).clear, name=threads.CLOSING, daemon=True).start()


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
