"""Pickles an object with the code that it needs, and with what the program has changed in that.

`dumps` runs in the trainer (the user's training process) or in a fork of it. The pickle is loaded
in a runner, the service's process that runs the user's dataset, where `_finish` and `_load_change`
run. It holds, in this order: the object, with the user's own code by value; the globals that were
deferred; the program's *changes* to installed modules, such as monkey patches; and an `_Ending`.

A global that can't be pickled is *left behind*: a stand-in that raises takes its place. Only a
failed attempt shows which those are, so one pickle may take several attempts.

The user's *own* code is what is not installed. A *binding* is one of its globals with the value,
and is *deferred* if it is nested too deeply or is needed only for a lookup by text. To *survey*
installed modules is to compare them with a fresh import, which shows their changes. A `Place` says
where in a module a change is. A module's *tier* says whether it belongs to the standard library, to
a framework, or to any other package.
"""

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
from typing import Any, NamedTuple

import cloudpickle

from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import changes, instances, own_code, rebuilding
from dsrun.frameworks.python.inheritance.changes import Change, Place
from dsrun.frameworks.python.inheritance.instances import Instances, Reducer
from dsrun.frameworks.python.inheritance.outlines import Tier, tier_of
from dsrun.frameworks.python.inheritance.own_code import Binding, BindingEnd, Global, OwnCode
from dsrun.frameworks.python.inheritance.own_modules import is_module
from dsrun.frameworks.python.inheritance.rebuilding import LeftBehind, refuse_imports
from dsrun.net import pickles
from dsrun.net.blobs import APART_BYTES

_FRAMEWORKS = {"tensorflow", "torch", "jax"}
_SETS = set, frozenset
# A set that holds only these types is sent with its order.
_FLAT = str, bytes, int, float, tuple, enum.Enum, pathlib.PurePath
# A larger change is taken to be a package's cache, and is not sent.
_LARGEST_CHANGE_BYTES = 64 << 20


class Contents(NamedTuple):
    """What to pickle. It is unpickled as `(first, None, last)`.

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
class _Findings:
    """What failed attempts at one pickle have shown, for the next attempt to act on."""

    calls_hooks: bool = False  # The user's __getstate__ methods have to run after all.
    # The globals and the changes that can't be pickled, each with the reason.
    left: dict[Global, str] = dataclasses.field(default_factory=dict)
    unsendable: dict[Place, str] = dataclasses.field(default_factory=dict)
    # The installed modules' globals that the program has replaced, so that they can't go by name.
    rebound: set[Place] = dataclasses.field(default_factory=set)


class _RetryError(Exception):
    """Ends an attempt whose findings have changed, so that the next one begins."""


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
    """Makes a pickle that is signed with `key`, or raises a PipelineError that calls it `what`.

    `contents` is called anew for each attempt. With `keeps_apart`, large buffers stay outside the
    pickle. A global that can't be pickled is left behind. With `is_strict`, that is an error
    instead if the sent code names the global. The user's modules in `whole` travel with all of
    their globals. `on_code_pickled` is called before installed modules are searched for changes,
    and with None they are not searched. Its default, `tuple`, does nothing.
    """
    pickles.check_key(key)
    findings = _Findings()
    while True:
        file, wanted = pickles.new_file(), contents()
        pickler = _Pickler(file, wanted.substitute, findings, keeps_apart)
        modules = [sys.modules[name] for name in sorted(whole) if pickler.code.is_own(name)]
        rest = _Later(functools.partial(pickler.rest, on_code_pickled))
        try:
            pickler.dump((wanted.first, rebuilding.Call(_finish, modules, rest), wanted.last))
        except _RetryError:
            continue
        except PipelineError:
            raise
        except Exception as error:
            cause, around = _describe_failure(pickler.seen, error), pickler.code.open_bindings
            is_lenient = pickler.is_in_changes or not is_strict
            # The next attempt runs the user's hooks, or else does without the innermost global
            # that it may leave behind, or else without the change that has failed.
            if pickler.instances.has_skipped_hooks:
                findings.calls_hooks = True
            elif optional := [one for one in around if is_lenient or not one.is_named]:
                findings.left[optional[-1].where] = cause
            elif pickler.current_change:
                findings.unsendable[pickler.current_change] = cause
            else:
                raise PipelineError(
                    f"Can't send {what} to another process: {cause}. Create connections, files to "
                    "write and the like on first use, inside the code that needs them, or leave "
                    "them out in __getstate__."
                ) from error
        else:
            return Pickled(pickles.signed(file, key), pickler.apart, pickler.modules)


class _Later:
    """Calls `make` when the pickler gets this far, and is unpickled as that call's result."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __reduce__(self) -> Any:
        return rebuilding.first, (self._make(),)


