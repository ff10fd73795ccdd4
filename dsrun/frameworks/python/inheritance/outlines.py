"""Records what installed modules hold right after their import, to show what a program changes.

A module's *outline* is a tree of its variables. Its inner nodes are *holders* (the module, and the
classes, dicts and objects in it), whose *parts* go by text *labels*. Its leaves are checksums. A
*survey* is the outlines of some modules, made in a new process that has only imported them.

`survey` runs where a pickle is made: in the user's training process or in a fork of it. It starts
this module with `python -m`, so this must import no third-party package.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
import functools
import hashlib
import importlib
import marshal
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
import threading
import types
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Union

from dsrun.errors import PipelineError

# A checksum, or else the name of a holder's class and the outline of each of its parts.
Outline = Union[int, tuple[str, dict[str, Any]]]

SCALARS = {type(None), bool, int, float, complex, str, bytes}
# The label of the one part that a list, a set or a context variable has.
CONTENT = "<content>"
SEQUENCES = list, set, collections.deque
# A holder that lies deeper in its module is treated as a leaf.
_DEEPEST = 6
# The flag of a class that was made at run time, and so can be changed.
_HEAP_TYPE = 1 << 9
_MOST_ITEMS = 20_000  # A longer container is data, and only its length is looked at.
_STANDARD_FOLDER = sysconfig.get_path("stdlib")
# The standard library's classes whose objects count as holders, as those of other packages do.
_HOLDERS = "SimpleNamespace", "Namespace", "UserDict", "ChainMap", "ConfigParser"
_BUILT_IN = {type(len), type(str.join), type(str.__add__), types.ModuleType}
_WRAPPED = {  # The attributes in which each kind of wrapper has what it wraps.
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}

_MOST_CACHED_SURVEYS = 100
_SURVEY_TIMEOUT_S = 600.0


class Tier(enum.Enum):
    """The kind of a module, which decides how much of it is looked at.

    The standard library and the frameworks (NumPy and torch) keep much that mirrors native code or
    describes the process. So there only functions, classes and constants count, and in any other
    package everything. A module of tier NONE is not looked at.
    """

    NONE, STANDARD, FRAMEWORK, PACKAGE = range(4)


@functools.cache
def tier_of(module: str) -> Tier:
    """The tier of a module, by its top package.

    dsrun, TensorFlow, `sys`, the script and what is not loaded have the tier NONE.
    """
    top = module.partition(".")[0]
    if top in ("sys", "dsrun", "tensorflow", "__main__") or sys.modules.get(top) is None:
        return Tier.NONE
    if top in ("numpy", "torch", "torchgen"):
        return Tier.FRAMEWORK
    variables = getattr(sys.modules[top], "__dict__", {})
    place = variables.get("__file__") or next(iter(variables.get("__path__", ())), _STANDARD_FOLDER)
    is_standard = place.startswith(_STANDARD_FOLDER) and "-packages" not in place
    return Tier.STANDARD if is_standard else Tier.PACKAGE


def class_name(value: Any) -> str:
    """The full name of a value's class, or its own if it is a class."""
    kind = value if issubclass(type(value), type) else type(value)
    return "module" if issubclass(kind, types.ModuleType) else f"{kind.__module__}.{kind.__name__}"


def variables_of(holder: Any) -> Mapping[Any, Any] | None:
    """What a container or an object holds, read without running its code. None for a leaf.

    Leaves include very large dicts, built-in classes, enums, exceptions, and most objects of the
    standard library and of the frameworks.
    """
    kind = type(holder)
    if issubclass(kind, dict):
        return dict(dict.items(holder)) if dict.__len__(holder) <= _MOST_ITEMS else None
    if kind in SEQUENCES:
        return {CONTENT: tuple(holder)}
    if kind is contextvars.ContextVar:
        return {CONTENT: holder.get()} if holder in contextvars.copy_context() else {}
    if issubclass(kind, threading.local):
        return dict(threading.local.__getattribute__(holder, "__dict__"))
    if issubclass(kind, type):
        return dict(vars(holder)) if holder.__flags__ & _HEAP_TYPE else None
    if not issubclass(kind, types.ModuleType):
        is_state = tier_of(str(kind.__module__)) is Tier.PACKAGE or kind.__name__ in _HOLDERS
        if not (is_state and kind.__dictoffset__) or issubclass(kind, (enum.Enum, BaseException)):
            return None
    try:
        return dict(object.__getattribute__(holder, "__dict__"))
    except (AttributeError, TypeError):
        return None


