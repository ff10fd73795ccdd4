"""dsrun.torch.DataLoader on a service in good health."""

import itertools
import json
import os
import pickle
import re
import socket
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

import dsrun.torch
from dsrun.net import pickles
from tests.client.loaders.datasets import (
    Augmented,
    Boxed,
    Numbers,
    Pair,
    as_bytes,
    loaded,
    noted,
    wait_for_file,
)
from tests.support import is_running, wait_until

SAMPLE = Path(__file__).parents[2] / "released/samples/data-loader-v1.json"


def lists(batches):
    return [batch.tolist() for batch in batches]


def test_batches_are_those_of_torchs_loader(loader):
    def sample(i):
        return {"x": torch.full((100, 100), i), "pair": Pair(i / 2, str(i)), "y": np.arange(3) + i}

    dataset = Numbers(10, sample)
    ours, theirs = loader(dataset, 4, num_workers=8), torch.utils.data.DataLoader(dataset, 4)
    assert len(ours) == len(theirs) == 3
    for got, expected in itertools.zip_longest(ours, theirs):
        assert type(got["pair"]) is Pair
        assert got["pair"].right == expected["pair"].right
        got["pair"], expected["pair"] = got["pair"].left, expected["pair"].left
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_collate_function_may_return_anything(loader):
    class Local(Boxed):
        pass

    def collate(samples):
        return Local([*samples, None, b"\0", lambda: samples[0]])

    (batch,) = loader(Numbers(2), batch_sampler=[[1, 0]], collate_fn=collate)
    assert type(batch) is Local
    assert batch.values[:4] == [1, 0, None, b"\0"]
    assert batch.values[4]() == 1


def test_without_a_batch_size_samples_come_singly_by_any_key(loader):
    dataset = {"a": np.ones(2), ("b", 1): np.zeros(1)}
    assert lists(loader(dataset, None, sampler=[("b", 1), "a"])) == [[0], [1, 1]]


def test_random_draws_depend_on_the_seed_the_epoch_and_the_rank_alone(loader):
    first = loader(Augmented(12), 3, seed=1)
    epochs = [list(first), list(first)]
    again = loader(Augmented(12), 3, seed=1, prefetch_factor=1)
    again.set_epoch(1)
    assert as_bytes(again) == as_bytes(epochs[1])
    again.set_epoch(0)
    assert as_bytes(again) == as_bytes(epochs[0])
    others = [list(loader(Augmented(12), 3, seed=1, rank=rank, size=2)) for rank in range(2)]
    batches = list(itertools.chain(*epochs, *others, loader(Augmented(12), 3, seed=0)))
    draws = torch.cat([batch["draws"] for batch in batches]).flatten().tolist()
    pixels = torch.cat([batch["image"][:, 0, 0, 0] for batch in batches]).tolist()
    assert len(set(draws)) == 4 * 12 * 5
    assert len(set(pixels)) == 4 * 12


def test_a_resumed_epoch_is_the_same_and_loads_nothing_that_was_consumed(loader, tmp_path):
    original = loader(Numbers(30, lambda i: i + torch.rand(())), 4, True)
    original.set_epoch(3)
    iterator = iter(original)
    consumed = torch.cat([next(iterator), next(iterator)])
    state = json.loads(json.dumps(original.state_dict()))
    resumed = loader(Numbers(30, original.dataset.make, tmp_path / "log"), 4, True)
    resumed.load_state_dict(state)
    resumed.set_epoch(3)
    assert lists(resumed) == lists(iterator)
    assert sorted([*set(loaded(tmp_path / "log")), *consumed.int().tolist()]) == list(range(30))
    assert len(loaded(tmp_path / "log")) == 30 - 8 + 2 * 4  # A fork and a host have made a probe.
    assert resumed.state_dict() == {**state, "epoch": 4, "position": 0}
    assert lists(resumed) == lists(original)


