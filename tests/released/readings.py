"""What the loaders give after each stored state: the samples, and every kind of random draw."""

import json
import random
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch

import dsrun.torch

SAMPLES = Path(__file__).with_name("samples")


def sample(name):
    return json.loads((SAMPLES / name).read_text())


class Drawing:
    def __init__(self):
        self.own = np.random.default_rng(), random.Random(), torch.Generator()

    def __len__(self):
        return 20

    def __getitem__(self, index):
        draws = [random.random(), np.random.rand(), torch.rand(()).item()]
        draws += [self.own[0].random(), self.own[1].random()]
        draws += [torch.rand((), generator=self.own[2]).item()]
        return [index, *(int(draw * 1e6) for draw in draws)]


def batches(config):
    """The rest of the stored epoch and all of the next, for one rank and for each of two."""
    read = {}
    for rank, size in (0, 1), (0, 2), (1, 2):
        place = {"compute_config": config, "rank": rank, "size": size}
        loader = dsrun.torch.DataLoader(Drawing(), 4, True, seed=7, collate_fn=list, **place)
        loader.load_state_dict(sample("data-loader-v1.json"))
        read[f"{rank} of {size}"] = [list(loader), list(loader), loader.state_dict()]
    return read


def records(config):
    def read_shard(shard):
        first = 100 * shard + int(np.random.randint(50))
        rows = tf.data.Dataset.range(first, first + 5).shuffle(5)
        return rows.map(lambda n: (n, tf.random.uniform([], 0, 10**6, tf.int64)))

    shards = dsrun.from_shards(range(3), read_shard, config, shuffle=True, seed=7)
    shards.load_state_dict(sample("from-shards-shuffled-v1.json"))
    epochs = [[[int(n), int(draw)] for n, draw in shards] for _ in range(2)]
    return [*epochs, shards.state_dict()]
