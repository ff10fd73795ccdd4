"""What surviving faults costs: a restart's time, the journal, and what epochs leave behind."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

import dsrun
from benchmarks import peers, timing, workloads
from benchmarks.results import Result, in_turns

_STEADY_S = 10.5  # Failures that follow one another more closely make a worker back off.
_SETTLE_S = 4.0


def _with_maker(value: tf.Tensor) -> tf.Tensor:
    stat = tf.io.read_file(tf.where(value < 0, "", "/proc/self/stat"))
    return tf.strings.to_number(tf.strings.split(stat)[0], tf.int64)


def _restart(rounds: int) -> Result:
    """From the signal until the trainer holds an element of the new process, in a running epoch."""
    times = []
    with peers.service(2, "--max-restarts", rounds) as config:
        sent = dsrun.send_to_data_service(tf.data.Dataset.range(1 << 40).map(_with_maker), config)
        makers = map(int, sent)
        for _ in range(rounds):
            start = time.perf_counter()
            while time.perf_counter() - start < _STEADY_S:
                next(makers)
            workers = config.compute_client().status()["workers"]
            known = {process.pid for process in peers.worker_processes(workers)}
            start = time.perf_counter()
            os.kill(workers[1]["pid"], signal.SIGKILL)
            next(pid for pid in makers if pid not in known)
            times.append(time.perf_counter() - start)
        del makers, sent
    return Result("a killed worker serves again", "s", times, "limit", [3.0], at_most=1)


def _journal(rounds: int) -> Result:
    """The journal can't be turned off. In memory, its syncs cost nothing."""
    Path("build").mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        folders = [tempfile.TemporaryDirectory(dir=place) for place in ("build", "/dev/shm")]
        on_disk, in_memory = (
            stack.enter_context(peers.service(2, "--work-dir", stack.enter_context(folder)))
            for folder in folders
        )

        def rate(config: dsrun.TfDataServiceConfig) -> float:
            sent = dsrun.send_to_data_service(workloads.rows_in_memory(), config)
            return workloads.ROW_BATCH * timing.rate(sent, workloads.check_rows).per_s

        rates = in_turns({"disk": lambda: rate(on_disk), "memory": lambda: rate(in_memory)}, rounds)
    name, peer = "60,000 rows, journal on disk", "journal in memory"
    return Result(name, "rows/s", rates["disk"], peer, rates["memory"], at_least=0.9)


def _leftovers() -> Iterator[Result]:
    with peers.service() as config:
        status = config.compute_client().status()
        rows = workloads.numbered_rows(2000, 28, 28)
        rows = rows.map(lambda i, x: (i, tf.pad(x, [[0, 4], [0, 4]])), tf.data.AUTOTUNE)
        sent = dsrun.send_to_data_service(rows.shuffle(1000).batch(100), config)

        def after(epochs: int) -> tuple[float, float]:
            for _ in range(epochs):
                workloads.check_whole(sent, 2000)
                workloads.check_rows(*itertools.islice(sent, 1))
            time.sleep(_SETTLE_S)
            workers = peers.worker_processes(status["workers"])
            return (
                sum(worker.memory_full_info().uss for worker in workers) / 1e6,
                sum(worker.num_threads() for worker in workers),
            )

        early, late = after(50), after(450)
    for index, (what, unit) in enumerate([("memory", "MB"), ("threads", "count")]):
        name = f"workers' {what} after 1,000 epochs, half abandoned"
        yield Result(name, unit, [late[index]], "after 100", [early[index]], at_most=1.2)


def measure(rounds: int) -> Iterator[Result]:
    yield _restart(rounds)
    yield _journal(rounds)
    yield from _leftovers()
