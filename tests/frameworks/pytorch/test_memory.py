"""Batches are the user's own, and a loader's memory ends with its pass or with the loader."""

import contextlib
import os

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import dsrun
from tests.client.loaders.datasets import Numbers
from tests.support import wait_until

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
