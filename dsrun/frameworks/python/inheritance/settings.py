"""What a script has set up: its folder, paths, log levels and libraries' switches."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.python.inheritance import environment


class Switches(NamedTuple):
    """Reads a library's settings in the trainer, and makes them in a runner."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], None]


def _attributes(*names: str) -> Switches:
    return Switches(
        lambda module: {name: getattr(module, name) for name in names if hasattr(module, name)},
        lambda module, values: vars(module).update(values),
    )


def _read_pillow(image: Any) -> Any:
    # Such as register_heif_opener() adds.
    added = {k: v for k, v in image.OPEN.items() if not v[0].__module__.startswith("PIL.")}
    return image.MAX_IMAGE_PIXELS, added


def _write_pillow(image: Any, values: Any) -> None:
    image.MAX_IMAGE_PIXELS, added = values
    for name, opener in added.items():
        image.register_open(name, *opener)


def _read_opencv(cv2: Any) -> Any:
    return cv2.getNumThreads(), cv2.useOptimized(), cv2.ocl.useOpenCL()


def _write_opencv(cv2: Any, values: Any) -> None:
    threads, is_optimized, uses_opencl = values
    cv2.setNumThreads(min(threads, cv2.getNumberOfCPUs()))
    cv2.setUseOptimized(is_optimized)
    cv2.ocl.setUseOpenCL(uses_opencl)


def _read_torch(torch: Any) -> Any:
    safe: Any = getattr(torch.serialization, "get_safe_globals", list)()
    return (
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        sorted((s for s in safe if not getattr(s, "__module__", "").startswith("torch")), key=str),
    )


def _write_torch(torch: Any, values: Any) -> None:
    dtype, precision, is_deterministic, only_warns, safe = values
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    if is_deterministic != torch.are_deterministic_algorithms_enabled():  # It takes seconds.
        torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
    if safe:
        torch.serialization.add_safe_globals(safe)
    torch.set_num_threads(1)


_LIBRARIES = {
    "PIL.Image": Switches(_read_pillow, _write_pillow),
    "PIL.ImageFile": _attributes("LOAD_TRUNCATED_IMAGES", "MAXBLOCK"),
    "PIL.PngImagePlugin": _attributes("MAX_TEXT_CHUNK", "MAX_TEXT_MEMORY"),
    "cv2": Switches(_read_opencv, _write_opencv),
    "torch": Switches(_read_torch, _write_torch),
}
_received: dict[str, Any] = {}


class Settings:
    """Unpickling this makes the settings. It comes first in a payload, since imports read them."""

    def __init__(self, with_torch: bool) -> None:
        """torch's settings would make a runner import it, so they come only `with_torch`."""
        self._libraries = [name for name in _LIBRARIES if with_torch or name != "torch"]

    def __reduce__(self) -> Any:
        switches = {
            name: _LIBRARIES[name].read(sys.modules[name])
            for name in self._libraries
            if sys.modules.get(name)
        }
        process = _folder(), _own_paths(), environment.to_send(), _log_levels()
        return _ProcessSettings, process, switches


class _ProcessSettings:
    """In two steps, so that the switches' modules are found on the trainer's paths."""

    def __init__(
        self, folder: str, paths: list[str], variables: dict[str, str | None], levels: Any
    ) -> None:
        with contextlib.suppress(OSError):  # Relative paths then mean what they do in the trainer.
            os.chdir(folder)
        # An import inside a function does not travel.
        sys.path += [path for path in paths if path not in sys.path]
        environment.adopt(variables)
        disabled, by_name = levels
        logging.disable(disabled)
        for name, level in by_name.items():
            logging.getLogger(name).setLevel(level)

    def __setstate__(self, switches: dict[str, Any]) -> None:
        _received.update(switches)
        for name in switches:
            when_imported(name, functools.partial(_write, name))


def _write(name: str) -> None:
    _LIBRARIES[name].write(sys.modules[name], _received[name])


def _folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "."


def _own_paths() -> list[str]:
    """Not those of the installed packages: the worker's host has its own."""
    installed = f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"
    paths = [os.path.join(_folder(), os.fspath(path)) for path in sys.path]
    return paths[:1] + [
        path
        for path in paths[1:]
        if not path.startswith(installed) and not path.endswith(("site-packages", "dist-packages"))
    ]


def _log_levels() -> tuple[int, dict[str, int]]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    levels = {name: getattr(logger, "level", 0) for name, logger in sorted(loggers.items())}
    return logging.root.manager.disable, {k: v for k, v in levels.items() if v or not k}
