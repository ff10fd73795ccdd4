"""What a loader sends once to each runner: the code and the data from which splits are made."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from dsrun.net import pickles
from dsrun.randomness import generator_types

WHOLE = -1  # The position of work that belongs to no single sample or record.


class LoaderTask(Protocol):
    """What a framework's loader runs in a runner."""

    def start(self, generators: Sequence[Any]) -> None:
        """`generators` are the random generators that arrived inside the task."""

    def make(self, request: Any, pin: int, at: Callable[[int], None]) -> tuple[Any, int]:
        """A split and its number of elements. The same request always gives the same data.

        `at` is told the position of each sample before the work on it, for the sake of errors.
        """

    def release(self, pin: int) -> None:
        """Free what was kept for further requests with this `pin`."""


@dataclasses.dataclass(frozen=True)
class TaskPayload:
    """A pickled task, and the template whose runners can load it.

    Runners get the same list of `classes`, so that their answers can name them by number.
    """

    template: str
    data: bytes
    classes: list[type] = dataclasses.field(compare=False)

    @staticmethod
    def of(task: LoaderTask, what: str, template: str, key: bytes) -> TaskPayload:
        inventory = _Inventory()
        data = pickles.dumps((task, inventory), key, inventory.note, what)
        return TaskPayload(template, data, inventory.classes)


def unpack(data: bytes | bytearray, key: bytes) -> tuple[LoaderTask, list[type]]:
    """The started task, and the payload's classes."""
    task, (classes, generators) = pickles.loads(data, key)
    task.start(generators)
    return task, classes


class _Inventory:
    """Pickled after the task, so it can list what the pickler met on its way."""

    def __init__(self) -> None:
        self.classes: list[type] = []
        self._generators: list[Any] = []
        self._generator_types = generator_types()

    def note(self, obj: Any) -> Any:
        if issubclass(type(obj), type):
            self.classes.append(obj)
        elif issubclass(type(obj), self._generator_types):
            self._generators.append(obj)
            if hasattr(obj, "initial_seed") and not hasattr(obj, "__setstate__"):  # Older torch's.
                return type(obj), (obj.device,), obj.get_state(), None, None, type(obj).set_state
        return NotImplemented

    def __reduce__(self) -> Any:
        return tuple, ([self.classes.copy(), self._generators.copy()],)
