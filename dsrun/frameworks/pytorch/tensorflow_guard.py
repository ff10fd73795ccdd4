"""Keeps TensorFlow in a torch trainer from harming the GPUs or triton."""

from __future__ import annotations

import logging

from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.triton import load_triton

log = logging.getLogger("dsrun")


def guard_tensorflow() -> None:
    """TensorFlow is not imported for this: DataLoader has no use for it, and it takes seconds."""
    load_triton()
    when_imported("tensorflow", _hide_gpus)


def _hide_gpus() -> None:
    import tensorflow as tf

    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        log.warning(
            "TensorFlow is already using the GPUs, and may hold most of their memory. "
            "Import dsrun.torch before the first TensorFlow operation or dataset."
        )
