"""Looks through the user's functions, while they are pickled, for what a copy would get wrong."""

from __future__ import annotations

import dis
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from dsrun import randomness
from dsrun.frameworks.python.inheritance.own_modules import is_own
from dsrun.frameworks.tensorflow.runner import python_copies


class CodeInspection:
    """Collects the late imports, counters and random generators that the pickler meets."""

    def __init__(self, ignores_errors: bool) -> None:
        """Where errors are ignored, a fault that shows only in a call loses data in silence."""
        self._ignores_errors = ignores_errors
        self.late_imports = _Names()
        self.counters: list[str] = []
        self.generators: list[Any] = []

    def substitute(self, obj: Any) -> Any:
        if isinstance(obj, types.FunctionType) and is_own(obj.__globals__.get("__name__", "")):
            if obj.__name__ != "__init__":
                self.counters += [f"{name} in {obj.__name__}" for name in counted(obj.__code__)]
            if self._ignores_errors:
                self.late_imports.update(filter(_is_importable, _imported(obj.__code__)))
        # An object often holds the very dataset that its method is mapped over, and never reads it.
        if isinstance(obj, tf.data.Dataset) and not self._ignores_errors:
            return python_copies.DatasetLeftBehind, ()
        if type(obj) in randomness.generator_types() and obj not in randomness.global_generators():
            self.generators.append(obj)
        return python_copies.substitute(obj)


class _Names(set[str]):
    """Pickled after the functions, when it is complete."""

    def __reduce__(self) -> Any:
        return list, (sorted(self),)


def _imported(code: types.CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield step.argval.partition(".")[0]
        elif isinstance(step.argval, types.CodeType):
            yield from _imported(step.argval)


def _is_importable(name: str) -> bool:
    return bool(name) and (name in sys.modules or importlib.util.find_spec(name) is not None)


def counted(code: types.CodeType) -> Iterator[str]:
    """The globals, outer variables and attributes that the code changes with +=."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("ROT_TWO", "SWAP")]
    for step, store in zip(steps, steps[1:]):
        adds = step.opname == "INPLACE_ADD" or (step.opname, step.argrepr) == ("BINARY_OP", "+=")
        is_outer = store.opname == "STORE_DEREF" and store.argval in code.co_freevars
        if adds and (is_outer or store.opname in ("STORE_GLOBAL", "STORE_ATTR")):
            yield store.argval