class _Ending(NamedTuple):
    """What a runner acts on once everything else has been unpickled."""

    surveyed: list[str]  # The installed modules to import.
    changes: list[Any]  # Each is loaded as a Change, or as None if it is to be skipped.
    unsent: list[str]  # The user's modules that must not be imported.
    finalized: list[Any]  # The objects whose __del__ must not run.
    identified: list[tuple[int, Any]]  # The objects that keep their ids, each after that id.


def _finish(_: Any, rest: Any) -> None:
    """Acts on the `_Ending` in a runner. It is the last item of the nested lists in `rest`.

    The first argument is the modules that travel whole, which only had to be unpickled.
    """
    while type(rest) is list:
        rest = rest[-1]
    changes.apply(rest.surveyed, [change for change in rest.changes if change])
    refuse_imports(rest.unsent)
    rebuilding.disown(rest.finalized)
    rebuilding.keep_ids(rest.identified)


class _Pickler(cloudpickle.Pickler):
    """One attempt at a pickle. It hands each object to the reducer for its type.

    A reducer returns what `__reduce__` would, or NotImplemented to leave the object to pickle.
    `substitute` is a reducer that is asked before all others.
    """

    def __init__(
        self, file: Any, substitute: Reducer, findings: _Findings, keeps_apart: bool = False
    ) -> None:
        self.apart: list[memoryview] = []
        callback = functools.partial(_stays_inside, self.apart) if keeps_apart else None
        # Pickle looks each object's type up in it, and cloudpickle's is a slow ChainMap.
        self.dispatch_table = dict(cloudpickle.Pickler.dispatch_table)
        super().__init__(file, protocol=5, buffer_callback=callback)
        self.seen: list[Any] = []  # The objects so far, for error messages.
        self.code = code = OwnCode(findings.left)
        self.instances = Instances(code, findings.calls_hooks)
        self.is_in_changes = False  # Whether it has got as far as the changes.
        self.current_change: Place | None = None  # The one that is being pickled.
        self.globals: dict[int, Place] | None = None  # See `_installed_globals`. Made on demand.
        self._substitute, self._findings = substitute, findings
        torch = sys.modules.get("torch")
        self._on_devices = (torch.Tensor, torch.Generator, torch.UntypedStorage) if torch else ()
        # For each set by its id, the call that rebuilds it, and the set itself so that its id stays
        # taken.
        self._sets: dict[int, tuple[rebuilding.Call | None, Any]] = {}
        # The globals of installed modules that the pickle refers to by name.
        self._sent_by_name: set[Place] = set()
        self._surveyed: set[str] = set()  # The installed modules that have been looked at.
        # Each change that was found, in the form that `_sendable` gives it, or None if it is not
        # sent.
        self._changes: dict[Place, Change | rebuilding.Call | None] = {}
        self._checksums = changes.Checksums(dict)
        self._reducers: dict[type, Reducer | None] = {
            types.FunctionType: code.reduce_function,
            types.CodeType: code.reduce_code,
            own_code.CACHED: code.reduce_cached,
            Binding: code.reduce_binding,
            BindingEnd: code.reduce_binding_end,
        }

    @property
    def modules(self) -> set[str]:
        """The names of the installed modules that loading or running the pickle may import."""
        return self.code.installed | self.code.imported_later

    def persistent_id(self, obj: Any) -> Any:
        """Replaces a set of simple values by a call that rebuilds it in the same order.

        This is the only hook that pickle asks about sets. A set of other objects may hold itself,
        and is left to pickle.
        """
        if type(obj) not in _SETS or len(obj) < 2:
            return None
        if id(obj) not in self._sets:
            is_flat = all(issubclass(kind, _FLAT) for kind in set(map(type, obj)))
            call = rebuilding.Call(rebuilding.set_in_order, list(obj), type(obj) is frozenset)
            self._sets[id(obj)] = call if is_flat else None, obj
        return self._sets[id(obj)][0]

    def reducer_override(self, obj: Any) -> Any:
        """Pickle's hook for each object. It refuses data on a GPU, and tries each reducer."""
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
        # cloudpickle knows where most built-in types are to be had, and gives a pair for those. Its
        # longer results pickle a class by value, which `OwnCode` has decided against.
        if issubclass(kind, type):
            reduced = super().reducer_override(obj)
            return reduced if reduced is NotImplemented or len(reduced) == 2 else NotImplemented
        if self.is_in_changes and kind not in self.dispatch_table:
            return _reduce_despite_refusal(obj)
        return NotImplemented

    def _reducer_for(self, kind: type) -> Reducer | None:
        """Chooses the reducer for a type when it is first met. None leaves it to pickle."""
        if issubclass(kind, type):
            return self.code.reduce_class
        if issubclass(kind, types.ModuleType):
            return self.code.reduce_module
        reducer = self.instances.reducer_for(kind)
        # An object that is compared by identity, and has no way of its own to be pickled, may be an
        # installed module's global. A copy would not do for that.
        basics = "__eq__", "__reduce__", "__reduce_ex__"
        has_identity = not any(name in vars(base) for base in kind.__mro__[:-1] for name in basics)
        if not has_identity or self.code.is_own(kind.__module__) or kind is LeftBehind:
            return reducer
        otherwise = reducer or _leave_to_pickle
        return lambda obj: self._reduce_installed_global(obj) or otherwise(obj)

    def _reduce_installed_global(self, obj: Any) -> Any:
        """Reduces an installed module's global to its name, or returns None if it is no such one.

        So a dataset that holds a package's registry, sentinel or settings object gets the runner's
        own. That is wrong if the program has assigned the object to that global, since a runner
        then has another object there. Only the later search for changes shows that, and `rest` then
        begins a new attempt.
        """
        if self.globals is None:
            self.globals = _installed_globals(self.code.is_own, self._findings.rebound)
        if not (place := self.globals.get(id(obj))) or place in self._changes:
            return None
        self._sent_by_name.add(place)
        self.code.installed.add(place.module)
        return rebuilding.look_up, (place.module, *place.labels)

    def rest(self, on_code_pickled: Callable[[], object] | None) -> Any:
        """Returns what is still to be pickled: deferred globals, changes, or at last the `_Ending`.

        Globals and changes may need further ones. So each list of them ends with an object that
        calls this again.
        """
        self.current_change, again = None, _Later(functools.partial(self.rest, on_code_pickled))
        if bindings := self.code.take_deferred():
            return [bindings, again]
        if on_code_pickled and not self._surveyed:
            on_code_pickled()
        needed = changes.to_survey(self.modules, self.code.is_own) if on_code_pickled else []
        # The changes may refer to further modules, which are surveyed in the next call.
        if not self._surveyed.issuperset(needed):
            found, self._surveyed = changes.find(needed, self.code.is_own, self._checksums)
            self._surveyed.update(needed)
            self.is_in_changes = True
            new = {change.place: change for change in found if change.place not in self._changes}
            self._changes |= new
            if rebound := self._sent_by_name & self._changes.keys():
                self._findings.rebound |= rebound
                raise _RetryError
            self._changes |= {place: self._sendable(change) for place, change in new.items()}
            return [[_Later(functools.partial(self._begin_change, place)) for place in new], again]
        sent, unsent = list(filter(None, self._changes.values())), self.code.unsent_modules()
        return _Ending(needed, sent, unsent, self.instances.finalized, self.instances.identified)

    def _begin_change(self, place: Place) -> Change | rebuilding.Call | None:
        """Returns a change to pickle, and notes which it is, in case that fails."""
        self.current_change = place
        return self._changes[place]

    def _sendable(self, change: Change) -> Change | rebuilding.Call | None:
        """Returns a change in the form in which it travels, or None if it is not sent.

        Most changes are packages' caches, and some of those can be pickled but not loaded. So each
        has a pickle of its own, whose failure spoils nothing else. One that holds the user's code
        goes into the main pickle instead, where that code is. What can't be pickled, such as a pool
        of threads or a session, is not sent, and if it is a patch it gets a stand-in.
        """
        # A deletion has no value to pickle.
        if not change.entry:
            return change
        if why := self._findings.unsendable.get(change.place):
            return _left_behind(change, why)
        function = changes.innermost(change.entry[1])
        if type(function) is types.FunctionType and function.__closure__:
            # A wrapper may have the name of what it wraps, so a runner would find the original by
            # that name.
            self.code.by_value.add(id(function))
        # A second pickler tries the change alone, and shares what this one knows.
        alone = _Pickler(file := _LimitedFile(), _leave_to_pickle, self._findings)
        alone.code.is_own, alone.code.by_value = self.code.is_own, self.code.by_value
        alone.globals, alone._changes, alone.is_in_changes = self.globals, self._changes, True
        disown = _Later(lambda: rebuilding.Call(rebuilding.disown, alone.instances.finalized))
        try:
            alone.dump((change.entry, disown))
        except Exception as error:
            if not alone.code.has_met_own:
                if not _is_patch(change):
                    return None
                return _left_behind(change, _describe_failure(alone.seen, error))
        finally:
            self.globals = alone.globals
        if alone.code.has_met_own:
            return change
        return self._sendable_alone(change, file.getvalue(), alone.code.installed)

    def _sendable_alone(
        self, change: Change, data: bytes, imports: set[str]
    ) -> Change | rebuilding.Call | None:
        """Decides when a runner loads `data`, a change's own pickle, which needs these `imports`.

        It is never loaded if it would import a framework that the rest does not need. A function
        that patches a framework or the standard library, and would import a further package, is
        loaded at its first call. Any other change is loaded with the main pickle.
        """
        if (_packages(imports) - _packages(self.modules)) & _FRAMEWORKS:
            return None
        (key, value), is_patch = change.entry, _is_patch(change)
        is_in_package = tier_of(change.place.module) is Tier.PACKAGE
        needs_package = any(tier_of(name) is Tier.PACKAGE for name in imports - self.modules)
        if is_patch and needs_package and not is_in_package and type(value) is types.FunctionType:
            return change._replace(entry=(key, changes.OnFirstCall(data)))
        self.code.imported_later |= imports
        fallback = _left_behind(change, "it can't be loaded") if is_patch else None
        return rebuilding.Call(_load_change, change.place, data, fallback)


