"""Random pipelines, as recipes that can be built again: once to run locally and once to send.

Every element is one int64 tensor. Zero is only ever padding, which all the steps keep as it is.
"""

import itertools
import os
import re
import types
from random import Random

import numpy as np
import tensorflow as tf
from hypothesis import strategies as st

Dataset = tf.data.Dataset
experimental = tf.data.experimental
AUTOTUNE = tf.data.AUTOTUNE
PRIME = 1_000_003
# So many are divided by file on three workers, even before a shuffle.
FILE_LENGTHS = [3, 0, 5, 1, 4, 2, 2, 6, 1, 3, 2, 1, 4, 2] + [0, 0, 1, 0, 0, 0] * 31
FOOTER_BYTES = 40 << 20  # So are two files of this size. It is a hole, which takes no time to read.


def write_files(folder):
    numbers = itertools.count(1)
    for index, length in enumerate(FILE_LENGTHS):
        records = [f"{next(numbers):03}" for _ in range(length)]
        (folder / f"{index:02}.txt").write_text("".join(f"{record}\n" for record in records))
        with tf.io.TFRecordWriter(str(folder / f"{index:02}.tfrecord")) as writer:
            for record in records:
                writer.write(record.encode())
        (folder / f"{index:02}.large").write_text("".join(records))
        os.truncate(folder / f"{index:02}.large", 3 * length + FOOTER_BYTES)
    (folder / "vocabulary").write_text("".join(f"{n}\n" for n in range(7, 0, -1)))
    Dataset.range(1, 18).save(str(folder / "saved"), shard_func=lambda x: x % 3)


def number(text):
    return tf.strings.to_number(text, tf.int64)


def rank_of(dataset):
    return dataset.element_spec.shape.rank


def digest(x):
    """A scalar that depends on the values and on their order."""
    if x.shape.rank == 0:
        return x
    flat = tf.reshape(x, [-1])
    return tf.reduce_sum(flat * tf.range(1, tf.size(flat, tf.int64) + 1)) % PRIME + 1


def scalars(dataset):
    return dataset.map(digest) if rank_of(dataset) else dataset


def pair(a, b):
    return (digest(a) * 1009 + digest(b)) % PRIME + 1


def costly(x):
    """One value for each value, by operations that the planner does not take for cheap."""
    return tf.where(x > 0, tf.bitwise.bitwise_xor(x, 5) + 1, x)


def failing(x):
    is_bad = digest(x) % 5 == 0
    return x + tf.gather(tf.zeros([1], tf.int64), tf.cast(is_bad, tf.int64))


def in_python(x, k):
    wrap = [tf.numpy_function, tf.py_function][k % 2]
    return tf.ensure_shape(wrap(lambda values: values * 3, [x], tf.int64), x.shape)


def generated(start, stop):
    spec = tf.TensorSpec([], tf.int64)
    return Dataset.from_generator(range, args=[start, stop], output_signature=spec)


def short(x):
    return Dataset.range(x + 1, x + 1 + x % 4)


def length(k):
    return [0, 1, 2, 5, 7, 12, 13, 16, 24, 31, 40][k % 11]


def size(k):
    return k % 5 + 1


class Builder:
    """`kept` names batches that ignore their drop_remainder. `redraws` allows reshuffling."""

    def __init__(self, folder, scratch, kept=(), redraws=True):
        self.folder, self._scratch, self._kept, self.redraws = folder, scratch, kept, redraws
        self._numbers = itertools.count()
        self.level, self.options = tf.Variable(np.int64(0)), types.SimpleNamespace(level=0)
        keys = tf.range(7, dtype=tf.int64)
        self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys), 0)

    def begin(self, epoch):
        """Changes the state that some steps read."""
        self.level.assign(epoch)
        self.options.level = epoch

    def build(self, recipe):
        (source, k), steps = recipe
        return self.apply(SOURCES[source](self, k), steps)

    def apply(self, dataset, steps):
        for name, k, *nested in steps:
            if rank_of(dataset) > 2:
                dataset = scalars(dataset)
            dataset = STEPS[name](self, dataset, k, *nested)
        return dataset

    def files(self, k, kind="txt"):
        count = [1, 2, 3, 6, 14, 14, len(FILE_LENGTHS)][k % 7]
        return [str(self.folder / f"{index:02}.{kind}") for index in range(count)]

    def new_path(self):
        return f"{self._scratch}/{next(self._numbers)}"

    def batching(self, k):
        name = f"batch{next(self._numbers)}"
        return {"name": name, "drop_remainder": k % 3 == 0 and name not in self._kept}

    def beside(self, dataset, recipe):
        """Two datasets of one rank."""
        other = self.build(recipe)
        if rank_of(dataset) == 1:
            loose = lambda x: tf.boolean_mask(x, x >= 0)  # noqa: E731
            return [dataset.map(loose), scalars(other).batch(2).map(loose)]
        return [scalars(dataset), scalars(other)]


