"""Works out which positions of a stream belong to one worker, as masks for a gate.

A *gate* is a filter in a worker's graph. Every worker runs the same pipeline up to it, and keeps
the positions that it owns. A *mask* has a flag for each of the next positions. The first positions
are dealt like cards, so that each worker has work however late it starts. The rest are claimed in
ranges (*splits*) from the *coordinator*, the server that divides the epoch, so that faster workers
do more.

In a resumed epoch the coordinator counts only the positions that are left. So its *numbers* have to
be turned into the gate's positions.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from dsrun.net.ids import BEYOND, Runs
from dsrun.net.messages.workers import Deal

# The most positions in one mask. This bounds memory while a worker passes over what others took.
_BLOCK = 16384
_FIRST_BLOCK = 256  # Masks begin at this size and then double, since a stream may be short.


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
    """This worker's share of the positions that are dealt without asking the coordinator.

    Those are the first `deal.dealt`. In each round, each of `deal.slots` slots gets `unit`
    positions, and this worker has the slots `deal.own`. All workers draw the same order from
    `deal.seed`.
    """
    # Each round goes to the workers in a random order: a fixed stride would give one worker all
    # examples of one class where classes alternate. RandomState gives the same numbers in every
    # NumPy release.
    random, start = np.random.RandomState(deal.seed), 0
    for step in itertools.count():
        each = deal.slots * unit
        # Deal 64 rounds at first, and twice as many each time, up to about a _BLOCK of positions.
        rounds = min((deal.dealt - start) // each, 64 << min(step, 10), max(1, _BLOCK // each))
        if not rounds:
            return
        owners = random.random_sample((rounds, deal.slots)).argsort(axis=1)
        yield start + np.flatnonzero(np.repeat(np.isin(owners.reshape(-1), deal.own), unit))
        start += rounds * each


def masks(
    numbers: Iterator[np.ndarray], base: Runs, done: Runs, start: int
) -> Iterator[tuple[int, np.ndarray]]:
    """The masks for all positions from `start` on, each given with its first position.

    `numbers` come from `owned`. They don't count the positions of `base`, which were delivered
    before the epoch was resumed. The positions in `done` have been delivered too, and are never let
    through.
    """
    position = start
    for some in numbers:
        positions = base.nth_free(some)
        is_over = positions[-1] >= done.end
        positions = positions[(positions >= position) & ~done.covers(positions)]
        stop = int(positions[-1]) + 1 if len(positions) else position
        # Nothing is wanted from `done.end` on. The input is read to its end even so, under empty
        # masks, since a later pass may depend on the random numbers that it draws.
        if is_over:
            stop = BEYOND
        while position < stop:
            end = min(stop, position + min(max(position - start, _FIRST_BLOCK), _BLOCK))
            mask = np.zeros(end - position, bool)
            mask[positions[slice(*np.searchsorted(positions, [position, end]))] - position] = True
            yield position, mask
            position = end
