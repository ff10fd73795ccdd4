"""Offloaded map-style loaders, beside the same loaders with torch's own workers."""

import itertools
import os
import random
import socket
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import dsrun.torch
from tests.client.loaders.datasets import Numbers, wait_for_file
from tests.support import is_running, wait_until
from tests.support.offloading import meter_of, share_of
from tests.support.processes import die_once, is_in_runner, only_in_runners, own_worker_pid

pytestmark = pytest.mark.forks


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
        made.append(DataLoader(Numbers(20, torch.tensor), num_workers=1, **options()))
        return made[-1]

    made = []
    local = trained(make)
    with offload():
        assert trained(make) == local
    assert share_of(made[1]) == 1


def test_it_ends_with_its_block_and_leaves_loaders_without_workers_alone(offload):
    def modules():
        return [type(iter(loader)).__module__.partition(".")[0] for loader in loaders]

    loaders = [DataLoader(range(1), num_workers=count) for count in (0, 1)]
    with offload():
        assert modules() == ["torch", "dsrun"]
    assert modules() == ["torch", "torch"]


def test_without_a_service_it_says_so_once_and_torch_loads(monkeypatch, caplog):
    monkeypatch.delenv("DSRUN_CONFIG", raising=False)
    with dsrun.torch.offload():
        assert list(DataLoader(Numbers(2, lambda _: is_in_runner()), None, num_workers=1)) == [0, 0]
    assert caplog.messages == ["DSRUN_CONFIG names no dsrun service, so torch loads as usual."]


def test_all_workers_help_one_that_torch_would_keep_to_a_batch_at_a_time(offload):
    dataset = Numbers(60, only_in_runners(lambda _: time.sleep(0.005) or own_worker_pid()))
    loader = DataLoader(dataset, None, num_workers=1, prefetch_factor=1)
    with offload():
        wait_until(lambda: len(set(loader)) == 2)


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_augmentations_follow_the_seed_alone_and_never_repeat(
    offload, tmp_path, persistent_workers
):
    class Fragile(Numbers):
        def __getitem__(self, index):
            if index == 50:
                die_once(tmp_path / "died")
            return np.array(
                [
                    random.random(),
                    np.random.rand(),
                    torch.rand(1, dtype=float).item(),
                    self.rng.random(),
                ]
            )

    def start(_):
        info = data.get_worker_info()
        info.dataset.rng = np.random.default_rng(info.seed)

    def passes(seed, local_workers):
        torch.manual_seed(seed)
        options = {"worker_init_fn": start, "persistent_workers": persistent_workers}
        loader = DataLoader(Fragile(90), 6, num_workers=2, **options)
        with offload(local_workers=local_workers):
            draws = torch.cat([*loader, *loader]).flatten().tolist()
        assert not meter_of(loader).note  # Any runner may make any batch.
        return draws

    killed, helped, other = passes(1, 0), passes(1, 3), passes(2, 0)
    assert (tmp_path / "died").exists()
    assert killed == helped
    assert len(set(helped + other)) == 4 * 90 * 4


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


def test_two_passes_at_once_keep_their_own_datasets_in_runners_that_end_with_them(offload):
    loader = DataLoader(Numbers(30, lambda i: (i, os.getpid())), None, num_workers=1)
    with offload():
        first = iter(loader)
        loader.dataset.make = lambda i: (-i, os.getpid())
        pairs = list(zip(first, loader))
    assert [(one[0], other[0]) for one, other in pairs] == [(i, -i) for i in range(30)]
    assert share_of(loader) == 1
    wait_until(lambda: not any(is_running(row[1]) for pair in pairs for row in pair))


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


class Begun(Numbers):
    def __init__(self, length):
        super().__init__(length, lambda _: torch.rand(()))
        self.rows = (row for row in ())


class Unloadable(Numbers):
    def __setstate__(self, attributes):
        __import__("dsrun_has_no_such_module")


