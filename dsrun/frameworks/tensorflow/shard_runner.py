"""Reads a shard of from_shards that is a tf.data.Dataset.

A *shard* is one part of the user's data, such as a file, for which the user's `read_shard` builds a
dataset. Its elements are called *records*. This code runs in a *runner*, a process on a CPU host,
and the trainer's side is trainer.shard_dataset.

After a fault or a resume, a shard is read a second time, and has to go on at the trainer's place.
So this module makes the records come in the same order each time, and keeps a checksum that shows
where they still don't. Where possible it starts at the wanted record without running the maps for
those before it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph import eager, labels, stages
from dsrun.frameworks.tensorflow.graph.nodes import Node, const, emit, make, parse, replace_in, walk
from dsrun.frameworks.tensorflow.graph.transfer import check_no_datasets
from dsrun.frameworks.tensorflow.plan.common import determinism, paths, stateless_random
from dsrun.frameworks.tensorflow.plan.common.operations import Functions, Kind, is_dataset, kind_of
from dsrun.frameworks.tensorflow.plan.common.positions import Aligner, is_one_to_one
from dsrun.frameworks.tensorflow.private import let_autograph_read_sent_lambdas, serialized_graph
from dsrun.frameworks.tensorflow.runner.common import checksums
from dsrun.process import threads
from dsrun.randomness import derive

# The memory that TensorFlow's autotuning may use for one shard's buffers.
_AUTOTUNE_BYTES = 64 << 20

_CYCLE_LENGTH = 4  # Of an interleave whose cycle_length the user has left to TensorFlow.
_SAMPLED_VALUES = 1024  # About so many values of a large array go into a checksum.
_OF_SOURCES = 1 << 32  # Marks a checksum as that of a shard's sources, and not of its records.
# The operations that place each element without regard to its value.
_IGNORE_VALUES = (Kind.MAP, Kind.BATCH, Kind.POSITIONAL, Kind.SHUFFLE, Kind.REPEAT, Kind.ZIP,
                  Kind.HINT, Kind.CONCATENATE)  # fmt: skip

Checksum = Callable[[int, Sequence[Any]], int]

# The argument that tells a rewritten map function the number of its call.
_POSITION = "dsrun_position"
# Each random operation, and the stateless one (its *twin*) that can give the same numbers. The
# random one moves the counter of its Philox generator on by _COUNTS_PER_VALUE for each value that
# it draws. So the counter of any call can be computed, and given to the twin.
_TWINS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_COUNTS_PER_VALUE = 256


def build(make: Callable[[], Any], seed: int) -> Any:
    """Call `make` with repeatable seeds, and wrap a dataset that it returns in a DatasetSource."""
    made = _builder().build(make, seed)
    return DatasetSource(made) if isinstance(made, tf.data.Dataset) else made


class DatasetSource:
    """Reads the records of a shard's dataset. A record is the NumPy values of its tensors."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise PipelineError(
                "read_shard returns an endless dataset, so the epoch would never end. Leave out "
                "repeat(), or apply it to as_dataset()."
            )
        check_no_datasets(dataset.element_spec, "The records")
        self.spec = dataset.element_spec
        self._dataset = dataset  # Its Python callbacks live as long as it does.

    def open(self, offset: int, checksum: int, began_at_ns: int, *, may_seek: bool) -> bool:
        """Begin reading, and return whether that is at record `offset` and not at record 0.

        `checksum` is that of the records before `offset`, whose reading began at `began_at_ns`.
        This raises if one of the shard's files has changed since then. Without `may_seek`, reading
        always begins at record 0. It also sets `add_to_checksum`, which the caller applies to each
        record.
        """
        reading = ShardReading(self._dataset)
        if offset and (changed := reading.file_changed_since(began_at_ns)):
            raise checksums.error_about(changed)
        self.add_to_checksum = reading.checksum_like(checksum if offset else None)
        rest = reading.after(offset, checksum) if offset and may_seek else None
        self._iterator = iter(
            (self._dataset if rest is None else rest).with_options(_frugal_options())
        )
        return rest is not None

    def next(self) -> list[Any]:
        parts = tf.nest.flatten(next(self._iterator), expand_composites=True)
        return [part.numpy() for part in parts if part is not None]

    def for_sending(self, record: list[Any]) -> tuple[list[Any], int]:
        """The record as it travels, and its size in bytes."""
        return record, sum(map(_size_bytes, record))

    def close(self) -> None:
        """Drop the iterator in another thread, since on a busy host that can take a minute."""
        threading.Thread(target=vars(self).clear, name=threads.CLOSING, daemon=True).start()


