"""Loads TensorFlow into a torch trainer so that it harms neither the GPUs nor triton."""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import sys

log = logging.getLogger("dsrun")


def load_tensorflow() -> None:
    _load_triton()
    import tensorflow as tf

    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        log.warning(
            "TensorFlow is already using the GPUs, and may hold most of their memory. "
            "Import dsrun.torch before the first TensorFlow operation or dataset."
        )


def _load_triton() -> None:
    """torch imports triton late, when an optimizer is made, and by then that aborts the process.

    Both libraries contain LLVM, and triton binds to TensorFlow's copy if that is loaded.
    """
    if "triton" in sys.modules or importlib.util.find_spec("triton") is None:
        return
    flags = sys.getdlopenflags()
    if "tensorflow" in sys.modules:
        # Deep binding keeps triton to its own LLVM, but would also bypass a preloaded malloc.
        if "malloc" in os.environ.get("LD_PRELOAD", "") or not hasattr(os, "RTLD_DEEPBIND"):
            log.warning(
                "TensorFlow was imported before triton, which may abort this process when torch "
                "loads it. Import dsrun.torch before TensorFlow."
            )
            return
        sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
    try:
        importlib.import_module("triton")
    except Exception as error:  # A broken triton is torch's to report, if it ever needs it.
        log.debug("triton can't be imported: %s", error)
    finally:
        sys.setdlopenflags(flags)
