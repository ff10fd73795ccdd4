"""Looks through what a dataset holds, above all for random generators that have to be seeded.

It runs in a runner, the process that runs a copy of the user's dataset for a trainer. An object's
*path* is the chain of attributes and keys that leads to it. That is the same in every copy of the
dataset, so a generator's seed is derived from it.
"""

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
from dsrun.frameworks.python.inheritance import own_code
from dsrun.frameworks.python.inheritance.outlines import SCALARS
from dsrun.frameworks.python.inheritance.own_modules import is_own

# A walk through the dataset stops after so many objects, to stay quick.
_MOST_OBJECTS = 2000
# A container with more items is taken to hold data, and is not searched.
_MOST_ITEMS = 100
_FIRST_SEARCHES = 3  # So many batches are each followed by a search.
_WORK_PER_SEARCH = 100  # Later searches are this many times their own duration apart.
_TRACED_SEARCHES = 32  # The most searches while the first batch is traced.
# Code that uses one of these names may make a random generator.
_GENERATOR_MAKERS = frozenset(["default_rng", "Generator", "RandomState", "Random"])

_is_own = functools.cache(is_own)


def walk(roots: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the path and the value of what the roots hold, nearest first and up to a limit.

    The process's global random generators are left out.
    """
    seen: dict[int, Any] = {id(one): one for one in randomness.global_generators()}
    # A root's path is its class's name. A ' is added for each root before it, so that two roots of
    # one class have different paths.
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
    """Finds and seeds the random generators that a runner's copy of a dataset holds.

    `roots` are the objects to search, such as the dataset and its collate_fn. `found` has the
    generators by their paths. The `known` ones are left out, since the caller seeds those itself.
    """

    def __init__(self, roots: Sequence[Any], known: Sequence[Any]) -> None:
        self.found: dict[str, Any] = {}
        self._roots, self._known = roots, set(map(id, known))
        self._searches, self._next_search_at = 0, 0.0
        self._seed, self._is_first_batch = 0, True
        self.search()

    def search(self) -> list[str]:
        """Walks the dataset again, and returns the paths of the generators that are new."""
        kinds, start = randomness.generator_types(), time.monotonic()
        held = {path: obj for path, obj in walk(self._roots) if issubclass(type(obj), kinds)}
        held = {path: obj for path, obj in held.items() if id(obj) not in self._known}
        new = [path for path in held if path not in self.found]
        self.found |= held
        self._searches += 1
        self._next_search_at = start + _WORK_PER_SEARCH * (time.monotonic() - start)
        return new

    def seed(self, seed: int, paths: Iterable[str] | None = None) -> None:
        """Seeds the generators at `paths`, or else all, each from `seed` and its path."""
        self._seed = seed
        for path in self.found if paths is None else paths:
            randomness.seed_one(self.found[path], randomness.derive(seed, path))

    @contextlib.contextmanager
    def seeding_new_ones(self) -> Iterator[None]:
        """Surrounds the making of a batch, to catch generators that are made on first use.

        An example is `if self.rng is None: self.rng = default_rng(0)` in `__getitem__`, which would
        draw the same numbers in every runner. So the first batch runs under sys.settrace: code that
        may make a generator is followed line by line, and a new generator is seeded at once.

        The dataset is also searched after each of the first few batches, and later only so often
        that searches take 1% of the time. A generator that is found then is seeded with the next
        batch.
        """
        outer, is_traced, self._is_first_batch = sys.gettrace(), self._is_first_batch, False
        if is_traced:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            if is_traced:
                sys.settrace(outer)
                self._searches = 0
        if self._searches < _FIRST_SEARCHES or time.monotonic() >= self._next_search_at:
            self.search()

    def _on_call(self, frame: types.FrameType, *_: Any) -> Any:
        """The trace function for calls. It traces the lines of code that may make a generator."""
        if self._searches > _TRACED_SEARCHES or _GENERATOR_MAKERS.isdisjoint(frame.f_code.co_names):
            return None
        # The caller may be the one that stores the new generator, so its lines are traced too.
        if frame.f_back:
            frame.f_back.f_trace = self._on_line
        return self._on_line

    def _on_line(self, *_: Any) -> Any:
        """The trace function for lines. It seeds the generators that have appeared."""
        if self._searches <= _TRACED_SEARCHES:
            self.seed(self._seed, self.search())
        return self._on_line


def _parts(obj: Any) -> Iterable[tuple[object, Any]]:
    """What an object holds, each with its name or key. None of the object's own code runs.

    Only the user's own functions, classes and modules are looked into, and no large container.
    """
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
        return _members(vars(obj)) if _is_own(vars(obj).get("__name__")) else ()
    if issubclass(kind, type):
        return [*_members(vars(obj)), *enumerate(obj.__bases__)] if _is_own(obj.__module__) else ()
    try:
        return [*object.__getattribute__(obj, "__dict__").items(), ("__class__", kind)]
    except AttributeError:
        return ()


def _members(variables: Any) -> list[tuple[str, Any]]:
    """The variables of a module or a class, without special ones other than methods.

    They are sorted by name, since a copy may have them in another order.
    """
    pairs = variables.items()
    kept = [(k, v) for k, v in pairs if k[:2] != "__" or type(v) is types.FunctionType]
    return sorted(kept, key=lambda pair: pair[0])


def _variables(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The globals that a function names, and then the variables of its closure."""
    names, variables = own_code.uses_of(function.__code__).globals, function.__globals__
    named = [(name, variables[name]) for name in names if name in variables]
    return [*named, *own_code.closure_of(function).items()]
