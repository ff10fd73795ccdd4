"""Makes a loader's payload: its pickled task, with all that a forked worker would inherit.

A *task* is the object that makes a loader's batches in a *runner*, a process of the service.
Runners are forked from a fork server, which has imported a *template*: the framework that they
need. `pack` runs in the trainer (the user's training process) or in a fork of it. The methods of
`PythonTask`, and `snapshot` and `restored`, run in a runner.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

from dsrun import randomness
from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import memory, pickling, rebuilding, settings
from dsrun.frameworks.python.inheritance.files import Files, HandleReducer
from dsrun.frameworks.python.inheritance.memory import MemoryReducer
from dsrun.frameworks.python.inheritance.outlines import Tier, tier_of
from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.frameworks.python.inheritance.pickling import Contents
from dsrun.frameworks.python.inheritance.settings import Settings, Surroundings, Variables
from dsrun.net import pickles
from dsrun.net.codec import ObjectCodec
from dsrun.net.messages.data import Failure
from dsrun.net.messages.forks import Preload
from dsrun.net.payload import Arrival, LoaderTask, TaskPayload
from dsrun.process import templates

# Pickles are signed with a key. A snapshot travels inside another signed pickle, so its key need
# not be secret.
_SNAPSHOT_KEY = b"snapshot"
_TEMPLATE_OF = {"tensorflow": templates.SHARDS, "torch": templates.TORCH}

# A package with so many modules is slow to import, so the fork server imports it in advance.
_LARGE_PACKAGE_MODULES = 80
_NEVER_PRELOADED = "dsrun", "numpy", "tensorflow", "torch"  # The templates see to these.


class PythonTask(LoaderTask):
    """The base of the tasks that run the user's Python.

    It notices where an unpickled task has behaved otherwise than a fork of the trainer would have.
    """

    # After `from random import random`, the user's code holds a method of the global generator. By
    # default that draws from the runner's global generator, as it would in a fork. If this is True,
    # it draws from a pickled copy of the trainer's generator instead.
    copies_global_generators = False

    def start(self, arrival: Arrival) -> None:
        """Keeps `arrival`, which lists the task's random generators and copies of shared memory.

        It also takes a digest of those copies, by which `check` notices a write to them.
        """
        self.arrival, self._shared_digest = arrival, memory.name_of_shared(arrival.shared)

    def take_shared(self, contents: Sequence[bytes]) -> None:
        """Overwrites this runner's copies of shared memory with the trainer's `contents`.

        The trainer sends those when a runner that it has kept begins a later pass over the dataset.
        """
        if contents and self.arrival.shared:
            memory.write_shared(self.arrival.shared, contents)
            self._shared_digest = memory.name_of_shared(self.arrival.shared)

    def check(self, made: Any) -> Failure | None:
        """Returns the first failure in a result, and raises if a fork might have made another.

        That is so if the user's code has used something that was not sent, or has written to its
        copy of shared memory.
        """
        rebuilding.raise_if_used()
        shared = self.arrival.shared
        if shared and memory.name_of_shared(shared) != self._shared_digest:
            raise PipelineError("It writes to shared memory, of which this host has only a copy.")
        return self.failure_in(made)

    def failure_in(self, made: Any) -> Failure | None:
        """The first failure that a result holds in place of a sample. Subclasses override it."""
        return None


def pack(
    task: PythonTask,
    key: bytes,
    what: str = "the dataset",
    template: str | None = None,
    whole: Collection[str] = (),
    on_code_pickled: Callable[[], object] = tuple,
) -> TaskPayload:
    """Pickles a task for the service with this `key`, or raises PipelineError if it can't travel.

    Without a `template`, it gets that of the framework which the task refers to. The other
    arguments are those of `pickling.dumps`.
    """
    attempts: list[_Inventory] = []
    variables = settings.to_send(key)

    def contents() -> Contents:
        attempts.append(inventory := _Inventory(task.copies_global_generators, template))
        return Contents((Surroundings(variables), task), inventory, inventory.reduce)

    data, apart, modules = pickling.dumps(
        contents, key, what, keeps_apart=True, whole=whole, on_code_pickled=on_code_pickled
    )
    # Pickling may take several attempts, and only the last one has succeeded.
    found = attempts[-1]
    return TaskPayload(
        found.template,
        data,
        ObjectCodec(),
        apart,
        # SHARDS is the template with TensorFlow, whose fork server imports no further packages.
        _choose_preload(modules, variables, may_import=found.template != templates.SHARDS),
        found.files.listed,
        found.memory.regions,
        _versions(modules),
        # None says that a fork of the trainer would draw other random numbers than a runner.
        None if found.has_copied_globals else found.generators,
    )


def snapshot(obj: Any) -> bytes:
    """Pickles a runner's dataset as it is now, for a runner that takes over with `restored`.

    Raises PipelineError if it can't be pickled.
    """

    def contents() -> Contents:
        inventory = _Inventory(copies_global_generators=False, template=None)

        def reduce(part: Any) -> Any:
            reduced = inventory.reduce(part)
            if inventory.memory.regions:  # A copy would not follow the trainer's.
                raise PipelineError("It holds shared memory.")
            return reduced

        return Contents(obj, None, reduce)

    return pickling.dumps(contents, _SNAPSHOT_KEY, "a dataset", on_code_pickled=None).data


def restored(data: bytes) -> Any:
    """The object that `snapshot` has pickled."""
    return pickles.loads(data, _SNAPSHOT_KEY)[0]


def _versions(modules: set[str]) -> dict[str, str]:
    """The version of each installed package that these modules belong to."""
    tops = {name.partition(".")[0] for name in modules} & sys.modules.keys()
    packages = sorted(top for top in tops if tier_of(top) in (Tier.FRAMEWORK, Tier.PACKAGE))
    return {top: str(vars(sys.modules[top]).get("__version__")) for top in packages}


class _Inventory:
    """Reduces a task's files, memory and random generators, and keeps a list of those it has met.

    It is pickled after the task, and is loaded as the runner's copies of the generators and of the
    shared memory, followed by the libraries' settings.
    """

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
        """The template that was asked for, or else that of the framework which was met."""
        needed = (template for name, template in _TEMPLATE_OF.items() if name in self._packages)
        return self._template or next(needed, templates.NUMPY)

    def reduce(self, obj: Any) -> Any:
        """Returns what `__reduce__` would for an object, or NotImplemented to pass it on."""
        if (kind := type(obj)) not in self._reducers:
            self._reducers[kind] = self._reducer_for(kind)
        return reducer(obj) if (reducer := self._reducers[kind]) else NotImplemented

    def _reducer_for(self, kind: type) -> Callable[[Any], Any] | None:
        """Chooses the method that reduces objects of a class, or None to leave them to the pickler.

        It notes the class's package, from which the template follows. A class can forbid its
        pickling by giving the reason in `_stays_in_the_trainer`.
        """
        self._packages.add(str(kind.__module__).partition(".")[0])
        if issubclass(kind, (types.ModuleType, type, types.FunctionType, types.CodeType)):
            return self._note_framework
        if issubclass(kind, randomness.generator_types()):
            return self._generator
        if why := getattr(kind, "_stays_in_the_trainer", None):
            raise PipelineError(why)
        return self._handles.get(kind) or self.memory.reducer_for(kind)

    def _note_framework(self, obj: Any) -> Any:
        """Notes the package of a module, class or function, and the frameworks that code names."""
        if type(obj) is types.CodeType:  # It may import a framework when it is called.
            named = {name.partition(".")[0] for name in obj.co_names} & _TEMPLATE_OF.keys()
            self._packages.update(filter(importlib.util.find_spec, named))
        else:
            name = obj.__name__ if issubclass(type(obj), types.ModuleType) else obj.__module__
            self._packages.add(str(name).partition(".")[0])
        return NotImplemented

    def _generator(self, generator: Any) -> Any:
        """Adds a random generator to the list of those that a runner seeds, and reduces it.

        One of the process's global generators is instead loaded as the runner's global generator,
        unless the task has asked for copies of those.
        """
        if generator in self._globals:
            if not self._copies_globals:
                return _global_generator, (self._globals.index(generator),)
            self.has_copied_globals = True
        self.generators.append(generator)
        if hasattr(generator, "initial_seed") and not hasattr(generator, "__setstate__"):
            # Older releases of torch can't pickle their generators, so it is rebuilt from its
            # state.
            kind = type(generator)
            return kind, (generator.device,), generator.get_state(), None, None, kind.set_state
        return NotImplemented

    def __reduce__(self) -> Any:
        lists = self.generators.copy(), self.memory.shared.copy()
        return tuple, ([*lists, Settings(with_torch=self.template == templates.TORCH)],)


def _global_generator(number: int) -> Any:
    return randomness.global_generators()[number]


def _choose_preload(modules: set[str], variables: Variables, may_import: bool) -> Preload | None:
    """Chooses the large `modules` that a loader's fork server imports, and its variables for that.

    Lightning or transformers would otherwise take each runner many seconds. Only what the trainer
    has imported counts, which torch's own workers would have inherited. Any other import may stand
    in a function because it has to follow the fork, or a setting. None means that the template's
    usual fork server will do.
    """
    large = _large_modules(modules) if may_import else []
    environ = variables.for_imports() if large else {}
    # The hash seed is fixed at a process's start, so a trainer that has chosen another one needs a
    # fork server with that seed.
    seed = os.environ.get("PYTHONHASHSEED", templates.HASH_SEED)
    if seed not in (templates.HASH_SEED, "random", ""):
        environ["PYTHONHASHSEED"] = seed
    return Preload(large, environ) if large or environ else None


def _large_modules(modules: set[str]) -> list[str]:
    """Picks from `modules` those that are installed, loaded, and slow to import.

    A module counts as slow if its top package has many loaded modules, or if its import has brought
    in many modules of any package.
    """
    loaded = list(sys.modules)
    tops = [name.partition(".")[0] for name in loaded]

    def is_large(name: str) -> bool:
        top = name.partition(".")[0]
        if top in _NEVER_PRELOADED or not sys.modules.get(name):
            return False
        is_package = "-packages/" in (vars(sys.modules[name]).get("__file__") or "")
        # sys.modules lists a module after all that its import has brought in. So the distance from
        # the first module of its package estimates how many those were.
        brought_in = loaded.index(name) - tops.index(top) if is_package else 0
        return max(tops.count(top), brought_in) >= _LARGE_PACKAGE_MODULES and not is_own(name)

    return sorted(filter(is_large, modules.intersection(loaded)))
