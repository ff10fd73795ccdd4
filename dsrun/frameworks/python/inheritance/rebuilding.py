"""Rebuilds the trainer's modules, functions, classes and objects while a pickle is loaded.

The pickle names these functions, and they run in a runner, the service's process that runs the
user's dataset. None of the user's code runs for it, as none would for a fork: no metaclass, no
__init_subclass__. Whatever may refer to itself is made empty first, and filled afterwards.

A runner gets only those parts of the user's program that its code names and that can be pickled.
The rest get stand-ins, any use of which is an error. So it never falls back to a default, or to a
module as it is on disk, where the trainer has something else.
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
from typing import Any, NoReturn

from dsrun.net import class_ids
from dsrun.net.failures import LeftBehindError

# Keeps the runner's own __main__ alive once the trainer's has replaced it, since its code is still
# running.
_original_main: list[Any] = []
_disowned: set[int] = set()  # The ids of objects whose finalizers belong to the trainer.
# By an object's real id here: its id in the trainer, and the object itself, to keep it alive.
_trainers_ids: dict[int, tuple[int, Any]] = {}
_real_id = id
# The special methods in which a stand-in raises. Python looks operators up on the class, without
# asking __getattribute__, so each has to be defined.
_OPERATIONS = (
    "call getitem setitem delitem len iter next contains bool int float index hash eq ne lt le gt "
    "ge str repr format fspath enter setattr neg instancecheck subclasscheck"
)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_raised: list[LeftBehindError] = []  # One for each use of a stand-in in this process.
# The forms for a right operand, such as __radd__.
_REFLECTED = [f"r{name}" for name in _ARITHMETIC.split()]


class Call:
    """A call that is made when it is unpickled, and whose result then takes its place.

    However often one pickle holds it, the call is made once.
    """

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Any:
        return self._reduction


def first(value: Any, *_: Any) -> Any:
    """Returns its first argument. The others are passed only so that they get unpickled."""
    return value


def look_up(module: str, name: str) -> Any:
    """Imports a module, and returns what it has under a dotted name."""
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def module(name: str, head: dict[str, Any], names: Sequence[str], package: Any) -> Any:
    """Makes one of the user's modules, and enters it in sys.modules and in its `package`.

    It begins with the variables in `head`. Each of its other `names` has a stand-in that raises,
    until `bind` gives it a value.
    """
    made = types.ModuleType(name)
    if path := head.get("__file__"):
        made.__spec__ = importlib.util.spec_from_file_location(
            name, path, submodule_search_locations=head.get("__path__")
        )
    vars(made).update({key: LeftBehind(name, key) for key in names}, **head, __builtins__=builtins)
    if name == "__main__" and not _original_main:
        _original_main.append(sys.modules[name])
    sys.modules[name] = made
    if package is not None:
        vars(package)[name.rpartition(".")[2]] = made
    return made


def bind(namespace: Any, name: str, value: Any, *_: Any) -> None:
    """Sets a global in a namespace: a module, or the dict of code that exec() has made."""
    _variables(namespace)[name] = value


def _variables(namespace: Any) -> dict[str, Any]:
    return namespace if type(namespace) is dict else vars(namespace)


def cell() -> Any:
    return types.CellType()


def function(code: types.CodeType, namespace: Any, cells: tuple[Any, ...]) -> Any:
    """Makes a function with these globals and closure cells, for `fill_function` to complete."""
    _variables(namespace).setdefault("__builtins__", builtins)
    return types.FunctionType(code, _variables(namespace), None, None, cells)


def fill_function(made: Any, state: tuple[dict[str, Any], dict[str, Any], Any]) -> None:
    """Sets a function's attributes and closure. Unpickling the third part has set its globals."""
    attributes, closure, _ = state
    for name, value in attributes.items():
        setattr(made, name, value)
    for name, value in closure.items():
        made.__closure__[made.__code__.co_freevars.index(name)].cell_contents = value


