"""Map-style datasets that tell where, how often and with which random numbers they were loaded."""

import collections
import dataclasses
import os
import random
import time
from pathlib import Path

import numpy as np
import torch

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Boxed:
    values: list

    def pin_memory(self):
        return Boxed(["pinned", *self.values])


class Numbers(torch.utils.data.Dataset):
    """Sample i is `make(i)`. With a `log`, each load is noted there with its process."""

    def __init__(self, length, make=int, log=None):
        self.length, self.make, self.log = length, make, log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.note(index)
        return self.make(index)

    def __setstate__(self, attributes):
        vars(self).update(attributes)
        self.note("arrived")

    def note(self, what):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{what} {os.getpid()}\n")


def noted(log):
    """(what, pid) for each note of a `Numbers`."""
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [(what, int(pid)) for what, pid in map(str.split, lines)]


def loaded(log):
    return [int(what) for what, _ in noted(log) if what != "arrived"]


class Augmented(Numbers):
    """Draws from every kind of generator. Its image is large enough to travel apart."""

    def __init__(self, length, delay_s=0.0):
        super().__init__(length)
        self.delay_s = delay_s
        self.own = np.random.default_rng(), random.Random(), np.random.RandomState()

    def __getitem__(self, index):
        time.sleep(self.delay_s)
        draws = [random.random(), np.random.rand(), *(own.random() for own in self.own)]
        return {"index": index, "draws": np.array(draws), "image": torch.rand(3, 64, 64)}


def as_bytes(batches):
    return [b"".join(part.numpy().tobytes() for part in batch.values()) for batch in batches]


def wait_for_file(path):
    deadline = time.monotonic() + 60
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.01)
