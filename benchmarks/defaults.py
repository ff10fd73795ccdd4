"""Pipelines on which keeping the local order costs most, with default arguments, against local."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import peers, photos, timing
from benchmarks.results import Result, in_turns

_FILES, _RECORDS, _TINY_FILES = 8, 2048, 1500
_MEASURE_S = 2.0

Dataset = tf.data.Dataset


def _records(folder: Path) -> Dataset:
    photos.write(folder)
    names, images = [f"{folder}/{n}.tfrecord" for n in range(_FILES)], sorted(folder.glob("*.jpg"))
    for file, name in enumerate(names):
        with tf.io.TFRecordWriter(name) as writer:
            for number in range(file, _RECORDS, _FILES):
                writer.write(b"%04d" % number + images[number % len(images)].read_bytes())

    def decode(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        image = tf.io.decode_jpeg(tf.strings.substr(record, 4, -1), 3)
        return tf.strings.substr(record, 0, 4), tf.image.resize(image, (224, 224))

    records = Dataset.from_tensor_slices(names).interleave(tf.data.TFRecordDataset, 4)
    shuffled = records.shuffle(1000, seed=1).repeat()
    return shuffled.map(decode, tf.data.AUTOTUNE).batch(photos.BATCH)


def _strings(_: Path) -> Dataset:
    lines = Dataset.range(400).map(
        lambda n: tf.strings.as_string(n + tf.range(1000, dtype=n.dtype))
    )
    return lines.flat_map(Dataset.from_tensor_slices)


def _tiny_files(folder: Path) -> Dataset:
    names = [folder / f"{number}.txt" for number in range(_TINY_FILES)]
    for name in names:
        name.write_text(f"{name.stem}\n")
    files = Dataset.from_tensor_slices(list(map(str, names)))
    return files.interleave(tf.data.TextLineDataset, 4).batch(100)


def _windows(_: Path) -> Dataset:
    series = np.arange(20_000 * 14, dtype=np.float32).reshape(-1, 14)
    return keras.utils.timeseries_dataset_from_array(series, None, 10, batch_size=32)


def _cached_images(folder: Path) -> Dataset:
    def decode(path: tf.Tensor) -> tf.Tensor:
        image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (80, 80))
        return tf.cast(image, tf.uint8)

    photos.write(folder)
    paths = Dataset.from_tensor_slices(sorted(map(str, folder.glob("*.jpg")))).repeat().take(1200)
    return paths.map(decode, tf.data.AUTOTUNE).cache().shuffle(1200, seed=1).batch(photos.BATCH)


def _epochs_per_s(dataset: Dataset) -> float:
    epochs, start = 0, time.perf_counter()
    while (elapsed_s := time.perf_counter() - start) < _MEASURE_S:
        epochs += bool(sum(1 for _ in dataset))
    return epochs / elapsed_s


def _check_epochs(sent: Dataset, local: Dataset) -> None:
    for _ in range(2):
        np.testing.assert_equal(*(list(each.as_numpy_iterator()) for each in (sent, local)))


def _shuffled_records(send: peers.Send, folder: Path, rounds: int) -> Iterator[Result]:
    local = _records(folder)
    datasets = {"dsrun": send(local), "local": local}
    np.testing.assert_equal(*(list(d.take(3).as_numpy_iterator()) for d in datasets.values()))

    def check(element: Any) -> None:
        np.testing.assert_equal(element[1].shape, (photos.BATCH, 224, 224, 3))

    sides = {name: functools.partial(timing.rate, each, check) for name, each in datasets.items()}
    rates, name = in_turns(sides, rounds).values(), "shuffled JPEG records"
    ours, theirs = ([photos.BATCH * rate.per_s for rate in side] for side in rates)
    yield Result(name, "images/s", ours, "local", theirs, at_least=0.9, moonshot=1.0)
    ours, theirs = ([1e3 * rate.cpu_s_each / photos.BATCH for rate in side] for side in rates)
    yield Result(f"{name}, trainer CPU", "ms an image", ours, "local", theirs, None, 0.1, 0.05)


# Each has the size of the batches that the trainer makes, its target and its moonshot.
_FINITE: dict[str, tuple[Callable[[Path], Dataset], int, float, float]] = {
    "400,000 short strings, batched by the trainer": (_strings, 1000, 0.5, 0.9),
    "1,500 tiny files": (_tiny_files, 0, 0.7, 1.0),
    "20,000 windows of a time series": (_windows, 0, 0.8, 1.0),
    "1,200 small images, cached": (_cached_images, 0, 0.7, 0.9),
}


def measure(rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder, peers.ours() as send:
        yield from _shuffled_records(send, Path(folder), rounds)
        for name, (make, batch, target, moonshot) in _FINITE.items():
            local = make(Path(folder))
            pair = [each.batch(batch) if batch else each for each in (send(local), local)]
            _check_epochs(*pair)
            sides = {key: functools.partial(_epochs_per_s, d) for key, d in zip("ab", pair)}
            ours, theirs = in_turns(sides, rounds).values()
            yield Result(name, "epochs/s", ours, "local", theirs, target, None, moonshot)
