"""Names the classes that a trainer and its runners both have, those made inside functions too.

Such a class goes by its id in the trainer, which a fork shares and a payload tells.
"""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any

_HEAP_TYPE = 1 << 9

_by_trainers_id: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_trainers_ids: weakref.WeakKeyDictionary[type, int | None] = weakref.WeakKeyDictionary()
_role = "trainer"  # See `become`.


def is_python_class(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE)


def named_like(obj: Any) -> Any:
    """What its module has under its name, or None. No code of the module's or the user's runs."""
    found: Any = sys.modules.get(getattr(obj, "__module__", None) or "")
    for part in str(getattr(obj, "__qualname__", "")).split("."):
        if not issubclass(type(found), (type, type(sys))):
            return None
        found = vars(found).get(part)
        found = found.__func__ if type(found) is staticmethod else found
    return found


def note(kind: type, trainers_id: int) -> None:
    """For a class that has come in a payload."""
    _by_trainers_id[trainers_id], _trainers_ids[kind] = kind, trainers_id


def become(role: str) -> None:
    """A "fork" of the trainer must freeze its objects at once. An "image" has only a payload's."""
    global _role
    _role = role


def origin(kind: type) -> int:
    return _trainers_ids.get(kind) or id(kind)


def is_shared(kind: type) -> bool:
    """Whether it is a Python class that the trainer has."""
    if not is_python_class(kind):
        return False
    if kind not in _trainers_ids and _role != "trainer":
        # The collector lists only what was made since the objects were frozen.
        is_inherited = _role == "fork" and not any(obj is kind for obj in gc.get_objects())
        _trainers_ids[kind] = id(kind) if is_inherited else None
    return _trainers_ids.get(kind, True) is not None


def find(trainers_id: int, name: str) -> type:
    if (found := _by_trainers_id.get(trainers_id)) is None:
        waiting: list[type] = [] if _role == "image" else [object]
        while waiting and id(waiting[-1]) != trainers_id:
            waiting += type.__subclasses__(waiting.pop())
        if not waiting or waiting[-1].__qualname__ != name:
            raise LookupError(f"the class {name} is not known in this process")
        _by_trainers_id[trainers_id] = found = waiting[-1]
    return found
