"""Pickles objects as a fork would have them, where pickle's own way gives others or refuses."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any

from dsrun.frameworks.python.inheritance import bytecode, left_behind, rebuilding
from dsrun.frameworks.python.inheritance.own_code import OwnCode
from dsrun.net import class_ids

Reducer = Callable[[Any], Any]

# With these alone, a pickle has less than a fork, or recurses as it is loaded. With the others, the
# author has seen to a whole copy, which often is smaller: a path in place of what was read from it.
_LOSING_HOOKS = "__getstate__", "__getattr__"
_RESTORING_HOOKS = {"__reduce__", "__reduce_ex__", "__setstate__"}
_PLAIN_BASES = object, dict, list


def _type_variable(variable: Any) -> Any:
    options = {key: getattr(variable, f"__{key}__") for key in ("bound", "covariant")}
    options["contravariant"] = variable.__contravariant__
    return rebuilding.type_variable, (variable.__name__, variable.__constraints__, options)


def _context_variable(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return rebuilding.context_variable, (variable.name, variable.get())
    except LookupError:
        return rebuilding.context_variable, (variable.name,)


# A fork has its own copy of each of these, so a new one is as good.
_BY_TYPE: dict[Any, Reducer] = {
    type(threading.Lock()): lambda _: (rebuilding.lock, (False,)),
    type(threading.RLock()): lambda _: (rebuilding.lock, (True,)),
    threading.local: lambda local: (rebuilding.thread_local, (dict(vars(local)),)),
    contextvars.ContextVar: _context_variable,
    typing.TypeVar: _type_variable,
    weakref.WeakKeyDictionary: lambda table: (type(table), (dict(table),)),
    weakref.WeakValueDictionary: lambda table: (type(table), (dict(table),)),
    left_behind.LeftBehind: lambda it: (left_behind.LeftBehind, left_behind.facts_of(it)),
}


class Instances:
    """For one pickle. The user's __getstate__, which no fork calls, runs if it `calls_hooks`."""

    def __init__(self, code: OwnCode, calls_hooks: bool) -> None:
        self.has_skipped_hooks = False
        self.finalized: list[Any] = []  # Those that have a __del__.
        self.identified: list[tuple[int, Any]] = []  # Those whose code takes id(self), with that.
        self._code, self._calls_hooks = code, calls_hooks

    def reducer_for(self, kind: type) -> Reducer | None:
        if kind in _BY_TYPE:
            return _BY_TYPE[kind]
        if not class_ids.is_python_class(kind):
            return self._code.reduce_replaced if "__call__" in vars(kind) else None
        members = [pair for base in kind.__mro__[:-1] for pair in vars(base).items()]
        functions = {name: value for name, value in members[::-1] if type(value) is type(raw)}
        takes_id = any(
            "id" in value.__code__.co_names and bytecode.uses(value.__code__).takes_own_id
            for name, value in functions.items()
            if name[:2] != "__" or name in ("__call__", "__getitem__", "__iter__")
        )
        has_finalizer, reducer = "__del__" in functions, self._of_state(kind, functions)
        if not (takes_id or has_finalizer):
            return reducer

        def note_and_reduce(obj: Any) -> Any:
            self.identified += [(id(obj), obj)] * takes_id
            self.finalized += [obj] * has_finalizer
            return reducer(obj) if reducer else NotImplemented

        return note_and_reduce

    def _of_state(self, kind: type, functions: dict[str, Any]) -> Reducer | None:
        if issubclass(kind, enum.Enum):
            return raw if self._code.travels_by_value(kind) else None
        hooks = [functions[name] for name in _LOSING_HOOKS if name in functions]
        is_own = [self._code.is_own(hook.__globals__.get("__name__")) for hook in hooks]
        if self._calls_hooks or not _RESTORING_HOOKS.isdisjoint(functions):
            return None
        if not (hooks and all(is_own) and has_plain_layout(kind)):
            return None
        self.has_skipped_hooks = True
        return raw


def _base_of(kind: type) -> Any:
    """The class that decides how its objects lie in memory."""
    built_in = type(object.__new__)
    return next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is built_in)


def has_plain_layout(kind: type) -> bool:
    """Whether `raw` gets all of an object's state."""
    built_in = [base for base in kind.__mro__ if not class_ids.is_python_class(base)]
    is_plain = _base_of(kind) in _PLAIN_BASES and all(base in _PLAIN_BASES for base in built_in)
    return is_plain and class_ids.is_python_class(kind)


def raw(obj: Any) -> Any:
    """Its attributes and items, with no hook asked."""
    kind, slots = type(obj), []
    for base in filter(class_ids.is_python_class, kind.__mro__):
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # Not assigned yet.
                    slots.append((base, name, slot.__get__(obj)))
    base = _base_of(kind)
    attributes = object.__getattribute__(obj, "__dict__") if kind.__dictoffset__ else {}
    items = {dict: lambda: dict(dict.items(obj)), list: lambda: list.copy(obj)}.get(base, tuple)()
    values = base.__getnewargs__(obj) if hasattr(base, "__getnewargs__") else ()
    state = attributes, slots, items
    return rebuilding.empty_object, (base, kind, *values), state, None, None, rebuilding.fill_object
