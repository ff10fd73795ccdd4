"""Workloads with so little work in them that dsrun's own cost for each batch decides."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

import dsrun
from benchmarks import peers, timing, workloads
from benchmarks.python_workloads import Waiting
from benchmarks.results import Result, in_turns

_STEP_S = 0.002
_NUMBERS = 1000
_ONE_RUNNER = "--max-runners", 1  # Waits stand in for work.


def _all_cpu_s(processes: list[psutil.Process]) -> float:
    return time.process_time() + sum(sum(each.cpu_times()[:2]) for each in processes)


def _cheap_numbers(config: dsrun.TfDataServiceConfig, rounds: int) -> Result:
    def us_a_batch(dataset: tf.data.Dataset) -> float:
        iterator = iter(dataset)
        seen = list(itertools.islice(iterator, 500))
        running = peers.worker_processes(config.compute_client().status()["workers"])
        before_s = _all_cpu_s(running)
        seen += itertools.islice(iterator, 4000)
        used_s = _all_cpu_s(running) - before_s
        np.testing.assert_equal(len(np.unique(seen)), len(seen) * _NUMBERS)
        return 1e6 * used_s / 4000

    local = tf.data.Dataset.range(10**9).shuffle(10**4).batch(_NUMBERS)
    sent = dsrun.send_to_data_service(local, config)
    us = in_turns({"dsrun": lambda: us_a_batch(sent), "local": lambda: us_a_batch(local)}, rounds)
    name = "range(10**9).shuffle(10**4).batch(1000), all CPU"
    return Result(name, "us a batch", us["dsrun"], "local", us["local"], at_most=4, moonshot=2)


def _tokens() -> tf.data.Dataset:
    def sentence(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return number, tf.fill([10 + number % 90], number % 251)

    return tf.data.Dataset.range(10**6).repeat().map(sentence).padded_batch(32)


def _steps(config: dsrun.TfDataServiceConfig, rounds: int) -> Result:
    def timed() -> float:
        start = time.perf_counter()
        sum(range(10**6))
        return time.perf_counter() - start

    work = range(int(10**6 * _STEP_S / min(timed() for _ in range(9))))

    def steps_per_s(dataset: tf.data.Dataset) -> float:
        """sum() holds the interpreter lock throughout."""
        return timing.rate(((batch, sum(work))[0] for batch in dataset), workloads.check_rows).per_s

    local = workloads.numbered_rows(8192, 1016).repeat().shuffle(1000).batch(128).prefetch(2)
    sent = dsrun.send_to_data_service(local, config)
    rates = in_turns(
        {"dsrun": lambda: steps_per_s(sent), "local": lambda: steps_per_s(local)}, rounds
    )
    name = "128 KB batches, a step that holds the GIL for 2 ms"
    return Result(name, "steps/s", rates["dsrun"], "local", rates["local"], 0.92, moonshot=0.98)


def _open_shape(config: dsrun.TfDataServiceConfig, rounds: int) -> Result:
    datasets = {"dsrun": dsrun.send_to_data_service(_tokens(), config), "local": _tokens()}
    rates = in_turns(
        {k: lambda d=d: timing.rate(d, workloads.check_rows).per_s for k, d in datasets.items()},
        rounds,
    )
    name = "batches of 32 token rows, of open shape"
    return Result(name, "batches/s", rates["dsrun"], "local", rates["local"], 0.7, moonshot=0.9)


def _check_sample(batch: Any) -> None:
    np.testing.assert_array_equal(batch[0], batch[1][:, 0])


def _many_workers(rounds: int) -> Iterator[Result]:
    def stream(config: dsrun.TfDataServiceConfig) -> Callable[[], timing.Rate]:
        sent = dsrun.send_to_data_service(workloads.waiting(), config, ordered=False)
        return functools.partial(timing.rate, sent, workloads.check_doubled, warm_up_s=3)

    def loader(config: dsrun.TfDataServiceConfig) -> Callable[[], timing.Rate]:
        batches = dsrun.DataLoader(Waiting(10**6), 2, compute_config=config)
        return functools.partial(timing.rate, batches, _check_sample, warm_up_s=3)

    with peers.service(32, *_ONE_RUNNER) as many, peers.service(2, *_ONE_RUNNER) as few:
        for kind in stream, loader:
            rates = in_turns({"32": kind(many), "2": kind(few)}, rounds)
            ours, peer = ([1e3 * rate.cpu_s_each for rate in rates[side]] for side in rates)
            name = f"a {kind.__name__} on 32 waiting workers, trainer CPU"
            yield Result(name, "ms a batch", ours, "2 workers", peer, at_most=1.3, moonshot=1)


def measure(rounds: int) -> Iterator[Result]:
    with peers.service() as config:
        for row in _cheap_numbers, _open_shape, _steps:
            yield row(config, rounds)
    yield from _many_workers(rounds)
