"""Replacements for objects that a pipeline's Python code uses and that can't simply be pickled."""

from __future__ import annotations

import importlib
import random
import sys
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow import private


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
    """As `pickle.Pickler.reducer_override`."""
    if obj is private.autograph_module():  # A function defined inside a map function refers to it.
        return private.autograph_module, ()
    if isinstance(obj, private.GeneratorState):  # Without its lock and this process's iterators.
        return private.GeneratorState, (private.wrapped_by(obj),)
    if isinstance(obj, (tf.Tensor, private.CompositeTensor)) and any(
        map(tf.is_symbolic_tensor, tf.nest.flatten(obj, expand_composites=True))
    ):
        # Only its shape and type can be used. py_function does so to rebuild a ragged argument.
        return _same, (tf.type_spec_from_value(obj),)
    if private.can_be_traced_again(obj):  # Its graphs can't be pickled.
        return tf.function, (obj.python_function, obj.input_signature)
    return _fresh_generator(obj)


def _same(value: Any) -> Any:
    return value


def _fresh_generator(obj: Any) -> Any:
    """Copies of a random generator would draw the same numbers on each worker and in each epoch."""
    for module in random, np.random:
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
    """`from random import shuffle` gives a method of it."""
    return importlib.import_module(module).shuffle.__self__


def _torch_generator() -> Any:
    generator = importlib.import_module("torch").Generator()
    generator.seed()
    return generator


def reseed_global_generators() -> None:
    """An imported module, or an earlier task, may have seeded them alike on all workers."""
    random.seed()
    np.random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
