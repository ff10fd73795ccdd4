"""Offloaded map-style loaders, beside the same loaders with torch's own workers."""

import gc
import itertools
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import dsrun.torch
from tests.client.loaders.datasets import Augmented, Numbers, as_bytes
from tests.support import is_running, wait_until
from tests.support.processes import die_once, is_in_runner, own_worker_pid


@pytest.fixture
def offload(service):
    return lambda: dsrun.torch.offload(service.config)


def trained(make_loader, stops=(None, 2, None)):
    """What a loop sees that draws numbers itself, and leaves its second pass early."""
    torch.manual_seed(5), random.seed(5), np.random.seed(5)
    loader, seen = make_loader(), []
    for stop in stops:
        for batch in itertools.islice(loader, stop):
            seen.append((batch.tolist(), torch.rand(()).item(), random.random(), np.random.rand()))
    return seen


class Drawing:
    def __iter__(self):
        return ([random.randrange(20), np.random.randint(20)] for _ in range(9))


def generator():
    return torch.Generator().manual_seed(1)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 3, "shuffle": True},
        lambda: {"batch_size": 4, "shuffle": True, "generator": generator()},
        lambda: {"batch_size": 3, "shuffle": True, "drop_last": True, "persistent_workers": True},
        lambda: {"sampler": data.RandomSampler(range(20), True, 70, generator()), "batch_size": 9},
        lambda: {"sampler": data.DistributedSampler(range(20), 3, 1), "batch_size": None},
        lambda: {"batch_sampler": Drawing()},
    ],
)
def test_samples_order_and_the_trainers_draws_are_torchs(offload, options):
    def make():
        dataset = Numbers(20, lambda index: torch.tensor([index, is_in_runner() == is_offloaded]))
        return DataLoader(dataset, num_workers=1, **options())

    is_offloaded = False
    local = trained(make)
    is_offloaded = True
    with offload():
        assert trained(make) == local


def test_it_ends_with_its_block_and_leaves_loaders_without_workers_alone(offload):
    loaders = [
        DataLoader(Numbers(1, lambda _: is_in_runner()), None, num_workers=n) for n in (0, 1)
    ]
    with offload():
        assert list(map(list, loaders)) == [[False], [True]]
    assert list(map(list, loaders)) == [[False], [False]]


def test_without_a_service_it_says_so_once_and_torch_loads(monkeypatch, caplog):
    monkeypatch.delenv("DSRUN_CONFIG", raising=False)
    with dsrun.torch.offload():
        assert list(DataLoader(Numbers(2, lambda _: is_in_runner()), None, num_workers=1)) == [0, 0]
    assert caplog.messages == ["DSRUN_CONFIG names no dsrun service, so torch loads as usual."]


def test_all_workers_help_one_that_torch_would_keep_to_a_batch_at_a_time(offload):
    dataset = Numbers(40, lambda _: time.sleep(0.005) or own_worker_pid())
    loader = DataLoader(dataset, None, num_workers=1, prefetch_factor=1)
    with offload():
        wait_until(lambda: len(set(loader)) == 2)


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_augmentations_follow_the_seed_alone_and_never_repeat(
    offload, tmp_path, persistent_workers
):
    class Fragile(Augmented):
        def __getitem__(self, index):
            if index == 5:
                die_once(tmp_path / "died")
            return super().__getitem__(index)

    def passes(seed, workers):
        torch.manual_seed(seed)
        options = {"num_workers": workers, "persistent_workers": persistent_workers}
        loader = DataLoader(Fragile(12), 3, **options)
        return [*loader, *loader]

    with offload():
        killed, calm, other = passes(1, 1), passes(1, 3), passes(2, 1)
    assert (tmp_path / "died").exists()
    assert as_bytes(killed) == as_bytes(calm)
    draws = torch.cat([batch["draws"] for batch in calm + other]).flatten().tolist()
    assert len(set(draws)) == 4 * 12 * 5