def cached(wrapped: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def empty_class(meta: Any, name: str, bases: tuple[type, ...], head: Any, origin: int) -> type:
    """Makes a class without members, running neither its metaclass nor any __init_subclass__.

    `head` has the members that must be there from the start, such as __slots__. `origin` is the
    class's id in the trainer, by which pickled batches refer to the class.
    """
    # The class is made by the nearest built-in __new__ among its metaclass's bases. ABCMeta's is
    # the exception, since an abstract class does not work without it.
    built_in = (k for k in meta.__mro__ if type(vars(k).get("__new__")) is type(type.__new__))
    maker = abc.ABCMeta if issubclass(meta, abc.ABCMeta) else next(built_in)
    hooked = {kind for base in bases for kind in base.__mro__ if class_ids.is_python_class(kind)}
    with contextlib.ExitStack() as stack:
        # Each base's __init_subclass__ is replaced by one that does nothing, until the class is
        # made.
        for kind in hooked:
            if type(hook := vars(kind).get("__init_subclass__")) is classmethod:
                type.__setattr__(kind, "__init_subclass__", classmethod(first))
                stack.callback(type.__setattr__, kind, "__init_subclass__", hook)
        made = maker.__new__(meta, name, bases, head)
    class_ids.note(made, origin)
    return made


def fill_class(made: Any, state: tuple[dict[str, Any], list[type], Any]) -> None:
    """Sets a class's members, and registers its virtual subclasses if it is abstract."""
    members, registered, _ = state
    for name, value in members.items():
        type.__setattr__(made, name, value)
    for kind in registered:
        abc.ABCMeta.register(made, kind)


def empty_object(base: Any, kind: type, *arguments: Any) -> Any:
    """Makes an object of class `kind` with only the __new__ of its built-in `base`."""
    return base.__new__(kind, *arguments)


def fill_object(made: Any, state: tuple[dict[str, Any], list[tuple[type, str, Any]], Any]) -> None:
    """Sets an object's attributes, slots and items, without running any of its class's code."""
    attributes, slots, items = state
    if attributes:
        object.__getattribute__(made, "__dict__").update(attributes)
    for kind, name, value in slots:
        vars(kind)[name].__set__(made, value)
    if items:
        (dict.update if type(items) is dict else list.extend)(made, items)


def set_in_order(items: list[Any], is_frozen: bool) -> Any:
    """Makes a set that iterates in the order of `items`, as the trainer's set did.

    A plain set is used if it does so. It may not even under the same hash seed, since a set's order
    also depends on how it was filled.
    """
    if list(plain := (frozenset if is_frozen else set)(items)) == items:
        return plain
    made: Any = (_FrozenSetInOrder if is_frozen else _SetInOrder)(items)
    made.order = items
    return made


class _InOrder:
    """A mixin for sets, which iterate over the items of `order` first and then over added ones."""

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


def context_variable(name: str, options: dict[str, Any]) -> Any:
    return contextvars.ContextVar(name, **options)


def type_variable(name: str, constraints: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return typing.TypeVar(name, *constraints, **options)


def disown(objects: list[Any]) -> None:
    """Keeps these objects' __del__ from running here, where it could delete the trainer's files."""
    _disowned.update(map(_real_id, objects))
    kinds: set[Any] = set(map(type, objects))
    for kind in kinds:
        if not hasattr(kind.__del__, "spares_disowned"):
            type.__setattr__(kind, "__del__", _sparing_disowned(kind.__del__))


def _sparing_disowned(finalize: Any) -> Any:
    """Wraps a __del__ method so that it does nothing for a disowned object."""

    def finalize_unless_disowned(self: Any) -> None:
        if _real_id(self) in _disowned:
            _disowned.remove(_real_id(self))
        else:
            finalize(self)

    vars(finalize_unless_disowned)["spares_disowned"] = True
    return finalize_unless_disowned


def keep_ids(pairs: list[tuple[int, Any]]) -> None:
    """Replaces the built-in id(), so that it gives these objects the ids they have in the trainer.

    Each pair is such an id and its object. MONAI finds the transform to invert by its id.
    """
    _trainers_ids.update({_real_id(pair[1]): pair for pair in pairs})
    if pairs:
        vars(builtins)["id"] = _trainers_id


def _trainers_id(obj: Any) -> int:
    real = _real_id(obj)
    return _trainers_ids[real][0] if real in _trainers_ids else real


class LeftBehind:
    """Stands in for the global `name` of a `module`, and raises LeftBehindError when it is used.

    `why` says why the value could not be sent. It is empty if no code seemed to need the value.
    """

    def __init__(self, module: str, name: str, why: str = "") -> None:
        object.__setattr__(self, "facts", (module, name, why))

    def __getattribute__(self, name: str) -> Any:
        # Modules such as inspect read these attributes of every global, which is no real use.
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        _refuse(*facts_of(self))


def facts_of(stand_in: LeftBehind) -> tuple[str, str, str]:
    """The module, name and reason that a stand-in was made with, read without making it raise."""
    return object.__getattribute__(stand_in, "facts")


for _name in _OPERATIONS.split() + _ARITHMETIC.split() + _REFLECTED:
    setattr(LeftBehind, f"__{_name}__", lambda self, *_, **__: _refuse(*facts_of(self)))


def _refuse(module: str, name: str, why: str) -> NoReturn:
    """Records and raises the error for a global, or for a whole module if `name` is empty."""
    what = f"{module}.{name}" if name else f"The module {module}"
    cause = why or "no code that was sent names it. Name it there, or import it at the top"
    _raised.append(LeftBehindError(f"{what} was left in the trainer: {cause}.", module))
    raise _raised[-1]


def raise_if_used() -> None:
    """Raises the first error that a stand-in has raised in this process, if there was one.

    The user's code may have caught it, and gone on without the real thing.
    """
    if _raised:
        raise _raised[0]


class _ImportBlocker:
    """An import finder that refuses to load the trainer's unsent modules from the disk."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self.names:
            _refuse(name, "", "")


_import_blocker = _ImportBlocker()


def refuse_imports(names: list[str]) -> None:
    """Makes any later import of these modules raise LeftBehindError."""
    _import_blocker.names.update(names)
    if _import_blocker not in sys.meta_path:
        sys.meta_path.insert(0, _import_blocker)
