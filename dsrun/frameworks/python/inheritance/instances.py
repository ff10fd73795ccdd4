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

# If a class has only these hooks, pickle's copy is worse than a fork's: __getstate__ may drop what
# nothing restores, and __getattr__ may recurse for ever on an object that is still empty.
_LOSING_HOOKS = "__getstate__", "__getattr__"
# If a class has one of these hooks, its author has seen to a whole copy, so its hooks are used.
# Such a pickle is often smaller: it may have a path in place of what was read from it.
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


# Pickle can't copy these types properly. A fork has its own copy of each, so a new object is as
# good. A LeftBehind takes the place of a value that could not be sent, and raises when it is used.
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

    A fork calls no __getstate__, so one that the user has written without a __setstate__ is
    skipped, unless `calls_hooks` is set. The caller sets that for a second attempt, if pickling has
    failed while `has_skipped_hooks` was true. `code` knows which modules are the user's own.
    """

    def __init__(self, code: OwnCode, calls_hooks: bool) -> None:
        self.has_skipped_hooks = False
        # The objects that have a __del__. It must not run in a runner, where it could delete the
        # trainer's files.
        self.finalized: list[Any] = []
        # The objects whose methods call id(self), each after its id. A runner gives them the same
        # ids.
        self.identified: list[tuple[int, Any]] = []
        self._code, self._calls_hooks = code, calls_hooks

    def reducer_for(self, kind: type) -> Reducer | None:
        """The reducer for objects of this class, or None if pickle's own way will do."""
        if kind in _BY_TYPE:
            return _BY_TYPE[kind]
        if not class_ids.is_python_class(kind):
            # A built-in function needs care if a monkey patch has taken over its name.
            return self._code.reduce_replaced if "__call__" in vars(kind) else None
        members = [pair for base in kind.__mro__[:-1] for pair in vars(base).items()]
        # In reverse, so that a subclass's method replaces its base's.
        methods = {name: one for name, one in reversed(members) if type(one) is types.FunctionType}
        # Of the special methods, only those that make samples count. Others, such as __hash__ and
        # __repr__, may use any id.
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
        # An enum that is pickled by value has no members yet, so pickle could not look this one up.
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
