"""Finds what a program has changed in installed modules, and makes those changes in a runner.

Examples are a monkey patch, a registered plug-in and a changed setting. `find` runs in the trainer
(the user's training process) or in a fork of it. It compares each module with its *outline*, a tree
of checksums from a fresh import; a *survey* is a set of those. A *holder* is a module, or a class,
dict or object inside one, and a *label* names one of its parts. A module's *tier* says how closely
it is compared: in the standard library and in a framework (NumPy or torch) only code and constants
count, and in any other package everything does. The user's *own* modules, which are not installed,
are pickled elsewhere.

`apply` runs in a runner, the service's process that runs the user's dataset. It makes each change
in place, since other modules may hold the same dict, registry or settings object.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import importlib
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dsrun.frameworks.python.inheritance import outlines
from dsrun.frameworks.python.inheritance.outlines import CONTENT, SCALARS, Outline, Tier, tier_of
from dsrun.frameworks.python.inheritance.own_code import CACHED
from dsrun.frameworks.python.inheritance.own_modules import is_module
from dsrun.net import pickles

# The checksums computed so far, by tier and by the object's id. Each is stored with its object, so
# that no other object can get that id.
Checksums = collections.defaultdict[Tier, dict[int, tuple[int, Any]]]


class Place(NamedTuple):
    """A part of a module, by the labels that lead to it."""

    module: str
    labels: tuple[str, ...]


class Change(NamedTuple):
    """One changed part. `entry` is its key and its new value, or empty if it was deleted."""

    place: Place
    entry: tuple[Any, ...]


class OnFirstCall(NamedTuple):
    """A pickled patch that a runner loads only when it is first called.

    It is for a function that a package, such as Lightning, has put into a framework. Loading it
    would cost that package's import, and few samples ever call it.
    """

    data: bytes


def to_survey(modules: Iterable[str], is_own: Callable[[str], bool]) -> list[str]:
    """Picks from `modules` the installed ones that a survey must import.

    A framework is named only by its top package, whose import brings most of its modules.
    """
    loaded = [name for name in modules if is_module(sys.modules.get(name)) and not is_own(name)]
    return sorted(
        {
            name.partition(".")[0] if tier_of(name) is Tier.FRAMEWORK else name
            for name in loaded
            if tier_of(name) is not Tier.NONE
        }
    )


def find(
    modules: list[str], is_own: Callable[[str], bool], known: Checksums
) -> tuple[list[Change], set[str]]:
    """Returns the changes in these modules and their imports, and the names of all it compared.

    It adds to the `known` checksums, so that a second call for the same pickle is quicker.
    """
    # The standard library's modules get a survey of their own. The survey of the packages, which
    # are slow to import, can then be reused for datasets that differ only in standard modules.
    standard = [name for name in modules if tier_of(name) is Tier.STANDARD]
    baseline = outlines.survey(tuple(name for name in modules if name not in standard))
    if rest := tuple(name for name in standard if name not in baseline):
        baseline = {**outlines.survey(rest), **baseline}
    return list(_Comparison(baseline, is_own, known).changes()), set(baseline)


class _Comparison:
    """Walks the trainer's modules beside their outlines."""

    def __init__(
        self, baseline: Mapping[str, Outline], is_own: Callable[[str], bool], known: Checksums
    ) -> None:
        self._baseline, self._is_own, self._known = baseline, is_own, known
        # For each holder's outline, by its id, the trainer's object that it has been compared with.
        self._matched: dict[int, Any] = {}

    def changes(self) -> Iterator[Change]:
        """Yields the changes in each surveyed module that is loaded here, other than the user's."""
        for name, outline in self._baseline.items():
            if is_module(module := sys.modules.get(name)) and not self._is_own(name):
                parts = outlines.parts_of(module, name, 0)
                assert parts is not None and isinstance(outline, tuple)
                yield from self._changes_in(Place(name, ()), module, parts, outline[1])

    def _changes_in(
        self, holder: Place, obj: Any, parts: dict[str, Any], before: dict[str, Outline]
    ) -> Iterator[Change]:
        """Yields the changes in the holder `obj`, by comparing its `parts` with those `before`.

        An inner holder of the same class as before is compared part by part. Any other part that is
        new or differs is one change, if the program seems to have made it. Deletions count only in
        ordinary packages.
        """
        module, depth = holder.module, len(holder.labels) + 1
        known = self._known[tier_of(module)]
        for label, (key, value) in parts.items():
            old = before.get(label)
            if type(old) is int:  # A leaf's checksum.
                if id(value) not in known:
                    known[id(value)] = outlines.checksum(value, module), value
                if old == known[id(value)][0]:
                    continue
            elif isinstance(old, tuple):  # A holder's class name and parts.
                # One holder may be reached by several names, or hold itself. It is compared only
                # once.
                if self._matched.get(id(old), old) is value:
                    continue
                is_alike = id(old) not in self._matched and old[0] == outlines.class_name(value)
                if is_alike and (inner := outlines.parts_of(value, module, depth)) is not None:
                    self._matched[id(old)] = value
                    place = Place(module, (*holder.labels, label))
                    yield from self._changes_in(place, value, inner, old[1])
                    continue
            if self._is_programs_change(module, obj, key, value):
                yield Change(Place(module, (*holder.labels, label)), (key, value))
        if tier_of(module) is Tier.PACKAGE:
            for label in sorted(before.keys() - parts.keys()):
                yield Change(Place(module, (*holder.labels, label)), ())

    def _is_programs_change(self, module: str, holder: Any, key: Any, value: Any) -> bool:
        """Whether `holder[key] = value`, which differs from a fresh import, is worth sending.

        Modules also differ because more has been imported, or because they describe their process.
        Such differences must not be sent. The rules go by where the value's code was defined.
        """
        tier, origin = tier_of(module), _defining_module(value)
        if is_module(value):
            # Importing a submodule binds it in its package, which is no change.
            name, top = vars(value).get("__name__", ""), module.partition(".")[0]
            return not name.startswith(f"{module if tier is Tier.PACKAGE else top}.")
        # dsrun's own patches belong to the process in which it has made them.
        if origin.partition(".")[0] == "dsrun":
            return False
        if tier is Tier.PACKAGE or self._is_own(origin) or self._is_own(_defining_module(key)):
            return True
        # What is left lies in a framework or in the standard library, and is not the user's code.
        # An entry in a registry there counts if it comes from a package that the dataset uses.
        is_from_a_package = tier_of(origin) is Tier.PACKAGE
        if type(holder) is dict:
            return is_from_a_package and origin in self._baseline
        # A plain value counts if its name is that of a public constant or setting.
        if type(value) in SCALARS or type(value) is tuple:
            return key.isupper() if tier is Tier.STANDARD else not key.startswith("_")
        if is_from_a_package:
            # A package's patch to the standard library counts only if the dataset uses that
            # package. Debuggers and tracers make such patches too, and are of no use in a runner.
            return is_code(value) and (origin in self._baseline or tier is Tier.FRAMEWORK)
        if not is_code(value) or origin not in self._baseline:
            return False
        # A framework wraps its own functions in closures as its parts are imported, which is no
        # change. A function without a closure that has been put under another name is the program's
        # patch.
        return not getattr(innermost(value), "__closure__", None)


