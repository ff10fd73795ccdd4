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

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.runner.python_state import IMPLIED, PLAIN, attributes_of

_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, np.ufunc)


def identity(function: Any) -> bytes:
    digest = hashlib.sha256()
    names = dict.fromkeys(IMPLIED)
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
                holders += [(attributes, 0) for attributes in attributes_of(value)]
        known = list(names)
        for attributes, asked in holders:
            waiting.extend(attributes[name] for name in known[asked:] if name in attributes)
        holders = [(attributes, len(known)) for attributes, _ in holders]
    return digest.digest()


def _content(value: Any) -> bytes | None:
    """Of a value that refers to nothing else."""
    if type(value) in PLAIN or isinstance(value, np.generic):
        return repr(value).encode()
    if isinstance(value, os.PathLike):
        return os.fsencode(value)
    if isinstance(value, (set, frozenset)):
        return repr(sorted(repr(item) for item in value if type(item) in PLAIN)).encode()
    if isinstance(value, (list, tuple)) and PLAIN.issuperset(map(type, value)):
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
    elif isinstance(value, (private.GeneratorState, private.EagerFunc)):
        yield private.wrapped_by(value)
    elif isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, dict):  # One that was filled from a set has no fixed order.
        keys = sorted((key for key in value if type(key) in PLAIN), key=repr)
        yield from (keys, [value[key] for key in keys])
    elif isinstance(value, np.ndarray):
        yield value.tolist()
    elif isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value):
        yield None if value.dtype in (tf.resource, tf.variant) else value.numpy()
