"""Tells the user's own modules, which other hosts may lack, from the installed ones.

Own modules are pickled by value, and installed ones by name. It runs in trainers and runners alike.
"""

from __future__ import annotations

import functools
import site
import sys
import sysconfig
import types
from pathlib import Path


def is_module(obj: object) -> bool:
    """Whether it is a module. isinstance would ask it for its class, which runs a proxy's code."""
    return issubclass(type(obj), types.ModuleType)


def is_own(name: str) -> bool:
    """Whether a loaded module is the script, or plain Python that is not installed.

    A package with compiled parts does not count, even if it is not installed, and nor does dsrun.
    """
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
    """Whether the path `place`, of a module in the package `top`, lies among installed code."""
    if "/site-packages/" in place or place.startswith(_libraries()):
        return True
    for folder in (*Path(place).parents, *Path(place).resolve().parents):
        if f"{folder}/" in _libraries() or folder.name in ("site-packages", "dist-packages"):
            return True
        # `pip install --target` puts a package in any folder, with its metadata beside it.
        if folder.name == top and any(folder.parent.glob(f"{top}-*.dist-info")):
            return True
    return False


@functools.cache
def _libraries() -> tuple[str, ...]:
    """The folders of the standard library and of installed packages, each ending in a slash."""
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(f"{path}/" for folder in folders for path in (folder, Path(folder).resolve()))


def _has_compiled_parts(top: str) -> bool:
    """Whether the package `top`, or one of its loaded subpackages, holds a shared library.

    A copy of such a package's Python half would not be the one that its compiled half knows.
    """
    if not hasattr(sys.modules.get(top), "__path__"):
        return False
    names = [name for name in list(sys.modules) if f"{name}.".startswith(f"{top}.")]
    paths = (getattr(sys.modules.get(name), "__path__", ()) for name in names)
    return any(_holds_a_library(folder) for path in paths for folder in path)


@functools.cache
def _holds_a_library(folder: str) -> bool:
    return any(Path(folder).glob("*.so"))
