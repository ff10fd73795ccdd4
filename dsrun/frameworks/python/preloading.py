"""Chooses the large packages that a loader's fork server imports, so that its runners need not.

Only what the trainer has imported counts, which torch's own workers would have inherited. Any other
import may stand in a function because it has to follow the fork, or a setting.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterator

from dsrun.frameworks.python.inheritance import environment
from dsrun.net.messages.forks import Preload
from dsrun.net.own_modules import is_own

_LARGE_PACKAGE_MODULES = 80
_NEVER_PRELOADED = "dsrun", "numpy", "tensorflow", "torch"  # The templates see to these.


def choose(modules: set[str]) -> Preload | None:
    """Lightning or transformers take each runner many seconds, unless its fork server has them."""
    loaded = list(sys.modules)
    tops = [name.partition(".")[0] for name in loaded]

    def size(name: str, top: str) -> int:
        """In modules. One is listed after all that its import has brought in."""
        is_package = "-packages/" in (vars(sys.modules[name]).get("__file__") or "")
        return max(tops.count(top), (loaded.index(name) - tops.index(top)) * is_package)

    large = [
        name
        for name in sorted(modules.intersection(loaded))
        if (top := name.partition(".")[0]) not in _NEVER_PRELOADED
        and sys.modules.get(name)
        and size(name, top) >= _LARGE_PACKAGE_MODULES
        and not is_own(name)
    ]
    return Preload(large, environment.for_imports()) if large else None


def imported_by(code: types.CodeType) -> Iterator[str]:
    """The modules that a function imports when it is called."""
    for module, name in _imports(code):
        yield module
        if name and sys.modules.get(module):  # A lazy package has it from one of its modules.
            found = vars(sys.modules[module]).get(name)
            if isinstance(found, types.ModuleType):
                yield found.__name__
            elif isinstance(found, (type, types.FunctionType)):
                yield str(found.__module__)


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType) -> list[tuple[str, str]]:
    """Each module, and any name taken from it. The pickler does not visit inner functions."""
    found = []
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            found.append((step.argval, ""))
        elif step.opname == "IMPORT_FROM":
            found.append((found[-1][0], step.argval))
    return found + [
        pair for inner in code.co_consts if type(inner) is type(code) for pair in _imports(inner)
    ]
