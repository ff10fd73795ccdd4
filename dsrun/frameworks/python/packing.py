"""Makes a loader's payload: its task, with all that a forked worker would have inherited."""

from __future__ import annotations

import importlib.util
import logging
import types
from typing import Any

from dsrun import randomness
from dsrun.frameworks.imports import when_imported
from dsrun.frameworks.python import preloading
from dsrun.frameworks.python.inheritance import handles
from dsrun.frameworks.python.inheritance.handles import HandleReducer
from dsrun.frameworks.python.inheritance.memory import MemoryReducer
from dsrun.frameworks.python.inheritance.settings import Settings
from dsrun.net import pickles
from dsrun.net.codec import ObjectCodec
from dsrun.net.payload import Arrival, File, LoaderTask, TaskPayload
from dsrun.process import templates

log = logging.getLogger("dsrun")

_LARGE_BYTES = 100 << 20
_TEMPLATE_OF = {"tensorflow": templates.SHARDS, "torch": templates.TORCH}


class PythonTask(LoaderTask):
    """A task that runs the user's Python."""

    # `from random import random` names a method of the global generator. As in a fork, it draws
    # from the runner's global generator, unless the task asks for a copy.
    copies_global_generators = False

    def start(self, arrival: Arrival) -> None:
        self.arrival = arrival
        when_imported("lmdb", handles.open_lmdb_once)


class Packer:
    """Packs one loader's tasks, and gives each of its warnings once."""

    def __init__(self, what: str, key: bytes, template: str | None = None) -> None:
        """Without a `template`, it is that of the framework which the task refers to."""
        self._what, self._key, self._template = what, key, template
        self._warned: set[str] = set()

    def pack(self, task: PythonTask) -> TaskPayload:
        payload, inventory = self._pack(task)
        if not self._template and payload.template == templates.TORCH:
            self._template = templates.TORCH  # So torch's settings are needed after all.
            payload, inventory = self._pack(task)
        if len(payload.data) > _LARGE_BYTES:
            self._warn(
                "%s takes %d MB as a pickle, and each worker gets a copy. Keep the data in "
                "NumPy arrays or tensors, of which a host has one copy, or load it in the workers.",
                len(payload.data) >> 20,
            )
        if inventory.warns_of_shared_memory:
            self._warn(
                "%s holds shared memory, of which the workers get copies. Changes during a pass "
                "don't reach them, and theirs don't come back."
            )
        return payload

    def _pack(self, task: PythonTask) -> tuple[TaskPayload, _Inventory]:
        inventory = _Inventory(task.copies_global_generators)
        parts = Settings(with_torch=self._template == templates.TORCH), task, inventory
        apart: list[memoryview] = []
        data = pickles.dumps(parts, self._key, inventory.reduce, self._what, apart)
        chosen = self._template or inventory.template
        needed = inventory.modules | inventory.imported_later
        preload = preloading.choose(needed) if chosen != templates.SHARDS else None
        codec, shared = ObjectCodec(inventory.classes), inventory.memory.shared
        return TaskPayload(chosen, data, codec, inventory.files, shared, preload, apart), inventory

    def _warn(self, text: str, *values: object) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning(text, self._what[0].upper() + self._what[1:], *values)


def snapshot(obj: Any, key: bytes) -> bytes:
    """For a runner, whose successor reads it with `pickles.loads`."""
    return pickles.dumps(obj, key, _Inventory(False).reduce)


class _Inventory:
    """Pickled after the task, so it can list what the pickler met on its way."""

    def __init__(self, copies_global_generators: bool) -> None:
        self._globals = [] if copies_global_generators else randomness.global_generators()
        self.classes: list[type] = []
        self.files: list[File] = []
        self.memory = MemoryReducer(self.files)
        self._handles = HandleReducer(self.files)
        self._generators: list[Any] = []
        self._generator_types = randomness.generator_types()
        self.modules: set[str] = set()
        self.imported_later: set[str] = set()

    @property
    def _packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self.modules}

    @property
    def template(self) -> str:
        needed = (template for name, template in _TEMPLATE_OF.items() if name in self._packages)
        return next(needed, templates.NUMPY)

    @property
    def warns_of_shared_memory(self) -> bool:
        """Hugging Face's datasets keep their epoch there, which changes only between passes."""
        from_them = "datasets" in self._packages
        return any(not from_them or getattr(one, "shape", None) != () for one in self.memory.shared)

    def reduce(self, obj: Any) -> Any:
        kind: Any = type(obj)
        if issubclass(kind, types.ModuleType):
            self.modules.add(obj.__name__)
        elif issubclass(kind, type) or kind is types.FunctionType:
            self.modules.add(str(obj.__module__))
            self.classes += [obj] * issubclass(kind, type)
        elif kind is types.CodeType:  # It may import a framework when it is called.
            named = {name.partition(".")[0] for name in obj.co_names} & _TEMPLATE_OF.keys()
            self.modules.update(filter(importlib.util.find_spec, named))
            self.imported_later.update(preloading.imported_by(obj))
        elif issubclass(kind, self._generator_types):
            if obj in self._globals:
                return _global_generator, (self._globals.index(obj),)
            self._generators.append(obj)
            if hasattr(obj, "initial_seed") and not hasattr(obj, "__setstate__"):  # Older torch's.
                return kind, (obj.device,), obj.get_state(), None, None, kind.set_state
        elif (reduced := self.memory.reduce(obj)) is not NotImplemented:
            self.modules.add(kind.__module__)
            return reduced
        return self._handles.reduce(obj)

    def __reduce__(self) -> Any:
        return tuple, ([self.classes.copy(), self._generators.copy(), self.memory.shared.copy()],)


def _global_generator(number: int) -> Any:
    return randomness.global_generators()[number]
