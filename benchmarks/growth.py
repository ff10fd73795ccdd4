"""How the service scales with more workers, and with more data."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

import dsrun
from benchmarks import peers, timing, workloads
from benchmarks.results import Result, in_turns

_WORKERS = 16
_FILES = 1000
_RECORDS = 50


def _more_workers(rounds: int) -> Result:
    def rate(config: dsrun.TfDataServiceConfig) -> float:
        sent = dsrun.send_to_data_service(workloads.waiting(), config)
        return timing.rate(sent, workloads.check_doubled, measure_s=6).per_s

    with peers.service(1) as one, peers.service(_WORKERS) as many:
        rates = in_turns({"one": lambda: rate(one), "many": lambda: rate(many)}, rounds)
    linear = [_WORKERS * figure for figure in rates["one"]]
    name = f"a pipeline that waits, {_WORKERS} workers"
    return Result(name, "elements/s", rates["many"], f"{_WORKERS} times one", linear, at_least=0.9)


def _write_files(folder: Path, count: int) -> None:
    for number in range(count):
        with tf.io.TFRecordWriter(str(folder / f"{number}.tfrecord")) as writer:
            for row in range(number * _RECORDS, (number + 1) * _RECORDS):
                writer.write(str(row).encode())


def _from_files(folder: Path, count: int) -> tf.data.Dataset:
    paths = [str(folder / f"{number}.tfrecord") for number in range(count)]
    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(count)
    ids = files.interleave(tf.data.TFRecordDataset).batch(workloads.ROW_BATCH)
    ids = ids.map(lambda text: tf.strings.to_number(text, tf.int64))
    return ids.map(lambda ids: (ids, ids % 251))


@contextlib.contextmanager
def _peak_mb(workers: list[dict[str, Any]]) -> Iterator[list[float]]:
    """How far the memory of this process, the workers and their runners rises above what it was."""
    inherited: dict[psutil.Process, int] = {}

    def find(is_new: bool) -> None:
        """A new runner's resident memory is its fork server's too, except for what is its own."""
        for process in {psutil.Process(), *peers.worker_processes(workers)} - inherited.keys():
            with contextlib.suppress(psutil.Error):
                info = process.memory_full_info()
                inherited[process] = info.rss - info.shared - info.uss * is_new

    def added_mb() -> float:
        added = 0
        for process, before in inherited.items():
            with contextlib.suppress(psutil.Error):
                info = process.memory_info()
                added += max(0, info.rss - info.shared - before)
        return added / 1e6

    def watch() -> None:
        for sample in itertools.count():
            if sample % 10 == 0:
                find(is_new=True)
            peak[0] = max(peak[0], added_mb())
            if done.wait(0.01):
                return

    find(is_new=False)
    peak, done = [0.0], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def _one_epoch(make: Callable[[], tf.data.Dataset], count: int) -> tuple[float, float]:
    """Seconds from the call to the epoch's end, and the memory that trainer and workers add."""
    with peers.service() as config:
        list(dsrun.send_to_data_service(tf.data.Dataset.range(9), config))  # Both sides warm up.
        dataset, workers = make(), config.compute_client().status()["workers"]
        gc.collect()
        with _peak_mb(workers) as peak:
            start = time.perf_counter()
            workloads.check_whole(dsrun.send_to_data_service(dataset, config), count)
            return time.perf_counter() - start, peak[0]


def _ten_times(
    name: str, make: Callable[[int], tf.data.Dataset], size: int, rows_each: int, rounds: int
) -> Iterator[Result]:
    sides = {
        str(n): functools.partial(_one_epoch, functools.partial(make, n), n * rows_each)
        for n in (10 * size, size)
    }
    large, small = (np.transpose(figures).tolist() for figures in in_turns(sides, rounds).values())
    for index, (what, unit) in enumerate([("time", "s"), ("added memory", "MB")]):
        title = f"{10 * size:,} {name}, {what}"
        yield Result(title, unit, large[index], f"{size:,}", small[index], at_most=11)


def measure(rounds: int) -> Iterator[Result]:
    yield _more_workers(rounds)
    rows = functools.partial(workloads.rows_in_memory, passes=1)
    yield from _ten_times("rows", rows, workloads.ROWS, 1, rounds)
    with tempfile.TemporaryDirectory() as folder:
        _write_files(Path(folder), 10 * _FILES)
        files = functools.partial(_from_files, Path(folder))
        yield from _ten_times("files", files, _FILES, _RECORDS, rounds)