def rows(k, least=0):
    return np.arange(1, max(least, length(k)) + 1)


SOURCES = {
    "range": lambda b, k: Dataset.range(1, length(k) + 1),
    "slices": lambda b, k: Dataset.from_tensor_slices(rows(k)),
    "columns": lambda b, k: Dataset.from_tensor_slices((rows(k), rows(k).astype(bytes))).map(
        lambda a, text: pair(a, number(text))
    ),
    "matrix": lambda b, k: Dataset.from_tensor_slices(rows(k)[:, None] * [1, 2]),
    "ragged": lambda b, k: Dataset.from_tensor_slices(tf.ragged.range(1, 2 + rows(k, 1) % 4)).map(
        tf.identity
    ),
    "sparse": lambda b, k: Dataset.from_tensor_slices(
        tf.sparse.from_dense(np.diag(rows(k, 1)))
    ).map(lambda row: row.values[0]),
    "generator": lambda b, k: generated(1, length(k) + 1),
    "tensor": lambda b, k: Dataset.from_tensors(np.int64(k + 1)),
    "list": lambda b, k: experimental.from_list(list(np.arange(1, size(k) + 1))),
    "counter": lambda b, k: Dataset.counter(1, size(k)).take(length(k)),
    "random": lambda b, k: (
        Dataset.random(k, rerandomize_each_iteration=b.redraws and k % 2 == 0)
        .take(length(k))
        .map(lambda x: x % PRIME + 1)
    ),
    "text": lambda b, k: tf.data.TextLineDataset(
        b.files(k), num_parallel_reads=[None, 2, AUTOTUNE][k % 3]
    ).map(number),
    "records": lambda b, k: tf.data.TFRecordDataset(
        b.files(k, "tfrecord"), num_parallel_reads=[None, 3][k % 2]
    ).map(number),
    "fixed": lambda b, k: tf.data.FixedLengthRecordDataset(b.files(k), 4).map(number),
    "large": lambda b, k: tf.data.FixedLengthRecordDataset(
        b.files(k, "large"), 3, footer_bytes=FOOTER_BYTES, num_parallel_reads=[None, 2][k % 2]
    ).map(number),
    "csv": lambda b, k: experimental.CsvDataset(b.files(k), [tf.int64]).map(lambda x: x),
    "list_files": lambda b, k: (
        Dataset.list_files(b.files(k), shuffle=b.redraws and k % 2 == 0, seed=k)
        .interleave(tf.data.TextLineDataset, **interleaving(k))
        .map(number)
    ),
    "load": lambda b, k: Dataset.load(str(b.folder / "saved"), tf.TensorSpec([], tf.int64)),
    "datasets": lambda b, k: Dataset.from_tensor_slices(
        [Dataset.range(1, length(k) + 1).shuffle(9, k, False), Dataset.range(50, 55).map(costly)]
    ).interleave(lambda dataset: dataset, **interleaving(k)),
}


def interleaving(k):
    return {
        "cycle_length": [None, 1, 2, 3][k % 4],
        "block_length": k % 7 % 2 + 1,
        "num_parallel_calls": [None, 1, AUTOTUNE][k % 3],
    }


def batch(b, dataset, k):
    if not dataset.element_spec.shape.is_fully_defined() or k % 7 == 0:
        return dataset.padded_batch(size(k), **b.batching(k))
    return dataset.batch(size(k), num_parallel_calls=[None, 2][k % 2], **b.batching(k))


def sequences(dataset):
    return scalars(dataset).map(lambda x: tf.fill([x % 5 + 1], x))


def grouped(b, dataset, k):
    options = b.batching(k)
    return scalars(dataset).group_by_window(
        lambda x: x % 2,
        lambda _, window: window.batch(size(k), options["drop_remainder"]),
        size(k) + k % 2,
        name=options["name"],
    )


def has_uneven_windows(recipe):
    """After a fault, the remainders of such windows are grouped again with other examples."""
    numbers = map(int, re.findall(r"'group_by_window', (\d+)", repr(recipe)))
    return any(k % 2 and size(k) > 1 for k in numbers)


def with_options(b, dataset, k):
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    options.experimental_optimization.filter_fusion = k % 2 == 0
    return dataset.with_options(options)


def inner(b, recipe):
    return lambda x: scalars(b.build(recipe)).take(4).map(lambda y: pair(x, y))


SUM = experimental.Reducer(lambda _: np.int64(0), lambda total, x: pair(total, x), lambda t: t)

