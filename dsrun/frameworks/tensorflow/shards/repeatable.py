"""Makes a shard's records come in the same order each time, and notices where they still don't."""

from __future__ import annotations

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import eager
from dsrun.frameworks.tensorflow.graph.nodes import Node, emit, parse, walk
from dsrun.frameworks.tensorflow.plan import paths
from dsrun.frameworks.tensorflow.plan.functions import Functions
from dsrun.frameworks.tensorflow.plan.operations import Kind, is_dataset, kind_of
from dsrun.frameworks.tensorflow.private import let_autograph_read_sent_lambdas, serialized_graph
from dsrun.frameworks.tensorflow.runner import stamps
from dsrun.frameworks.tensorflow.shards import seeking
from dsrun.randomness import derive

_CYCLE_LENGTH = 4
_SAMPLED_VALUES = 1024
_OF_SOURCES = 1 << 32
# Where each element goes does not depend on its value.
_BLIND = (Kind.MAP, Kind.BATCH, Kind.POSITIONAL, Kind.SHUFFLE, Kind.REPEAT, Kind.ZIP, Kind.HINT,
          Kind.CONCATENATE)  # fmt: skip

Checksum = Callable[[int, Sequence[Any]], int]


class RepeatableBuilder:
    """Changes TensorFlow for the whole process, which runs nothing but one loader."""

    def __init__(self) -> None:
        self._seeds: Iterator[int] = itertools.count()
        let_autograph_read_sent_lambdas()
        # This overrides deterministic=False, and runs functions with state one element at a time.
        tf.config.experimental.enable_op_determinism()
        tf.data.Dataset.interleave = _with_fixed_cycle(tf.data.Dataset.interleave)
        tf.data.Dataset.shuffle = self._respecting_seeds(tf.data.Dataset.shuffle)

    def build(self, make: Callable[[], Any], seed: int) -> Any:
        """Whatever has no seed of its own in the dataset gets one from `seed`."""
        self._seeds = (derive(seed, number) >> 32 for number in itertools.count())
        tf.random.set_seed(next(self._seeds))
        return make()

    def _respecting_seeds(self, shuffle: Callable[..., Any]) -> Callable[..., Any]:
        """TensorFlow mixes in the global seed, which would move a seeded split each epoch."""

        @functools.wraps(shuffle)
        def wrapper(
            dataset: Any, buffer_size: Any, seed: Any = None, *more: Any, **named: Any
        ) -> Any:
            if seed is None:
                return shuffle(dataset, buffer_size, seed, *more, **named)
            tf.random.set_seed(None)
            try:
                return shuffle(dataset, buffer_size, seed, *more, **named)
            finally:
                tf.random.set_seed(next(self._seeds))

        return wrapper


def _with_fixed_cycle(interleave: Callable[..., Any]) -> Callable[..., Any]:
    """By default the order depends on the host's number of cores."""

    @functools.wraps(interleave)
    def wrapper(
        dataset: Any, map_func: Any, cycle_length: Any = None, *more: Any, **named: Any
    ) -> Any:
        if cycle_length is None or (isinstance(cycle_length, int) and cycle_length < 0):
            cycle_length = _CYCLE_LENGTH
        return interleave(dataset, map_func, cycle_length, *more, **named)

    return wrapper


class Reading:
    """How a second reading of a shard gets to its place, and is compared with the first.

    Where the sources alone decide the order, their checksum stands in for that of the records. Then
    no record has to be made again, nor would it have to come out the same.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._spec = dataset.element_spec
        self._of_arguments: int | None = None
        self._of_sources: int | None = None
        self._files: list[bytes] = []
        try:
            root, self._library = parse(serialized_graph(dataset))
        except (tf.errors.OpError, StopIteration):  # It can't be written as a graph.
            return
        self._root, functions, arguments = root, Functions(self._library), 0
        for node in walk(*(node for node in walk(root) if kind_of(node.op) is Kind.SOURCE)):
            if node.op == "Const":
                value = node.attrs["value"].SerializeToString(deterministic=True)
                arguments = zlib.crc32(value, arguments)
        if _only_values_vary(root, functions):
            self._of_arguments = arguments
        self._files = paths.read_by(root, functions)
        if seeking.after(root, functions, 0):
            files = map(stamps.of_file, self._files)
            self._of_sources = _OF_SOURCES | stamps.of_values([arguments, *files])

    def file_changed_since(self, time_ns: int) -> bytes | None:
        return next((path for path in self._files if stamps.changed_at_ns(path) > time_ns), None)

    def checksum_like(self, earlier: int | None) -> Checksum:
        """Adds a record to a running sum. Release 1 saved only sums without _OF_SOURCES."""
        fixed = self._of_arguments
        if self._of_sources and (earlier is None or earlier >= _OF_SOURCES):
            fixed = self._of_sources
        return _of_values if fixed is None else lambda total, record: fixed

    def after(self, offset: int, checksum: int) -> tf.data.Dataset | None:
        """The records from `offset` on, if those before need not be made."""
        if checksum != self._of_sources:
            return None
        rest = seeking.after(self._root, Functions(self._library), offset)
        assert rest
        graph = emit(rest, self._library).SerializeToString()
        return tf.data.experimental.from_variant(eager.build(graph), self._spec)


def _only_values_vary(root: Node, functions: Functions) -> bool:
    """Whether a map draws numbers or calls Python, and no order depends on such a function."""
    varying: set[Node] = set()
    for node in walk(root):
        calls = is_dataset(node) and functions.unrepeatable_op(node)
        if calls or varying.intersection(node.inputs):
            if is_dataset(node) and kind_of(node.op) not in _BLIND:
                return False
            varying.add(node)
    return bool(varying)


def _of_values(total: int, record: Sequence[Any]) -> int:
    for value in record:
        if isinstance(value, bytes):
            total = zlib.crc32(value, total)
        elif value.dtype == object:
            total = zlib.crc32(b"".join(value.flat), total)
        else:
            flat = np.ravel(value)
            total = zlib.crc32(flat[:: flat.size // _SAMPLED_VALUES | 1].tobytes(), total)
    return total
