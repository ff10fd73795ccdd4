"""Tells the user's own modules, which other hosts may lack, from the installed ones."""

from __future__ import annotations

import functools
import site
import sys
import sysconfig
import types
from pathlib import Path


def is_module(obj: object) -> bool:
    """isinstance would ask the object for its class, which runs a proxy's code."""
    return issubclass(type(obj), types.ModuleType)


def is_own(name: str) -> bool:
    """Whether a loaded module is the script, or plain Python that is not installed."""
    if not isinstance(name, str) or not is_module(sys.modules.get(name)):
        return False
    if name in ("__main__", "__mp_main__"):
        return True
    top = name.partition(".")[0]
    module = vars(sys.modules[name])  # getattr would wake a lazy module.
    places = [module["__file__"]] if module.get("__file__") else list(module.get("__path__", ()))
    if top == "dsrun" or not places or any(_is_installed(top, place) for place in places):
        return False
    return not places[0].endswith(".so") and not _has_compiled_parts(top)


@functools.cache
def _is_installed(top: str, place: str) -> bool:
    return (
        "/site-packages/" in place
        or place.startswith(_libraries())
        or any(
            f"{folder}/" in _libraries()
            or folder.name in ("site-packages", "dist-packages")
            or (
                folder.name == top and any(folder.parent.glob(f"{top}-*.dist-info"))
            )  # pip --target
            for folder in (*Path(place).parents, *Path(place).resolve().parents)
        )
    )


@functools.cache
def _libraries() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(f"{path}/" for folder in folders for path in (folder, Path(folder).resolve()))


def _has_compiled_parts(top: str) -> bool:
    """A copy of a package's Python half would not be the one that its compiled half knows."""
    if not hasattr(sys.modules.get(top), "__path__"):
        return False
    loaded = [
        sys.modules.get(name) for name in list(sys.modules) if f"{name}.".startswith(f"{top}.")
    ]
    return any(
        _holds_a_library(folder) for module in loaded for folder in getattr(module, "__path__", ())
    )


@functools.cache
def _holds_a_library(folder: str) -> bool:
    return any(Path(folder).glob("*.so"))
