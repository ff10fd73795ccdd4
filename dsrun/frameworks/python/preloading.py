"""Chooses the large packages that a loader's fork server imports, so that its runners need not.

Only what the trainer has imported counts, which torch's own workers would have inherited. Any other
import may stand in a function because it has to follow the fork, or a setting.
"""

from __future__ import annotations

import os
import sys

from dsrun.frameworks.python.inheritance.environment import Variables
from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.net.messages.forks import Preload
from dsrun.process.templates import HASH_SEED

_LARGE_PACKAGE_MODULES = 80
_NEVER_PRELOADED = "dsrun", "numpy", "tensorflow", "torch"  # The templates see to these.


def choose(modules: set[str], variables: Variables, may_import: bool = True) -> Preload | None:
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
        if may_import
        and (top := name.partition(".")[0]) not in _NEVER_PRELOADED
        and sys.modules.get(name)
        and size(name, top) >= _LARGE_PACKAGE_MODULES
        and not is_own(name)
    ]
    environ = variables.for_imports() if large else {}
    if (seed := os.environ.get("PYTHONHASHSEED", HASH_SEED)) not in (HASH_SEED, "random", ""):
        environ["PYTHONHASHSEED"] = seed
    return Preload(large, environ) if large or environ else None
