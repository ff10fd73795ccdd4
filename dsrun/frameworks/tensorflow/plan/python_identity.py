"""Tells whether two ranks have the same Python function, which their pickles can't.

Pickles differ from process to process. What counts here is the code, and the values that it names:
`options.folder` counts where the code mentions `folder`, and `options.rank` does not.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import os
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.frameworks.tensorflow import private

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range}
_IMPLIED = ("__call__", "__iter__", "__next__", "__getitem__", "__len__")
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, np.ufunc)


def identity(function: Any) -> bytes:
    digest = hashlib.sha256()
    names = dict.fromkeys(_IMPLIED)
    holders: list[tuple[dict[str, Any], int]] = []  # Each with how many names it was asked for.
    seen: dict[int, Any] = {}  # It holds the values, so that no id is used twice.
    waiting = collections.deque([function])
    while waiting:
        while waiting:
            value = waiting.popleft()
            if (content := _content(value)) is not None:
                digest.update(hashlib.sha256(content).digest())
            elif id(value) not in seen:
                seen[id(value)] = value
                if isinstance(value, types.CodeType):
                    names.update(dict.fromkeys(value.co_names))
                waiting.extend(_parts(value))
                holders += [(attributes, 0) for attributes in _attributes(value)]
        known = list(names)
        for attributes, asked in holders:
            waiting.extend(attributes[name] for name in known[asked:] if name in attributes)
        holders = [(attributes, len(known)) for attributes, _ in holders]
    return digest.digest()


def _content(value: Any) -> bytes | None:
    """Of a value that refers to nothing else."""
    if type(value) in _PLAIN or isinstance(value, np.generic):
        return repr(value).encode()
    if isinstance(value, os.PathLike):
        return os.fsencode(value)
    if isinstance(value, (set, frozenset)):
        return repr(sorted(repr(item) for item in value if type(item) in _PLAIN)).encode()
    if isinstance(value, (list, tuple)) and _PLAIN.issuperset(map(type, value)):
        return repr(list(value)).encode()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data).digest()
    return None


def _parts(value: Any) -> Iterator[Any]:
    yield getattr(value, "__name__", "") if isinstance(value, _NAMED) else type(value)
    if isinstance(value, types.FunctionType):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # Not assigned yet.
                yield None
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, private.GeneratorState):
        yield private.generator_of(value)
    elif isinstance(value, private.EagerFunc):
        yield private.function_of(value)
    elif isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, dict):  # One that was filled from a set has no fixed order.
        keys = sorted((key for key in value if type(key) in _PLAIN), key=repr)
        yield from (keys, [value[key] for key in keys])
    elif isinstance(value, np.ndarray):
        yield value.tolist()
    elif isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        yield None if value.dtype in (tf.resource, tf.variant) else value.numpy()


def _attributes(value: Any) -> list[Any]:
    """Where the code may look names up. Installed code is taken to be the same on all ranks."""
    if isinstance(value, types.FunctionType):
        return [value.__globals__] if is_own(value.__globals__.get("__name__", "")) else []
    if isinstance(value, type):
        return [vars(base) for base in value.__mro__ if is_own(base.__module__)]
    if isinstance(value, types.ModuleType):
        return [vars(value)] if is_own(value.__name__) else []
    # TensorFlow's own objects hold names and counts that depend on what a process did before.
    is_tensorflows = type(value).__module__.startswith("tensorflow")
    return [] if is_tensorflows else [getattr(value, "__dict__", {})]
