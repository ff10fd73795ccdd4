"""What further trainers of one stream cost the workers."""

from __future__ import annotations

import functools
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil
import tensorflow as tf

import dsrun
from benchmarks import peers, photos
from benchmarks.results import Result, in_turns

# Warm-up fills the cache, as it is for all but the first seconds of a real sweep.
_WARM_UP_STEPS = 60
_STEPS = 80


def _workers(config: dsrun.TfDataServiceConfig) -> list[psutil.Process]:
    return peers.worker_processes(config.compute_client().status()["workers"])


def sweep_cpu_ms(trainers: int) -> float:
    """The workers' CPU time for each image of a stream that `trainers` all read."""
    with peers.service() as config, tempfile.TemporaryDirectory() as folder:
        photos.write(Path(folder))
        dataset, job = photos.batches(Path(folder)), secrets.token_hex(4)
        iterators = [
            iter(dsrun.send_to_data_service(dataset, config, job_name=job, trainer_id=str(number)))
            for number in range(trainers)
        ]
        for steps in _WARM_UP_STEPS, _STEPS:
            workers = _workers(config)
            before_s = sum(sum(worker.cpu_times()[:2]) for worker in workers)
            for _ in range(steps):
                elements = [next(iterator) for iterator in iterators]
                if len({paths[0].numpy() for paths, _ in elements}) != 1:
                    raise AssertionError("The trainers of a sweep got different batches.")
        used_s = sum(sum(worker.cpu_times()[:2]) for worker in workers) - before_s
        iterators.clear()  # Or they would prefetch on while the files and the service go.
        photos.check(elements[-1])
        return 1000 * used_s / (_STEPS * photos.BATCH)


def dds_memory_mb(ranks: int) -> float:
    """The workers' own memory while `ranks` readers share a job with a 200 MB shuffle buffer."""
    rows = tf.data.Dataset.range(10**9).map(lambda number: tf.fill([12_500], number))
    with peers.service() as config:
        address = config.dispatcher_addresses[0]
        job = dsrun.dds.register_dataset(rows.shuffle(2000).batch(8), address)
        iterators = [
            iter(dsrun.dds.distribute_from_dataset_id(address, *job)) for _ in range(ranks)
        ]
        for _ in range(400 // ranks):
            for iterator in iterators:
                next(iterator)
        used_mb = sum(worker.memory_full_info().uss for worker in _workers(config)) / 1e6
        del iterators, iterator  # Or they would read on while the service goes.
        return used_mb


def measure(rounds: int) -> Iterator[Result]:
    for name, unit, cost, most in [
        ("four sweep trainers, workers' CPU", "ms an image", sweep_cpu_ms, 1.4),
        ("four dds readers, workers' memory", "MB", dds_memory_mb, 1.3),
    ]:
        costs = in_turns({str(n): functools.partial(cost, n) for n in (4, 1)}, rounds)
        yield Result(name, unit, costs["4"], "one", costs["1"], at_most=most)
