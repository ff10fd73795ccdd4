"""Pickles objects as a fork would have them, where pickle's own way changes or refuses them.

It runs where the pickle is made: in the trainer (the user's training process) or in a fork of it. A
reducer is a function that returns what `__reduce__` would for an object, or NotImplemented to leave
the object to pickle.
"""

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

from dsrun.frameworks.python.inheritance import own_code, rebuilding
from dsrun.frameworks.python.inheritance.own_code import OwnCode
from dsrun.net import class_ids

Reducer = Callable[[Any], Any]

# With only these hooks, a pickle has less than a fork, or recurses as it is loaded.
_LOSING_HOOKS = "__getstate__", "__getattr__"
# With one of these, the class's author has seen to a whole copy. That is often smaller: a path in
# place of what was read from it.
_RESTORING_HOOKS = {"__reduce__", "__reduce_ex__", "__setstate__"}
_PLAIN_BASES = object, dict, list


def _type_variable(variable: Any) -> Any:
    options = {key: getattr(variable, f"__{key}__") for key in ("bound", "covariant")}
    options["contravariant"] = variable.__contravariant__
    return rebuilding.type_variable, (variable.__name__, variable.__constraints__, options)


def _context_variable(variable: contextvars.ContextVar[Any]) -> Any:
    """Reduces it to a new variable, whose default is the current value if there is one."""
    try:
        return rebuilding.context_variable, (variable.name, {"default": variable.get()})
    except LookupError:
        return rebuilding.context_variable, (variable.name, {})


# A fork has its own copy of each of these, so a new one is as good.
_BY_TYPE: dict[Any, Reducer] = {
    type(threading.Lock()): lambda _: (rebuilding.lock, (False,)),
    type(threading.RLock()): lambda _: (rebuilding.lock, (True,)),
    threading.local: lambda local: (rebuilding.thread_local, (dict(vars(local)),)),
    contextvars.ContextVar: _context_variable,
    typing.TypeVar: _type_variable,
    weakref.WeakKeyDictionary: lambda table: (type(table), (dict(table),)),
    weakref.WeakValueDictionary: lambda table: (type(table), (dict(table),)),
    rebuilding.LeftBehind: lambda it: (rebuilding.LeftBehind, rebuilding.facts_of(it)),
}


class Instances:
    """Chooses the reducers for ordinary objects in one pickle, and notes those that need care.

    A fork calls no __getstate__, so the user's is skipped unless `calls_hooks` is set.
    """

    def __init__(self, code: OwnCode, calls_hooks: bool) -> None:
        self.has_skipped_hooks = False
        self.finalized: list[Any] = []  # Those that have a __del__.
        self.identified: list[tuple[int, Any]] = []  # Those whose code takes id(self), with that.
        self._code, self._calls_hooks = code, calls_hooks

    def reducer_for(self, kind: type) -> Reducer | None:
        """The reducer for objects of this class, or None if pickle's own way will do."""
        if kind in _BY_TYPE:
            return _BY_TYPE[kind]
        if not class_ids.is_python_class(kind):
            return self._code.reduce_replaced if "__call__" in vars(kind) else None
        members = [pair for base in kind.__mro__[:-1] for pair in vars(base).items()]
        # In reverse, so that a subclass's method replaces its base's.
        methods = {name: one for name, one in reversed(members) if type(one) is types.FunctionType}
        takes_id = any(
            "id" in method.__code__.co_names and own_code.uses_of(method.__code__).takes_own_id
            for name, method in methods.items()
            if name[:2] != "__" or name in ("__call__", "__getitem__", "__iter__")
        )
        has_finalizer, reducer = "__del__" in methods, self._state_reducer(kind, methods)
        if not (takes_id or has_finalizer):
            return reducer

        def note_and_reduce(obj: Any) -> Any:
            if takes_id:
                self.identified.append((id(obj), obj))
            if has_finalizer:
                self.finalized.append(obj)
            return reducer(obj) if reducer else NotImplemented

        return note_and_reduce

    def _state_reducer(self, kind: type, functions: dict[str, Any]) -> Reducer | None:
        """A reducer that bypasses the class's pickling hooks, or None if those should run."""
        if issubclass(kind, enum.Enum):
            return reduce_without_hooks if self._code.travels_by_value(kind) else None
        hooks = [functions[name] for name in _LOSING_HOOKS if name in functions]
        is_own = [self._code.is_own(hook.__globals__.get("__name__")) for hook in hooks]
        if self._calls_hooks or not _RESTORING_HOOKS.isdisjoint(functions):
            return None
        if not (hooks and all(is_own) and has_plain_layout(kind)):
            return None
        self.has_skipped_hooks = True
        return reduce_without_hooks


def _built_in_base(kind: type) -> Any:
    """The nearest base with a built-in __new__, which decides how objects lie in memory."""
    built_in = type(object.__new__)
    return next(base for base in kind.__mro__ if type(vars(base).get("__new__")) is built_in)


def has_plain_layout(kind: type) -> bool:
    """Whether `reduce_without_hooks` gets all the state of this class's objects."""
    built_in = [base for base in kind.__mro__ if not class_ids.is_python_class(base)]
    is_plain = all(base in _PLAIN_BASES for base in [_built_in_base(kind), *built_in])
    return is_plain and class_ids.is_python_class(kind)


def reduce_without_hooks(obj: Any) -> Any:
    """Reduces an object to its attributes, slots and items, running none of its class's code."""
    kind, slots = type(obj), []
    for base in filter(class_ids.is_python_class, kind.__mro__):
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # Not assigned yet.
                    slots.append((base, name, slot.__get__(obj)))
    base = _built_in_base(kind)
    attributes = object.__getattribute__(obj, "__dict__") if kind.__dictoffset__ else {}
    items: Any = ()
    if base in (dict, list):
        items = dict(dict.items(obj)) if base is dict else list.copy(obj)
    values = base.__getnewargs__(obj) if hasattr(base, "__getnewargs__") else ()
    state = attributes, slots, items
    return rebuilding.empty_object, (base, kind, *values), state, None, None, rebuilding.fill_object
