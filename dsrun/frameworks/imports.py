"""Acts on a framework when the program imports it, without importing it here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ImportHook:
    """A finder that runs `action` as the last step of one module's import."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        others = [f for f in sys.meta_path if f is not self and hasattr(f, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self.action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` now if the module has been imported, and else right after its import."""
    if sys.modules.get(name):
        action()
    elif not any(isinstance(hook, _ImportHook) and hook.name == name for hook in sys.meta_path):
        sys.meta_path.insert(0, _ImportHook(name, action))
