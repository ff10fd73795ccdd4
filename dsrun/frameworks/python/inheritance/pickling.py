"""Pickles an object with the code that it needs, and with what the program has changed in that."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import io
import pathlib
import pickle
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

import cloudpickle

from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import changes, instances, left_behind, rebuilding
from dsrun.frameworks.python.inheritance.changes import Change, Place
from dsrun.frameworks.python.inheritance.instances import Instances, Reducer
from dsrun.frameworks.python.inheritance.left_behind import LeftBehind
from dsrun.frameworks.python.inheritance.outlines import Tier, tier_of
from dsrun.frameworks.python.inheritance.own_code import (
    CACHED,
    Binding,
    BindingEnd,
    Global,
    OwnCode,
)
from dsrun.frameworks.python.inheritance.own_modules import is_module
from dsrun.net import pickles
from dsrun.net.blobs import APART_BYTES

FRAMEWORKS = "tensorflow", "torch", "jax"
_SETS = set, frozenset
_FLAT = str, bytes, int, float, tuple, enum.Enum, pathlib.PurePath
_LARGEST_CHANGE_BYTES = 64 << 20  # More is a package's cache.


class Contents(NamedTuple):
    """What to pickle. It arrives as `(first, None, last)`.

    `substitute` is asked about each object, as a pickler's `reducer_override`. `last` is pickled
    after all the code, so it can list what was met on the way.
    """

    first: Any
    last: Any
    substitute: Reducer


class Pickled(NamedTuple):
    """A signed pickle, the large buffers that it leaves out, and the modules that it may need."""

    data: bytes
    apart: list[memoryview]
    modules: set[str]


@dataclasses.dataclass
class _Lessons:
    """What failed attempts at one pickle have shown."""

    calls_hooks: bool = False
    left: dict[Global, str] = dataclasses.field(default_factory=dict)
    unsendable: dict[Place, str] = dataclasses.field(default_factory=dict)
    rebound: set[Place] = dataclasses.field(default_factory=set)  # See `_Pickler._named_global`.


class _RetryError(Exception):
    """The lessons have changed."""


def dumps(
    contents: Callable[[], Contents],
    key: bytes,
    what: str,
    *,
    keeps_apart: bool = False,
    is_strict: bool = False,
    whole: Collection[str] = (),
    on_code_pickled: Callable[[], object] | None = tuple,
) -> Pickled:
    """`contents` is called for each attempt. Errors call the object `what`.

    A global that can't be pickled is left behind, unless code names it and this `is_strict`. The
    user's modules in `whole` travel with all of their globals. `on_code_pickled` is called before
    installed modules are looked at, and with None they are not.
    """
    pickles.check_key(key)
    lessons = _Lessons()
    while True:
        file, wanted = pickles.new_file(), contents()
        pickler = _Pickler(file, wanted.substitute, lessons, keeps_apart)
        modules = [sys.modules[name] for name in sorted(whole) if pickler.code.is_own(name)]
        rest = _Later(functools.partial(pickler.rest, on_code_pickled))
        try:
            pickler.dump((wanted.first, rebuilding.Call(_finish, modules, rest), wanted.last))
        except _RetryError:
            continue
        except PipelineError:
            raise
        except Exception as error:
            cause, around = _cause(pickler.seen, error), pickler.code.open
            is_lenient = pickler.is_in_changes or not is_strict
            if pickler.instances.has_skipped_hooks:
                lessons.calls_hooks = True
            elif optional := [one for one in around if is_lenient or not one.is_named]:
                lessons.left[optional[-1].where] = cause
            elif pickler.change:
                lessons.unsendable[pickler.change] = cause
            else:
                raise PipelineError(
                    f"Can't send {what} to another process: {cause}. Create connections, files to "
                    "write and the like on first use, inside the code that needs them, or leave "
                    "them out in __getstate__."
                ) from error
        else:
            return Pickled(pickles.signed(file, key), pickler.apart, pickler.modules)


class _Later:
    """Arrives as what `make` returns once the pickler gets this far."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __reduce__(self) -> Any:
        return rebuilding.first, (self._make(),)


class _Ending(NamedTuple):
    """What a runner does once everything else has been unpickled."""

    surveyed: list[str]
    changes: list[Change]
    unsent: list[str]
    finalized: list[Any]
    identified: list[tuple[int, Any]]


def _finish(_: Any, rest: Any) -> None:
    while type(rest) is list:
        rest = rest[-1]
    changes.apply(rest.surveyed, [change for change in rest.changes if change.entry is not None])
    left_behind.refuse_imports(rest.unsent)
    rebuilding.disown(rest.finalized)
    rebuilding.keep_ids(rest.identified)


