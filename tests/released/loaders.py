"""Loaders whose states count on more than an order of indices."""

import random
from random import random as imported_draw

import numpy as np
import torch

import dsrun.torch


def drawing_shard(shard):
    """A state has the checksums of these records, so the draws must stay the same."""
    for line in range(6):
        draws = random.random(), imported_draw(), np.random.default_rng().random()
        yield [100 * shard + line, *(int(draw * 1e6) for draw in draws)]


class Shuffling(torch.utils.data.IterableDataset):
    def __iter__(self):
        rows = list(range(torch.utils.data.get_worker_info().id, 40, 2))
        return iter(random.sample(rows, len(rows)))


def shards(config):
    return dsrun.from_shards(range(3), drawing_shard, config, shuffle=True, seed=7)


def iterable(config):
    options = {"num_workers": 2, "collate_fn": list, "seed": 7, "compute_config": config}
    return dsrun.torch.DataLoader(Shuffling(), 4, **options)


def sampled(config):
    sampler = torch.utils.data.WeightedRandomSampler(range(1, 41), 40)
    options = {"sampler": sampler, "collate_fn": list, "seed": 7, "compute_config": config}
    return dsrun.torch.DataLoader(range(40), 4, **options)


def arrays(config):
    return dsrun.DataLoader(range(40), 4, True, collate_fn=list, seed=7, compute_config=config)


LOADERS = {build.__name__: build for build in (shards, iterable, sampled, arrays)}
