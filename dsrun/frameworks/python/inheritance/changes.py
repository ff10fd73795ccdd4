"""Finds what a program has changed in installed modules, and makes those changes in a runner.

A change is made in place, where other modules may hold the same dict, registry or settings object.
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

from dsrun.frameworks.python.inheritance import outlines, surveys
from dsrun.frameworks.python.inheritance.outlines import CONTENT, SCALARS, Outline, Tier, tier_of
from dsrun.frameworks.python.inheritance.own_code import CACHED
from dsrun.frameworks.python.inheritance.own_modules import is_module
from dsrun.net import pickles

# By an object's id. The object is kept, so that no other gets that id.
Checksums = collections.defaultdict[Tier, dict[int, tuple[int, Any]]]


class Place(NamedTuple):
    """A part of a module, by the labels that lead to it."""

    module: str
    labels: tuple[str, ...]


class Change(NamedTuple):
    """`entry` is the key and the value at `place`, or empty where that has been deleted."""

    place: Place
    entry: tuple[Any, ...]


class OnFirstCall(NamedTuple):
    """The pickled entry of a function that a package, such as Lightning, has put into a framework.

    Loading it would cost that package's import, and few samples ever call it.
    """

    data: bytes


def to_survey(modules: Iterable[str], is_own: Callable[[str], bool]) -> list[str]:
    """Those to import for a survey. A framework's own import brings most of its modules."""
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
    """The changes in these modules and in all that they import, and the names of all those.

    It adds to what is `known`, so that a second call for the same pickle is quicker.
    """
    # Apart from the rest, so that one survey of the slow imports serves many datasets.
    standard = [name for name in modules if tier_of(name) is Tier.STANDARD]
    baseline = surveys.survey(tuple(name for name in modules if name not in standard))
    if rest := tuple(name for name in standard if name not in baseline):
        baseline = {**surveys.survey(rest), **baseline}
    return list(_Comparison(baseline, is_own, known).changes()), set(baseline)


class _Comparison:
    """Walks the trainer's modules beside their outlines."""

    def __init__(
        self, baseline: Mapping[str, Outline], is_own: Callable[[str], bool], known: Checksums
    ) -> None:
        self._baseline, self._is_own, self._known = baseline, is_own, known
        self._matched: dict[int, Any] = {}  # The trainer's object for each holder's outline.

    def changes(self) -> Iterator[Change]:
        for name, outline in self._baseline.items():
            if is_module(module := sys.modules.get(name)) and not self._is_own(name):
                parts = outlines.parts_of(module, name, 0)
                assert parts is not None and isinstance(outline, tuple)
                yield from self._within(Place(name, ()), module, parts, outline[1])

    def _within(
        self, holder: Place, obj: Any, parts: dict[str, Any], before: dict[str, Outline]
    ) -> Iterator[Change]:
        module, depth = holder.module, len(holder.labels) + 1
        known = self._known[tier_of(module)]
        for label, (key, value) in parts.items():
            old = before.get(label)
            if type(old) is int:
                if id(value) not in known:
                    known[id(value)] = outlines.checksum(value, module), value
                if old == known[id(value)][0]:
                    continue
            elif isinstance(old, tuple):
                if self._matched.get(id(old), old) is value:
                    continue
                is_alike = id(old) not in self._matched and old[0] == outlines.class_name(value)
                if is_alike and (inner := outlines.parts_of(value, module, depth)) is not None:
                    self._matched[id(old)] = value
                    place = Place(module, (*holder.labels, label))
                    yield from self._within(place, value, inner, old[1])
                    continue
            if self._counts(module, obj, key, value):
                yield Change(Place(module, (*holder.labels, label)), (key, value))
        if tier_of(module) is Tier.PACKAGE:
            for label in sorted(before.keys() - parts.keys()):
                yield Change(Place(module, (*holder.labels, label)), ())

    def _counts(self, module: str, holder: Any, key: Any, value: Any) -> bool:
        """Whether it is the program's doing, and not a trace of an import or of this process."""
        tier, maker = tier_of(module), _maker(value)
        if is_module(value):
            name, top = vars(value).get("__name__", ""), module.partition(".")[0]
            return not name.startswith(f"{module if tier is Tier.PACKAGE else top}.")
        if maker.partition(".")[0] == "dsrun":
            return False
        if tier is Tier.PACKAGE or self._is_own(maker) or self._is_own(_maker(key)):
            return True
        is_theirs = tier_of(maker) is Tier.PACKAGE
        if type(holder) is dict:
            return is_theirs and maker in self._baseline
        if type(value) in SCALARS or type(value) is tuple:
            return key.isupper() if tier is Tier.STANDARD else not key.startswith("_")
        if is_theirs:  # Debuggers and tracers patch the standard library, and are of no use there.
            return is_code(value) and (maker in self._baseline or tier is Tier.FRAMEWORK)
        # A framework wraps its own functions as its parts are imported. A plain alias is a patch.
        is_wrapper = getattr(innermost(value), "__closure__", None) if is_code(value) else None
        return is_code(value) and maker in self._baseline and not is_wrapper