class _Pickler(cloudpickle.Pickler):
    """One attempt. It keeps what it has `seen`, for error messages."""

    def __init__(
        self, file: Any, substitute: Reducer, lessons: _Lessons, keeps_apart: bool = False
    ) -> None:
        self.apart: list[memoryview] = []
        callback = functools.partial(_stays_inside, self.apart) if keeps_apart else None
        # Pickle looks each object's type up in it, and cloudpickle's is a slow ChainMap.
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)
        super().__init__(file, protocol=5, buffer_callback=callback)
        self.seen: list[Any] = []
        self.code = code = OwnCode(lessons.left)
        self.instances = Instances(code, lessons.calls_hooks)
        self.is_in_changes = False
        self.change: Place | None = None  # The one that is being pickled.
        self.globals: dict[int, Place] | None = None
        self._substitute, self._lessons = substitute, lessons
        torch = sys.modules.get("torch")
        self._on_devices = (torch.Tensor, torch.Generator, torch.UntypedStorage) if torch else ()
        self._sets: dict[int, tuple[rebuilding.Call | None, Any]] = {}
        self._named: set[Place] = set()
        self._covered: set[str] = set()  # The installed modules that have been looked at.
        self._changes: dict[Place, Change | None] = {}
        self._checksums = changes.Checksums(dict)
        self._reducers: dict[type, Reducer | None] = {
            types.FunctionType: code.reduce_function,
            types.CodeType: code.reduce_code,
            CACHED: code.reduce_cached,
            Binding: code.reduce_binding,
            BindingEnd: code.reduce_binding_end,
        }

    @property
    def modules(self) -> set[str]:
        return self.code.installed | self.code.imported_later

    def persistent_id(self, obj: Any) -> Any:
        """The only hook that pickle asks about sets. A set of other objects may hold itself."""
        if type(obj) not in _SETS or len(obj) < 2:
            return None
        if id(obj) not in self._sets:
            is_flat = all(issubclass(kind, _FLAT) for kind in set(map(type, obj)))
            call = rebuilding.Call(rebuilding.set_in_order, list(obj), type(obj) is frozenset)
            self._sets[id(obj)] = call if is_flat else None, obj
        return self._sets[id(obj)][0]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is not LeftBehind:
            self.seen.append(obj)
            if issubclass(kind, self._on_devices) and obj.device.type not in ("cpu", "meta"):
                # Reading it would also crash a fork of the trainer.
                raise PipelineError(f"It holds data on {obj.device}, and the workers use no GPU.")
            if (reduced := self._substitute(obj)) is not NotImplemented:
                return reduced
        if kind not in self._reducers:
            self._reducers[kind] = self._reducer_for(kind)
        if (reducer := self._reducers[kind]) and (reduced := reducer(obj)) is not NotImplemented:
            return reduced
        if issubclass(kind, type):  # cloudpickle knows where most built-in types are to be had.
            reduced = super().reducer_override(obj)
            return reduced if reduced is NotImplemented or len(reduced) == 2 else NotImplemented
        if self.is_in_changes and kind not in self.dispatch_table:
            return _despite_refusal(obj)
        return NotImplemented

    def _reducer_for(self, kind: type) -> Reducer | None:
        if issubclass(kind, type):
            return self.code.reduce_class
        if issubclass(kind, types.ModuleType):
            return self.code.reduce_module
        reducer = self.instances.reducer_for(kind)
        basics = "__eq__", "__reduce__", "__reduce_ex__"
        has_identity = not any(name in vars(base) for base in kind.__mro__[:-1] for name in basics)
        if not has_identity or self.code.is_own(kind.__module__) or kind is LeftBehind:
            return reducer
        return lambda obj: self._named_global(obj) or (reducer(obj) if reducer else NotImplemented)

    def _named_global(self, obj: Any) -> Any:
        """An installed module's registry, sentinel or settings object is the runner's own.

        That is wrong if the program has put it there, which only the survey shows.
        """
        if self.globals is None:
            self.globals = _installed_globals(self.code.is_own, self._lessons.rebound)
        if not (place := self.globals.get(id(obj))) or place in self._changes:
            return None
        self._named.add(place)
        self.code.installed.add(place.module)
        return rebuilding.look_up, (place.module, *place.labels)

    def rest(self, on_code_pickled: Callable[[], object] | None) -> Any:
        """The next things to pickle, which may need others in turn, or at last the `_Ending`."""
        self.change, again = None, _Later(functools.partial(self.rest, on_code_pickled))
        if bindings := self.code.take_put_off():
            return [bindings, again]
        if on_code_pickled and not self._covered:
            on_code_pickled()
        needed = changes.to_survey(self.modules, self.code.is_own) if on_code_pickled else []
        if not self._covered.issuperset(needed):
            found, self._covered = changes.find(needed, self.code.is_own, self._checksums)
            self._covered.update(needed)
            self.is_in_changes = True
            new = {change.place: change for change in found if change.place not in self._changes}
            self._changes |= new
            if rebound := self._named & self._changes.keys():
                self._lessons.rebound |= rebound
                raise _RetryError
            self._changes |= {place: self._sendable(change) for place, change in new.items()}
            return [[_Later(functools.partial(self._begin, place)) for place in new], again]
        sent, notes = list(filter(None, self._changes.values())), self.instances
        return _Ending(needed, sent, self.code.unsent_modules(), notes.finalized, notes.identified)

    def _begin(self, place: Place) -> Change | None:
        self.change = place
        return self._changes[place]

    def _sendable(self, change: Change) -> Change | None:
        """None for what belongs to this process, such as a pool of threads or a session.

        Most changes are packages' caches, and some of those can be pickled but not loaded. So each
        has a pickle of its own, unless it holds the user's code.
        """
        if not change.entry:
            return change
        (key, value), name = change.entry, ".".join(change.place.labels)
        is_patch = type(key) is str and changes.is_code(value)

        def left_behind_for(why: str) -> Change | None:
            stand_in = LeftBehind(change.place.module, name, why)
            return change._replace(entry=(key, stand_in)) if type(key) is str else None

        if why := self._lessons.unsendable.get(change.place):
            return left_behind_for(why)
        if (
            type(function := changes.innermost(value)) is types.FunctionType
            and function.__closure__
        ):
            self.code.by_value.add(id(function))  # A wrapper has the name of what it wraps.
        alone = _Pickler(file := _Limited(), lambda _: NotImplemented, self._lessons)
        alone.code.is_own, alone.code.by_value = self.code.is_own, self.code.by_value
        alone.globals, alone._changes, alone.is_in_changes = self.globals, self._changes, True
        disown = _Later(lambda: rebuilding.Call(rebuilding.disown, alone.instances.finalized))
        try:
            alone.dump((change.entry, disown))
        except Exception as error:
            if not alone.code.has_met_own:
                return left_behind_for(_cause(alone.seen, error)) if is_patch else None
        finally:
            self.globals = alone.globals
        if alone.code.has_met_own:
            return change
        if (_packages(alone.code.installed) - _packages(self.modules)) & set(FRAMEWORKS):
            return None
        is_framework = tier_of(change.place.module) is not Tier.PACKAGE
        is_far = any(tier_of(name) is Tier.PACKAGE for name in alone.code.installed - self.modules)
        if is_framework and is_far and is_patch and type(value) is types.FunctionType:
            return change._replace(entry=(key, changes.OnFirstCall(file.getvalue())))
        self.code.imported_later |= alone.code.installed
        instead = (key, LeftBehind(change.place.module, name, "it can't be loaded")) * is_patch
        return change._replace(
            entry=cast(Any, rebuilding.Call(_load_entry, file.getvalue(), instead))
        )


