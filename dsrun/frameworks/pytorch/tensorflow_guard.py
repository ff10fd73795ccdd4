"""Keeps TensorFlow in a torch trainer from harming the GPUs or triton."""

from __future__ import annotations

import logging
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dsrun.frameworks.triton import load_triton

log = logging.getLogger("dsrun")


def guard_tensorflow() -> None:
    """TensorFlow is not imported for this: DataLoader has no use for it, and it takes seconds."""
    load_triton()
    if "tensorflow" in sys.modules:
        _hide_gpus()
    elif not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


class _Watcher:
    """Hides the GPUs as the last step of `import tensorflow`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "tensorflow":
            return None
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_hide(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    _hide_gpus()

            spec.loader.exec_module = execute_and_hide  # type: ignore[method-assign]
        return spec


def _hide_gpus() -> None:
    import tensorflow as tf

    try:
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        log.warning(
            "TensorFlow is already using the GPUs, and may hold most of their memory. "
            "Import dsrun.torch before the first TensorFlow operation or dataset."
        )
