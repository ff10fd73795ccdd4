"""Stand-ins for the parts of a program that have not travelled. Any use of one is an error.

So a runner never falls back to a default, or to a module as it is on disk, where the trainer has
something else.
"""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from dsrun.net.failures import LeftBehindError

_OPERATIONS = (
    "call getitem setitem delitem len iter next contains bool int float index hash eq ne lt le gt "
    "ge str repr format fspath enter setattr neg instancecheck subclasscheck"
)
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"

_raised: list[LeftBehindError] = []


class LeftBehind:
    """In place of the global `name` of a `module`. `why` is empty if nothing seemed to need it."""

    def __init__(self, module: str, name: str, why: str = "") -> None:
        object.__setattr__(self, "facts", (module, name, why))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):  # Such as inspect asks of every global in a module.
            return object.__getattribute__(self, name)
        _refuse(*facts_of(self))


def facts_of(stand_in: LeftBehind) -> tuple[str, str, str]:
    return object.__getattribute__(stand_in, "facts")


for _name in [*_OPERATIONS.split(), *(r + name for name in _ARITHMETIC.split() for r in ("", "r"))]:
    setattr(LeftBehind, f"__{_name}__", lambda self, *_, **__: _refuse(*facts_of(self)))


def _refuse(module: str, name: str, why: str) -> NoReturn:
    what = f"{module}.{name}" if name else f"The module {module}"
    cause = why or "no code that was sent names it. Name it there, or import it at the top"
    _raised.append(LeftBehindError(f"{what} was left in the trainer: {cause}.", module))
    raise _raised[-1]


def raise_if_used() -> None:
    """The user's code may have caught the error, and gone on without the real thing."""
    if _raised:
        raise _raised[0]


class _Finder:
    """Refuses to import the trainer's own modules from the disk."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self.names:
            _refuse(name, "", "")


_finder = _Finder()


def refuse_imports(names: list[str]) -> None:
    _finder.names.update(names)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
