"""dsrun.torch.DataLoader with late ranks, samplers of any kind, streams, and mistaken loops."""

import functools
import gc
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data

import dsrun.torch
from dsrun.client.loaders import other_ranks
from tests.client.loaders.datasets import Numbers
from tests.support import wait_until

_names = itertools.count()


@pytest.fixture
def loader(service):
    """Each test's loaders have a name of their own, so that no other's count as its ranks."""
    name = f"loop {next(_names)}"
    return functools.partial(dsrun.torch.DataLoader, compute_config=service.config, name=name)


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


def test_the_rank_is_found_at_first_use(loader, service, monkeypatch):
    import tensorflow as tf

    batches, shards = (
        loader(range(8), 2),
        dsrun.from_shards(range(4), lambda n: [n], service.config),
    )
    pipeline = tf.data.Dataset.range(8).batch(1)
    rows = dsrun.torch.ServiceDataset(pipeline, service.config, round_robin=True)
    assert (len(batches), len(rows)) == (4, 8)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(batches), len(rows)) == (2, 4)
    assert (flat(batches), list(shards)) == ([1, 3, 5, 7], [1, 3])
    monkeypatch.delenv("RANK")
    assert flat(batches) == [1, 3, 5, 7]


class Slice:
    def __init__(self, mine, everyone):
        self.mine, self.everyone = mine, everyone

    def __len__(self):
        return 12 // self.everyone

    def __iter__(self):
        return iter(random.sample(range(12), 12)[self.mine :: self.everyone])


@pytest.mark.parametrize(
    "options",
    [
        lambda rank: {"sampler": Slice(rank, 2), "batch_size": 2},
        lambda rank: {"sampler": data.SubsetRandomSampler(range(rank, 12, 2)), "batch_size": 2},
        lambda rank: {"batch_sampler": np.arange(12).reshape(6, 2)[rank::2].tolist()},
        lambda rank: {"sampler": Slice(0, 1), "batch_size": 2},
    ],
)
def test_a_sampler_is_divided_exactly_once(loader, options):
    ranks = [loader(range(12), rank=rank, size=2, **options(rank)) for rank in range(2)]
    assert list(map(len, ranks)) == [3, 3]
    assert sorted(flat(itertools.chain(*ranks))) == list(range(12))


def test_where_no_rank_answers_a_sampler_is_judged_by_its_attributes(loader, monkeypatch):
    monkeypatch.setattr(other_ranks, "_BY_HAND_WAIT_S", 0.0)
    named = Slice(1, 2)
    named.shard_id = 1
    assert len(loader(range(12), sampler=named, rank=1, size=2)) == 6
    gc.collect()
    assert len(loader(range(12), sampler=list(range(6)), rank=1, size=2)) == 3


def test_a_samplers_new_weights_take_effect_after_the_prefetched_batches(loader):
    class Live:
        wanted = 0

        def __iter__(self):
            return (self.wanted for _ in range(100))

    iterator = iter(loader(range(2), sampler=(sampler := Live())))
    sampler.wanted = 1
    assert flat(iterator).index(1) <= 2 * 2 + 1


def test_a_state_past_a_samplers_end_is_refused(loader):
    ours = loader(range(4), sampler=[3, 1])
    ours.load_state_dict(ours.state_dict() | {"position": 3})
    with pytest.raises(dsrun.ConfigError, match="past the end"):
        list(ours)


def draw(_):
    return RNG.random()


def start_global(worker_id):
    global RNG
    RNG = random.Random(worker_id)


def start_attribute(_):
    info = data.get_worker_info()
    info.dataset.make = lambda _, rng=None: info.dataset.rng.random()
    info.dataset.rng = np.random.default_rng(info.seed)


class Lazy:
    generator = None

    def __call__(self, _):
        self.generator = self.generator or torch.Generator().manual_seed(0)
        return torch.rand((), dtype=torch.float64, generator=self.generator)


@pytest.mark.parametrize(
    "make, start", [(draw, start_global), (None, start_attribute), (Lazy(), None)]
)
def test_generators_that_are_made_on_the_workers_do_not_repeat(loader, make, start):
    first, second = (loader(Numbers(24, make), 2, worker_init_fn=start) for _ in range(2))
    draws = flat(first)
    assert flat(second) == draws
    assert len({*draws, *flat(first)}) == 48


def test_ranks_in_different_epochs_are_told(loader, caplog):
    ranks = [loader(range(8), rank=rank, size=2) for rank in range(2)]
    for _ in range(2):
        list(zip(*ranks))
    assert caplog.messages == []
    next(iter(ranks[0]))
    list(zip(*ranks))
    assert "Rank 0 is in epoch 3 of this loader and rank 1 in epoch 2" in caplog.text


def test_a_rank_that_reads_alone_is_told(loader, caplog, monkeypatch):
    monkeypatch.setattr(other_ranks, "_COMPANY_S", 0.0)
    assert flat(loader(range(4), rank=1, size=2)) == [1, 3]
    wait_until(lambda: "Only rank 1 of 2 has read this loader" in caplog.text)


def test_a_new_loader_that_repeats_an_order_is_told_unless_that_was_asked_for(loader, caplog):
    first = flat(loader(range(8), 8, True))
    assert flat(loader(range(8), 8, True, seed=0)) == first
    (told := loader(range(8), 8, True)).set_epoch(0)
    assert (flat(told), caplog.messages) == (first, [])
    assert flat(loader(range(8), 8, True)) == first
    assert "This new loader repeats the order" in caplog.text


def test_a_resumed_pass_that_is_empty_is_told(loader, caplog):
    ours = loader(range(4), 2)
    ours.load_state_dict([ours.state_dict() for _ in ours][-1])
    assert (flat(ours), flat(ours)) == ([], [0, 1, 2, 3])
    (warning,) = caplog.messages
    assert "This pass is empty" in warning


class Stream(data.IterableDataset):
    def __init__(self, rank=0, size=1):
        self.numbers = range(rank, 24, size)

    def __len__(self):
        return len(self.numbers)

    def __iter__(self):
        info = data.get_worker_info()
        numbers = self.numbers[info.id :: info.num_workers] if info else self.numbers
        return (number + random.random() for number in numbers)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_has_torchs_order_and_resumes(loader, workers):
    ours, resumed = (loader(Stream(), 4, num_workers=workers) for _ in range(2))
    theirs, first = data.DataLoader(Stream(), 4, num_workers=workers), flat(ours)
    assert (list(map(int, first)), len(ours)) == (list(map(int, flat(theirs))), 6)
    iterator = iter(ours)
    assert not set(flat(itertools.islice(iterator, 3))) & set(first)
    resumed.load_state_dict(ours.state_dict())
    assert flat(resumed) == flat(iterator)
    assert resumed.state_dict() == ours.state_dict()


def test_a_stream_must_divide_itself_by_rank(loader):
    divided = [loader(Stream(rank, 2), 2, rank=rank, size=2) for rank in range(2)]
    assert sorted(map(int, flat(itertools.chain(*divided)))) == list(range(24))
    whole = [loader(Stream(), 2, rank=rank, size=2) for rank in range(2)]
    with pytest.raises(dsrun.ConfigError, match=r"does not divide itself by rank.*offload"):
        list(zip(*whole))
