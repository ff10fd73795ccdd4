"""How soon an elastic service fits its trainer, and how long a lost coordinator holds one up.

A step and a sample are both waits, so that two cores can stand in for ten.
"""

from __future__ import annotations

import collections
import itertools
import os
import signal
import time
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import dsrun
from benchmarks import peers
from benchmarks.python_workloads import FED_BATCH, Waiting
from benchmarks.results import Result

_STEP_S = 0.02  # As long as one sample, so a batch keeps eight workers busy.
_NEED, _MOST = FED_BATCH, 32
_FED, _FED_FOR_S = 0.05, 3.0
_GIVE_UP_S = 180.0
_STEADY_S = 20.0


class _Trainer:
    """Takes batches, checks their order, and knows its share of waiting in the last seconds."""

    def __init__(self, config: dsrun.TfDataServiceConfig) -> None:
        self._client = config.compute_client()
        self._batches = iter(dsrun.DataLoader(Waiting(10**6), FED_BATCH, compute_config=config))
        self._taken = 0
        self._steps: collections.deque[tuple[float, float]] = collections.deque()

    def train(self, seconds: float, step_s: float) -> float:
        """The share of the last _FED_FOR_S that it has spent waiting."""
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end:
            indices, _ = next(self._batches)
            self._steps.append((start, time.perf_counter() - start))
            np.testing.assert_array_equal(indices, range(self._taken, self._taken + FED_BATCH))
            self._taken += FED_BATCH
            time.sleep(step_s)
        while self._steps[0][0] < end - _FED_FOR_S:
            self._steps.popleft()
        return sum(waited_s for _, waited_s in self._steps) / (start - self._steps[0][0])

    def workers(self) -> int:
        return sum(worker["state"] == "up" for worker in self._client.status()["workers"])


def _fit() -> tuple[float, int, int, float]:
    with peers.service(1, "--max-runners", 1, launch=("--max-np", _MOST)) as config:
        start, trainer, most = time.perf_counter(), _Trainer(config), 1
        while trainer.train(0.5, _STEP_S) >= _FED and time.perf_counter() - start < _GIVE_UP_S:
            most = max(most, trainer.workers())
        fed_s = time.perf_counter() - start
        trainer.train(_STEADY_S, _STEP_S)
        most, start = max(most, trainer.workers()), time.perf_counter()
        while trainer.workers() == most and time.perf_counter() - start < _GIVE_UP_S:
            trainer.train(1, 2 * _STEP_S)
        waiting = trainer.train(_STEADY_S / 2, 2 * _STEP_S)
        return fed_s, most, trainer.workers(), 100 * waiting


def _longest_wait_s(numbers: Iterable[Any], config: dsrun.TfDataServiceConfig) -> float:
    """Between two elements, around the kill of the coordinator's rank."""
    seen, longest_s, iterator = [], 0.0, iter(numbers)
    seen += itertools.islice(iterator, 50)
    os.kill(config.compute_client().status()["dispatchers"][0]["agent_pid"], signal.SIGKILL)
    before = time.perf_counter()
    for number in iterator:
        seen.append(number)
        longest_s, before = max(longest_s, time.perf_counter() - before), time.perf_counter()
    np.testing.assert_array_equal(sorted(seen), range(len(seen)))
    return longest_s


def _move(rounds: int) -> Iterator[Result]:
    rows = tf.data.Dataset.range(5000).map(lambda row: tf.fill([10_000], row))
    waits: dict[str, list[float]] = {"tf.data": [], "DataLoader": []}
    for _ in range(rounds):
        with peers.service(4) as config:
            sent = dsrun.send_to_data_service(rows, config, ordered=False)
            waits["tf.data"].append(_longest_wait_s((int(row[0]) for row in sent), config))
            loader = dsrun.DataLoader(Waiting(400), compute_config=config)
            waits["DataLoader"].append(_longest_wait_s((int(i[0]) for i, _ in loader), config))
    for name, times in waits.items():
        yield Result(
            f"{name}: longest wait when the coordinator is killed",
            "s",
            times,
            "limit",
            [10.0],
            at_most=1,
        )


def measure(rounds: int) -> Iterator[Result]:
    fed_s, grown, shrunk, waiting = zip(*(_fit() for _ in range(rounds)))
    yield Result(
        "from 1 worker until a trainer that needs 8 is fed", "s", fed_s, "limit", [30.0], at_most=1
    )
    yield Result("workers that it grows to", "count", grown, "needed", [_NEED], at_most=1.25)
    yield Result(
        "workers once the need has halved", "count", shrunk, "needed", [_NEED / 2], at_most=1.25
    )
    yield Result(
        "the trainer's wait after that", "% of its time", waiting, "limit", [100 * _FED], at_most=1
    )
    yield from _move(rounds)
