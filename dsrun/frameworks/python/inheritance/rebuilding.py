"""Makes the trainer's modules, functions, classes and objects again. A pickle calls these.

None of the user's code runs for it, as none would for a fork: no metaclass, no __init_subclass__.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import contextvars
import functools
import importlib
import importlib.util
import sys
import threading
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from dsrun.frameworks.python.inheritance.left_behind import LeftBehind
from dsrun.net import class_ids

_replaced: list[Any] = []  # The runner's own __main__, whose code is still running.
_carried: set[int] = set()  # The ids of objects whose finalizers belong to the trainer.
_ids: dict[int, tuple[int, Any]] = {}  # The trainer's id for an object, and that object.
_real_id = id


class Call:
    """Arrives as the result of a call. However often it is pickled, the call is made once."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Any:
        return self._reduction


def first(value: Any, *_: Any) -> Any:
    """The other arguments are there to be unpickled."""
    return value


def look_up(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def module(name: str, head: dict[str, Any], names: Sequence[str], package: Any) -> Any:
    """Each of its `names` has a stand-in until it is bound."""
    made = types.ModuleType(name)
    if path := head.get("__file__"):
        made.__spec__ = importlib.util.spec_from_file_location(
            name, path, submodule_search_locations=head.get("__path__")
        )
    vars(made).update({key: LeftBehind(name, key) for key in names}, **head, __builtins__=builtins)
    if name == "__main__" and not _replaced:
        _replaced.append(sys.modules[name])
    sys.modules[name] = made
    if package is not None:
        vars(package)[name.rpartition(".")[2]] = made
    return made


def bind(home: Any, name: str, value: Any, *_: Any) -> None:
    _variables(home)[name] = value


def _variables(home: Any) -> dict[str, Any]:
    return home if type(home) is dict else vars(home)


def cell() -> Any:
    return types.CellType()


def function(code: types.CodeType, home: Any, cells: tuple[Any, ...]) -> Any:
    _variables(home).setdefault("__builtins__", builtins)
    return types.FunctionType(code, _variables(home), None, None, cells)


def fill_function(made: Any, state: tuple[dict[str, Any], dict[int, Any], Any]) -> None:
    attributes, contents, _ = state
    for name, value in attributes.items():
        setattr(made, name, value)
    for number, value in contents.items():
        made.__closure__[number].cell_contents = value


def cached(wrapped: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def empty_class(meta: Any, name: str, bases: tuple[type, ...], head: Any, origin: int) -> type:
    built_in = (k for k in meta.__mro__ if type(vars(k).get("__new__")) is type(type.__new__))
    maker = abc.ABCMeta if issubclass(meta, abc.ABCMeta) else next(built_in)
    hooked = {kind for base in bases for kind in base.__mro__ if class_ids.is_python_class(kind)}
    with contextlib.ExitStack() as stack:
        for kind in hooked:
            if type(hook := vars(kind).get("__init_subclass__")) is classmethod:
                type.__setattr__(kind, "__init_subclass__", classmethod(first))
                stack.callback(type.__setattr__, kind, "__init_subclass__", hook)
        made = maker.__new__(meta, name, bases, head)
    class_ids.note(made, origin)
    return made


def fill_class(made: Any, state: tuple[dict[str, Any], list[type], Any]) -> None:
    members, registered, _ = state
    for name, value in members.items():
        type.__setattr__(made, name, value)
    for kind in registered:
        abc.ABCMeta.register(made, kind)


def empty_object(base: Any, kind: type, *arguments: Any) -> Any:
    return base.__new__(kind, *arguments)


def fill_object(made: Any, state: tuple[dict[str, Any], list[tuple[type, str, Any]], Any]) -> None:
    attributes, slots, items = state
    if attributes:
        object.__getattribute__(made, "__dict__").update(attributes)
    for kind, name, value in slots:
        vars(kind)[name].__set__(made, value)
    if items:
        (dict.update if type(items) is dict else list.extend)(made, items)


def set_in_order(items: list[Any], is_frozen: bool) -> Any:
    """Makes a set that iterates as `items` does. A plain one may not, even under one hash seed."""
    if list(plain := (frozenset if is_frozen else set)(items)) == items:
        return plain
    made: Any = (_FrozenSetInOrder if is_frozen else _SetInOrder)(items)
    made.order = items
    return made


class _InOrder:
    """Its first items come in their `order`, and any that were added follow."""

    order: list[Any]

    def __iter__(self: Any) -> Iterator[Any]:
        kept, known = [item for item in self.order if item in self], set(self.order)
        return iter([*kept, *(item for item in super().__iter__() if item not in known)])  # type: ignore[misc]

    def __reduce__(self: Any) -> Any:
        return (set if isinstance(self, set) else frozenset), (list(self),)


class _SetInOrder(_InOrder, set[Any]):
    """A set that iterates in the order that it had in the trainer."""


class _FrozenSetInOrder(_InOrder, frozenset[Any]):
    """A frozenset that iterates in the order that it had in the trainer."""


def lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def thread_local(values: dict[str, Any]) -> Any:
    vars(made := threading.local()).update(values)
    return made


def context_variable(name: str, *value: Any) -> Any:
    return contextvars.ContextVar(name, **dict(zip(["default"], value)))


def type_variable(name: str, constraints: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return typing.TypeVar(name, *constraints, **options)


def disown(objects: list[Any]) -> None:
    """Keeps their finalizers from running here, where they could delete the trainer's files."""
    _carried.update(map(_real_id, objects))
    kinds: set[Any] = set(map(type, objects))
    for kind in kinds:
        if not hasattr(kind.__del__, "spares_carried"):
            type.__setattr__(kind, "__del__", _sparing(kind.__del__))


def _sparing(finalize: Any) -> Any:
    def finalize_unless_carried(self: Any) -> None:
        if _real_id(self) in _carried:
            _carried.remove(_real_id(self))
        else:
            finalize(self)

    vars(finalize_unless_carried)["spares_carried"] = True
    return finalize_unless_carried


def keep_ids(pairs: list[tuple[int, Any]]) -> None:
    """Makes id() of these objects what it is in the trainer. MONAI inverts a transform by that."""
    _ids.update({_real_id(pair[1]): pair for pair in pairs})
    if pairs:
        vars(builtins)["id"] = _trainers_id


def _trainers_id(obj: Any) -> int:
    real = _real_id(obj)
    return _ids[real][0] if real in _ids else real