def parts_of(holder: Any, module: str, depth: int) -> dict[str, tuple[Any, Any]] | None:
    """The parts of a holder that belong in the outline of `module`, or None if it is a leaf.

    Each part is its key and value, under the key's label. `depth` counts from the module, at 0.

    In an ordinary package, every container and object is a holder. In a framework or the standard
    library, only the module's own classes and its global dicts are, and of a dict only the callable
    entries count that may come from elsewhere. Special names, such as `__doc__`, count only if they
    are methods.
    """
    kind, is_package = type(holder), tier_of(module) is Tier.PACKAGE
    if issubclass(kind, type):
        # A class is outlined in the module that defines it, and in an ordinary package also
        # wherever it is a global.
        is_holder = vars(holder).get("__module__") == module or (is_package and depth == 1)
        is_holder = is_holder and tier_of(str(holder.__module__)) is tier_of(module)
    elif issubclass(kind, types.ModuleType):
        is_holder = depth == 0
    else:
        is_holder = is_package or (depth == 1 and kind is dict)
    if not is_holder or depth > _DEEPEST or (variables := variables_of(holder)) is None:
        return None
    if issubclass(kind, dict):
        return {
            label(key): (key, value)
            for key, value in variables.items()
            if is_package or (callable(value) and _may_be_foreign(key, value, module))
        }
    module_globals = vars(sys.modules[module])
    return {
        name: (name, value)
        for name, value in variables.items()
        if type(name) is str
        and (name[:2] != "__" or type(value) is types.FunctionType or name[-2:] != "__")
        # Most of a framework is functions that lie where they were defined, and so are not patched.
        and (is_package or not _is_where_defined(name, value, module_globals))
    }


def _may_be_foreign(key: Any, value: Any, module: str) -> bool:
    """Whether an entry in a framework's registry may have code from outside that framework."""
    top = module.partition(".")[0]
    origin = value.__globals__.get("__name__") if type(value) is types.FunctionType else None
    origins = [origin or (value if type(value) is type else type(value)).__module__]
    if issubclass(type(key), type) and key:
        origins.append(key.__module__)
    return not all(str(name or top).startswith((top, "builtins")) for name in origins)


def _is_where_defined(name: str, value: Any, module_globals: dict[str, Any]) -> bool:
    """Whether a value is a function of this module, or a built-in, under its original name."""
    if type(value) is types.FunctionType:
        return value.__globals__ is module_globals and value.__code__.co_name == name
    return type(value) in _BUILT_IN and value.__name__ == name


def label(key: Any) -> str:
    """Text that names a key alike in every process."""
    return key if type(key) is str else f"<{_text(key, 2)}>"


def checksum(value: Any, module: str) -> int:
    """The checksum of a leaf in `module`. A package's values are looked into more deeply."""
    text = _text(value, 4 if tier_of(module) is Tier.PACKAGE else 1)
    return zlib.crc32(text.encode(errors="backslashreplace"))


def _text(value: Any, depth: int) -> str:
    """Describes a value down to `depth` levels, alike in every process where it is the same.

    A function is described by its file and line and, if `depth` allows, by its defaults and its
    closure. Below `depth`, only an object's class counts. No address appears in the text.
    """
    kind = type(value)
    if kind in SCALARS:
        return hex(value) if kind is int else repr(value)
    if kind is types.FunctionType:
        place = f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
        closure = map(_cell_content, value.__closure__ or ())
        held = [value.__defaults__, value.__kwdefaults__, *closure]
        return place + _texts(held, min(depth - 1, 2)) if depth > 1 else place
    if kind in _WRAPPED:
        return _texts([getattr(value, name) for name in _WRAPPED[kind]], depth)
    if kind in _BUILT_IN or issubclass(kind, enum.Enum):
        return getattr(value, "_name_" if kind not in _BUILT_IN else "__name__", "") or ""
    if depth <= 0 or issubclass(kind, (type, types.ModuleType)):
        return class_name(value)
    if kind in (*SEQUENCES, tuple, frozenset):
        texts = [_text(item, depth - 1) for item in tuple(value)[:_MOST_ITEMS]]
        return f"{len(value)}{sorted(texts) if kind in (set, frozenset) else texts}"
    if issubclass(kind, tuple):
        return _texts(tuple.__getitem__(value, slice(None)), depth - 1)
    if (variables := variables_of(value)) is not None:
        return class_name(value) + _texts(list(variables.items()), depth)
    return class_name(value) + _value_text(value)


def _texts(values: Any, depth: int) -> str:
    return ",".join(_text(value, depth - 1) for value in values)


def _cell_content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None


