"""The pipelines that are measured. Every example carries its number, so arrivals can be checked."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

ROWS = 60_000
ROW_BATCH = 128
SMALL_ROWS = 200_000
SMALL_BATCH = 1024
BATCH_BYTES = 32 * 224 * 224 * 3 * 4
MEDIUM_BYTES = 100_000
SPARSE_BYTES = 256 * 1024 * 4
WAIT_S = 0.05


def numbered_rows(count: int, *shape: int) -> tf.data.Dataset:
    """Noise, whose first value is given by the row's number."""
    rows = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    rows.reshape(count, -1)[:, 0] = np.arange(count) % 251
    return tf.data.Dataset.from_tensor_slices((np.arange(count), rows))


def rows_in_memory(count: int = ROWS, passes: int | None = None) -> tf.data.Dataset:
    """Horovod's MNIST example, on noise of the same shape."""
    batches = numbered_rows(count, 28, 28).repeat(passes).shuffle(10_000).batch(ROW_BATCH)
    return batches.map(lambda ids, x: (ids, tf.cast(x, tf.float32)))


def small_rows(passes: int | None = None) -> tf.data.Dataset:
    """512 bytes each, with their number. The trainer batches them."""
    return numbered_rows(SMALL_ROWS, 504).repeat(passes)


def computed_rows(passes: int | None = None) -> tf.data.Dataset:
    """The same size, but each is made by a function of which dsrun can't know that it is quick."""
    numbers = tf.data.Dataset.range(SMALL_ROWS).repeat(passes)
    return numbers.map(lambda i: (i, tf.fill([504], tf.cast(i % 251, tf.uint8))))


def check_rows(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    ids, rows = element
    np.testing.assert_array_equal(rows.numpy().reshape(len(ids), -1)[:, 0], ids % 251)


def check_whole(batches: Iterable[Any], count: int) -> None:
    """Every row arrives once, with its own content."""
    seen = []
    for element in batches:
        check_rows(element)
        seen.append(element[0].numpy())
    np.testing.assert_array_equal(np.sort(np.concatenate(seen)), np.arange(count))


def noise(*shape: int) -> tf.data.Dataset:
    """Floats that can't be compressed, and are cheap to make."""
    values = tf.random.stateless_uniform(shape, [0, 0])
    return tf.data.Dataset.range(1 << 20).map(lambda i: (i, values + tf.cast(i, tf.float32)))


def large_batches() -> tf.data.Dataset:
    """19 MB each, as 32 decoded images are."""
    return noise(32, 224, 224, 3)


def mostly_zeros() -> tf.data.Dataset:
    """Padded sequences: seven eighths of each row are zeros."""
    values = tf.pad(tf.random.stateless_uniform([256, 128], [0, 0]), [[0, 0], [0, 896]])
    return tf.data.Dataset.range(1 << 20).map(lambda i: (i, values * tf.cast(i + 1, tf.float32)))


def check_noise(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    number, values = float(element[0]), element[1].numpy()
    np.testing.assert_array_equal([values.min() >= number, values.max() <= number + 1], True)


def check_zeros(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    number, values = float(element[0]), element[1].numpy()
    np.testing.assert_array_equal(values[:, 128:], 0)
    np.testing.assert_allclose(values[:, :128].mean(), (number + 1) / 2, rtol=0.02)


def waiting() -> tf.data.Dataset:
    """Each element takes 50 ms and no CPU, as a read from a slow store does."""

    def fetch(number: np.ndarray) -> np.ndarray:
        time.sleep(WAIT_S)
        return 2 * number

    return tf.data.Dataset.range(1 << 30).map(lambda i: (i, tf.numpy_function(fetch, [i], i.dtype)))


def check_doubled(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    np.testing.assert_array_equal(element[1], 2 * element[0])
