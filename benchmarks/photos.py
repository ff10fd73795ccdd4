"""The JPEG workload: 500x375 photos, decoded and resized to 224x224."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
import tensorflow as tf

BATCH = 32
_PHOTOS = 256


def write(folder: Path) -> None:
    """Different parts of scikit-learn's two sample photos."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    for number, photo in zip(range(_PHOTOS), itertools.cycle(load_sample_images().images)):
        top, left = number % 50, number // 2
        part = Image.fromarray(photo[top : top + 375, left : left + 500])
        part.save(folder / f"{number}.jpg", quality=90)


def _decode(path: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return path, tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (224, 224))


def batches(folder: Path) -> tf.data.Dataset:
    paths = tf.data.Dataset.from_tensor_slices([str(folder / f"{n}.jpg") for n in range(_PHOTOS)])
    return paths.repeat().map(_decode, tf.data.AUTOTUNE).batch(BATCH)


def check(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    paths, images = element
    np.testing.assert_allclose(images[0], _decode(paths[0])[1], atol=0.01)


def as_bytes(folder: Path) -> tf.data.Dataset:
    """A quarter of the traffic."""
    return batches(folder).map(lambda paths, images: (paths, tf.cast(images, tf.uint8)))


def check_bytes(element: tuple[tf.Tensor, tf.Tensor]) -> None:
    paths, images = element
    np.testing.assert_allclose(images[0], _decode(paths[0])[1], atol=1.01)