def test_each_pass_has_a_fresh_dataset_its_own_start_and_torchs_worker_ids(offload):
    class Started(Numbers):
        starts = ()

        def __getitem__(self, index):
            info = data.get_worker_info()
            return info.id, info.num_workers, info.dataset is self, self.starts, self.rng.random()

    def start(_):
        info = data.get_worker_info()
        info.dataset.starts += (info.seed,)
        info.dataset.rng = np.random.default_rng(info.seed)

    loader = DataLoader(Started(8), None, num_workers=3, worker_init_fn=start, collate_fn=tuple)
    with offload():
        first, second = list(loader), list(loader)
    assert [row[:3] for row in first] == [(number % 3, 3, True) for number in range(8)]
    assert [len(starts) for starts in {row[3] for row in first + second}] == [1, 1]
    assert len({row[4] for row in first + second}) == 16


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_changes_between_passes_arrive_as_in_torch(offload, persistent_workers):
    def passes():
        loader = DataLoader(Numbers(2), 2, num_workers=1, persistent_workers=persistent_workers)
        first = [batch.tolist() for batch in loader]
        loader.dataset.make = lambda index: -index
        return first + [batch.tolist() for batch in loader]

    local = passes()
    with offload():
        assert passes() == local


def test_two_passes_at_once_keep_their_own_datasets_in_runners_that_end_with_the_loader(offload):
    loader = DataLoader(Numbers(30, lambda i: (i, os.getpid())), None, num_workers=1)
    with offload():
        first = iter(loader)
        loader.dataset.make = lambda i: (-i, os.getpid())
        pairs = list(zip(first, loader))
    assert [(one[0], other[0]) for one, other in pairs] == [(i, -i) for i in range(30)]
    pids = {row[1] for pair in pairs for row in pair}
    assert len(pids) <= 2
    first = loader = None
    gc.collect()
    wait_until(lambda: not any(map(is_running, pids)))


def test_an_error_comes_at_its_batch_and_the_next_follows(offload):
    with offload():
        iterator = iter(DataLoader(Numbers(6, lambda i: 6 // (i - 3)), 2, num_workers=1))
    assert next(iterator).tolist() == [-2, -3]
    with pytest.raises(ZeroDivisionError, match="Sample 3 failed on host"):
        next(iterator)
    assert [batch.tolist() for batch in iterator] == [[6, 3]]


def test_a_sample_that_needs_a_gpu_is_told_that_workers_use_none(offload):
    loader = DataLoader(Numbers(1, lambda index: torch.tensor(index).cuda()), num_workers=1)
    with offload(), pytest.raises(dsrun.PipelineError, match=r"use no GPU.*num_workers=0"):
        list(loader)


def test_the_timeout_holds(offload):
    loader = DataLoader(Numbers(1, lambda _: time.sleep(60)), num_workers=1, timeout=0.2)
    with offload(), pytest.raises(RuntimeError, match=r"within the timeout of 0\.2 s"):
        list(loader)


class Locked(Numbers):
    def __init__(self, length):
        super().__init__(length)
        self.guard = threading.Lock()


class Unloadable(Numbers):
    def __setstate__(self, attributes):
        __import__("dsrun_has_no_such_module")


@pytest.mark.parametrize("kind, why", [(Locked, "named 'guard'"), (Unloadable, "has no module")])
def test_a_dataset_that_cannot_travel_stays_local_with_one_warning(offload, caplog, kind, why):
    def make():
        return DataLoader(kind(20), 4, True, num_workers=1)

    local = trained(make)
    with offload():
        assert trained(make) == local
    (warning,) = caplog.messages
    assert f"A loader of a {kind.__name__} stays on this host" in warning
    assert why in warning


def test_a_sampler_that_is_changed_during_a_pass_is_not_read_early_in_silence(offload, caplog):
    class Following:
        wanted = 0

        def __iter__(self):
            return (self.wanted for _ in range(12))

    def passes():
        loader = DataLoader(Numbers(99), None, sampler=(sampler := Following()), num_workers=1)
        seen = []
        for index in itertools.chain(loader, loader):
            seen.append(index)
            sampler.wanted += 1
        return seen

    local = passes()
    with offload():
        assert passes()[6:] == local[6:]
    (warning,) = caplog.messages
    assert "is changed during the pass" in warning
