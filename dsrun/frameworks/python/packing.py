"""Makes a loader's payload: its task, with all that a forked worker would have inherited."""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from dsrun import randomness
from dsrun.errors import PipelineError
from dsrun.frameworks.python import preloading
from dsrun.frameworks.python.inheritance import environment, left_behind, memory, pickling
from dsrun.frameworks.python.inheritance.files import Files
from dsrun.frameworks.python.inheritance.handles import HandleReducer
from dsrun.frameworks.python.inheritance.memory import MemoryReducer
from dsrun.frameworks.python.inheritance.outlines import Tier, tier_of
from dsrun.frameworks.python.inheritance.pickling import Contents
from dsrun.frameworks.python.inheritance.settings import Settings, Surroundings
from dsrun.net import pickles
from dsrun.net.codec import ObjectCodec
from dsrun.net.messages.data import Failure
from dsrun.net.payload import Arrival, LoaderTask, TaskPayload
from dsrun.process import templates

_INSIDE_A_SIGNED_ONE = b"snapshot"  # It travels in a pickle that is signed, so it needs no key.
_TEMPLATE_OF = {"tensorflow": templates.SHARDS, "torch": templates.TORCH}


class PythonTask(LoaderTask):
    """A task that runs the user's Python."""

    # `from random import random` names a method of the global generator. As in a fork, it draws
    # from the runner's global generator, unless the task asks for a copy.
    copies_global_generators = False

    def start(self, arrival: Arrival) -> None:
        self.arrival, self._shared_name = arrival, memory.name_of_shared(arrival.shared)

    def take_shared(self, contents: Sequence[bytes]) -> None:
        """Give the copies of shared memory what the trainer's held when a later pass began."""
        if contents and self.arrival.shared:
            memory.write_shared(self.arrival.shared, contents)
            self._shared_name = memory.name_of_shared(self.arrival.shared)

    def check(self, made: Any) -> Failure | None:
        left_behind.raise_if_used()
        if self.arrival.shared and memory.name_of_shared(self.arrival.shared) != self._shared_name:
            raise PipelineError("It writes to shared memory, of which this host has only a copy.")
        return self.failure_in(made)

    def failure_in(self, made: Any) -> Failure | None:
        return None


def pack(
    task: PythonTask,
    key: bytes,
    what: str = "the dataset",
    template: str | None = None,
    whole: Collection[str] = (),
    on_code_pickled: Callable[[], object] = tuple,
) -> TaskPayload:
    """Without a `template`, it is that of the framework which the task refers to.

    Raises PipelineError if it can't travel. The other arguments are those of `pickling.dumps`.
    """
    attempts: list[_Inventory] = []
    variables = environment.to_send(key)

    def contents() -> Contents:
        attempts.append(inventory := _Inventory(task.copies_global_generators, template))
        return Contents((Surroundings(variables), task), inventory, inventory.reduce)

    data, apart, modules = pickling.dumps(
        contents, key, what, keeps_apart=True, whole=whole, on_code_pickled=on_code_pickled
    )
    found = attempts[-1]
    return TaskPayload(
        found.template,
        data,
        ObjectCodec(),
        apart,
        preloading.choose(modules, variables, found.template != templates.SHARDS),
        found.files.listed,
        found.memory.regions,
        _versions(modules),
        None if found.has_copied_globals else found.generators,
    )


def snapshot(obj: Any) -> bytes:
    """For a runner, whose successor reads it with `restored`. Raises PipelineError."""

    def contents() -> Contents:
        inventory = _Inventory(False, None)

        def reduce(part: Any) -> Any:
            reduced = inventory.reduce(part)
            if inventory.memory.regions:  # A copy would not follow the trainer's.
                raise PipelineError("It holds shared memory.")
            return reduced

        return Contents(obj, None, reduce)

    return pickling.dumps(contents, _INSIDE_A_SIGNED_ONE, "a dataset", on_code_pickled=None).data


def restored(data: bytes) -> Any:
    return pickles.loads(data, _INSIDE_A_SIGNED_ONE)[0]


def _versions(modules: set[str]) -> dict[str, str]:
    tops = {name.partition(".")[0] for name in modules} & sys.modules.keys()
    packages = sorted(top for top in tops if tier_of(top) in (Tier.FRAMEWORK, Tier.PACKAGE))
    return {top: str(vars(sys.modules[top]).get("__version__")) for top in packages}


class _Inventory:
    """Pickled after the task, so it can list what the pickler met on its way."""

    def __init__(self, copies_global_generators: bool, template: str | None) -> None:
        self.files = Files()
        self.memory = MemoryReducer(self.files)
        self.generators: list[Any] = []
        self.has_copied_globals = False
        self._copies_globals, self._template = copies_global_generators, template
        self._globals = randomness.global_generators()
        self._handles = HandleReducer(self.files).reducers
        self._packages: set[str] = set()
        self._reducers: dict[type, Callable[[Any], Any] | None] = {}

    @property
    def template(self) -> str:
        needed = (template for name, template in _TEMPLATE_OF.items() if name in self._packages)
        return self._template or next(needed, templates.NUMPY)

    def reduce(self, obj: Any) -> Any:
        if (kind := type(obj)) not in self._reducers:
            self._reducers[kind] = self._reducer_for(kind)
        return reducer(obj) if (reducer := self._reducers[kind]) else NotImplemented

    def _reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        self._packages.add(str(kind.__module__).partition(".")[0])
        if issubclass(kind, (types.ModuleType, type, types.FunctionType, types.CodeType)):
            return self._note_framework
        if issubclass(kind, randomness.generator_types()):
            return self._generator
        if why := getattr(kind, "_stays_in_the_trainer", None):
            raise PipelineError(why)
        return self._handles.get(kind) or self.memory.reducer_for(kind)

    def _note_framework(self, obj: Any) -> Any:
        if type(obj) is types.CodeType:  # It may import a framework when it is called.
            named = {name.partition(".")[0] for name in obj.co_names} & _TEMPLATE_OF.keys()
            self._packages.update(filter(importlib.util.find_spec, named))
        else:
            name = obj.__name__ if issubclass(type(obj), types.ModuleType) else obj.__module__
            self._packages.add(str(name).partition(".")[0])
        return NotImplemented

    def _generator(self, generator: Any) -> Any:
        if generator in self._globals:
            if not self._copies_globals:
                return _global_generator, (self._globals.index(generator),)
            self.has_copied_globals = True
        self.generators.append(generator)
        if hasattr(generator, "initial_seed") and not hasattr(generator, "__setstate__"):
            kind = type(generator)  # Older torch's.
            return kind, (generator.device,), generator.get_state(), None, None, kind.set_state
        return NotImplemented

    def __reduce__(self) -> Any:
        lists = self.generators.copy(), self.memory.shared.copy()
        return tuple, ([*lists, Settings(with_torch=self.template == templates.TORCH)],)


def _global_generator(number: int) -> Any:
    return randomness.global_generators()[number]
