"""The pipelines that are measured. Every example carries its number, so arrivals can be checked."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

ROWS = 60_000
BATCH_BYTES = 32 * 224 * 224 * 3 * 4


def rows_in_memory() -> tf.data.Dataset:
    """Horovod's MNIST example, on noise of the same shape."""
    images = np.random.default_rng(0).integers(0, 256, (ROWS, 28, 28), np.uint8)
    images[:, 0, 0] = np.arange(ROWS) % 251
    dataset = tf.data.Dataset.from_tensor_slices((np.arange(ROWS), images))
    batches = dataset.repeat().shuffle(10_000).batch(128)
    return batches.map(lambda ids, x: (ids, tf.cast(x, tf.float32)))


def check_rows(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    ids, images = element
    np.testing.assert_array_equal(images[:, 0, 0], ids % 251)


def large_batches() -> tf.data.Dataset:
    """19 MB of floats each, as 32 decoded images are, and cheap to make."""
    noise = tf.random.stateless_uniform([32, 224, 224, 3], [0, 0])
    return tf.data.Dataset.range(1 << 20).map(lambda i: (i, noise + tf.cast(i, tf.float32)))


def check_batch(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    number, batch = element
    np.testing.assert_array_equal([tf.reduce_min(batch) >= float(number)], [True])
    np.testing.assert_array_equal([tf.reduce_max(batch) <= float(number) + 1], [True])


def ten_elements() -> tf.data.Dataset:
    return tf.data.Dataset.range(10)