def _frugal_options() -> tf.data.Options:
    """Options that keep a shard from reading far ahead.

    Many shards are open at once, and each would read ahead as if it had the host to itself.
    """
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.autotune.ram_budget = _AUTOTUNE_BYTES
    return options


def _size_bytes(value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    return sum(map(len, value.flat)) if value.dtype == object else value.nbytes


class RepeatableBuilder:
    """Builds datasets so that the same seed gives the same records in the same order.

    It patches TensorFlow for the whole process. That is safe, since a runner serves only one
    loader.
    """

    def __init__(self) -> None:
        self._seeds: Iterator[int] = itertools.count()
        let_autograph_read_sent_lambdas()
        # This overrides deterministic=False, and runs functions with state one element at a time.
        tf.config.experimental.enable_op_determinism()
        tf.data.Dataset.interleave = _with_fixed_cycle(tf.data.Dataset.interleave)
        tf.data.Dataset.shuffle = self._respecting_seeds(tf.data.Dataset.shuffle)

    def build(self, make: Callable[[], Any], seed: int) -> Any:
        """Call `make`. Whatever has no seed of its own in its dataset gets one from `seed`."""
        self._seeds = (derive(seed, number) >> 32 for number in itertools.count())
        tf.random.set_seed(next(self._seeds))
        return make()

    def _respecting_seeds(self, shuffle: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap Dataset.shuffle, so that the order of a shuffle with a seed depends on that alone.

        TensorFlow mixes in the global seed, which `build` sets differently in each epoch. Then
        `shuffle(n, seed=1).take(k)` would pick other records each time. So the global seed is unset
        while such a shuffle is made.
        """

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


_builder = functools.cache(RepeatableBuilder)


def _with_fixed_cycle(interleave: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap Dataset.interleave, whose default order would depend on the host's number of cores."""

    @functools.wraps(interleave)
    def wrapper(
        dataset: Any, map_func: Any, cycle_length: Any = None, *more: Any, **named: Any
    ) -> Any:
        if cycle_length is None or (isinstance(cycle_length, int) and cycle_length < 0):
            cycle_length = _CYCLE_LENGTH
        return interleave(dataset, map_func, cycle_length, *more, **named)

    return wrapper


class ShardReading:
    """Tells how a second reading of a shard gets to its place, and is compared with the first.

    The two are compared by one of three kinds of checksum, the first that applies:

    - Where the dataset can start at any record (see `start_after`), the checksum is that of its
      sources: their constant arguments, and the files. No record then has to be made again.
    - Where maps draw random numbers or call Python, but the order does not depend on their results,
      it is that of the sources' arguments. The records need not come out the same.
    - Otherwise it is that of the records themselves.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._spec = dataset.element_spec
        self._arguments_checksum: int | None = None
        self._sources_checksum: int | None = None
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
            self._arguments_checksum = arguments
        self._files = paths.read_by(root, functions)
        # Whether a dataset can be rewritten does not depend on the offset, so 0 will do as a test.
        if start_after(root, functions, 0):
            files = map(checksums.of_file, self._files)
            self._sources_checksum = _OF_SOURCES | checksums.of_values([arguments, *files])

    def file_changed_since(self, time_ns: int) -> bytes | None:
        """One of the shard's files that has been changed after this time, if there is any."""
        return next((path for path in self._files if checksums.changed_at_ns(path) > time_ns), None)

    def checksum_like(self, earlier: int | None) -> Checksum:
        """The function that adds a record to a running checksum of the same kind as `earlier`.

        `earlier` is None for a first reading. A state that dsrun's release 1 has saved never has a
        checksum of the sources, and so is compared in one of the other two ways. Only the checksum
        of the records changes from record to record.
        """
        fixed = self._arguments_checksum
        if self._sources_checksum and (earlier is None or earlier >= _OF_SOURCES):
            fixed = self._sources_checksum
        return _checksum_of_record if fixed is None else lambda total, record: fixed

    def after(self, offset: int, checksum: int) -> tf.data.Dataset | None:
        """The dataset from record `offset` on, or None if the records before it must be made again.

        They need not be if `checksum`, from the first reading, is that of the present sources.
        """
        if checksum != self._sources_checksum:
            return None
        rest = start_after(self._root, Functions(self._library), offset)
        assert rest
        graph = emit(rest, self._library).SerializeToString()
        return tf.data.experimental.from_variant(eager.build(graph), self._spec)


def _only_values_vary(root: Node, functions: Functions) -> bool:
    """Whether a second reading may give other values, but has the same records in the same order.

    That holds for `map(augment).batch(8)`, where `augment` draws random numbers or calls Python. It
    does not hold for `map(augment).filter(f)`, since those values decide which records are left.
    """
    varying: set[Node] = set()
    for node in walk(root):
        calls = is_dataset(node) and functions.unrepeatable_op(node)
        if calls or varying.intersection(node.inputs):
            if is_dataset(node) and kind_of(node.op) not in _IGNORE_VALUES:
                return False
            varying.add(node)
    return bool(varying)


def _checksum_of_record(total: int, record: Sequence[Any]) -> int:
    """Add a record to a running checksum. Of a large array only a sample counts."""
    for value in record:
        if isinstance(value, bytes):
            total = zlib.crc32(value, total)
        elif value.dtype == object:
            total = zlib.crc32(b"".join(value.flat), total)
        else:
            flat = np.ravel(value)
            # The `| 1` makes the stride odd, and so never zero.
            total = zlib.crc32(flat[:: flat.size // _SAMPLED_VALUES | 1].tobytes(), total)
    return total


def start_after(root: Node, functions: Functions, offset: int) -> Node | None:
    """Rewrite a dataset to start at record `offset`, without running maps on those before.

    For example, `TFRecordDataset(f).map(parse)` becomes
    `TFRecordDataset(f).skip(offset).map(parse)`. Returns None where the records would then be other
    ones, or have other random values.
    """
    # The final maps are taken off first. Only those may draw random numbers.
    last = []
    while kind_of(root.op) is Kind.HINT or (kind_of(root.op) is Kind.MAP and is_one_to_one(root)):
        last.append(root)
        root = root.inputs[0]
    # This splits the rest into maps that can follow the skip, and the *head* that must precede it.
    aligned = Aligner(optimize=False).align(root, lossy=False)
    head = list(filter(is_dataset, walk(aligned.head)))
    if any(kind_of(node.op) is Kind.UNKNOWN or functions.unrepeatable_op(node) for node in head):
        return None
    if any(determinism.has_random_op(functions.ops(node)) for node in walk(root)):
        return None
    rest: Node | None = aligned.applied_to(stages.skipping(aligned.head, const(offset)))
    for step in reversed(last):
        if rest and determinism.has_random_op(functions.ops(step)):
            rest = _map_resumed_at(offset, step, rest, functions)
        elif rest:
            rest = step.on(rest)
    return rest


def _map_resumed_at(offset: int, step: Node, source: Node, functions: Functions) -> Node | None:
    """The map `step` over `source`, with the random numbers that it draws after `offset` calls.

    Returns None if one of its random operations has no twin, or no constant shape.
    """
    original, captured = functions.named(step.attrs["f"].func.name), step.attrs["Targuments"]
    function, _ = labels.given(original, len(captured.list.type), "sought", {_POSITION: tf.int64})
    constants = {node.name: node for node in function.node_def if node.op == "Const"}
    for node in list(function.node_def):
        if determinism.has_random_op([node.op, *functions.ops(node)]):
            shape = constants.get(node.input[0].partition(":")[0]) if node.op in _TWINS else None
            if shape is None:
                return None
            size = math.prod(tf.make_ndarray(shape.attr["value"].tensor).tolist())
            twin = functools.partial(_stateless_twin, stateless_random.as_node(node), size)
            node.input.insert(0, _POSITION)
            replace_in(function, node, twin)
    numbered = stages.zipped(source, stages.counting(stages.ENDLESS, offset))
    changed, attrs = labels.with_own_attrs(step.on(numbered))
    attrs["f"].func.name = function.signature.name
    return dataclasses.replace(changed, defines=(*step.defines, function))


def _stateless_twin(random: Node, size: int, position: Node, shape: Node, *bounds: Node) -> Node:
    """A stateless operation that gives what `random` gives in call number `position`.

    Each call draws `size` values.

    The key of its Philox generator is the operation's first seed. The counter has the count of
    earlier draws in its low half, and the second seed in its high half. `bounds` are the limits
    that RandomUniformInt takes.
    """
    seed, seed2 = np.array([random.attrs[name].i for name in ("seed", "seed2")]).astype(np.uint64)
    low = stages.computed("Mul", position, size * _COUNTS_PER_VALUE)
    counter = make("Pack", low, const(int(seed2.astype(np.int64))), N=2, T=tf.int64)
    counter = make("Bitcast", counter, T=tf.int64, type=tf.uint64)
    types: dict[str, Any] = {"dtype": random.attrs["Tout" if bounds else "dtype"]}
    state = const([seed], tf.uint64), counter, const(stateless_random.PHILOX, tf.int32)
    return make(_TWINS[random.op], shape, *state, *bounds, Tshape=random.attrs["T"], **types)