def _leave_to_pickle(_: Any) -> Any:
    return NotImplemented


def _is_patch(change: Change) -> bool:
    """Whether it puts code under a name, so that a runner must not go on with the original."""
    key, value = change.entry
    return type(key) is str and changes.is_code(value)


def _left_behind(change: Change, why: str) -> Change | None:
    """The change with a stand-in for its value, or None if its key is not a name."""
    key = change.entry[0]
    stand_in = LeftBehind(change.place.module, ".".join(change.place.labels), why)
    return change._replace(entry=(key, stand_in)) if type(key) is str else None


def _load_change(place: Place, data: bytes, fallback: Change | None) -> Change | None:
    """Loads a change from its own pickle in a runner, or returns `fallback` if that fails."""
    try:
        return Change(place, pickles.load_own(data)[0])
    except Exception:
        return fallback


class _LimitedFile(io.BytesIO):
    """A file in memory that refuses more bytes than one change may have."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _LARGEST_CHANGE_BYTES:
            raise ValueError(f"it takes over {_LARGEST_CHANGE_BYTES >> 20} MB")
        return super().write(data)


def _packages(modules: set[str]) -> set[str]:
    return {name.partition(".")[0] for name in modules}


def _stays_inside(apart: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Tells pickle whether to copy a buffer into the pickle. A large one is added to `apart`."""
    if buffer.raw().nbytes < APART_BYTES:
        return True
    apart.append(buffer.raw())
    return False


