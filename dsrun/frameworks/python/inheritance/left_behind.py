"""Stand-ins for the globals and modules that were not sent to a runner. Any use is an error.

A runner, the service's process that runs the user's dataset, gets only those parts of the user's
program that its code names and that can be pickled. With stand-ins for the rest, it never falls
back to a default, or to a module as it is on disk, where the trainer has something else.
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

_raised: list[LeftBehindError] = []  # One for each use of a stand-in in this process.


class LeftBehind:
    """Stands in for the global `name` of a `module`, and raises LeftBehindError when it is used.

    `why` says why the value could not be sent. It is empty if no code seemed to need the value.
    """

    def __init__(self, module: str, name: str, why: str = "") -> None:
        object.__setattr__(self, "facts", (module, name, why))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):  # Such as inspect asks of every global in a module.
            return object.__getattribute__(self, name)
        _refuse(*facts_of(self))


def facts_of(stand_in: LeftBehind) -> tuple[str, str, str]:
    """The module, name and reason that a stand-in was made with. Reading them is no use of it."""
    return object.__getattribute__(stand_in, "facts")


# Python looks operators up on the class, without asking __getattribute__.
_REFLECTED = [f"r{name}" for name in _ARITHMETIC.split()]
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
