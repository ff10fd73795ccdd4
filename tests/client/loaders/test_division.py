"""Batches are the same whether they come whole, in pieces or in bundles."""

import collections
import ctypes
import itertools
import os
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import dsrun.torch
from dsrun.client.loaders import pace
from dsrun.client.loaders.pieces import Places, UnlikePiecesError
from dsrun.frameworks.numpy.runner import stack
from dsrun.frameworks.pytorch.trainer import pinning
from dsrun.net.channel import Channel
from tests.client.loaders.datasets import Augmented, Numbers, Pair, as_bytes, wait_for_file

pytestmark = pytest.mark.forks


@pytest.fixture
def planned(monkeypatch):
    """Makes every loader use so many pieces or bundle so many batches, where it may."""

    def plan(pieces=1, bundled=1):
        def fixed(self, runners, allowed):
            most = allowed.most_pieces if self.can_divide else 1
            each = bundled if allowed.bundles and self.can_bundle else 1
            return pace.Plan(3 * each, min(pieces, most), each)

        monkeypatch.setattr(pace.BatchPlanner, "plan", fixed)

    return plan


@pytest.fixture(params=["exact", "offloaded"])
def load(request, service):
    if request.param == "exact":
        yield lambda *a, **k: dsrun.torch.DataLoader(*a, compute_config=service.config, **k)
        return
    with dsrun.torch.offload(service.config, local_workers=0):
        yield lambda *a, **k: DataLoader(*a, num_workers=2, **k)


class Seeded(Augmented):
    """Its own generators follow torch's seed, so that any runner may make any batch."""

    def __init__(self, length):
        super().__init__(length)
        self.own = ()


def test_draws_do_not_depend_on_pieces_or_bundles(load, planned):
    runs = []
    for plan in {}, {"pieces": 2}, {"pieces": 7}, {"bundled": 3}:
        planned(**plan)
        torch.manual_seed(0)
        runs.append(list(load(Seeded(250), 36)))
    assert all(as_bytes(run) == as_bytes(runs[0]) for run in runs)
    draws = torch.cat([batch["draws"] for batch in runs[0]])
    assert len(draws.unique()) == draws.numel()


def described(value):
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, (dict, collections.UserDict)):
        return type(value), [(key, described(item)) for key, item in value.items()]
    return (type(value), list(map(described, value))) if isinstance(value, (list, tuple)) else value


def image(index):
    return torch.arange(3 * 64 * 64.0).reshape(3, 64, 64) + index


