"""One task's passes over its graph's caches. See runner.element_cache."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dsrun.frameworks.tensorflow.runner.element_cache import CachePass, ElementCache
from dsrun.frameworks.tensorflow.runner.labeller import Labeller
from dsrun.net.messages.data import CacheSpec
from dsrun.net.messages.workers import Deal, GateSizes


class Entered(NamedTuple):
    """What a gate has dealt for a pass. Unless it `is_home`, those numbers are no positions."""

    deal: Deal | None
    is_home: bool


class TaskCaches:
    """`behind` gives the cache that lies behind a gate."""

    def __init__(
        self,
        caches: Sequence[tuple[CacheSpec, ElementCache]],
        labeller: Labeller | None,
        first_passes: Mapping[int, int],
        enter_gate: Callable[[int, int, GateSizes], Entered],
    ) -> None:
        self.behind = {gate: index for index, (spec, _) in enumerate(caches) for gate in spec.gates}
        self.passes: dict[int, CachePass] = {}  # The one that each cache's reader is in.
        # Columns, by cache and call, since TensorFlow may ask for blocks ahead.
        self.hits: dict[tuple[int, int], Sequence[Any]] = {}
        self._caches, self._labeller, self._enter_gate = caches, labeller, enter_gate
        self._next_passes = [first_passes[min(spec.gates)] for spec, _ in caches]
        self._entering = threading.Lock()
        self._entered: dict[int, tuple[int, CachePass, dict[int, Entered]]] = {}

    def enter(self, index: int, number: int) -> tuple[CachePass, dict[int, Entered]]:
        """A pass through all of a cache's gates, which its reader or any of those may begin."""
        with self._entering:
            if self._entered.get(index, (-1,))[0] != number:
                spec, cache = self._caches[index]
                deals = {g: self._enter_gate(g, number, sizes) for g, sizes in spec.gates.items()}
                splits = {
                    g: e.deal.splits if e.deal and e.is_home else [] for g, e in deals.items()
                }
                assert self._labeller
                cached = CachePass(cache, self._labeller, number, splits)
                self._entered[index] = number, cached, deals
            return self._entered[index][1:]

    def may_miss(self, index: int) -> bool:
        """Whether the gates before a cache have to be passed, in an epoch that has one pass."""
        cached, deals = self.enter(index, 0)
        for gate, (deal, is_home) in deals.items():
            if not (deal and is_home) or cached.missing(gate) or cached.may_exist(gate, deal.free):
                return True
        assert self._labeller
        for gate in deals:
            self._labeller.end_pass(gate, 0, cached.cache.ends[gate])
        return False

    def next_hits(self, index: int, call: int) -> list[np.ndarray] | None:
        """The labels and the token of the cache's next block."""
        if not call:
            self.passes[index] = self.enter(index, self._next_passes[index])[0]
            self._next_passes[index] += 1
        if not (block := next(self.passes[index].hits, None)):
            return None
        self.hits[index, call] = block[0]
        return block[1]

    def seal(self, index: int, reached: Mapping[int, int]) -> None:
        """`reached` has each gate's position, where the pass has found that gate's end."""
        gates = self._caches[index][0].gates.keys() & reached.keys()
        self.passes[index].seal({gate: reached[gate] for gate in gates})