# These give the same examples whatever the order of their input.
ORDER_FREE = {
    "map": lambda b, d, k: d.map(lambda x: x * 2),
    "costly": lambda b, d, k: d.map(costly, [None, 2, AUTOTUNE][k % 3]),
    "augment": lambda b, d, k: d.map(lambda x: x + tf.random.uniform([], 0, 1, tf.int64)),
    "python": lambda b, d, k: d.map(lambda x: in_python(x, k), [None, 2, AUTOTUNE][k % 3]),
    "generators": lambda b, d, k: scalars(d).flat_map(lambda x: generated(x, x + x % 3)),
    "lookup": lambda b, d, k: d.map(lambda x: x + b.table.lookup(x % 7)),
    "filter": lambda b, d, k: d.filter(lambda x: digest(x) % (size(k) + 1) != 1),
    "costly_filter": lambda b, d, k: d.filter(lambda x: costly(digest(x)) % 3 != k % 3),
    "flat_map": lambda b, d, k: scalars(d).flat_map(short),
    "interleave": lambda b, d, k: scalars(d).interleave(short, **interleaving(k)),
    "shuffle": lambda b, d, k: d.shuffle(length(k) + 1, k, b.redraws and k % 4 != 0),
    "repeat": lambda b, d, k: d.repeat([2, 2, 1, 3, 0, 2][k % 6]),
    "prefetch": lambda b, d, k: d.prefetch([1, AUTOTUNE][k % 2]),
    "cache": lambda b, d, k: d.cache(),
    "options": with_options,
    "digest": lambda b, d, k: d.map(digest),
    "unbatch": lambda b, d, k: d.unbatch().filter(has_values) if rank_of(d) else d,
}
ORDERED = {
    "take": lambda b, d, k: d.take(length(k)),
    "skip": lambda b, d, k: d.skip(size(k)),
    "shard": lambda b, d, k: d.shard(size(k), k % 7 % size(k)),
    "enumerate": lambda b, d, k: d.enumerate(k).map(pair),
    "cycle": lambda b, d, k: d.repeat().take(length(k)),
    "scan": lambda b, d, k: d.scan(np.int64(0), lambda total, x: (pair(total, x),) * 2),
    "take_while": lambda b, d, k: d.take_while(lambda x: digest(x) % 11 != k % 11),
    "unique": lambda b, d, k: scalars(d).map(lambda x: x % 9 + 1).unique(),
    "window": lambda b, d, k: (
        scalars(d).window(size(k), k % 3 + 1, k % 2 + 1).flat_map(lambda w: w.batch(size(k)))
    ),
    "reducer": lambda b, d, k: d.apply(experimental.group_by_reducer(lambda x: digest(x) % 3, SUM)),
    "window_sums": lambda b, d, k: scalars(d).group_by_window(
        lambda x: x % 2, lambda _, window: window.batch(9).map(digest), size(k)
    ),
    "assert_cardinality": lambda b, d, k: d.apply(
        experimental.assert_cardinality(d.cardinality())
        if tf.executing_eagerly() and d.cardinality() >= 0
        else lambda same: same
    ),
    "twice": lambda b, d, k: d.concatenate(d.skip(1)),
    "captured": lambda b, d, k: Dataset.range(1, length(k) % 16 + 1).flat_map(
        lambda x: d.take(3).map(lambda y: pair(x, y))
    ),
}
BATCHES = {
    "batch": batch,
    "padded_batch": lambda b, d, k: sequences(d).padded_batch(size(k), **b.batching(k)),
    "ragged_batch": lambda b, d, k: sequences(d).ragged_batch(size(k)).map(lambda x: x.to_tensor()),
    "sparse_batch": lambda b, d, k: sequences(d).sparse_batch(size(k), [5]).map(tf.sparse.to_dense),
    "buckets": lambda b, d, k: sequences(d).bucket_by_sequence_length(
        lambda x: tf.shape(x)[0], [3], [size(k), 2], **b.batching(k)
    ),
    "group_by_window": grouped,
    "rebatch": lambda b, d, k: scalars(d).batch(4).rebatch(size(k), **b.batching(k)),
}
TREES = {
    "zip": lambda b, d, k, other: Dataset.zip(d, b.build(other)).map(pair),
    "concatenate": lambda b, d, k, other: Dataset.concatenate(*b.beside(d, other)),
    "sample": lambda b, d, k, other: Dataset.sample_from_datasets(
        b.beside(d, other), [None, [0.3, 0.7]][k % 2], k, k % 3 == 0, b.redraws and k % 5 < 2
    ),
    "choose": lambda b, d, k, other: Dataset.choose_from_datasets(
        b.beside(d, other), Dataset.range(length(k) + 9).map(lambda i: i % 3 % 2), k % 2 == 0
    ),
}
NESTED = {
    "nested_flat_map": lambda b, d, k, other: d.take(15).flat_map(inner(b, other)),
    "nested_interleave": lambda b, d, k, other: d.take(15).interleave(
        inner(b, other), **interleaving(k)
    ),
}


