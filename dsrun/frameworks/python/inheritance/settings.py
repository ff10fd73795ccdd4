"""Carries a script's process-wide settings from the trainer to a runner.

These are what no module's variables hold: the working directory, the time zone, warning filters,
and the switches of native libraries. Pickling a `Surroundings` or a `Settings` reads them in the
trainer (the user's training process) or in a fork of it. Unpickling applies them in a runner (the
service's process that runs the user's dataset).

Environment variables travel too. A service of the trainer's own user gets all variables that do not
describe a host, in place of its own: half of each side's, as of two cloud identities, would be
neither's. Another user's service gets only those that DSRUN_SEND_VARIABLES names.
"""

from __future__ import annotations

import contextlib
import functools
import locale
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from dsrun.frameworks.imports import when_imported
from dsrun.net import callers, calls
from dsrun.process.templates import KEEP_VARIABLE


class _Accessors(NamedTuple):
    """How to read one module's settings in the trainer, and to write them in a runner.

    Both functions take the module, and `write` also takes what `read` has returned.
    """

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
    """Reads torch's settings, in the order that `_write_torch` takes them.

    The safe globals are what torch.load may unpickle. Only those from outside torch are sent.
    """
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
    """Applies the trainer's settings, and limits torch to one thread as its own workers do."""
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
    """Lists the warning filters. Categories go by name, so that a runner need not import them."""
    return [(*one[:2], _category_name(one[2]), *one[3:]) for one in warnings.filters]


def _category_name(kind: Any) -> str:
    is_stand_in = type(kind) is _NamedCategory
    return kind.__name__ if is_stand_in else f"{kind.__module__}.{kind.__qualname__}"


class _NamedCategory(type):
    """The metaclass of a warning category that matches whichever class has its name."""

    def __subclasscheck__(cls, other: type) -> bool:
        return cls.__name__ in map(_category_name, other.__mro__)


def _write_filters(_: Any, filters: Any) -> None:
    warnings.resetwarnings()
    made = [(*one[:2], _NamedCategory(one[2], (Warning,), {}), *one[3:]) for one in filters]
    vars(warnings)["filters"].extend(made)


def _read_log_levels(_: Any) -> tuple[int, dict[str, int]]:
    """Returns the level up to which logging is disabled, and each level that a logger has set."""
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
_ACCESSORS = {
    "_csv": _Accessors(lambda it: it.field_size_limit(), lambda it, n: it.field_size_limit(n)),
    "cv2": _Accessors(_read_opencv, _write_opencv),
    "decimal": _Accessors(lambda it: it.getcontext(), lambda it, context: it.setcontext(context)),
    "locale": _Accessors(lambda it: {c: it.setlocale(c) for c in _CATEGORIES}, _write_locale),
    "logging": _Accessors(_read_log_levels, _write_log_levels),
    "numpy": _Accessors(lambda it: (it.geterr(), it.get_printoptions()), _write_numpy),
    "socket": _Accessors(lambda it: it.getdefaulttimeout(), lambda it, s: it.setdefaulttimeout(s)),
    "sys": _Accessors(lambda it: it.getrecursionlimit(), lambda it, n: it.setrecursionlimit(n)),
    "torch": _Accessors(_read_torch, _write_torch),
    "warnings": _Accessors(_read_filters, _write_filters),
}
_received: dict[str, Any] = {}  # In a runner: the trainer's latest settings, by module.


class Surroundings:
    """Carries the working directory, import path, arguments, variables and time zone.

    Unpickling it applies them. Imports read these, so it comes first in a pickle. A `folder`
    replaces the trainer's current working directory.
    """

    def __init__(self, variables: Variables, folder: str = "") -> None:
        self._variables, self._folder = variables, folder

    def __reduce__(self) -> Any:
        folder = self._folder or _working_directory()
        zone = os.environ.get("TZ") or _time_zone()
        return _adopt, (folder, _own_paths(), self._variables, sys.argv, zone, time.tzname)


def _adopt(
    folder: str, paths: list[str], variables: Variables, argv: list[str], zone: str, tzname: Any
) -> None:
    """Applies the trainer's surroundings. Its `zone` is set only where `time.tzname` differs."""
    with contextlib.suppress(OSError):  # Relative paths then mean what they do in the trainer.
        os.chdir(folder)
    # For the modules that the trainer has not imported yet.
    sys.path += [path for path in paths if path not in sys.path]
    sys.argv[:] = argv
    variables.adopt()
    time.tzset()
    if time.tzname != tzname:
        os.environ["TZ"] = zone
        time.tzset()


