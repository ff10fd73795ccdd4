"""What a dataset costs besides its samples: a second loader's start, and copies of its arrays."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import dsrun.torch
from benchmarks.results import Result, in_turns

_BATCH, _RANKS, _GB = 32, 4, 1 << 30


def first_batch_s(
    dataset: Any, config: Any, rows_of: Callable[[Any], Any], **options: Any
) -> float:
    """Of a new loader: dsrun's, or without a `config` torch's. A row starts with its number."""
    time.sleep(1)  # The last loader's processes are ending.
    start = time.perf_counter()
    if config:
        loader = dsrun.torch.DataLoader(dataset, _BATCH, compute_config=config, **options)
    else:
        loader = torch.utils.data.DataLoader(dataset, _BATCH, num_workers=2, **options)
    iterator = iter(loader)
    batch, elapsed_s = next(iterator), time.perf_counter() - start
    np.testing.assert_array_equal(rows_of(batch)[:, 0], range(_BATCH))
    return elapsed_s


def _starts(rounds: int) -> Iterator[Result]:
    from benchmarks import (
        loaders,
        peers,
    )  # They import TensorFlow, which the collator's side must not.

    rows = torch.rand(34_000, 1000)
    rows[:, 0] = torch.arange(len(rows))
    first = functools.partial(first_batch_s, torch.utils.data.TensorDataset(rows), rows_of=min)
    with peers.service() as config:
        first(config), first(None)
        times = in_turns({"dsrun": lambda: first(config), "torch": lambda: first(None)}, rounds)
    row = functools.partial(Result, unit="s", peer_name="torch", at_most=2, moonshot=1)
    yield row("a second loader's first batch, 136 MB", ours=times["dsrun"], peer=times["torch"])

    sides = {side: functools.partial(loaders.with_frameworks, "collator", side) for side in times}
    times = loaders.rates_of(sides, rounds)
    name = "a second loader's first batch, a transformers collator"
    yield row(name, ours=times["dsrun"], peer=times["torch"])


class _Table:
    """Each sample reads all of the array's pages."""

    def __init__(self, size: int) -> None:
        self.values = np.random.default_rng(0).integers(0, 256, size, np.uint8)

    def __len__(self) -> int:
        return 64 * _RANKS

    def __getitem__(self, index: int) -> int:
        return int(self.values[index::4096].sum())


def _workers_gb(config: Any, size: int) -> float:
    from benchmarks import peers

    table = _Table(size)
    ranks = [
        dsrun.DataLoader(
            table, None, compute_config=config, rank=r, size=_RANKS, persistent_workers=True
        )
        for r in range(_RANKS)
    ]
    sums = sorted(value for loader in ranks for value in loader)
    np.testing.assert_array_equal(sums, sorted(map(table.__getitem__, range(len(table)))))
    processes = peers.worker_processes(config.compute_client().status()["workers"])
    return sum(process.memory_full_info().pss for process in processes) / _GB


def _copies() -> Result:
    from benchmarks import peers

    with peers.service(_RANKS) as config:
        small = _workers_gb(config, 1 << 20)
        added = _workers_gb(config, _GB) - small
    name = "a 1 GB array, 4 workers and 4 ranks, among the workers"
    return Result(name, "GB", [added], "the array", [1], at_most=1.3, moonshot=1.05)


def measure(rounds: int) -> Iterator[Result]:
    yield from _starts(rounds)
    yield _copies()
