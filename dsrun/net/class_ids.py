"""Lets a pickle name a class that trainer and runners both have, even one made in a function.

Such a class can't be imported, so it goes by its `id()` in the trainer. *Runners* are the processes
that make a trainer's batches. Some are forks of the trainer, which have the class at the same
address. The others are forks of an *image*, a process of the service that is sent the user's
dataset, and is told the id with each class that it is sent.
"""

from __future__ import annotations

import gc
import sys
import weakref
from typing import Any

_HEAP_TYPE = 1 << 9  # CPython's Py_TPFLAGS_HEAPTYPE.

_by_trainers_id: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
# The value is None for a class that is known to be missing in the trainer.
_trainers_ids: weakref.WeakKeyDictionary[type, int | None] = weakref.WeakKeyDictionary()
_role = "trainer"  # See `become`.


def is_python_class(kind: type) -> bool:
    """Whether the class was made at run time, as by a `class` statement, and is not built in."""
    return bool(kind.__flags__ & _HEAP_TYPE)


def named_like(obj: Any) -> Any:
    """Looks up a function's or a class's qualified name in its module. None if nothing is there.

    No code of the module's or the user's runs.
    """
    found: Any = sys.modules.get(getattr(obj, "__module__", None) or "")
    for part in str(getattr(obj, "__qualname__", "")).split("."):
        if not issubclass(type(found), (type, type(sys))):
            return None
        found = vars(found).get(part)
        found = found.__func__ if type(found) is staticmethod else found
    return found


def note(kind: type, trainers_id: int) -> None:
    """Records the trainer's id of a class that this process was sent."""
    _by_trainers_id[trainers_id], _trainers_ids[kind] = kind, trainers_id


def become(role: str) -> None:
    """Declares that this process is not the trainer, but a "fork" of it or an "image".

    A fork has all of the trainer's classes, and must call gc.freeze() at once, so that those can be
    told from its own. An image has only the classes that it was sent.
    """
    global _role
    _role = role


def origin(kind: type) -> int:
    """The id that the class has in the trainer."""
    return _trainers_ids.get(kind) or id(kind)


def is_shared(kind: type) -> bool:
    """Whether it is a Python class that the trainer has, so that a pickle may name it by its id."""
    if not is_python_class(kind):
        return False
    if kind not in _trainers_ids and _role != "trainer":
        # The collector lists only what was made since the objects were frozen.
        is_inherited = _role == "fork" and not any(obj is kind for obj in gc.get_objects())
        _trainers_ids[kind] = id(kind) if is_inherited else None
    # Only in the trainer itself can a class have no entry here.
    return _trainers_ids.get(kind, True) is not None


def find(trainers_id: int, name: str) -> type:
    """The class that has this id in the trainer, and this qualified name. Pickles call this.

    Raises LookupError if this process has no such class.
    """
    if (found := _by_trainers_id.get(trainers_id)) is None:
        # Search all subclasses of `object`. An image can't, since its addresses are not the
        # trainer's.
        waiting: list[type] = [] if _role == "image" else [object]
        while waiting and id(waiting[-1]) != trainers_id:
            waiting += type.__subclasses__(waiting.pop())
        if not waiting or waiting[-1].__qualname__ != name:
            raise LookupError(f"the class {name} is not known in this process")
        _by_trainers_id[trainers_id] = found = waiting[-1]
    return found
