"""Seeds, saves and restores the random generators of Python, NumPy and torch.

So the numbers that a sample draws depend on its place in the data, and not on the process that
makes it. `own` is always the user's own generator objects, as opposed to the three global ones.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np


def derive(*parts: object) -> int:
    """Hashes its arguments into a seed of 63 bits.

    Merely adding them would give seed 1 in epoch 0 the same numbers as seed 0 in epoch 1.
    """
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "big") >> 1


def generator_types() -> tuple[type, ...]:
    """The classes of generator that this module can handle. torch's only if that is imported."""
    torch = sys.modules.get("torch")
    known = random.Random, np.random.RandomState, np.random.Generator
    return (*known, torch.Generator) if torch else known


def global_generators() -> list[Any]:
    """The objects behind the functions of random, np.random and torch."""
    hidden: list[Any] = [random.random, np.random.rand]
    return [function.__self__ for function in hidden] + _with_globals(())[2:]


def seed_all(seed: int, own: Sequence[Any]) -> None:
    """Seeds the global generators of Python, NumPy and torch, and the user's `own` ones.

    The way that the seeds are derived must not change. They decide a sampler's order and the
    checksum of a shard's records, on which users' saved loader states depend.
    """
    for number, generator in enumerate(_with_globals(own)):
        is_global = number < 3
        seed_one(generator, seed + number if is_global else derive(seed, number))


def seed_each(seeds: Sequence[int], own: Sequence[Any]) -> None:
    """Gives the global generators and the user's `own` a seed each, in the order of `save_all`."""
    for seed, generator in zip(seeds, _with_globals(own)):
        seed_one(generator, seed)


def seed_one(generator: Any, seed: int) -> None:
    """Seeds a generator of any known kind. None stands for torch's where that is not imported."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        # NumPy's older generator takes a seed in words of 32 bits.
        generator.seed(divmod(seed, 2**32))
    elif generator is random or isinstance(generator, random.Random):
        generator.seed(seed)
    elif generator is not None:
        generator.manual_seed(seed)


class SeededDraws:
    """A seeded sequence of random numbers that can be paused, and disturbs no other draws."""

    def __init__(self, seed: int, own: Sequence[Any]) -> None:
        self._seed, self._own = seed, own
        self._states: list[Any] = []

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Within this context the generators go on with this sequence.

        Afterwards they are as before.
        """
        outer = save_all(self._own)
        if self._states:
            restore_all(self._states, self._own)
        else:
            seed_all(self._seed, self._own)
        try:
            yield
        finally:
            self._states = save_all(self._own)
            restore_all(outer, self._own)

    def undo_any_by(self, action: Callable[[], object]) -> bool:
        """Runs `action`, takes back any numbers that it drew, and says whether it drew any.

        Call it while these draws are in use.
        """
        before = save_all(self._own)
        action()
        has_drawn = _comparable(before) != _comparable(save_all(self._own))
        restore_all(before, self._own)
        return has_drawn


def state_bytes(generator: Any) -> bytes:
    """A generator's state, as bytes that can be compared."""
    return _comparable([_state_of(generator)])[0]


def _comparable(states: Sequence[Any]) -> list[bytes]:
    """Turns generators' states, which may hold arrays or be tensors, into bytes that compare."""
    return [pickle.dumps(s.numpy() if hasattr(s, "numpy") else s) for s in states]


def save_all(own: Sequence[Any]) -> list[Any]:
    """The states of the global generators and of the user's `own`."""
    return [None if generator is None else _state_of(generator) for generator in _with_globals(own)]


def _with_globals(own: Sequence[Any]) -> list[Any]:
    """The global generators of Python, NumPy and torch (or None), and then the user's own."""
    return [random, np.random, getattr(sys.modules.get("torch"), "default_generator", None), *own]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def restore_all(states: Sequence[Any], own: Sequence[Any]) -> None:
    """Puts back the states that `save_all` has returned."""
    for generator, state in zip(_with_globals(own), states):
        if state is None:  # torch has been imported since.
            continue
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate(state)
        else:
            generator.set_state(state)