def _value_text(value: Any) -> str:
    """Describes a leaf by its content, or returns "" where only its class can be compared.

    That covers arrays, random generators, and the standard library's values, such as paths and
    dates.
    """
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, dict):
        return str(dict.__len__(value))
    # torch counts the changes that are made to a tensor in place, so its values need not be read.
    if package == "torch" and kind.__name__ in ("Tensor", "Parameter"):
        return str(value._version) + str(tuple(value.shape))
    if package == "numpy" and kind.__name__ == "ndarray" and not value.dtype.hasobject:
        return str(zlib.crc32(value.tobytes()))
    if kind.__name__ in ("Random", "RandomState", "Generator") and package in ("random", "numpy"):
        state = value.bit_generator.state if kind.__name__ == "Generator" else value.__reduce__()[2]
        return str(zlib.crc32(pickle.dumps(state)))
    is_value = package in ("pathlib", "re", "datetime", "decimal", "fractions", "numpy", "torch")
    # An object that is compared by identity may have its address in its repr.
    is_value &= kind.__eq__ is not object.__eq__ or kind.__name__ == "dtype"
    return repr(value) if is_value and "Tensor" not in str(kind.__mro__) else ""


def outline(module: str, known: dict[int, tuple[Any, Outline]]) -> Outline:
    """Makes the outline of a loaded module.

    `known` has the holders that were outlined before, by id. One that is met again, also in another
    module, gets the very same outline.
    """

    def of(value: Any, depth: int) -> Outline:
        if type(value) in SCALARS or (parts := parts_of(value, module, depth)) is None:
            return checksum(value, module)
        if id(value) not in known:
            inner: dict[str, Any] = {}
            known[id(value)] = value, (class_name(value), inner)
            inner.update({name: of(part, depth + 1) for name, (_, part) in parts.items()})
        return known[id(value)][1]

    return of(sys.modules[module], 0)


@functools.lru_cache(maxsize=8)
def survey(modules: tuple[str, ...]) -> dict[str, Outline]:
    """The outlines of these modules and of all that they import, as a new process has them.

    That takes as long as the import, so the result is kept in the user's cache folder until one of
    the modules' files changes. It holds names and checksums, and no values.
    """
    from dsrun.config.placement import without_launcher_variables

    files = [vars(sys.modules[name]).get("__file__") for name in modules]
    # The cache's key includes this file's size and time. Another release of it therefore finds none
    # of these surveys, and the format needs no version.
    asked = sys.executable, modules, files, _stamps([__file__])
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dsrun")
    path = folder / f"survey-{hashlib.sha256(repr(asked).encode()).hexdigest()[:32]}"
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError):
        stamps, found = marshal.loads(path.read_bytes())
        # A survey is stored with the size and time of each file that it has imported.
        if stamps == _stamps(stamps):
            return found
    with tempfile.TemporaryFile() as result:
        try:
            subprocess.run(
                [sys.executable, "-m", __name__, str(result.fileno())],
                input=marshal.dumps((list(map(os.fspath, sys.path)), modules)),
                env=without_launcher_variables(os.environ),
                pass_fds=[result.fileno()],
                capture_output=True,
                timeout=_SURVEY_TIMEOUT_S,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            said = (getattr(error, "stderr", b"") or b"").decode(errors="replace").strip()
            raise PipelineError(
                f"Can't tell what the program has changed in {', '.join(modules)}, because a new "
                f"process can't import them: {said[-500:] or error}"
            ) from None
        result.seek(0)
        data = result.read()
    with contextlib.suppress(OSError):
        _write_to_cache(path, data)
    return marshal.loads(data)[1]


def _write_to_cache(path: Path, data: bytes) -> None:
    """Writes a survey in one step, and removes the oldest ones beyond the limit."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix="survey-", delete=False) as file:
        file.write(data)
    os.replace(file.name, path)
    for old in sorted(path.parent.glob("survey-*"), key=os.path.getmtime)[:-_MOST_CACHED_SURVEYS]:
        old.unlink()


def _stamps(paths: Any) -> dict[str, tuple[int, int]]:
    """The size and the modification time of each file."""
    return {path: ((status := os.stat(path)).st_size, status.st_mtime_ns) for path in paths}


def _main() -> None:
    """Imports the modules that stdin names, and writes their survey to the descriptor in argv."""
    sys.path[:], modules = marshal.load(sys.stdin.buffer)
    for name in modules:
        with contextlib.suppress(Exception):  # It is then left out, as it is in a runner.
            importlib.import_module(name)
    loaded = {
        name: module
        for name, module in sorted(sys.modules.items())
        if issubclass(type(module), type(sys))
        and vars(module).get("__name__") == name
        and tier_of(name) is not Tier.NONE
    }
    known: dict[int, Any] = {}
    found = {name: outline(name, known) for name in loaded}
    files = (vars(module).get("__file__") for module in loaded.values())
    stamps = _stamps(path for path in files if isinstance(path, str) and os.path.isfile(path))
    with open(int(sys.argv[1]), "wb") as result:
        marshal.dump((stamps, found), result)
    os._exit(0)  # A package's threads or exit handlers must not hold this up.


if __name__ == "__main__":
    _main()