class Settings:
    """Carries the settings of the libraries that the trainer has imported.

    Unpickling it applies them. It comes last in a pickle, since imports change some of them.
    """

    def __init__(self, with_torch: bool) -> None:
        """torch's settings would make a runner import it, so they come only `with_torch`."""
        self._modules = [name for name in _ACCESSORS if with_torch or name != "torch"]

    def __reduce__(self) -> Any:
        loaded = [name for name in self._modules if sys.modules.get(name)]
        values = {name: _ACCESSORS[name].read(sys.modules[name]) for name in loaded}
        return _apply_settings, (values,)


def _apply_settings(values: dict[str, Any]) -> None:
    """Applies each module's settings at once, or else when the runner imports that module."""
    _received.update(values)
    for name in values:
        when_imported(name, functools.partial(_write_received, name))


def _write_received(name: str) -> None:
    _ACCESSORS[name].write(sys.modules[name], _received[name])


def _time_zone() -> str:
    """The name of this host's time zone, for a worker's host that has another."""
    return os.path.realpath("/etc/localtime").partition("zoneinfo/")[2] or "UTC"


def _working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "."


def _own_paths() -> list[str]:
    """The import path without this Python's installed packages, of which each host has its own."""
    installed = f"{sys.prefix}/lib", f"{sys.base_prefix}/lib"
    paths = [os.path.join(_working_directory(), os.fspath(path)) for path in sys.path]
    return paths[:1] + [path for path in paths[1:] if not path.startswith(installed)]


SEND_VARIABLE = "DSRUN_SEND_VARIABLES"

# These describe a host or a process, and not the job, so a runner keeps its own.
_OF_THE_HOST = re.compile(
    r"PATH|HOME|HOST(NAME)?|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|_|TERM|DISPLAY|TMP(DIR)?|TEMP"
    r"|VIRTUAL_ENV|(LD|DSRUN|SSH|XDG|DBUS|CONDA|MALLOC|KUBERNETES|HYDRA|PMIX?|OMPI_MCA|KMP)_.*"
    r"|PYTHON[A-Z]*|.*_VISIBLE_DEVICES|.*_NUM_(INTEROP_|INTRAOP_)?THREADS|(?i:.*_proxy)"
    r"|KRB5CCNAME|AWS_CONTAINER_.*"
)
# These differ between the ranks or the runs of one program.
_OF_THE_RUN = re.compile(
    r".*RANK.*|.*_(SEED|SIZE|PORT|ADDR)|(SLURM|TORCHELASTIC|OMPI|HOROVOD|PYTEST)_.*"
)


class Variables(NamedTuple):
    """The environment variables that a trainer sends to its runners."""

    values: dict[str, str]
    is_complete: bool  # They are all of the job's variables, so a runner drops its others.

    def for_imports(self) -> dict[str, str]:
        """The variables with which a fork server imports packages for the runners.

        Those that differ between ranks and runs are left out, so that these can share a server.
        """
        return {k: v for k, v in self.values.items() if not _OF_THE_RUN.fullmatch(k)}

    def adopt(self) -> None:
        """Sets them in this process, a runner. Those that the service was told to keep stay set."""
        if self.is_complete:
            for name in _job_variables() - self.values.keys() - _listed_in(KEEP_VARIABLE):
                del os.environ[name]
        os.environ.update({k: v for k, v in self.values.items() if os.environ.get(k) != v})


def to_send(key: bytes) -> Variables:
    """Picks the trainer's variables that the service with this key may have."""
    is_own_service = calls.owners.get(key) == callers.user_name()
    names = _listed_in(SEND_VARIABLE) & os.environ.keys()
    if is_own_service:
        names |= _job_variables()
    return Variables({name: os.environ[name] for name in sorted(names)}, is_own_service)


def _job_variables() -> set[str]:
    """The names of this process's variables that do not describe its host."""
    return {name for name in os.environ if not _OF_THE_HOST.fullmatch(name)}


def _listed_in(variable: str) -> set[str]:
    """The names that a variable lists, apart by commas or spaces."""
    return set(os.environ.get(variable, "").replace(",", " ").split())
