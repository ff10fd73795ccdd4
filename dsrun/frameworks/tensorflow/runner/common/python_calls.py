"""Runs the user's own Python functions, such as that of a tf.py_function, in a runner.

A *runner* is the process that runs a pipeline's graph on a CPU host, and a *task* is one run of
such a graph. The graph first calls the callback LOAD, which unpickles all of the functions and
returns a *handle*. Each later call names the handle and a function's number. The copies last as
long as TensorFlow holds the handle, which is as long as the task's graph lives. So nobody has to
report that a task has ended: a thread looks for freed handles once a second (the *sweep*).

The functions run in the trainer's working folder. That is set for each thread, since TensorFlow's
own worker serves several trainers in one process.

`substitute` is the trainer's side. It tells how to pickle the objects that can't travel as they
are.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import gc
import importlib
import importlib.util
import itertools
import os
import random
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.python.inheritance import rebuilding
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.runner.common.python_state import StepWatches
from dsrun.frameworks.triton import load_triton
from dsrun.net import pickles
from dsrun.net.arrays import aligned_copy
from dsrun.process import threads
from dsrun.worker import sampling

LOAD = "dsrun_python_load"
CALL = "dsrun_python_call"
CALL_EAGERLY = "dsrun_python_call_eagerly"

_SWEEP_INTERVAL_S = 1.0
_SHOWN_FRAMES = 12  # gRPC cuts a long error off at its end, where the innermost frames are.
# TensorFlow turns these exceptions into matching errors of its own, and any other into an
# UnknownError.
_TRANSLATED = (ValueError, TypeError, MemoryError, NotImplementedError)

_CLONE_FS = 0x200  # The flag of unshare(2) that gives a thread its own working folder.


@dataclasses.dataclass(frozen=True)
class _Loaded:
    """One task's functions, and the trainer's folder in which they run."""

    functions: list[Callable[..., Any]]
    folder: bytes
    handle: weakref.ref[np.ndarray]
    watches: StepWatches


class PythonCalls:
    """Holds each task's copy of the functions. Make one in a runner, before it runs a graph."""

    def __init__(self, key: bytes) -> None:
        # These two belong to the code that was loaded last: its random generators, and the watches
        # that notice if it changes its own state.
        self.generators: list[Any] = []
        self.watches = StepWatches([])
        self._key = key
        self._loaded: dict[int, _Loaded] = {}
        self._numbers = itertools.count()
        self._folder = ThreadFolder()
        self._dropping = threading.RLock()
        private.register_callback(LOAD, self.load)
        private.register_callback(CALL, self.call)
        private.register_eager_callback(CALL_EAGERLY, self.call_eagerly)
        threads.start("python", self._keep_sweeping)

    def load(self, signed: np.ndarray, folder: bytes, *apart: np.ndarray) -> np.ndarray:
        """Unpickle a task's functions, and return the handle that keeps them alive.

        `signed` is the pickle, signed with the service's key. `apart` are its large buffers, and
        `folder` is the trainer's working folder.
        """
        self._sweep()
        self._folder.enter(folder)
        load_triton()  # The code may import torch at any time.
        with private.eager_mode():
            loaded = pickles.loads(signed.data, self._key, [array.copy().data for array in apart])
            # The trainer's side of this layout is `_pickled` in plan.common.python_functions.
            (_, functions, steps), _, (late_imports, generators, _) = loaded
            self.watches = StepWatches(steps)
        # These modules are imported inside the functions. A missing one must fail here, since
        # ignore_errors() could hide the error of a call.
        for name in late_imports:
            if name not in sys.modules and importlib.util.find_spec(name) is None:
                raise PipelineError(_missing_module_text(name))
        reseed_global_generators()
        self.generators = list(generators)
        # TensorFlow keeps an aligned array itself, where it would copy any other. So the weak
        # reference dies only when the graph lets go of the handle.
        handle = aligned_copy(np.array([next(self._numbers)], np.int64))
        self._loaded[handle.item()] = _Loaded(functions, folder, weakref.ref(handle), self.watches)
        return handle

    def call(self, handle: np.ndarray, index: np.ndarray, *arguments: Any) -> Any:
        """Call a task's function number `index`, in the trainer's working folder."""
        loaded = self._loaded[handle.item()]
        self._folder.enter(loaded.folder)
        sampling.note_thread()
        try:
            result = (function := loaded.functions[index.item()])(*arguments)
            loaded.watches.after_call(function)
            # Fail if the code has used a global that was not sent, even if it has caught that
            # error.
            rebuilding.raise_if_used()
            return result
        except StopIteration:  # That is how a generator ends.
            raise
        except Exception as error:
            raise _with_host_name(error) from error.__cause__

    def call_eagerly(self, device: str | None, token: str, inputs: list[tf.Tensor]) -> Any:
        """As `call`, for the function of a tf.py_function, which gets tensors."""
        handle, index, *arguments = inputs
        return self.call(np.asarray(handle), np.asarray(index), device, token, arguments)

    def drop_all(self) -> None:
        """Drop the functions of all tasks, before the process ends.

        If the sweep is dropping some at this moment, this waits for it, since the end of the
        process would cut their clean-up short.
        """
        with self._dropping:
            for number in list(self._loaded):
                self._drop(number)

    def _keep_sweeping(self) -> None:
        while True:
            time.sleep(_SWEEP_INTERVAL_S)
            self._sweep()

    def _sweep(self) -> None:
        """Drop the functions of tasks that have ended, which closes their unfinished generators."""
        if not self._loaded:
            return
        private.release_arrays()
        ended = [number for number, task in self._loaded.copy().items() if task.handle() is None]
        for number in ended:
            self._drop(number)

    def _drop(self, number: int) -> None:
        """Free one task's functions at once. Their clean-up runs in the trainer's folder."""
        with self._dropping:
            if task := self._loaded.pop(number, None):
                self._folder.enter(task.folder)
                if self.watches is task.watches:
                    self.watches = StepWatches([])
                del task
                gc.collect()  # TensorFlow's wrappers and the functions refer to each other.


