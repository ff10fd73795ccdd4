"""What a script has set up outside of modules' variables: in the process, and in native code."""

from __future__ import annotations

import contextlib
import functools
import locale
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.python.inheritance import environment


class Switches(NamedTuple):
    """Reads a module's settings in the trainer, and makes them in a runner."""

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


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
        torch.is_grad_enabled(),
    )


def _write_torch(torch: Any, values: Any) -> None:
    dtype, precision, is_deterministic, only_warns, safe, has_gradients = values
    torch.set_default_dtype(dtype)
    torch.set_float32_matmul_precision(precision)
    if is_deterministic != torch.are_deterministic_algorithms_enabled():  # It takes seconds.
        torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
    if safe:
        torch.serialization.add_safe_globals(safe)
    torch.set_grad_enabled(has_gradients)
    torch.set_num_threads(1)


def _write_numpy(numpy: Any, values: Any) -> None:
    numpy.seterr(**values[0])
    numpy.set_printoptions(**values[1])


def _read_filters(_: Any) -> Any:
    """Categories go by name, so that a runner need not import their packages."""
    return [(*one[:2], _category_name(one[2]), *one[3:]) for one in warnings.filters]


def _category_name(kind: Any) -> str:
    return kind.__name__ if type(kind) is _ByName else f"{kind.__module__}.{kind.__qualname__}"


class _ByName(type):
    """A category of warnings that stands for the one with its name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.__name__ in map(_category_name, other.__mro__)


def _write_filters(_: Any, filters: Any) -> None:
    warnings.resetwarnings()
    made = [(*one[:2], _ByName(one[2], (Warning,), {}), *one[3:]) for one in filters]
    vars(warnings)["filters"].extend(made)


def _read_log_levels(_: Any) -> tuple[int, dict[str, int]]:
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    levels = {name: getattr(logger, "level", 0) for name, logger in sorted(loggers.items())}
    return logging.root.manager.disable, {k: v for k, v in levels.items() if v or not k}


def _write_log_levels(_: Any, levels: tuple[int, dict[str, int]]) -> None:
    logging.disable(levels[0])
    for name, level in levels[1].items():
        logging.getLogger(name).setLevel(level)


def _write_locale(_: Any, names: dict[int, str]) -> None:
    for category, name in names.items():
        with contextlib.suppress(locale.Error):  # This host lacks it, which a check will show.
            locale.setlocale(category, name)


_CATEGORIES = locale.LC_COLLATE, locale.LC_CTYPE, locale.LC_NUMERIC, locale.LC_TIME
_MODULES = {
    "_csv": Switches(lambda it: it.field_size_limit(), lambda it, most: it.field_size_limit(most)),
    "cv2": Switches(_read_opencv, _write_opencv),
    "decimal": Switches(lambda it: it.getcontext(), lambda it, context: it.setcontext(context)),
    "locale": Switches(lambda it: {c: it.setlocale(c) for c in _CATEGORIES}, _write_locale),
    "logging": Switches(_read_log_levels, _write_log_levels),
    "numpy": Switches(lambda it: (it.geterr(), it.get_printoptions()), _write_numpy),
    "socket": Switches(lambda it: it.getdefaulttimeout(), lambda it, s: it.setdefaulttimeout(s)),
    "sys": Switches(lambda it: it.getrecursionlimit(), lambda it, n: it.setrecursionlimit(n)),
    "torch": Switches(_read_torch, _write_torch),
    "warnings": Switches(_read_filters, _write_filters),
}
_received: dict[str, Any] = {}


class Surroundings:
    """Unpickling this adopts what imports read, so it comes first in a pickle."""

    def __init__(self, variables: environment.Variables, folder: str = "") -> None:
        self._variables, self._folder = variables, folder

    def __reduce__(self) -> Any:
        return _adopt, (
            self._folder or _folder(),
            _own_paths(),
            self._variables,
            sys.argv,
            os.environ.get("TZ") or _time_zone(),
            time.tzname,
        )


def _adopt(
    folder: str,
    paths: list[str],
    variables: environment.Variables,
    argv: list[str],
    zone: str,
    names: Any,
) -> None:
    with contextlib.suppress(OSError):  # Relative paths then mean what they do in the trainer.
        os.chdir(folder)
    # For the modules that the trainer has not imported yet.
    sys.path += [path for path in paths if path not in sys.path]
    sys.argv[:] = argv
    variables.adopt()
    time.tzset()
    if time.tzname != names:
        os.environ["TZ"] = zone
        time.tzset()


class Settings:
    """Unpickling this makes the settings. It comes last, since imports change some of them."""

    def __init__(self, with_torch: bool) -> None:
        """torch's settings would make a runner import it, so they come only `with_torch`."""
        self._modules = [name for name in _MODULES if with_torch or name != "torch"]

    def __reduce__(self) -> Any:
        loaded = [name for name in self._modules if sys.modules.get(name)]
        return _make, ({name: _MODULES[name].read(sys.modules[name]) for name in loaded},)


def _make(switches: dict[str, Any]) -> None:
    _received.update(switches)
    for name in switches:
        when_imported(name, functools.partial(_write, name))


def _write(name: str) -> None:
    _MODULES[name].write(sys.modules[name], _received[name])


def _time_zone() -> str:
    """This host's, for a worker's host that has another."""
    return os.path.realpath("/etc/localtime").partition("zoneinfo/")[2] or "UTC"


def _folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "."


def _own_paths() -> list[str]:
    """Not those of this Python's installed packages: the worker's host has its own."""
    installed = f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"
    paths = [os.path.join(_folder(), os.fspath(path)) for path in sys.path]
    return paths[:1] + [path for path in paths[1:] if not path.startswith(installed)]