SAMPLES = {
    "texts and numbers": lambda i: (f"text {i}", {"n": i, "x": i / 2, "name": b"%d" % i}, [i, -i]),
    "named": lambda i: Pair(np.full((2, 2), i), collections.OrderedDict(a=i % 2 == 0, b=[])),
    "two large leaves": lambda i: (image(i), -image(i), np.full(40_000, i)),
    "channels last": lambda i: image(i).permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "types that change": lambda i: i if i % 32 < 8 else i / 2,
    "keys that change": lambda i: {"a": i} | ({"b": i} if i % 32 > 7 else {}),
    "a text first": lambda i: "text" if i % 32 == 0 else i,
    "a mapping of its own": lambda i: collections.UserDict(a=i),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_pieces_are_joined_as_the_collation_would(name):
    samples = list(map(SAMPLES[name], range(32)))
    try:
        joined = Places(32, None).joined(
            [default_collate(samples[n : n + 8]) for n in (0, 8, 16, 24)]
        )
    except UnlikePiecesError:
        assert list(SAMPLES).index(name) >= 4
    else:
        assert described(joined) == described(default_collate(samples))


def test_divided_batches_are_the_local_ones(load, planned):
    planned(pieces=4)
    alike, changing = list(SAMPLES.values())[:4], SAMPLES["types that change"]
    for make in lambda i: [each(i) for each in alike], changing:
        ours, local = (list(kind(Numbers(74, make), 32)) for kind in (load, torchs_own))
        assert described(ours) == described(local)


def torchs_own(dataset, size):
    ranges = (range(n, min(n + size, len(dataset))) for n in range(0, len(dataset), size))
    return (default_collate([dataset[index] for index in indices]) for indices in ranges)


def test_numpy_batches_are_divided_too(service, planned):
    def make(index):
        return {"pid": os.getpid() * (index > 31), "x": (np.full(20_000, index), f"{index}")}

    planned(pieces=8)
    batches = list(dsrun.DataLoader(Numbers(32 * 9, make), 32, compute_config=service.config))
    expected = stack([make(index)["x"] for index in range(256, 288)])
    assert described(batches[-1]["x"]) == described(expected)
    assert max(len(set(batch["pid"])) for batch in batches) > 1


@pytest.mark.parametrize("plan", [{"pieces": 4}, {"bundled": 4}])
def test_errors_are_those_of_whole_batches(load, planned, plan):
    def make(index):
        return torch.zeros(2 if 176 <= index < 192 else 1) + 1 // (index - 90)

    planned(**plan)
    iterator, outcomes = iter(load(Numbers(32 * 8, make), 32)), []
    for _ in range(8):
        try:
            outcomes.append(len(next(iterator)))
        except Exception as error:
            outcomes.append(error)
    assert [n for n, outcome in enumerate(outcomes) if outcome != 32] == [2, 5]
    assert isinstance(outcomes[2], ZeroDivisionError)
    assert "Sample 90 " in str(outcomes[2])
    assert "equal size" in str(outcomes[5])


def test_a_bundles_batches_are_copied_before_their_memory_is_used_again(service, planned):
    memory = np.zeros(10_000)

    def collate(samples):
        memory[:] = samples[0]
        return memory

    planned(bundled=8)
    loader = dsrun.DataLoader(range(40), collate_fn=collate, compute_config=service.config)
    assert [set(batch) for batch in list(loader)] == [{n} for n in range(40)]


def test_a_sample_that_waits_for_the_trainer_does_not_hold_up_its_bundle(
    service, planned, tmp_path
):
    def make(index):
        if index == 13:
            wait_for_file(tmp_path / "step 9")
        return index

    planned(bundled=8)
    start = time.monotonic()
    for step in dsrun.DataLoader(Numbers(16, make), None, compute_config=service.config):
        (tmp_path / f"step {step}").touch()
    assert time.monotonic() - start < 25  # The sample gives up after 60 s.


class Device:
    """Stands in for pinned memory, and for copies to a GPU whose events have not yet come."""

    def __init__(self):
        self.blocks, self.copies, self.queue = {}, 0, []

    def allocate(self, _, size):
        block = torch.empty(size, dtype=torch.uint8)
        self.blocks[block.data_ptr()] = block
        return block.numpy()

    def __call__(self, batch):
        is_pinned = batch.untyped_storage().data_ptr() in self.blocks
        self.copies += not is_pinned
        return batch

    def start_copy(self, batch):
        self.queue.append((ctypes.c_float * batch.numel()).from_address(batch.data_ptr()))


@pytest.mark.parametrize(("pieces", "is_near"), list(itertools.product([1, 4], [True, False])))
def test_batches_arrive_in_pinned_memory_that_stays_as_it_is(
    load, planned, monkeypatch, pieces, is_near
):
    device = Device()
    planned(pieces=pieces)
    monkeypatch.setattr(pinning, "pinner", lambda _: device)
    if not is_near:
        monkeypatch.setattr(Channel, "is_local", property(lambda _: False, lambda *_: None), False)
    for batch in load(Numbers(32 * 12, lambda i: torch.full((10_000,), float(i))), 32):
        device.start_copy(batch)
    assert device.copies == 0
    assert np.concatenate(device.queue)[::10_000].tolist() == list(range(32 * 12))