class ThreadFolder:
    """Changes the working folder of the calling thread alone, where the kernel allows that.

    Elsewhere it changes that of the whole process.
    """

    def __init__(self) -> None:
        self._start = b"."
        with contextlib.suppress(FileNotFoundError):
            self._start = os.getcwdb()
        self._thread = threading.local()
        self._libc = ctypes.CDLL(None)
        self._shared: bytes | None = None  # The folder that any thread has entered last.

    def enter(self, folder: bytes) -> None:
        """Change to `folder`, or if this host lacks it, to where the process started."""
        if getattr(self._thread, "folder", None) == folder:
            return
        # A thread shares its folder with the threads that it has started since the last call, so it
        # has to unshare before each change.
        if self._libc.unshare(_CLONE_FS) == 0:
            self._thread.folder = folder
        elif self._shared == folder:  # Some containers forbid unshare.
            return
        self._shared = folder
        for candidate in folder, self._start:
            with contextlib.suppress(OSError):
                os.chdir(candidate)
                return


def reseed_global_generators() -> None:
    """Seed the global generators of Python, NumPy and torch from the system's randomness.

    An imported module, or an earlier task, may have seeded them alike on all workers.
    """
    random.seed()
    np.random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()


def _missing_module_text(module: str | None) -> str:
    return (
        f"Host {socket.gethostname()} has no module {module!r}. Install it for {sys.executable} "
        "there. If it is your own, import it at the top of the file, and it is sent along."
    )


def _with_host_name(error: Exception) -> Exception:
    """A new exception for an error in the user's code, whose text names this host.

    Its class is one that TensorFlow translates as it would the original's. It keeps only the
    innermost frames of the traceback, which TensorFlow puts into its own message.
    """
    kind = next((kind for kind in _TRANSLATED if isinstance(error, kind)), RuntimeError)
    text = f"Python code on host {socket.gethostname()} raised {type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError):
        text += f". {_missing_module_text(error.name)}"
    frames: Any = error.__traceback__
    for _ in range(len(list(traceback.walk_tb(frames))) - _SHOWN_FRAMES):
        frames = frames.tb_next
    located = kind(text).with_traceback(frames)
    error.__traceback__ = None
    return located


class DatasetLeftBehind:
    """Takes the place of a trainer's dataset in a runner, and raises when it is used."""

    def _refuse(self, *_: object) -> NoReturn:
        raise PipelineError(
            "This Python code uses a tf.data.Dataset that was made in the trainer, and that can't "
            "travel with it. Make the dataset inside the code, or transform it with map."
        )

    __iter__ = __len__ = _refuse

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()


def substitute(obj: Any) -> Any:
    """How to pickle an object of a pipeline's code that can't travel as it is.

    The result is that of `pickle.Pickler.reducer_override`: NotImplemented for all other objects.
    """
    if obj is private.autograph_module():  # A function defined inside a map function refers to it.
        return private.autograph_module, ()
    if isinstance(obj, private.GeneratorState):  # It belongs to a from_generator.
        # It is made anew, without its lock and this process's iterators.
        return private.GeneratorState, (private.wrapped_by(obj),)
    if isinstance(obj, (tf.Tensor, private.CompositeTensor)) and any(
        map(tf.is_symbolic_tensor, tf.nest.flatten(obj, expand_composites=True))
    ):
        # A symbolic tensor has no value, so it becomes its TypeSpec. tf.py_function keeps such
        # tensors for their shape and type alone, to rebuild a ragged argument.
        return _same, (tf.type_spec_from_value(obj),)
    if private.can_be_traced_again(obj):  # Its graphs can't be pickled.
        return tf.function, (obj.python_function, obj.input_signature)
    return _fresh_generator(obj)


def _same(value: Any) -> Any:
    return value


def _fresh_generator(obj: Any) -> Any:
    """How to pickle a random generator so that its copy is seeded anew, or NotImplemented.

    Plain copies would draw the same numbers on each worker and in each epoch.
    """
    for module in random, np.random:
        # A module's functions are methods of its global generator, so this finds that generator.
        if obj is module.shuffle.__self__:
            return _global_generator, (module.__name__,)
    if type(obj) is random.Random or isinstance(obj, np.random.BitGenerator):
        return type(obj), ()
    if type(obj) is np.random.RandomState:
        return np.random.RandomState, ()
    if type(obj) is np.random.Generator:
        return np.random.Generator, (obj.bit_generator,)
    if type(obj) is tf.random.Generator:
        return tf.random.Generator.from_non_deterministic_state, (obj.algorithm,)
    if "torch" in sys.modules and type(obj) is getattr(sys.modules["torch"], "Generator", None):
        return _torch_generator, ()
    return NotImplemented


def _global_generator(module: str) -> Any:
    """This process's global generator of the module "random" or "numpy.random"."""
    return importlib.import_module(module).shuffle.__self__


def _torch_generator() -> Any:
    generator = importlib.import_module("torch").Generator()
    generator.seed()
    return generator
