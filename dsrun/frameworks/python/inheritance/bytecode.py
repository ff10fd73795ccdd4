"""What a function's code names: its globals, its imports, and id(self)."""

from __future__ import annotations

import dis
import functools
import types
from typing import NamedTuple

_LOOKUPS = {"globals", "eval", "exec"}
_GLOBAL = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}


class Import(NamedTuple):
    """`module` begins with a dot for each level of a relative import."""

    module: str
    names: tuple[str, ...]


class Uses(NamedTuple):
    """Those of a function and of the functions inside it, in their order. `names` has all."""

    globals: tuple[str, ...]
    names: frozenset[str]
    imports: tuple[Import, ...]
    takes_own_id: bool

    @property
    def looks_up_by_text(self) -> bool:
        return not _LOOKUPS.isdisjoint(self.globals) or {"sys", "modules"} <= self.names


@functools.lru_cache(maxsize=1 << 14)
def uses(code: types.CodeType) -> Uses:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    inner = [uses(value) for value in code.co_consts if type(value) is types.CodeType]
    named = [step.argval for step in steps if step.opname in _GLOBAL]
    imports = [
        Import("." * level.argval + step.argval, names.argval or ())
        for level, names, step in zip(steps, steps[1:], steps[2:])
        if step.opname == "IMPORT_NAME"
    ]
    values = [step.argval for step in steps if step.opname != "PUSH_NULL"]
    return Uses(
        tuple(dict.fromkeys([*named, *(name for one in inner for name in one.globals)])),
        frozenset(code.co_names).union(*(one.names for one in inner)),
        (*imports, *(each for one in inner for each in one.imports)),
        "id" in named and ("id", "self") in zip(values, values[1:]),
    )