@pytest.mark.parametrize("local_workers", [0, None])
def test_a_dataset_that_cannot_travel_has_torchs_own_draws(offload, caplog, local_workers):
    def make():
        return DataLoader(Begun(60), 4, True, num_workers=2)

    local = trained(make)
    with offload(local_workers=local_workers):
        assert trained(make) == local
    (warning,) = caplog.messages
    assert "The loader of Begun stays on this host" in warning and "named 'rows'" in warning


WithWorkers = data.dataloader._MultiProcessingDataLoaderIter


class Unchanged(WithWorkers):
    pass


class Doubling(WithWorkers):
    def _next_data(self):
        return 2 * super()._next_data()


class NamingItsBase(WithWorkers):
    def __init__(self, loader):
        WithWorkers.__init__(self, loader)


class CountingWorkers(WithWorkers):
    def _next_data(self):
        return len(self._workers) + super()._next_data()


@pytest.mark.parametrize(
    ("kind", "share"), [(Unchanged, 1), (Doubling, 1), (NamingItsBase, 0), (CountingWorkers, 0)]
)
def test_a_subclass_of_torchs_iterator_stays_local_if_it_needs_the_workers(offload, kind, share):
    loader = DataLoader(range(6), None, num_workers=2)
    local = list(kind(loader))
    with offload(local_workers=0):
        iterator = kind(loader)
        assert list(iterator) == local
    assert share_of(loader) == 1 if share else type(iterator) is kind


def test_a_host_that_cannot_load_it_is_named_once(offload, caplog):
    def make():
        return DataLoader(Unloadable(20), 4, True, num_workers=1)

    local = trained(make)
    with offload():
        assert trained(make) == local
    (warning,) = caplog.messages
    assert f"does without host {socket.gethostname()}" in warning and "has no module" in warning


@pytest.mark.parametrize(
    "loader, why",
    [
        (DataLoader(Begun(4), num_workers=1), "named 'rows'"),
        (DataLoader(Unloadable(4), num_workers=1), "has no module"),
        (DataLoader(range(4)), "num_workers=0"),
    ],
)
def test_where_offload_is_required_staying_local_raises(offload, loader, why):
    with offload(required=True), pytest.raises(dsrun.PipelineError, match=f"is required.*{why}"):
        iter(loader)


class NeedsSpawn(data.Dataset):
    """As one that uses the GPU, which a fork of a trainer that has used it can't."""

    home = os.getpid()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if self.home != os.getpid() or is_in_runner():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return index + torch.rand(())


@pytest.mark.slow
def test_a_dataset_that_needs_its_spawned_workers_gets_them(offload, caplog):
    def make():
        return DataLoader(NeedsSpawn(), 2, True, num_workers=1, multiprocessing_context="spawn")

    local = trained(make, [None])
    with offload():
        assert trained(make, [None]) == local
    assert "It needs its spawned workers" in caplog.text


def test_out_of_order_a_slow_sample_holds_up_no_other(offload, tmp_path):
    dataset = Numbers(60, lambda index: (index == 20 and wait_for_file(tmp_path / "go")) or index)
    loader = DataLoader(dataset, None, num_workers=2)
    loader.in_order = False
    with offload():
        iterator = iter(loader)
    before = list(itertools.islice(iterator, 50))
    (tmp_path / "go").touch()
    assert 20 not in before and sorted([*before, *iterator]) == list(range(60))


def test_a_sampler_that_is_changed_during_a_pass_is_not_read_early_in_silence(offload, caplog):
    class Following:
        wanted = 0

        def __iter__(self):
            return (self.wanted for _ in range(40))

    def passes():
        loader = DataLoader(Numbers(99), None, sampler=(sampler := Following()), num_workers=1)
        seen = []
        for index in itertools.chain(loader, loader):
            seen.append(index)
            sampler.wanted += 1
        return seen

    local = passes()
    with offload():
        assert passes()[-50:] == local[-50:]
    (warning,) = caplog.messages
    assert "is changed during the pass" in warning