def _reduce_despite_refusal(obj: Any) -> Any:
    """Reduces a package's object by its attributes where its own hooks would fail.

    A package may forbid copies of its state, as absl does. A fork makes them all the same.
    """
    if tier_of(str(type(obj).__module__)) is Tier.PACKAGE and instances.has_plain_layout(type(obj)):
        # Pickle would ask the still empty object for __setstate__, and its __getattr__ may then
        # recurse.
        if hasattr(type(obj), "__getattr__") and not hasattr(type(obj), "__setstate__"):
            return instances.reduce_without_hooks(obj)
        try:
            return obj.__reduce_ex__(5)
        except Exception:
            return instances.reduce_without_hooks(obj)
    return NotImplemented


def _installed_globals(is_own: Callable[[str], bool], excluded: set[Place]) -> dict[int, Place]:
    """Where each object that is a global of an installed package lies, by the object's id.

    Functions, classes, modules and simple values are left out, and so are the places in `excluded`.
    The module dataclasses counts as a package, because of its sentinels.
    """
    found: dict[int, Place] = {}
    plain = {types.FunctionType, type, str, int, types.ModuleType, types.BuiltinFunctionType}
    for name, module in sys.modules.copy().items():
        is_wanted = name == "dataclasses" or (is_module(module) and tier_of(name) is Tier.PACKAGE)
        for key, value in vars(module).copy().items() if is_wanted and not is_own(name) else ():
            is_new = type(value) not in plain and id(value) not in found and key[:2] != "__"
            if is_new and (place := Place(name, (key,))) not in excluded:
                found[id(value)] = place
    return found


def _describe_failure(seen: list[Any], error: Exception) -> str:
    """Says at which object pickling has stopped, and under what name that was held."""
    part = seen[-1] if seen else None
    names = (k for holder in reversed(seen) for k, v in _variables(holder).items() if v is part)
    name = next(names, None)
    return (
        f"pickling stopped at a {type(part).__module__}.{type(part).__qualname__}"
        f"{f' named {name!r}' if name else ''} ({type(error).__name__}: {error})"
    )


def _variables(obj: Any) -> dict[str, Any]:
    """What an object holds under names: its attributes, and a function's closure."""
    if type(obj) is Binding:
        return {obj.where.name: obj.value}
    found = own_code.closure_of(obj) if type(obj) is types.FunctionType else {}
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(obj, "__dict__")
    return found
