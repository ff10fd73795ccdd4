"""Imports triton, torch's GPU compiler, so that it can share a process with TensorFlow.

It runs in the user's own process, and in the service's processes that run the user's Python.
"""

from __future__ import annotations

import importlib
import importlib.util
import logging
import os
import sys

log = logging.getLogger("dsrun")


def load_triton() -> None:
    """Imports triton now if it is installed, and keeps it from using TensorFlow's symbols.

    torch imports it late, when an optimizer is made, and by then that aborts the process: both
    libraries contain LLVM, and triton binds to TensorFlow's copy if that is loaded.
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
