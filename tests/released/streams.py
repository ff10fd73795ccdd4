"""A tf.data stream of each kind, and how to save it in mid-epoch and read on from there.

Most have a `take` of a shuffle, so a state's seeds decide which rows an epoch has. The endless ones
are seeded, so that the local run says which rows they have.
"""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

import dsrun
from tests.support.data import in_parallel

Dataset = tf.data.Dataset


def rows():
    return Dataset.range(500).shuffle(500).take(96).batch(4)


def in_memory(seed=None):
    shuffled = Dataset.from_tensor_slices(np.arange(500)).shuffle(500, seed)
    return shuffled.take(96).map(tf.abs).batch(4)


def lines(seed=None):
    """Its files are in the working folder, since a state holds their names."""
    names = [f"part-{index}" for index in range(12)]
    for index, name in enumerate(names):
        Path(name).write_text("".join(f"{100 * index + line}\n" for line in range(12)))
    files = Dataset.from_tensor_slices(names).shuffle(12, seed).take(8)
    return files.interleave(tf.data.TextLineDataset, 2).map(parse)


def parse(text):
    return tf.strings.to_number(text, tf.int64)


def records():
    return lines().shuffle(9).batch(4)


def filtered():
    return lines().filter(lambda number: number % 3 > 0).batch(4)


def cached():
    return Dataset.range(96).map(tf.as_string).map(parse).cache().shuffle(96).batch(4)


def passes():
    return in_memory(seed=1).repeat()


def passes_of_files():
    return lines(seed=1).repeat().batch(4)


def shuffled_passes():
    """Its rows are numbered, since such a shuffle leaves no border between passes."""
    shuffled = Dataset.range(20).repeat().shuffle(8, seed=1)
    return shuffled.enumerate().map(lambda number, row: 100 * number + row)


@dataclasses.dataclass(frozen=True)
class Stream:
    """The state is saved in epoch 1, once each rank has had its count of `steps`.

    An endless one is saved in epoch 0, and `length` counts the elements that are compared.
    """

    build: Callable
    ordered: bool
    steps: tuple = (7,)
    round_robin: bool = False
    length: int = 0

    def send(self, config):
        size = len(self.steps)
        options = {"ordered": self.ordered, "round_robin": self.round_robin, "size": size}
        return [
            dsrun.send_to_data_service(self.build(), config, r, reuse_dataset=size > 1, **options)
            for r in range(size)
        ]

    def read_on(self, ranks):
        """The rest of the epoch and all of the next, or the rest of an endless one's `length`."""
        if self.length:
            return [self.arranged([take(ranks[0], self.length - self.steps[0])])]
        return [self.arranged(in_parallel(take, ranks)) for _ in range(2)]

    def arranged(self, by_rank):
        return by_rank if self.ordered else sorted(itertools.chain(*by_rank))


def take(dataset, count=None):
    return [int(row) for batch in itertools.islice(dataset, count) for row in np.ravel(batch)]


_KINDS = {
    "rows": {"build": rows},
    "rows in memory": {"build": in_memory},
    "records": {"build": records},
    "filtered records": {"build": filtered},
    "cached": {"build": cached},
    "shared": {"build": records, "steps": (3, 5)},
    "shared in step": {"build": in_memory, "steps": (4, 4), "round_robin": True},
    "endless": {"build": passes, "steps": (30,), "length": 24 * 12},
    "endless files": {"build": passes_of_files, "steps": (30,), "length": 24 * 12},
    "endless shuffle": {"build": shuffled_passes, "steps": (30,), "length": 300},
}
STREAMS = {
    f"{name}, {'ordered' if ordered else 'unordered'}": Stream(ordered=ordered, **fields)
    for name, fields in _KINDS.items()
    for ordered in (True, False)
}
