"""What the loaders give after each stored state: the samples, and the draws that it has summed."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf

import dsrun.torch

SAMPLES = Path(__file__).with_name("samples")


def sample(name):
    return json.loads((SAMPLES / name).read_text())


def without_draws(epochs):
    """Each stored sample is its index and then its draws, on which no DataLoader's state rests."""
    return [[[index for index, *_ in batch] for batch in epoch] for epoch in epochs]


def batches(config):
    """The rest of the stored epoch and all of the next, for one rank and for each of two."""
    read = {}
    for rank, size in (0, 1), (0, 2), (1, 2):
        place = {"compute_config": config, "rank": rank, "size": size}
        loader = dsrun.torch.DataLoader(range(20), 4, True, seed=7, collate_fn=list, **place)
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