def ignoring_errors(b, dataset, k, steps):
    # A count that the errors make wrong raises at every call, and the local pipeline never ends.
    steps = [step for step in steps if step[0] != "assert_cardinality"]
    return b.apply(dataset.map(failing), steps).ignore_errors()


def raised_in_python(options):
    return lambda x: tf.numpy_function(lambda v: v + options.level * (v > 0), [x], tf.int64)


def counted():
    calls = [0]

    def count(value):
        calls[0] += 1
        return value + calls[0] * (value > 0)

    return lambda x: tf.numpy_function(count, [x], tf.int64)


def keeping_shapes(dataset, step):
    return dataset.map(lambda x: tf.ensure_shape(step(x), x.shape))


# These read state that changes from epoch to epoch, and the last has its own.
STATEFUL = {
    "variable": lambda b, d, k: d.map(lambda x: x + b.level * tf.sign(x)),
    "curriculum": lambda b, d, k: d.filter(lambda x: digest(x) % 4 <= b.level),
    "attribute": lambda b, d, k: keeping_shapes(d, raised_in_python(b.options)),
    "calls": lambda b, d, k: keeping_shapes(d, counted()),
}
OUTER = {"ignore_errors": ignoring_errors}
# The order is then no longer one that two local runs share.
UNSEEDED = {
    "unseeded": lambda b, d, k: d.shuffle(length(k) + 1, reshuffle_each_iteration=k % 2 == 0),
    "racing": lambda b, d, k: d.map(costly, 2, deterministic=False),
}
LAST = {
    "file_cache": lambda b, d, k: d.cache(b.new_path()),
    "snapshot": lambda b, d, k: d.snapshot(b.new_path()),
}
STEPS = {**ORDER_FREE, **ORDERED, **BATCHES, **TREES, **NESTED, **OUTER, **UNSEEDED, **LAST}
STEPS |= STATEFUL


def has_values(x):
    return tf.reduce_any(x > 0)


_COMMON = ["costly", "shuffle", "batch", "repeat", "take", "filter", "unbatch", "cache"]
_AFTER_A_CACHE = ["shuffle", "shuffle", "batch", "repeat", "costly", "filter", "unbatch"]
_PLAIN = [*_COMMON, *_COMMON, *ORDER_FREE, *ORDERED, *BATCHES]


def _recipe(random, is_cached):
    def one_of(names, *nested):
        return (random.choice(list(names)), random.randrange(2310), *nested)

    def steps(most, depth):
        return [step(depth) for _ in range(random.randint(0, most))]

    def step(depth):
        kind = random.randrange(15) if depth else 0
        if kind < 11:
            return one_of(_PLAIN)
        if kind < 13:
            return one_of(TREES, (one_of(SOURCES), steps(3, depth - 1)))
        if kind < 14:
            return one_of(NESTED, (one_of(SOURCES), steps(2, 0)))
        return one_of(OUTER, steps(2, 0))

    ending = [one_of([*UNSEEDED, *ORDER_FREE]) for _ in range(random.randint(0, 2))]
    in_order = not any(name in UNSEEDED for name, _ in ending)
    last = [*LAST, *BATCHES, "batch", "batch"] if in_order else LAST
    ending += [one_of(last) for _ in range(random.randint(0, 1))]
    if is_cached:  # As people write it, so that workers keep the cache.
        after = [one_of(_AFTER_A_CACHE) for _ in range(random.randint(0, 3))]
        return one_of(SOURCES), [*steps(2, 1), one_of(["costly"]), one_of(["cache"]), *after]
    return one_of(SOURCES), [step(2), *steps(4, 2), *ending]


def _case(random):
    service = random.randint(1, 3), random.random() < 0.7, random.choice([None, True, False, False])
    is_cached = random.random() < 0.1
    epochs = 3 if is_cached else random.randint(1, 2)
    return _recipe(random, is_cached), *service, epochs, Random(random.random())


def _default_case(random):
    source, steps = _recipe(random, random.random() < 0.1)
    is_mixed = any(step[0] in UNSEEDED for step in steps)
    is_endless = not is_mixed and random.random() < 0.2
    if random.random() < 0.4 and not any(step[0] in LAST for step in steps):
        # How far an endless stream has read ahead, and so how often it has called, is open.
        name = random.choice(list(STATEFUL)[: 3 if is_endless or is_mixed else None])
        steps = [*steps, (name, 0)]
    return (source, steps), random.randint(1, 3), is_endless


# A recipe, the number of workers, and whether it is repeated for ever.
default_cases = st.randoms(use_true_random=True).map(_default_case)
# A recipe, the number of workers, `optimize`, `ordered`, the number of epochs, and dice for faults.
# They come from one drawn seed: left alone, hypothesis mostly makes near copies of earlier ones.
cases = st.randoms(use_true_random=True).map(_case)
