"""Loads TensorFlow into a torch trainer so that it harms neither the GPUs nor triton."""

from __future__ import annotations

import logging

from dsrun.engine.triton import load_triton

log = logging.getLogger("dsrun")


def load_tensorflow() -> None:
    load_triton()
    import tensorflow as tf

    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        log.warning(
            "TensorFlow is already using the GPUs, and may hold most of their memory. "
            "Import dsrun.torch before the first TensorFlow operation or dataset."
        )
