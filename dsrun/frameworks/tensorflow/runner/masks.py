"""A runner's side of a gate: which positions of a stream are its own.

Every worker runs the same stream up to the gate, and keeps the positions that it owns. The first
positions are dealt like cards, so that each worker has work however late it starts. The rest are
claimed from the coordinator in splits, so that faster workers do more.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from dsrun.net.messages.workers import Deal

# Positions in one mask. This bounds memory while a worker passes over what others took.
_BLOCK = 65536


def masks(
    deal: Deal, unit: int, claim: Callable[[], tuple[int, int] | None]
) -> Iterator[np.ndarray]:
    """Ownership of consecutive positions."""
    position = deal.dealt
    yield from _dealt(deal.seed, deal.slot, deal.slots, unit, position)
    while split := claim():
        first, stop = split
        while position < stop:
            end = min(stop, position + _BLOCK)
            yield np.arange(position, end) >= first
            position = end


def _dealt(seed: int, slot: int, slots: int, unit: int, positions: int) -> Iterator[np.ndarray]:
    # Each round goes to the workers in a random order: a fixed stride would give one worker all of
    # one label where labels alternate. RandomState's stream is the same in every NumPy release.
    random = np.random.RandomState(seed)
    rounds_left = positions // (slots * unit)
    for step in itertools.count():
        rounds = min(rounds_left, 64 << min(step, 10), max(1, _BLOCK // (slots * unit)))
        if not rounds:
            return
        owners = random.random_sample((rounds, slots)).argsort(axis=1)
        yield np.repeat(owners.reshape(-1) == slot, unit)
        rounds_left -= rounds
