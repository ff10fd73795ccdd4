"""Helps with the import of frameworks: runs actions after one, and explains a missing private name.

It is used in the user's own process and in the service's processes that run the user's code.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dsrun import __version__
from dsrun.errors import DsrunError


class _ImportHook:
    """A finder that runs a module's actions as the last step of its import."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[], object]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Has the other finders find a module, and adds its actions to the loader they return."""
        if name not in self.actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    for action in self.actions.pop(name, ()):
                        action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_hook = _ImportHook()


def when_imported(name: str, action: Callable[[], object]) -> None:
    """Calls `action` now if the module has been imported, and else right after its import."""
    if sys.modules.get(name):
        action()
        return
    if _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)
    if action not in _hook.actions.setdefault(name, []):
        _hook.actions[name].append(action)


@contextlib.contextmanager
def needing_private_names(framework: str, version: str) -> Iterator[None]:
    """Surrounds imports of private names, and turns a missing one into an error with the fix."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise DsrunError(
            f"dsrun {__version__} does not work with {framework} {version}, which has moved a "
            f"private name that it needs ({error}). Upgrade dsrun, or use an earlier {framework}."
        ) from error
