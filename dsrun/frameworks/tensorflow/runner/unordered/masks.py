"""Works out which positions of a stream belong to one worker, as masks for a gate.

A *gate* is a filter in a worker's graph. Every worker runs the same stream up to it, and keeps the
positions that it owns. The first positions are dealt like cards, so that each worker has work
however late it starts. The rest are claimed from the coordinator in ranges (*splits*), so that
faster workers do more.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from dsrun.net.ids import BEYOND, Runs
from dsrun.net.messages.workers import Deal

# Positions in one mask. This bounds memory while a worker passes over what others took.
_BLOCK = 16384
_FIRST_BLOCK = 256  # A short stream ends within it.


def owned(
    deal: Deal, unit: int, claim: Callable[[], tuple[int, int] | None]
) -> Iterator[np.ndarray]:
    """The coordinator's numbers of this worker's positions, in rising order and in blocks.

    `unit` positions are dealt at a time, and `claim` gets a further split, or None at the end.
    """
    if deal.own:
        yield from _dealt(deal, unit)
    for first, stop in itertools.chain(deal.splits, iter(claim, None)):
        for start in range(first, stop, _BLOCK):
            yield np.arange(start, min(stop, start + _BLOCK))


def _dealt(deal: Deal, unit: int) -> Iterator[np.ndarray]:
    """This worker's share of the positions that are dealt without asking the coordinator."""
    # Each round goes to the workers in a random order: a fixed stride would give one worker all of
    # one label where labels alternate. RandomState's stream is the same in every NumPy release.
    random, start = np.random.RandomState(deal.seed), 0
    for step in itertools.count():
        each = deal.slots * unit
        rounds = min((deal.dealt - start) // each, 64 << min(step, 10), max(1, _BLOCK // each))
        if not rounds:
            return
        owners = random.random_sample((rounds, deal.slots)).argsort(axis=1)
        yield start + np.flatnonzero(np.repeat(np.isin(owners.reshape(-1), deal.own), unit))
        start += rounds * each


def masks(
    numbers: Iterator[np.ndarray], base: Runs, done: Runs, start: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Ownership of consecutive positions from `start` on, each mask with its first position.

    The coordinator's numbers don't count the positions of `base`, and those `done` are left out.
    """
    position = start
    for some in numbers:
        positions = base.nth_free(some)
        is_over = positions[-1] >= done.end
        positions = positions[(positions >= position) & ~done.covers(positions)]
        stop = int(positions[-1]) + 1 if len(positions) else position
        if is_over:  # It is read to its end even so: a later pass may depend on what it draws.
            stop = BEYOND
        while position < stop:
            end = min(stop, position + min(max(position - start, _FIRST_BLOCK), _BLOCK))
            mask = np.zeros(end - position, bool)
            mask[positions[slice(*np.searchsorted(positions, [position, end]))] - position] = True
            yield position, mask
            position = end
