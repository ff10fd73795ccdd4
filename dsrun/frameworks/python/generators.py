"""Looks through what a dataset holds, above all for random generators that have to be seeded."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import time
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dsrun import randomness
from dsrun.frameworks.python.inheritance import bytecode
from dsrun.frameworks.python.inheritance.outlines import SCALARS
from dsrun.frameworks.python.inheritance.own_modules import is_own

_MOST_OBJECTS = 2000
_MOST_ITEMS = 100  # A larger container holds data.
_FIRST_SEARCHES = 3
_WORK_PER_SEARCH = 100
_TRACED_SEARCHES = 32
_MAKERS = frozenset(["default_rng", "Generator", "RandomState", "Random"])

_is_own = functools.cache(is_own)


def walk(roots: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The nearest objects and their values. Each one's path is the same in every copy."""
    seen: dict[int, Any] = {id(one): one for one in randomness.global_generators()}
    queue = collections.deque((type(root).__name__ + "'" * n, root) for n, root in enumerate(roots))
    kinds = randomness.generator_types()
    while queue and len(seen) < _MOST_OBJECTS:
        path, obj = queue.popleft()
        if type(obj) in SCALARS:
            yield path, obj
        elif id(obj) not in seen:
            seen[id(obj)] = obj
            yield path, obj
            if not issubclass(type(obj), kinds):
                queue.extend((f"{path}.{name}", part) for name, part in _parts(obj))


class HeldGenerators:
    """Those that a runner's copy holds, by their paths. The `known` ones are seeded by others."""

    def __init__(self, roots: Sequence[Any], known: Sequence[Any]) -> None:
        self.found: dict[str, Any] = {}
        self._roots, self._known = roots, set(map(id, known))
        self._searches, self._due = 0, 0.0
        self._seed, self._is_first = 0, True
        self.search()

    def search(self) -> list[str]:
        """The paths of new ones."""
        kinds, start = randomness.generator_types(), time.monotonic()
        now = {path: obj for path, obj in walk(self._roots) if issubclass(type(obj), kinds)}
        new = [p for p, obj in now.items() if id(obj) not in self._known and p not in self.found]
        self.found |= {path: obj for path, obj in now.items() if id(obj) not in self._known}
        self._searches += 1
        self._due = start + _WORK_PER_SEARCH * (time.monotonic() - start)
        return new

    def seed(self, seed: int, paths: Iterable[str] | None = None) -> None:
        self._seed = seed
        for path in self.found if paths is None else paths:
            randomness.seed_one(self.found[path], randomness.derive(seed, path))

    @contextlib.contextmanager
    def seeding_new_ones(self) -> Iterator[None]:
        """Around a batch. One that is made on first use would begin the same in every runner.

        So the first batch is traced, line by line where code makes a generator. After the first
        few batches, searches take 1% of the time.
        """
        outer, is_traced, self._is_first = sys.gettrace(), self._is_first, False
        if is_traced:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            if is_traced:
                sys.settrace(outer)
                self._searches = 0
        if self._searches < _FIRST_SEARCHES or time.monotonic() >= self._due:
            self.search()

    def _on_call(self, frame: types.FrameType, *_: Any) -> Any:
        if self._searches > _TRACED_SEARCHES or _MAKERS.isdisjoint(frame.f_code.co_names):
            return None
        if frame.f_back:  # Which may be the one to store it.
            frame.f_back.f_trace = self._on_line
        return self._on_line

    def _on_line(self, *_: Any) -> Any:
        if self._searches <= _TRACED_SEARCHES:
            self.seed(self._seed, self.search())
        return self._on_line


def _parts(obj: Any) -> Iterable[tuple[object, Any]]:
    """No code of the object's own runs for this."""
    kind = type(obj)
    if kind in (list, tuple):
        return enumerate(obj) if len(obj) <= _MOST_ITEMS else ()
    if kind is dict:
        is_small = len(obj) <= _MOST_ITEMS
        return [(k, v) for k, v in obj.items() if type(k) in SCALARS] if is_small else ()
    if kind is functools.partial:
        return enumerate([obj.func, obj.args, obj.keywords])
    if kind is types.MethodType:
        return enumerate([obj.__self__, obj.__func__])
    if kind is types.FunctionType:
        return _variables(obj) if _is_own(obj.__globals__.get("__name__")) else ()
    if issubclass(kind, types.ModuleType):
        return _public(vars(obj)) if _is_own(vars(obj).get("__name__")) else ()
    if issubclass(kind, type):
        return [*_public(vars(obj)), *enumerate(obj.__bases__)] if _is_own(obj.__module__) else ()
    try:
        return [*object.__getattribute__(obj, "__dict__").items(), ("__class__", kind)]
    except AttributeError:
        return ()


def _public(variables: Any) -> list[tuple[str, Any]]:
    """By name, since a copy may have them in another order."""
    pairs = variables.items()
    kept = [(k, v) for k, v in pairs if k[:2] != "__" or type(v) is types.FunctionType]
    return sorted(kept, key=lambda pair: pair[0])


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    names = [
        name for name in bytecode.uses(function.__code__).globals if name in function.__globals__
    ]
    found = [(name, function.__globals__[name]) for name in names]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found.append((name, cell.cell_contents))
    return found