@pytest.mark.parametrize("with_sampler", [False, True])
def test_another_number_of_ranks_resumes(loader, with_sampler):
    def ranks(size):
        for rank in range(size):
            sampler = DistributedSampler(range(38), size, rank) if with_sampler else None
            yield loader(Numbers(38), 4, not with_sampler, sampler=sampler, rank=rank, size=size)

    seen = []
    for earlier in ranks(2):
        seen += next(iter(earlier)).tolist()
    for later in ranks(3):
        later.load_state_dict(earlier.state_dict())
        batches = lists(later)
        assert len(batches) == 3
        seen += itertools.chain(*batches)
    assert sorted(seen) == list(range(38))


def test_the_epoch_follows_the_users_sampler(loader):
    def expected(epoch):
        twin = DistributedSampler(range(11), 2, 1)
        twin.set_epoch(epoch)
        return [list(twin)]

    sampler = DistributedSampler(range(11), 2, 1)
    ours = loader(Numbers(11), 6, sampler=sampler, rank=1, size=2)
    assert [lists(ours), lists(ours)] == [expected(0), expected(1)]
    for epoch in 1, 5:
        sampler.set_epoch(epoch)
        assert lists(ours) == expected(epoch)
    assert lists(pickle.loads(pickle.dumps(ours))) == expected(6)


def test_the_first_version_of_the_state_is_read(loader):
    ours, state = loader(Numbers(20), 4, True, seed=7), json.loads(SAMPLE.read_text())
    ours.load_state_dict(state)
    assert ours.state_dict() == state
    order = torch.randperm(20, generator=torch.Generator().manual_seed(9))
    assert lists(ours) == lists(order[8:].split(4))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"length": 21}, "length 21, and here it is 20"),
        ({"seed": 8}, "seed 8, and here it is 7"),
        ({"order": "sequential"}, "order 'sequential'"),
        ({"loader": "from_shards"}, "loader 'from_shards'"),
        ({"version": 2}, "version 2"),
        ({"position": -1}, "position must be a whole number"),
        ({"position": 21}, "past the end"),
        ({"position": 2**70}, "past the end"),
    ],
)
def test_another_loaders_state_is_refused(loader, change, message):
    ours = loader(Numbers(20), 4, True, seed=7)
    with pytest.raises(dsrun.ConfigError, match=message):
        ours.load_state_dict({**json.loads(SAMPLE.read_text()), **change})
    assert ours.state_dict()["epoch"] == 0


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"dataset": iter([])}, "samples by index"),
        ({"dataset": torch.utils.data.ChainDataset([]), "shuffle": True}, "its own order"),
        ({"name": 3}, "name must be"),
        ({"skip_errors": -1}, "skip_errors must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"prefetch_factor": 0}, "prefetch_factor must be"),
        ({"seed": "1"}, "seed must be"),
        ({"shuffle": True, "sampler": [0]}, "leave out shuffle"),
        ({"batch_size": 2, "batch_sampler": [[0]]}, "leave out batch_size"),
        ({"rank": 1}, "Pass size"),
    ],
)
def test_wrong_arguments(loader, arguments, message):
    with pytest.raises(dsrun.ConfigError, match=message):
        loader(**{"dataset": Numbers(4), **arguments})


def test_the_dataset_travels_once_to_a_host_until_it_changes_and_goes_with_its_loader(
    loader, tmp_path
):
    ours = loader(Numbers(40, log=tmp_path / "log"), 2)

    def arrivals():
        return [pid for what, pid in noted(tmp_path / "log") if what == "arrived"]

    for _ in range(3):
        assert len(list(ours)) == 20
    assert len(arrivals()) == 1
    ours.dataset.make = lambda i: -i
    assert next(iter(ours)).tolist() == [0, -1]
    assert len(arrivals()) == 2
    ours = None
    wait_until(lambda: not any(is_running(pid) for _, pid in noted(tmp_path / "log")))


def test_an_exception_names_the_sample_and_keeps_its_type(loader):
    def broken(index):
        return {i: i for i in range(20) if i != 13}[index]

    ours = loader(torch.utils.data.Subset(Numbers(20, broken), range(20)), 4)
    iterator = iter(ours)
    assert len(list(itertools.islice(iterator, 3))) == 3
    with pytest.raises(KeyError) as caught:
        next(iterator)
    assert isinstance(caught.value, dsrun.PipelineError)
    assert f"Sample 13 failed on host {socket.gethostname()}" in str(caught.value)
    assert "in broken" in str(caught.value)
    assert ours.state_dict()["position"] == 12
    assert lists(iterator) == [[16, 17, 18, 19]]


