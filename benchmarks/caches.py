"""Pipelines with cache(), in the epochs after the first, against the same pipeline run locally."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import peers, photos, workloads
from benchmarks.results import Result, in_turns

_PHOTOS, _FILES, _MEASURE_S = 2048, 64, 3.0


def _rate(dataset: tf.data.Dataset, count: int) -> float:
    """Examples in a second, over whole epochs, each of which is checked."""
    epochs, start = [], time.perf_counter()
    while (elapsed_s := time.perf_counter() - start) < _MEASURE_S:
        epochs.append([numbers for numbers, _ in dataset])
    for epoch in epochs:
        np.testing.assert_array_equal(np.sort(np.concatenate(epoch)), np.arange(count))
    return len(epochs) * count / elapsed_s


def _guide(encoded: tf.data.Dataset) -> tf.data.Dataset:
    """Decode, cache, shuffle, augment, as TensorFlow's guide has it."""
    decoded = encoded.map(
        lambda n, data: (n, tf.image.resize(tf.io.decode_jpeg(data, 3), (224, 224))),
        tf.data.AUTOTUNE,
    )
    flipped = (
        decoded.cache()
        .shuffle(1000)
        .map(lambda n, x: (n, tf.image.random_flip_left_right(x)), tf.data.AUTOTUNE)
    )
    return flipped.batch(photos.BATCH).prefetch(tf.data.AUTOTUNE)


def _photos(folder: Path) -> tf.data.Dataset:
    paths = tf.data.Dataset.from_tensor_slices(list(map(str, sorted(folder.glob("*.jpg")))))
    numbered = paths.repeat().take(_PHOTOS).enumerate()
    return _guide(numbered.map(lambda n, path: (n, tf.io.read_file(path))))


def _records(folder: Path) -> tf.data.Dataset:
    names, images = (
        [str(folder / f"{file}.tfrecord") for file in range(_FILES)],
        sorted(folder.glob("*.jpg")),
    )
    for file, name in enumerate(names):
        with tf.io.TFRecordWriter(name) as writer:
            for number in range(file, _PHOTOS, _FILES):
                writer.write(b"%04d" % number + images[number % len(images)].read_bytes())

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        number = tf.strings.to_number(tf.strings.substr(record, 0, 4), tf.int64)
        return number, tf.strings.substr(record, 4, -1)

    return _guide(tf.data.TFRecordDataset(names, num_parallel_reads=4).map(parse))


def _rows() -> tf.data.Dataset:
    """As the TFDS tutorial reads MNIST."""
    rows = workloads.numbered_rows(workloads.ROWS, 28, 28)
    scaled = rows.map(lambda n, x: (n, tf.cast(x, tf.float32) / 255), tf.data.AUTOTUNE)
    return (
        scaled.cache().shuffle(workloads.ROWS).batch(workloads.ROW_BATCH).prefetch(tf.data.AUTOTUNE)
    )


def measure(rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name, peers.ours() as send:
        photos.write(folder := Path(name))
        for title, make, count in [
            ("JPEG", functools.partial(_photos, folder), _PHOTOS),
            ("JPEG records", functools.partial(_records, folder), _PHOTOS),
            ("60,000 rows", _rows, workloads.ROWS),
        ]:
            datasets = {"dsrun": send(make()), "local": make()}
            sides = {key: functools.partial(_rate, each, count) for key, each in datasets.items()}
            rates = {key: later for key, (_, *later) in in_turns(sides, 1 + rounds).items()}
            row = f"{title}, cached", "examples/s", rates["dsrun"], "local", rates["local"]
            yield Result(*row, at_least=0.7, moonshot=0.9)
            del datasets, sides
