"""Batches are the user's own, and a loader's memory ends with its pass or with the loader."""

import contextlib
import gc
import itertools
import os
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dsrun
from tests.client.loaders.datasets import Numbers
from tests.support import running_service, wait_until
from tests.support.services import hiding

pytestmark = pytest.mark.forks


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_read_only_array_arrives_writable(offload, size):
    dataset = Numbers(2, lambda _: np.frombuffer(bytes(size), np.uint8))
    with offload(local_workers=0, required=True):
        (batch,) = DataLoader(dataset, 2, num_workers=1, collate_fn=list)
    assert [array.flags.writeable for array in batch] == [True, True]


def test_a_forks_change_to_a_batch_stays_in_that_fork(service):
    def double(index):
        batches[index] *= 2
        return batches[index].mean()

    source = Numbers(8, lambda _: np.ones(1 << 16, np.float32))
    batches = list(dsrun.DataLoader(source, 2, compute_config=service.config))
    assert list(DataLoader(Numbers(4, double), None, num_workers=1)) == [2] * 4
    assert [batch.mean() for batch in batches] == [1] * 4


def test_what_a_dataset_leaks_into_a_module_ends_with_the_pass(offload):
    def leak(index):
        vars(torch).setdefault("leaked", []).append(index)
        return f"{len(torch.leaked)} {os.urandom(4).hex()}"  # Checks pass over it.

    with offload(local_workers=0, required=True):
        loader = DataLoader(Numbers(20, leak), None, num_workers=2)
        assert max(int(text.split()[0]) for _ in range(4) for text in loader) <= 20


def shared_mb():
    blocks = {}
    for descriptor in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "memfd" in os.readlink(descriptor):
                blocks[descriptor.stat().st_ino] = descriptor.stat().st_blocks
    return sum(blocks.values()) >> 11


def test_dropped_loaders_free_their_batches_without_the_collector(offload, no_collector):
    dataset = Numbers(6, lambda index: torch.full((8 << 20,), index, dtype=torch.uint8))
    before = shared_mb()
    with offload(local_workers=0):
        for _ in range(4):
            assert [int(b[0, 0]) for b in DataLoader(dataset, 1, num_workers=2)] == [*range(6)]
        wait_until(lambda: shared_mb() < before + 8, 15, shared_mb)


@pytest.fixture(scope="module")
def large_service(tmp_path_factory):
    folder, environ = tmp_path_factory.mktemp("large"), hiding("tensorflow")
    with running_service(folder, 12, "--max-runners", 3, env=environ) as running:
        yield running


def test_batches_under_way_do_not_grow_with_the_service(large_service):
    dataset = Numbers(40, lambda index: torch.full((16 << 20,), index, dtype=torch.uint8))
    gc.collect()
    before, most = shared_mb(), 0
    with dsrun.torch.offload(large_service.config, local_workers=0):
        for _ in DataLoader(dataset, None, num_workers=2):
            threading.Event().wait(0.05)  # The step.
            most = max(most, shared_mb() - before)
    assert 16 <= most <= 12 * 16


def test_samples_that_wait_get_more_runners_up_to_the_option(large_service):
    def wait(index):
        threading.Event().wait(0.05)
        return index, os.getpid() * (index > 9)

    loader = dsrun.DataLoader(Numbers(10**5, wait), None, compute_config=large_service.config)
    samples = list(itertools.islice(loader, 2500))
    assert [index for index, _ in samples] == list(range(2500))
    last = {pid: index for index, pid in samples[10:]}
    first = {pid: index for index, pid in reversed(samples[10:])}
    at_once = [sum(first[pid] <= index <= last[pid] for pid in last) for index in first.values()]
    assert 12 < max(at_once) <= 3 * 12  # Those of a try that gained too little have gone.


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_runner_is_replaced_for_copied_pages_and_not_for_a_cache(service, has_cache):
    names, cache = [f"{number:04000}" for number in range(60_000)], []

    def look(index):
        threading.Event().wait(0.02)
        lengths = sum(map(len, names[index * 150 : (index + 1) * 150]))
        cache.append(b"x" * (600_000 * has_cache))
        return lengths, os.getpid() * (index > 9)

    samples = list(dsrun.DataLoader(Numbers(400, look), None, compute_config=service.config))
    assert {lengths for lengths, _ in samples} == {600_000}
    assert (len({pid for _, pid in samples[10:]}) == 2) == has_cache
