"""dsrun.DataLoader, and from_shards with plain generators."""

import collections
import dataclasses
import functools
import itertools
import json
import os
import random
import sys
import time
from pathlib import Path
from random import randrange

import numpy as np
import pytest

import dsrun
from dsrun.frameworks.numpy import trainer
from dsrun.frameworks.numpy.runner import stack
from tests.support.processes import die_once, only_in_runners

SAMPLE = Path(__file__).parents[2] / "released/samples/numpy-loader-v1.json"
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Part:
    path: str
    rows: range = range(0)


class Source:
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


@pytest.fixture
def loader(service):
    return functools.partial(dsrun.DataLoader, compute_config=service.config)


@pytest.fixture
def from_shards(service):
    return functools.partial(dsrun.from_shards, compute_config=service.config)


def lists(batches):
    return [batch.tolist() for batch in batches]


def test_each_leaf_becomes_an_array():
    def sample(n):
        return {"ids": [n, 1], "pair": Pair(n / 2, [np.ones(2), "a\0"]), "part": Part(None, n)}

    batch = stack([sample(0), sample(1)])
    assert (batch["ids"].tolist(), batch["pair"].left.tolist()) == ([[0, 1], [1, 1]], [0, 0.5])
    assert lists(batch["pair"].right) == [[[1, 1], [1, 1]], ["a\0", "a\0"]]
    assert lists([batch["part"].path, batch["part"].rows]) == [[None, None], [0, 1]]


@pytest.mark.parametrize("other", [{"x": [1, 2]}, {"x": None}, {"y": [1]}])
def test_samples_that_differ_are_refused_with_the_place(other):
    with pytest.raises(dsrun.PipelineError, match=r"sample.*collate_fn"):
        stack([{"x": [1]}, other])


def test_the_shuffle_is_a_permutation_that_can_start_anywhere():
    for length in *range(40), 255, 256, 257, 5000:
        order = list(trainer.shuffled(length, 1))
        assert sorted(order) == list(range(length))
        assert list(trainer.shuffled(length, 1, length // 3)) == order[length // 3 :]


def test_the_shuffle_favours_no_order():
    counts = collections.Counter(tuple(trainer.shuffled(3, seed)) for seed in range(180))
    assert len(counts) == 6
    assert max(counts.values()) < 50
    order = np.array(list(trainer.shuffled(20_000, 0)))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.03
    assert abs(np.corrcoef(order, np.arange(20_000))[0, 1]) < 0.03


def test_ranks_get_disjoint_shares_with_no_framework_in_the_runner(loader):
    def make(index):
        return index, np.random.rand(), "torch" in sys.modules or "tensorflow" in sys.modules

    ranks = [
        loader(Source(21, only_in_runners(make)), 4, True, rank=rank, size=2, seed=1)
        for rank in range(2)
    ]
    epochs = [[batch for own in ranks for batch in own] for _ in range(2)]
    assert [len(own) for own in ranks] == [3, 3]
    first, second = ([np.concatenate(column) for column in zip(*epoch)] for epoch in epochs)
    assert sorted(first[0]) == sorted(second[0]) == list(range(21))
    assert first[0].tolist() != second[0].tolist()
    assert len({*first[1], *second[1]}) == 42
    assert not first[2].any()


def test_a_huge_source_starts_and_resumes_anywhere_at_once(loader):
    ours = loader(range(10**15), 4, True, seed=1)
    assert len(set(next(iter(ours)))) == 4
    ours.load_state_dict(ours.state_dict() | {"position": 10**15 - 6})
    assert list(map(len, ours)) == [4, 2]


def test_a_stored_state_is_followed_by_the_same_samples(loader):
    stored = json.loads(SAMPLE.read_text())
    ours = loader(range(20), 4, True, seed=7)
    ours.load_state_dict(stored["state"])
    indices = [np.array(batches)[..., 0].tolist() for batches in stored["passes"]]  # Not the draws.
    assert [lists(ours), lists(ours)] == indices


def test_a_function_imported_from_random_draws_from_the_global_generator(loader, tmp_path):
    def seeded(index):
        with open(tmp_path / "made", "a") as file:
            file.write(f"{os.getpid()}:{index}\n")
        random.seed(index)
        return randrange(10**6)

    wanted = [[random.Random(index).randrange(10**6)] for index in range(4)]
    assert lists(loader(Source(4, seeded), 1)) == wanted
    made = (tmp_path / "made").read_text().split()
    assert len(set(made)) == len(made)  # No copy has made a sample twice.


def test_a_state_of_the_torch_loaders_shuffle_is_refused(loader):
    state = json.loads(SAMPLE.with_name("data-loader-v1.json").read_text())
    with pytest.raises(dsrun.ConfigError, match="order 'shuffled'"):
        loader(range(20), 4, True, seed=7).load_state_dict(state)


def records(shard, marker=None):
    """It shuffles without a seed, and yields one dict again and again."""
    record = {}
    for place, number in enumerate(np.random.default_rng().permutation(30 + shard)):
        if marker and (shard, place) == (1, 25):
            die_once(marker)
        record.update(id=100 * shard + int(number), draw=random.random())
        yield record


def test_plain_records_come_once_through_a_fault_and_a_resume(from_shards, tmp_path):
    calm = list(from_shards(range(3), records, shuffle=True))
    assert sorted(r["id"] for r in calm) == [100 * s + n for s in range(3) for n in range(30 + s)]
    read = functools.partial(records, marker=tmp_path / "died")
    first, second = (from_shards(range(3), read, shuffle=True) for _ in range(2))
    before = list(itertools.islice(first, 80))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert before + list(second) == calm
    assert (tmp_path / "died").exists()


def test_any_iterable_will_do_and_needs_no_tensorflow(from_shards):
    shards = from_shards([0], lambda _: [None, "tensor" + "flow" in sys.modules])
    assert list(shards) == [None, False]
    with pytest.raises(dsrun.ConfigError, match="from_generator"):
        shards.as_dataset()


def test_plain_records_that_cannot_be_repeated_are_an_error(from_shards):
    shards = from_shards(["a"], lambda _: [time.time_ns(), 1])
    next(iter(shards))
    shards.load_state_dict(shards.state_dict())
    with pytest.raises(dsrun.PipelineError, match="no repeatable order"):
        list(shards)


@pytest.mark.parametrize(
    "change", [{"begun": 0}, {"begun": 4}, {"open": [[0, 0, 0]] * 2}, {"rank": 1}, {"size": 0}]
)
def test_a_damaged_state_is_refused(from_shards, change):
    state = json.loads(SAMPLE.with_name("from-shards-contents-v1.json").read_text())
    shards = from_shards([f"/data/day={day}/part" for day in range(3)], list)
    shards.load_state_dict(state)
    with pytest.raises(dsrun.ConfigError, match="damaged"):
        shards.load_state_dict(state | change)


@pytest.mark.parametrize("shard", [str, lambda p: {"path": p}, lambda p: Part(p), lambda p: (p, 1)])
def test_a_state_follows_moved_shards_and_no_others(from_shards, shard):
    def shards(root, days):
        return from_shards([shard(f"{root}/day={day}/part-0") for day in days], list)

    state = shards("/data", [1, 2]).state_dict()
    shards("s3://bucket/copy", [1, 2]).load_state_dict(state)
    with pytest.raises(dsrun.ConfigError, match="saved with contents"):
        shards("/data", [2, 3]).load_state_dict(state)
