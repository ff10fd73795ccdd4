"""The outline of an installed module: a tree of its variables, with a checksum at each leaf.

Comparing a module with its outline from a new process shows what the program has changed. That
process imports this module first, so it uses the standard library alone.
"""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import pickle
import sys
import sysconfig
import threading
import types
import zlib
from collections.abc import Mapping
from typing import Any, Union

# A checksum, or else the name of a holder's class and the outline of each of its parts.
Outline = Union[int, tuple[str, dict[str, Any]]]

SCALARS = {type(None), bool, int, float, complex, str, bytes}
CONTENT = "<content>"  # The one part of a list, a set or a context variable.
SEQUENCES = list, set, collections.deque
DEEPEST = 6
_HEAP_TYPE = 1 << 9
_LONGEST = 20_000  # A longer container is data, and only its length is looked at.
_STANDARD = sysconfig.get_path("stdlib")
_HOLDERS = "SimpleNamespace", "Namespace", "UserDict", "ChainMap", "ConfigParser"
_BUILT_IN = {type(len), type(str.join), type(str.__add__), types.ModuleType}
_WRAPPED = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func", "args", "keywords"),
}


class Tier(enum.Enum):
    """How much of a module is looked at.

    The standard library and the frameworks keep much that mirrors native code or describes the
    process. So there only functions, classes and constants count, and in other packages everything.
    """

    NONE, STANDARD, FRAMEWORK, PACKAGE = range(4)


@functools.cache
def tier_of(module: str) -> Tier:
    top = module.partition(".")[0]
    if top in ("sys", "dsrun", "tensorflow", "__main__") or sys.modules.get(top) is None:
        return Tier.NONE
    if top in ("numpy", "torch", "torchgen"):
        return Tier.FRAMEWORK
    variables = getattr(sys.modules[top], "__dict__", {})
    place = variables.get("__file__") or next(iter(variables.get("__path__", ())), _STANDARD)
    is_standard = place.startswith(_STANDARD) and "-packages" not in place
    return Tier.STANDARD if is_standard else Tier.PACKAGE


def class_name(value: Any) -> str:
    kind = value if issubclass(type(value), type) else type(value)
    return "module" if issubclass(kind, types.ModuleType) else f"{kind.__module__}.{kind.__name__}"


def variables_of(holder: Any) -> Mapping[Any, Any] | None:
    """What it holds, got without running its code. None for a leaf."""
    kind = type(holder)
    if issubclass(kind, dict):
        return dict(dict.items(holder)) if dict.__len__(holder) <= _LONGEST else None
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
    """Each key and value by the key's label, or None for a leaf. The module itself has depth 0."""
    kind, is_package = type(holder), tier_of(module) is Tier.PACKAGE
    if issubclass(kind, type):
        is_holder = vars(holder).get("__module__") == module or (is_package and depth == 1)
        is_holder = is_holder and tier_of(str(holder.__module__)) is tier_of(module)
    elif issubclass(kind, types.ModuleType):
        is_holder = depth == 0
    else:
        is_holder = is_package or (depth == 1 and kind is dict)
    if not is_holder or depth > DEEPEST or (variables := variables_of(holder)) is None:
        return None
    if issubclass(kind, dict):
        return {
            label(key): (key, value)
            for key, value in variables.items()
            if is_package or (callable(value) and _may_be_foreign(key, value, module))
        }
    home = vars(sys.modules[module])
    return {
        name: (name, value)
        for name, value in variables.items()
        if type(name) is str
        and (name[:2] != "__" or type(value) is types.FunctionType or name[-2:] != "__")
        # Most of a framework is functions that lie where they were defined.
        and (is_package or not _is_at_home(name, value, home))
    }


def _may_be_foreign(key: Any, value: Any, module: str) -> bool:
    """Whether an entry in a framework's registry may have code from outside that framework."""
    top, key_class = module.partition(".")[0], key if issubclass(type(key), type) else None
    home = value.__globals__.get("__name__") if type(value) is types.FunctionType else None
    homes = (
        home or (value if type(value) is type else type(value)).__module__,
        key_class and key.__module__,
    )
    return not all(str(name or top).startswith((top, "builtins")) for name in homes)


def _is_at_home(name: str, value: Any, home: dict[str, Any]) -> bool:
    if type(value) is types.FunctionType:
        return value.__globals__ is home and value.__code__.co_name == name
    return type(value) in _BUILT_IN and value.__name__ == name


def label(key: Any) -> str:
    return key if type(key) is str else f"<{_text(key, 2)}>"


def checksum(value: Any, module: str) -> int:
    text = _text(value, 4 if tier_of(module) is Tier.PACKAGE else 1)
    return zlib.crc32(text.encode(errors="backslashreplace"))


def _text(value: Any, depth: int) -> str:
    kind = type(value)
    if kind in SCALARS:
        return hex(value) if kind is int else repr(value)
    if kind is types.FunctionType:
        place = f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
        held = [value.__defaults__, value.__kwdefaults__, *map(_content, value.__closure__ or ())]
        return place + _texts(held, min(depth - 1, 2)) if depth > 1 else place
    if kind in _WRAPPED:
        return _texts([getattr(value, name) for name in _WRAPPED[kind]], depth)
    if kind in _BUILT_IN or issubclass(kind, enum.Enum):
        return getattr(value, "_name_" if kind not in _BUILT_IN else "__name__", "") or ""
    if depth <= 0 or issubclass(kind, (type, types.ModuleType)):
        return class_name(value)
    if kind in (*SEQUENCES, tuple, frozenset):
        texts = [_text(item, depth - 1) for item in tuple(value)[:_LONGEST]]
        return f"{len(value)}{sorted(texts) if kind in (set, frozenset) else texts}"
    if issubclass(kind, tuple):
        return _texts(tuple.__getitem__(value, slice(None)), depth - 1)
    if (variables := variables_of(value)) is not None:
        return class_name(value) + _texts(list(variables.items()), depth)
    return class_name(value) + _value_text(value)


def _texts(values: Any, depth: int) -> str:
    return ",".join(_text(value, depth - 1) for value in values)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None


def _value_text(value: Any) -> str:
    """Of arrays, random generators, and the standard library's values, such as paths and dates."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, dict):
        return str(dict.__len__(value))
    if package == "torch" and kind.__name__ in ("Tensor", "Parameter"):
        return str(value._version) + str(tuple(value.shape))
    if package == "numpy" and kind.__name__ == "ndarray" and not value.dtype.hasobject:
        return str(zlib.crc32(value.tobytes()))
    if kind.__name__ in ("Random", "RandomState", "Generator") and package in ("random", "numpy"):
        state = value.bit_generator.state if kind.__name__ == "Generator" else value.__reduce__()[2]
        return str(zlib.crc32(pickle.dumps(state)))
    is_value = package in ("pathlib", "re", "datetime", "decimal", "fractions", "numpy", "torch")
    is_value &= kind.__eq__ is not object.__eq__ or kind.__name__ == "dtype"
    return repr(value) if is_value and "Tensor" not in str(kind.__mro__) else ""


def outline(module: str, known: dict[int, tuple[Any, Outline]]) -> Outline:
    """A holder that is `known` from elsewhere gets the very same outline."""

    def of(value: Any, depth: int) -> Outline:
        if type(value) in SCALARS or (parts := parts_of(value, module, depth)) is None:
            return checksum(value, module)
        if id(value) not in known:
            inner: dict[str, Any] = {}
            known[id(value)] = value, (class_name(value), inner)
            inner.update({name: of(part, depth + 1) for name, (_, part) in parts.items()})
        return known[id(value)][1]

    return of(sys.modules[module], 0)