def is_code(value: Any) -> bool:
    return callable(value) or type(value) in (staticmethod, classmethod, property)


def innermost(value: Any) -> Any:
    """The function inside a method, a property, a partial or a cache. Others are returned as is."""
    for kind, name in (functools.partial, "func"), (property, "fget"), (CACHED, "__wrapped__"):
        if type(value) is kind:
            return innermost(getattr(value, name))
    is_method = type(value) in (staticmethod, classmethod, types.MethodType)
    return innermost(value.__func__) if is_method else value


def _defining_module(value: Any) -> str:
    """The name of the module that has the code of a function, a class or an object's class."""
    if type(value := innermost(value)) is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    return str((value if issubclass(type(value), type) else type(value)).__module__)


def apply(modules: list[str], changes: list[Change]) -> None:
    """Imports `modules` in a runner, and makes the trainer's changes in them.

    A module that this host lacks has no use for its changes. Code that needs it will fail.
    """
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    here = [change for change in changes if change.place.module in sys.modules]
    # All holders are found first, since a change may replace one on the way to another.
    for holder, change in [(_find_holder(change.place), change) for change in here]:
        if change.entry and type(change.entry[1]) is OnFirstCall:
            _put_on_first_call(holder, *change.entry)
        elif change.entry:
            _put(holder, *change.entry)
        else:
            for key in _keys_labelled(holder, change.place.labels[-1]):
                _delete(holder, key)


def _put_on_first_call(holder: Any, key: Any, pickled: OnFirstCall) -> None:
    """Puts a function at `key` that loads the pickled patch, installs it and calls it."""
    original = (outlines.variables_of(holder) or {}).get(key)

    @functools.cache
    def load() -> Any:
        # The patch may refer to the original by its name, so that is put back while the patch
        # loads.
        _put(holder, key, original)
        _put(holder, key, patch := pickles.load_own(pickled.data)[0][1])
        return patch

    _put(holder, key, lambda *arguments, **options: load()(*arguments, **options))


def _find_holder(place: Place) -> Any:
    """The object in this process that has the part at `place`."""
    holder = sys.modules[place.module]
    for label in place.labels[:-1]:
        if not (keys := _keys_labelled(holder, label)):
            raise LookupError(f"{place.module} has no {label}, which the trainer has changed")
        holder = (outlines.variables_of(holder) or {})[keys[0]]
    return holder


def _keys_labelled(holder: Any, label: str) -> list[Any]:
    """The holder's keys that have this label."""
    variables = outlines.variables_of(holder) or {}
    return [label] if label in variables else [k for k in variables if outlines.label(k) == label]


def _writable(holder: Any) -> tuple[Any, dict[Any, Any]]:
    """Returns a dict class and the holder's dict, which that class changes without any hook."""
    kind = type(holder)
    if issubclass(kind, dict):
        is_ordered = issubclass(kind, collections.OrderedDict)
        return (collections.OrderedDict if is_ordered else dict), holder
    base = threading.local if issubclass(kind, threading.local) else object
    return dict, base.__getattribute__(holder, "__dict__")


def _put(holder: Any, key: Any, value: Any) -> None:
    """Sets a part of a holder, without running a package's code."""
    if issubclass(type(holder), type):
        type.__setattr__(holder, key, value)
    elif type(holder) is contextvars.ContextVar:
        holder.set(value)
    elif type(holder) in outlines.SEQUENCES and key == CONTENT:
        holder.clear()
        (holder.update if type(holder) is set else holder.extend)(value)
    else:
        base, variables = _writable(holder)
        base.__setitem__(variables, key, value)


def _delete(holder: Any, key: Any) -> None:
    """Removes a part of a holder, without running a package's code."""
    if issubclass(type(holder), type):
        type.__delattr__(holder, key)
    elif type(holder) is not contextvars.ContextVar:
        base, variables = _writable(holder)
        base.__delitem__(variables, key)
