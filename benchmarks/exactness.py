"""What exactly-once delivery costs: in calm, at a resume, and while workers are being killed."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf

import dsrun
from benchmarks import peers, photos, timing, workloads
from benchmarks.results import Result, in_turns
from dsrun.frameworks.tensorflow.plan.planner import make_plan
from dsrun.frameworks.tensorflow.trainer import send
from dsrun.frameworks.tensorflow.trainer.resuming.resumable_stream import ElementCounter

Config = dsrun.TfDataServiceConfig

_FILES, _RECORDS = 100, 16
_KILL_EVERY_S, _KILLS = 10.0, 2


@contextlib.contextmanager
def _without_labels() -> Iterator[None]:
    """As a stream that can't be exact is sent, and without the count that a state needs."""

    def plan(dataset: tf.data.Dataset, setting: Any) -> Any:
        return make_plan(dataset, dataclasses.replace(setting, wants_labels=False))

    def same(counter: ElementCounter, dataset: Any) -> Any:
        return dataset

    with (
        mock.patch.object(send, "make_plan", plan),
        mock.patch.multiple(ElementCounter, counting=same, counting_rows=same, noting_the_end=same),
    ):
        yield


def _overhead(
    local: tf.data.Dataset,
    check: Callable[[Any], None],
    config: Config,
    rounds: int,
    batch: int | None = None,
) -> dict[str, list[float]]:
    """Batches in a second. Each round has new runners, since their speed varies by some percent."""

    def rate(sending: Callable[[], contextlib.AbstractContextManager[None]]) -> float:
        with sending():
            sent = dsrun.send_to_data_service(local, config, ordered=False)
            batches = sent.batch(batch) if batch else sent
        return timing.rate(batches, check).per_s

    sides = {"exact": contextlib.nullcontext, "plain": _without_labels}
    return in_turns({name: functools.partial(rate, how) for name, how in sides.items()}, rounds)


def _costs(folder: Path, config: Config, rounds: int) -> Iterator[Result]:
    def row(name: str, unit: str, each: int, rates: dict[str, list[float]], goal: float) -> Result:
        exact, plain = ([each * rate for rate in rates[side]] for side in ("exact", "plain"))
        return Result(f"{name}, exact", unit, exact, "without labels", plain, at_least=goal)

    rates = _overhead(photos.batches(folder), photos.check, config, rounds)
    yield row("JPEG", "images/s", photos.BATCH, rates, 0.95)
    rates = _overhead(_from_records(folder, _FILES).repeat(), _check_photo, config, rounds)
    yield row("JPEG records", "images/s", photos.BATCH, rates, 0.95)
    rates = _overhead(workloads.rows_in_memory(), workloads.check_rows, config, rounds)
    yield row("60,000 rows in memory", "rows/s", workloads.ROW_BATCH, rates, 0.9)
    batch = workloads.SMALL_BATCH
    rates = _overhead(workloads.small_rows(), workloads.check_rows, config, rounds, batch)
    yield row("512-byte rows, in memory", "rows/s", batch, rates, 0.9)


def _write_records(folder: Path) -> None:
    """Each record is two digits and a photo. All names are links to one file."""
    with tf.io.TFRecordWriter(str(folder / "records")) as writer:
        for number in range(_RECORDS):
            writer.write(b"%02d" % number + (folder / f"{number}.jpg").read_bytes())
    for number in range(10 * _FILES):
        (folder / f"{number:04}").symlink_to("records")


def _from_records(folder: Path, files: int, *, shuffles: bool = True) -> tf.data.Dataset:
    def read(path: tf.Tensor) -> tf.data.Dataset:
        return tf.data.TFRecordDataset(path).map(lambda record: (path, record))

    def decode(path: tf.Tensor, record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        digits = tf.strings.substr(path, -4, 4), tf.strings.substr(record, 0, 2)
        file, index = (tf.strings.to_number(text, tf.int64) for text in digits)
        photo = tf.io.decode_jpeg(tf.strings.substr(record, 2, -1), 3)
        return file * _RECORDS + index, tf.image.resize(photo, (224, 224))

    paths = tf.data.Dataset.list_files([str(folder / f"{n:04}") for n in range(files)], shuffles)
    records = paths.interleave(read, 4)
    records = records.shuffle(128) if shuffles else records
    return records.map(decode, tf.data.AUTOTUNE).batch(photos.BATCH)


def _check_photo(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    np.testing.assert_array_less(1, np.std(element[1], axis=(1, 2, 3)))


def _numbers(batches: Iterable[Any]) -> list[int]:
    return [number for numbers, _ in batches for number in numbers.numpy().tolist()]


def _resume(folder: Path, files: int, config: Config, rounds: int, *, shuffles: bool) -> Result:
    """From send_to_data_service to the first batch."""

    def start(state: Any) -> tuple[Any, Iterator[Any]]:
        sent = dsrun.send_to_data_service(
            _from_records(folder, files, shuffles=shuffles), config, ordered=not shuffles
        )
        if state:
            sent.load_state_dict(state)
        return sent, iter(sent)

    sent, iterator = start(None)
    before = _numbers(itertools.islice(iterator, int(0.9 * files * _RECORDS / photos.BATCH)))
    saved = sent.state_dict()
    del sent, iterator

    def first_s(state: Any) -> float:
        time.sleep(1)  # The runners of the other side are ending.
        started = time.perf_counter()
        iterator = start(state)[1]
        first, elapsed_s = next(iterator), time.perf_counter() - started
        if state:
            seen = sorted(before + _numbers([first]) + _numbers(iterator))
            np.testing.assert_array_equal(seen, np.arange(files * _RECORDS))
        return elapsed_s

    times = in_turns({"resumed": lambda: first_s(saved), "fresh": lambda: first_s(None)}, rounds)
    name = f"first batch at 90% of {files:,} files, {'shuffled' if shuffles else 'ordered'}"
    return Result(name, "s", times["resumed"], "a fresh epoch", times["fresh"], at_most=3)


def _kills(folder: Path, config: Config, rounds: int) -> Result:
    victims = itertools.cycle(range(peers.WORKERS))

    def images_per_s(kills: bool) -> float:
        iterator = iter(dsrun.send_to_data_service(photos.batches(folder), config))
        for element in itertools.islice(iterator, 30):
            photos.check(element)
        steps, start = 0, time.perf_counter()
        for period in range(1, _KILLS + 1):
            if kills:
                worker = config.compute_client().status()["workers"][next(victims)]
                os.kill(worker["pid"], signal.SIGKILL)
            while time.perf_counter() - start < period * _KILL_EVERY_S:
                element, steps = next(iterator), steps + 1
        photos.check(element)
        return steps * photos.BATCH / (_KILLS * _KILL_EVERY_S)

    sides = {"kills": lambda: images_per_s(True), "calm": lambda: images_per_s(False)}
    rates, name = in_turns(sides, rounds), "JPEG, a worker killed every 10 s"
    return Result(name, "images/s", rates["kills"], "no kills", rates["calm"], at_least=0.85)


def measure(rounds: int) -> Iterator[Result]:
    restarts = "--max-restarts", _KILLS * rounds
    with tempfile.TemporaryDirectory() as name, peers.service(peers.WORKERS, *restarts) as config:
        photos.write(folder := Path(name))
        _write_records(folder)
        yield from _costs(folder, config, rounds)
        for shuffles, files in itertools.product([True, False], [_FILES, 10 * _FILES]):
            yield _resume(folder, files, config, rounds, shuffles=shuffles)
        yield _kills(folder, config, rounds)