def test_stop_iteration_in_a_sample_does_not_end_the_epoch(loader):
    with pytest.raises(dsrun.PipelineError, match=r"Sample 0 .*StopIteration"):
        list(loader(Numbers(4, lambda _: next(iter(())))))


def test_a_dataset_that_fetches_batches_is_asked_for_batches(loader):
    class Together(Numbers):
        def __getitems__(self, indices):
            return [len(indices) // (index - 5) for index in indices]

    iterator = iter(loader(Together(8), 4))
    assert next(iterator).tolist() == [-1, -1, -2, -2]
    with pytest.raises(ZeroDivisionError, match="Sample 5 failed"):
        next(iterator)


def test_a_sample_that_kills_is_named_and_costs_no_worker(loader, service):
    before = [worker["pid"] for worker in service.status()["workers"]]
    iterator = iter(loader(Numbers(12, lambda i: os._exit(3) if i == 6 else i), 4))
    assert next(iterator).tolist() == [0, 1, 2, 3]
    with pytest.raises(dsrun.PipelineError, match=r"Sample 6 kills .* exited with status 3"):
        next(iterator)
    assert lists(iterator) == [[8, 9, 10, 11]]
    assert [worker["pid"] for worker in service.status()["workers"]] == before


class NeedsModule(Numbers):
    def __setstate__(self, attributes):
        __import__("dsrun_has_no_such_module")


class Fatal(Numbers):
    def __setstate__(self, attributes):
        os._exit(4)


@pytest.mark.parametrize(
    "kind, why",
    [
        (NeedsModule, "has no module 'dsrun_has_no_such_module'"),
        (Fatal, "Setting up the loader kills its process"),
        (Numbers, "runs Python 3.* from Python 3.8"),
    ],
)
def test_a_host_that_cannot_load_it_is_named_and_forks_stand_in(
    loader, monkeypatch, caplog, kind, why
):
    if kind is Numbers:
        monkeypatch.setattr(pickles, "_PYTHON", bytes([3, 8]))
    assert lists(loader(kind(4), 2)) == [[0, 1], [2, 3]]
    (warning,) = caplog.messages
    assert re.search(f"does without host {socket.gethostname()}.*{why}", warning)


def test_where_no_fork_can_stand_in_that_is_an_error(service):
    import tensorflow as tf

    held, message = NeedsModule(1), f"{socket.gethostname()} has no module 'dsrun_has_no_such"
    with pytest.raises(dsrun.PipelineError, match=message):
        list(dsrun.from_shards([0], lambda _: tf.data.Dataset.range(len(held)), service.config))


def test_a_late_batch_stops_the_prefetching(loader, tmp_path):
    def make(index):
        if index == 1:  # No probe has this one.
            wait_for_file(tmp_path / "go")
        return index

    iterator = iter(loader(Numbers(50, make, tmp_path / "log"), prefetch_factor=3, timeout=0.5))
    wait_until(lambda: 1 in loaded(tmp_path / "log"))
    assert next(iterator).tolist() == [0]
    with pytest.raises(RuntimeError, match="Sample 1 has not come from host"):
        next(iterator)
    assert max(loaded(tmp_path / "log")) < 1 + 3 * 2
    (tmp_path / "go").touch()
    assert lists(iterator) == [[index] for index in range(1, 50)]


def test_worker_init_fn_sees_the_dataset(loader):
    def start(_):
        torch.utils.data.get_worker_info().dataset.make = lambda index: index + 10

    assert lists(loader(Numbers(2), 2, worker_init_fn=start)) == [[10, 11]]


def test_batches_are_pinned_where_there_is_a_gpu(loader, monkeypatch):
    """Without one, a batch's own pin_memory() stands in for a tensor's."""
    devices = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    batches = list(loader(Numbers(2), 2, collate_fn=Boxed, pin_memory=True))
    assert (batches, devices) == ([Boxed(["pinned", 0, 1])], [3])
