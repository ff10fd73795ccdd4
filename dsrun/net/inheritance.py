"""Keeps dsrun's connections out of forked children.

A peer learns of a process's death from the end of its connections. A child that held copies, such
as a trainer's checkpoint writer, would keep them open.
"""

from __future__ import annotations

import os
import weakref
from typing import Any, TypeVar

_C = TypeVar("_C")  # A socket or a file.
_registered: weakref.WeakSet[Any] = weakref.WeakSet()


def closed_on_fork(resource: _C) -> _C:
    """Has a socket or file closed in each child that this process forks, and returns it."""
    _registered.add(resource)
    return resource


def _close_all() -> None:
    for resource in list(_registered):
        resource.close()


os.register_at_fork(after_in_child=_close_all)
