"""Throughput on one host, against the stock service, the local pipeline and a bare socket."""

from __future__ import annotations

import functools
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from benchmarks import peers, photos, timing, workloads
from benchmarks.results import Result, in_turns

_SENDER = """
import os, socket, sys
data = os.urandom(int(sys.argv[2]))
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as peer:
    while True:
        peer.sendall(data)
"""


def _plain_tcp() -> timing.Rate:
    """One process sends the same batch again and again, and this one reads it into one buffer."""
    buffer = bytearray(workloads.BATCH_BYTES)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [sys.executable, "-c", _SENDER, str(listener.getsockname()[1]), str(len(buffer))]
        with subprocess.Popen(argv) as sender, listener.accept()[0] as peer:
            received, start = 0, time.perf_counter()
            while (elapsed_s := time.perf_counter() - start) < 3:
                received += peer.recv_into(buffer, 0, socket.MSG_WAITALL)
            sender.kill()
    return timing.Rate(received / len(buffer) / elapsed_s, 0.0)


def _rates(
    local: tf.data.Dataset,
    check: Callable[[Any], None],
    rounds: int,
    then: Callable[[tf.data.Dataset], tf.data.Dataset] = lambda dataset: dataset,
    whole: tuple[tf.data.Dataset, int] | None = None,
    **others: Callable[[], timing.Rate],
) -> dict[str, list[timing.Rate]]:
    """On new services, since the stock one keeps what each abandoned epoch held."""
    with peers.ours() as ours, peers.stock() as stock:
        if whole:
            workloads.check_whole(then(ours(whole[0])), whole[1])
        datasets = {"dsrun": ours(local), "stock": stock(local), "local": local}
        sides = {k: functools.partial(timing.rate, then(d), check) for k, d in datasets.items()}
        return in_turns({**sides, **others}, rounds)


def _row(
    name: str, unit: str, each: float, rates: dict[str, list[timing.Rate]], peer: str, **goal: Any
) -> Result:
    ours, theirs = ([each * rate.per_s for rate in rates[side]] for side in ("dsrun", peer))
    return Result(name, unit, ours, peer, theirs, **goal)


def _rows(rounds: int) -> Iterator[Result]:
    whole = workloads.rows_in_memory(passes=1), workloads.ROWS
    rates = _rates(workloads.rows_in_memory(), workloads.check_rows, rounds, whole=whole)
    row = functools.partial(_row, "60,000 rows in memory", "rows/s", workloads.ROW_BATCH, rates)
    yield row("stock", at_least=25)
    yield row("local", at_least=0.85, moonshot=1.0)


def _small_rows(rounds: int) -> Iterator[Result]:
    def batched(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.batch(workloads.SMALL_BATCH)

    for name, make in ("in memory", workloads.small_rows), ("computed", workloads.computed_rows):
        whole = make(1), workloads.SMALL_ROWS
        rates = _rates(make(), workloads.check_rows, rounds, batched, whole)
        row = functools.partial(_row, f"512-byte rows, {name}", "rows/s", workloads.SMALL_BATCH)
        if make is workloads.small_rows:
            yield row(rates, "stock", at_least=100, moonshot=300)
        else:  # The local pipeline itself is far from 100 times the stock service.
            yield row(rates, "local", moonshot=0.8)


def _large_batches(rounds: int) -> Iterator[Result]:
    others = {"plain TCP": _plain_tcp}
    rates = _rates(workloads.large_batches(), workloads.check_noise, rounds, **others)
    row = functools.partial(_row, "19 MB float batches", "MB/s", workloads.BATCH_BYTES / 1e6, rates)
    yield row("stock", at_least=2)
    yield row("plain TCP", moonshot=0.8)


def _photos(rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        photos.write(Path(folder))
        rates = _rates(photos.batches(Path(folder)), photos.check, rounds)
    yield _row("JPEG", "images/s", photos.BATCH, rates, "stock", at_least=1.4)
    yield _row("JPEG", "images/s", photos.BATCH, rates, "local", at_least=0.9, moonshot=0.97)
    ours, local = (
        [1e3 * r.cpu_s_each / photos.BATCH for r in rates[s]] for s in ("dsrun", "local")
    )
    yield Result(
        "JPEG, trainer CPU", "ms an image", ours, "local", local, at_most=0.05, moonshot=0.02
    )


def _short_epoch(rounds: int) -> Iterator[Result]:
    with peers.ours() as ours, peers.stock() as stock:
        sent = {"dsrun": ours(tf.data.Dataset.range(10)), "stock": stock(tf.data.Dataset.range(10))}
        sides = {k: lambda d=d: 1e3 * timing.epoch_s(d, list(range(10))) for k, d in sent.items()}
        times = in_turns(sides, rounds)
    yield Result(
        "an epoch of 10 elements", "ms", times["dsrun"], "stock", times["stock"], None, 0.2
    )


def measure(rounds: int) -> Iterator[Result]:
    for rows in _rows, _small_rows, _large_batches, _photos, _short_epoch:
        yield from rows(rounds)
