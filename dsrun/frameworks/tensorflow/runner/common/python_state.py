"""Notices changes to the objects that a pipeline's Python functions refer to.

Workers run copies of those functions. A function that keeps state, as with `self.count += 1`, would
count apart on each worker, so its step has to move to the trainer. `StepWatches` finds such steps
on a worker. The trainer uses a `Watch` to see when the program has changed something that the
workers have copies of.

Only what the user's own code names is watched: `self.order` counts where that code mentions
`order`. So the caches and scratch values inside installed packages' objects do not count.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import dis
import functools
import operator
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import xxhash

from dsrun import randomness
from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.frameworks.python.inheritance.rebuilding import LeftBehind
from dsrun.frameworks.tensorflow import private

PLAIN = {type(None), bool, int, float, complex, str, bytes, range}  # These can't be changed.
# Methods that code calls without naming them.
IMPLIED = ("__call__", "__iter__", "__next__", "__getitem__", "__len__")
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
# A search for changes that takes longer than _QUICK_S is repeated only after _PAUSE_FACTOR times
# its duration.
_QUICK_S, _PAUSE_FACTOR = 0.002, 20
_MOST_ITEMS = 256  # Of a larger container, only so many items are looked into.


class Variable(NamedTuple):
    """A global, an attribute or an outer variable. `holder` is the id of what has it."""

    holder: int
    name: str


@dataclasses.dataclass
class _Snapshot:
    """Something mutable that a variable leads to, and what `read` gave for it at first."""

    variable: Variable
    read: Callable[[], tuple[Any, ...]]
    is_binding: bool = False  # `read` gives the variable's value, and not the content of that.

    def __post_init__(self) -> None:
        self._before = self.read()

    def has_changed(self, *, allows_set_up: bool) -> bool:
        """Whether `read` gives something else than at first. See Watch.changed for set-up."""
        before, now = self._before, self.read()
        if len(before) == len(now) and all(map(operator.is_, before, now)):
            return False
        # Replacing None with an object is set-up. Replacing it with a number or a string is state.
        if allows_set_up and self.is_binding and before[0] is None:
            return _is_plain(now[0])
        return len(before) != len(now) or not all(map(_is_same, before, now))


class Watch:
    """Remembers all that some functions refer to, so that it can tell later what has changed.

    `iterators` are the variables that lead to an iterator or a dataset, whose state can't be seen.
    """

    def __init__(self, functions: list[Any]) -> None:
        """Walk from the functions to all that they can reach, and take a snapshot of each part."""
        self.iterators: set[Variable] = set()
        self.codes: list[types.CodeType] = []  # The user's own.
        self._snapshots: list[_Snapshot] = []
        self._names = dict.fromkeys(IMPLIED)
        self._waiting = collections.deque((Variable(id(f), "its own object"), f) for f in functions)
        # An object's attribute is watched only if some code mentions its name. Code that is found
        # later brings further names, which each earlier object may have too. So each namespace is
        # kept with its owner, and with the number of names that have been looked up in it.
        namespaces: list[tuple[Any, Mapping[str, Any], int]] = []
        seen: dict[int, Any] = {}
        while self._waiting:
            while self._waiting:
                variable, value = self._waiting.popleft()
                # LeftBehind takes the place of a global that was not sent, and raises if it is
                # touched.
                if not (_is_plain(value) or type(value) is LeftBehind or id(value) in seen):
                    seen[id(value)] = value
                    self._look_into(variable, value)
                    namespaces += [(*pair, 0) for pair in _namespaces(value)]
            names = list(self._names)
            for owner, attributes, known in namespaces:
                for name in names[known:]:
                    self._watch_variable(
                        Variable(id(owner), name), functools.partial(attributes.get, name)
                    )
            namespaces = [(owner, attributes, len(names)) for owner, attributes, _ in namespaces]

    @property
    def variables(self) -> set[Variable]:
        return {part.variable for part in self._snapshots}

    def changed(self, *, allows_set_up: bool = False) -> set[Variable]:
        """The variables that lead to something that has changed since this was made.

        With `allows_set_up`, it does not count if a variable that had None got an object, such as a
        model.
        """
        return {p.variable for p in self._snapshots if p.has_changed(allows_set_up=allows_set_up)}

    def _watch_variable(self, variable: Variable, get: Callable[[], Any]) -> None:
        """Remember what a variable is bound to, and queue that value to be looked into."""
        self._snapshots.append(_Snapshot(variable, lambda: (get(),), is_binding=True))
        if (value := get()) is not None:
            self._waiting.append((variable, value))

    def _read_code(self, code: types.CodeType, held: dict[str, Any]) -> None:
        """Note the names that some code mentions, and watch the globals that it uses.

        `held` is the dict of its module's globals. Functions that are defined inside it count too.
        """
        self.codes.append(code)
        self._names.update(dict.fromkeys(code.co_names))
        for name in {step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname}:
            self._watch_variable(Variable(id(held), name), functools.partial(held.get, name))
        for inner in code.co_consts:
            if type(inner) is types.CodeType:
                self._read_code(inner, held)

    def _look_into(self, variable: Variable, value: Any) -> None:
        """Remember the content of a value that can change, and queue the values that it holds."""
        kind, inner = type(value), list[Any]()
        if kind is types.FunctionType:
            inner = [value.__defaults__, value.__kwdefaults__]
            for held in attributes_of(value):
                self._read_code(value.__code__, held)
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
                self._watch_variable(Variable(id(cell), name), functools.partial(_content, cell))
        elif kind is types.MethodType:
            inner = [value.__func__, value.__self__]
        elif kind is types.BuiltinFunctionType or kind is types.MethodWrapperType:
            inner = [value.__self__]
        elif kind is property:
            inner = [value.fget, value.fset]
        elif kind in (staticmethod, classmethod):
            inner = [value.__func__]
        elif issubclass(kind, functools.partial):
            inner = [value.func, value.args, value.keywords]
        elif issubclass(kind, (private.GeneratorState, private.EagerFunc)):
            inner = [private.wrapped_by(value)]
        elif issubclass(kind, (np.ndarray, tf.Variable, bytearray)):
            self._snapshots.append(_Snapshot(variable, functools.partial(_checksum, value)))
        elif issubclass(kind, (dict, *_CONTAINERS)):
            self._snapshots.append(_Snapshot(variable, functools.partial(_items, value)))
            inner = list(value.values() if issubclass(kind, dict) else value)
            inner = inner[:: len(inner) // _MOST_ITEMS + 1]
        # An open file has __next__ too. It is known by its `seek`, and does not count as an
        # iterator.
        elif issubclass(kind, tf.data.Dataset) or (
            hasattr(kind, "__next__") and not hasattr(kind, "seek")
        ):
            self.iterators.add(variable)
        # The value's class is queued too, for the sake of its methods.
        self._waiting.extend((variable, part) for part in [*inner, kind])


class StepWatches:
    """Finds the steps of a pipeline whose Python code changes what it refers to.

    A step, such as one map, is given as the list of its functions, and is known by its index.
    """

    def __init__(self, steps: list[list[Any]]) -> None:
        self._steps, self._watches = steps, list(map(Watch, steps))
        self._not_yet_called = {id(function) for step in steps for function in step}
        self._found: dict[int, set[str]] = {}
        self._lock, self._due = threading.Lock(), 0.0

    def after_call(self, function: Any) -> None:
        """After a function's first call, take new snapshots of the steps that have changed.

        A first call may set objects up, as in `if self.model is None: self.model = load()`, and
        that is not state. Any other change is noted as state. So are the iterators that a changed
        step refers to, since their own changes could not be seen.
        """
        if id(function) in self._not_yet_called:
            with self._lock:
                self._not_yet_called.discard(id(function))
                for number, watch in enumerate(self._watches):
                    if self._changes(watch):
                        self._watches[number] = new = Watch(self._steps[number])
                        changes = self._changes(watch, allows_set_up=True)
                        self._note(number, changes | new.iterators)

    def found(self, *, is_last: bool) -> dict[int, list[str]]:
        """The names of the variables that have changed so far, by the index of their step.

        A slow search is skipped where searching would take over a twentieth of the time, and the
        earlier findings are returned. With `is_last` no further call follows, so it is never
        skipped.
        """
        if is_last or time.monotonic() >= self._due:
            start = time.monotonic()
            with self._lock:
                for number, watch in enumerate(self._watches):
                    self._note(number, self._changes(watch))
            took_s = time.monotonic() - start
            self._due = start + _PAUSE_FACTOR * took_s if took_s > _QUICK_S else 0.0
        return {number: sorted(names) for number, names in self._found.items()}

    def _changes(self, watch: Watch, *, allows_set_up: bool = False) -> set[Variable]:
        try:
            return watch.changed(allows_set_up=allows_set_up)
        except RuntimeError:  # Another of its threads is changing a container.
            return {Variable(0, "a container")}

    def _note(self, number: int, variables: set[Variable]) -> None:
        if variables:
            self._found.setdefault(number, set()).update(variable.name for variable in variables)


def attributes_of(value: Any) -> list[Any]:
    """The dicts in which code may look up names of this value: its attributes, or its globals.

    Installed functions, classes and modules are taken to be constant, and so have none.
    """
    if isinstance(value, types.FunctionType):
        return [value.__globals__] if is_own(value.__globals__.get("__name__", "")) else []
    if isinstance(value, type):
        return [vars(base) for base in value.__mro__ if is_own(base.__module__)]
    if isinstance(value, types.ModuleType):
        return [vars(value)] if is_own(value.__name__) else []
    # TensorFlow's own objects hold names and counts that depend on what a process did before.
    is_tensorflows = type(value).__module__.startswith("tensorflow")
    return [] if is_tensorflows else [getattr(value, "__dict__", {})]


class _Slots(NamedTuple):
    """The attributes of an object that has no __dict__ for them."""

    owner: Any

    def get(self, name: str) -> Any:
        slot = getattr(type(self.owner), name, None)
        return getattr(self.owner, name, None) if type(slot) is types.MemberDescriptorType else None


def _namespaces(value: Any) -> Iterator[tuple[Any, Any]]:
    """The mappings that hold a value's attributes, as pairs of an owner and a mapping.

    The owner's id tells variables of the same name apart. Functions have none here, since
    `Watch._read_code` watches their globals. Nor have random generators, whose state dsrun sets
    itself.
    """
    kind = type(value)
    if issubclass(kind, type):
        yield from ((base, vars(base)) for base in value.__mro__ if is_own(base.__module__))
    elif not issubclass(kind, (types.FunctionType, *randomness.generator_types())):
        if is_own(kind.__module__) and hasattr(kind, "__slots__"):
            yield value, _Slots(value)
        # This is not zero where instances have a __dict__.
        if kind.__dictoffset__:
            yield from ((attributes, attributes) for attributes in attributes_of(value))


def _content(cell: Any) -> Any:
    with contextlib.suppress(ValueError):  # Not assigned yet.
        return cell.cell_contents


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _checksum(values: Any) -> tuple[Any, ...]:
    """What stands for an array's content in a snapshot."""
    array = np.asarray(values)
    if array.dtype.hasobject:
        return tuple(array.flat)
    if isinstance(values, np.memmap):  # It would read the whole file.
        return ()
    return (xxhash.xxh3_64_intdigest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data),)


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN or issubclass(type(value), np.generic)


def _is_same(before: Any, now: Any) -> bool:
    return before is now or (_is_plain(before) and type(now) is type(before) and before == now)