def is_code(value: Any) -> bool:
    return callable(value) or type(value) in (staticmethod, classmethod, property)


def innermost(value: Any) -> Any:
    """The function inside a method, a property or a partial."""
    for kind, name in (functools.partial, "func"), (property, "fget"), (CACHED, "__wrapped__"):
        if type(value) is kind:
            return innermost(getattr(value, name))
    is_method = type(value) in (staticmethod, classmethod, types.MethodType)
    return innermost(value.__func__) if is_method else value


def _maker(value: Any) -> str:
    """The module that has its code."""
    if type(value := innermost(value)) is types.FunctionType:
        return str(value.__globals__.get("__name__"))
    return str((value if issubclass(type(value), type) else type(value)).__module__)


def apply(modules: list[str], changes: list[Change]) -> None:
    """A module that this host lacks has no use for its changes. Code that needs it will fail."""
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    here = [change for change in changes if change.place.module in sys.modules]
    for holder, change in [(_holder(change.place), change) for change in here]:
        if change.entry and type(change.entry[1]) is OnFirstCall:
            _put_on_first_call(holder, *change.entry)
        elif change.entry:
            _put(holder, *change.entry)
        else:
            for key in _keys(holder, change.place.labels[-1]):
                _delete(holder, key)


def _put_on_first_call(holder: Any, key: Any, pickled: OnFirstCall) -> None:
    original = (outlines.variables_of(holder) or {}).get(key)

    @functools.cache
    def load() -> Any:
        _put(holder, key, original)  # The patch may call it, and finds it by its name.
        _put(holder, key, patch := pickles.load_own(pickled.data)[0][1])
        return patch

    _put(holder, key, lambda *arguments, **options: load()(*arguments, **options))


def _holder(place: Place) -> Any:
    holder = sys.modules[place.module]
    for label in place.labels[:-1]:
        if not (keys := _keys(holder, label)):
            raise LookupError(f"{place.module} has no {label}, which the trainer has changed")
        holder = (outlines.variables_of(holder) or {})[keys[0]]
    return holder


def _keys(holder: Any, label: str) -> list[Any]:
    variables = outlines.variables_of(holder) or {}
    return [label] if label in variables else [k for k in variables if outlines.label(k) == label]


def _writable(holder: Any) -> tuple[Any, dict[Any, Any]]:
    """A dict, and the class whose methods change it without running a package's code."""
    kind = type(holder)
    if issubclass(kind, dict):
        is_ordered = issubclass(kind, collections.OrderedDict)
        return (collections.OrderedDict if is_ordered else dict), holder
    base = threading.local if issubclass(kind, threading.local) else object
    return dict, base.__getattribute__(holder, "__dict__")


def _put(holder: Any, key: Any, value: Any) -> None:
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
    if issubclass(type(holder), type):
        type.__delattr__(holder, key)
    elif type(holder) is not contextvars.ContextVar:
        base, variables = _writable(holder)
        base.__delitem__(variables, key)
