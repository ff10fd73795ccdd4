"""Finds the random generators that a dataset has made in the runner, so that they can be seeded."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import time
import types
from collections.abc import Iterable, Sequence
from typing import Any

from dsrun import randomness

_MOST_OBJECTS = 2000
_MOST_ITEMS = 100  # A larger container holds data.
_FIRST_SEARCHES = 3
_WORK_PER_SEARCH = 100
_VALUES = (str, bytes, int, float, bool, type(None))


class LateGenerators:
    """Each is known by its path from the roots, which is the same in every runner."""

    def __init__(self, roots: Sequence[Any], known: Sequence[Any]) -> None:
        """The `known` ones came in the pickle."""
        self._roots, self._known = roots, known
        self._found: dict[str, Any] = {}
        self._searches, self._due = 0, 0.0

    def seed(self, seed: int) -> None:
        for path, generator in self._found.items():
            randomness.seed_one(generator, randomness.derive(seed, path))

    def search(self) -> bool:
        """Whether there are new ones. After the first few, searches take 1% of the time."""
        start = time.monotonic()
        if self._searches >= _FIRST_SEARCHES and start < self._due:
            return False
        found = self._walk()
        has_new = bool(found.keys() - self._found.keys())
        self._found.update(found)
        self._searches += 1
        self._due = start + _WORK_PER_SEARCH * (time.monotonic() - start)
        return has_new

    def _walk(self) -> dict[str, Any]:
        kinds, found = randomness.generator_types(), {}
        seen = {id(generator) for generator in [*self._known, *randomness.global_generators()]}
        queue = collections.deque((str(n), root) for n, root in enumerate(self._roots))
        while queue and len(seen) < _MOST_OBJECTS + len(self._known):
            path, obj = queue.popleft()
            if id(obj) not in seen:
                seen.add(id(obj))
                if issubclass(type(obj), kinds):
                    found[path] = obj
                else:
                    parts = (pair for pair in _parts(obj) if type(pair[1]) not in _VALUES)
                    queue.extend((f"{path}.{name}", part) for name, part in parts)
        return found


def _parts(obj: Any) -> Iterable[tuple[object, Any]]:
    """No code of the object's own runs for this."""
    kind = type(obj)
    if kind in (list, tuple):
        return enumerate(obj) if len(obj) <= _MOST_ITEMS else ()
    if kind is dict:
        is_small = len(obj) <= _MOST_ITEMS
        return [(k, v) for k, v in obj.items() if type(k) in _VALUES] if is_small else ()
    if kind is functools.partial:
        return enumerate([obj.func, obj.args, obj.keywords])
    if kind is types.MethodType:
        return enumerate([obj.__self__, obj.__func__])
    if kind is types.FunctionType:
        return _variables(obj) if _is_sent(obj.__module__, obj.__globals__) else ()
    if issubclass(kind, types.ModuleType):
        return list(vars(obj).items()) if _is_sent(obj.__name__, vars(obj)) else ()
    if issubclass(kind, type):
        home = vars(sys.modules[obj.__module__]) if obj.__module__ in sys.modules else {}
        is_sent = "<locals>" in obj.__qualname__ or home.get(obj.__name__) is not obj
        return [*vars(obj).items(), *enumerate(obj.__bases__)] if is_sent else ()
    try:
        return [*object.__getattribute__(obj, "__dict__").items(), ("__class__", kind)]
    except AttributeError:
        return ()


def _is_sent(module: str, variables: dict[str, Any]) -> bool:
    """Whether this is the user's code, which came in the pickle and was not imported."""
    return module not in sys.modules or vars(sys.modules[module]) is not variables


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    names = [name for name in function.__code__.co_names if name in function.__globals__]
    found = [(name, function.__globals__[name]) for name in names]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found.append((name, cell.cell_contents))
    return found
