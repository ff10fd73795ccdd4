"""Deals an epoch's order of samples out to the ranks, one step at a time.

A step takes the next stretch of the order, and gives each of the `size` trainer ranks one batch of
it. Its length depends only on what is left. So one number says what all ranks have consumed, and
any number of ranks can go on from there.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

# How many entries of the order a step takes for all ranks, and this rank's indices.
Step = tuple[int, list[Any]]
Pad = Callable[[int], list[Any]]  # Gives so many entries to repeat, where the order has too few.

log = logging.getLogger("dsrun")


class Padding:
    """Repeats the start of an epoch where a last step is too short, and says so once."""

    def __init__(self, is_expected: bool = False) -> None:
        """There is no warning if padding `is_expected`, as it is under a DistributedSampler."""
        self._is_quiet = is_expected

    def of(self, first: list[Any], rank: int, size: int) -> Pad:
        """Makes a function that gives so many items to repeat, from the epoch's `first` ones."""

        def pad(count: int) -> list[Any]:
            if not (self._is_quiet or rank):  # Only rank 0 warns.
                self._is_quiet = True
                log.warning(
                    "The epoch's last step has too few samples for %d ranks, so %d of them repeat "
                    "data from its start. drop_last=True leaves that step out.",
                    size,
                    count,
                )
            return list(itertools.islice(itertools.cycle(first), count))

        return pad


def count(total: int, per_step: int, drop_last: bool) -> int:
    """How many steps an epoch of `total` samples has."""
    return total // per_step if drop_last else -(-total // per_step)


def of_samples(
    order: Iterator[Any], rank: int, size: int, batch_size: int, drop_last: bool, pad: Pad
) -> Iterator[Step]:
    """Yields the steps of an order of samples.

    Without `drop_last`, every rank gets at least one sample in the last step. If too few would be
    left for that, the step before is made shorter: 2 ranks with batches of 4 take 9 samples as 6
    and 3, and not as 8 and 1. Where that is not possible, `pad` gives samples to repeat.
    """
    full = size * batch_size
    ahead: list[Any] = []
    while True:
        # It looks `size` samples beyond this step, to see whether the next would be too short.
        ahead += itertools.islice(order, full + size - len(ahead))
        if len(ahead) < (full if drop_last else 1):
            return
        count = min(full, len(ahead))
        if full < len(ahead) < full + size and batch_size > 1 and not drop_last:
            count -= size  # Leaves enough for each rank's last batch.
        step, ahead = ahead[:count], ahead[count:]
        yield count, (step + pad(size - count) if count < size else step)[rank::size]


def of_batches(order: Iterator[Any], rank: int, size: int, pad: Pad) -> Iterator[Step]:
    """Yields the steps of an order of batches, in which each rank gets one batch.

    If fewer batches than ranks are left, the largest are halved. If that is not enough, `pad` gives
    batches to repeat.
    """
    while step := [list(batch) for batch in itertools.islice(order, size)]:
        count = len(step)
        while len(step) < size and len(largest := max(step, key=len)) > 1:
            at, half = [batch is largest for batch in step].index(True), len(largest) // 2
            step[at : at + 1] = largest[:half], largest[half:]
        yield count, list((step + pad(size - len(step)) if len(step) < size else step)[rank])


def evened(order: Iterator[Any], size: int, drop: bool, pad: Pad) -> Iterator[Any]:
    """Cuts or pads an order to a multiple of `size`, as DistributedSampler does."""
    while len(row := list(itertools.islice(order, size))) == size:
        yield from row
    if row and not drop:
        yield from row + pad(size - len(row))