def _load_entry(data: bytes, instead: tuple[Any, ...]) -> Any:
    try:
        return pickles.load_own(data)[0]
    except Exception:
        return instead or None


class _Limited(io.BytesIO):
    """Refuses more than a change may have."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_CHANGE_BYTES:
            raise ValueError(f"it takes over {_LARGEST_CHANGE_BYTES >> 20} MB")
        return super().write(data)


def _packages(modules: set[str]) -> set[str]:
    return {name.partition(".")[0] for name in modules}


def _stays_inside(apart: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    if is_small := buffer.raw().nbytes < APART_BYTES:
        return is_small
    apart.append(buffer.raw())
    return False


def _despite_refusal(obj: Any) -> Any:
    """A package may forbid copies of its state, as absl does. A fork makes them all the same."""
    if tier_of(str(type(obj).__module__)) is Tier.PACKAGE and instances.has_plain_layout(type(obj)):
        if hasattr(type(obj), "__getattr__") and not hasattr(type(obj), "__setstate__"):
            return instances.raw(obj)
        try:
            return obj.__reduce_ex__(5)
        except Exception:
            return instances.raw(obj)
    return NotImplemented


def _installed_globals(is_own: Callable[[str], bool], but: set[Place]) -> dict[int, Place]:
    found: dict[int, Place] = {}
    plain = {types.FunctionType, type, str, int, types.ModuleType, types.BuiltinFunctionType}
    for name, module in sys.modules.copy().items():
        is_wanted = name == "dataclasses" or (is_module(module) and tier_of(name) is Tier.PACKAGE)
        for key, value in vars(module).copy().items() if is_wanted and not is_own(name) else ():
            is_new = type(value) not in plain and id(value) not in found and key[:2] != "__"
            if is_new and (place := Place(name, (key,))) not in but:
                found[id(value)] = place
    return found


def _cause(seen: list[Any], error: Exception) -> str:
    part = seen[-1] if seen else None
    names = (k for holder in reversed(seen) for k, v in _variables(holder).items() if v is part)
    name = next(names, None)
    return (
        f"pickling stopped at a {type(part).__module__}.{type(part).__qualname__}"
        f"{f' named {name!r}' if name else ''} ({type(error).__name__}: {error})"
    )


def _variables(obj: Any) -> dict[str, Any]:
    if type(obj) is Binding:
        return {obj.where.name: obj.value}
    found: dict[str, Any] = {}
    if type(obj) is types.FunctionType:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or ()):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                found[name] = cell.cell_contents
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(obj, "__dict__")
    return found
