"""The split allocator and the runners' masks, which together own each position once."""

import itertools
import pickle
from random import Random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dsrun.coordinator.streams.split_allocator import SplitAllocator
from dsrun.frameworks.tensorflow.runner import masks
from dsrun.net.messages.workers import GateSizes


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    total=st.integers(0, 3000),
    is_known=st.booleans(),
    unit=st.sampled_from([1, 3, 128]),
    dealt=st.sampled_from([1, 50, 1 << 40]),
    founders=st.integers(1, 5),
    joiners=st.integers(0, 2),
    random=st.integers(0, 2**32).map(Random),
)
def test_each_position_has_one_owner_in_each_pass(
    total, is_known, unit, dealt, founders, joiners, random
):
    allocator = SplitAllocator(GateSizes(unit, dealt, total if is_known else -1, 0))
    owners = np.zeros((3, total), int)
    clock = itertools.count(0, 0.01)

    def run(worker):
        for owned in owners:
            start, position = allocator.enter(worker, list(range(founders))), 0
            for mask in masks.masks(start, unit, lambda: allocator.claim(worker, next(clock))):
                mine = np.flatnonzero(mask[: total - position]) + position
                edges = np.flatnonzero(np.diff(mask)) + 1 + position
                assert not (edges % unit).any(), "a batch was cut in two"
                owned[mine] += 1
                position += len(mask)
                yield True
                if position >= total:
                    break

    running = [run(worker) for worker in range(founders + joiners)]
    while running:
        if not next(worker := random.choice(running), False):
            running.remove(worker)
        allocator.keep_only(range(founders + joiners))
    assert (owners == 1).all()


def test_an_endless_stream_with_changing_parts_takes_constant_memory():
    allocator, sizes = SplitAllocator(GateSizes(1, 2, 100, 0)), []
    for number in range(3000):
        parts = [0, number + 1]  # One stays. Another comes for each pass, and is lost in it.
        assert allocator.enter(0, parts).number == number
        assert allocator.claim(0, number) == (4, 5)
        assert allocator.enter(number + 1, parts).slot == (1 if number == 0 else -1)
        allocator.keep_only([0])
        sizes.append(len(pickle.dumps(allocator)))
    assert sizes[-1] == sizes[300]


def test_a_part_that_lags_still_gets_what_was_dealt_to_it_and_nothing_else():
    allocator = SplitAllocator(GateSizes(1, 2, 100, 0))
    for parts in [0, 1], [0, 1], [0, 1, 2], [0]:
        allocator.enter(0, parts)
        allocator.keep_only([0, 1, 2])
    deals = []
    while allocator.is_owed_by(1):
        deals.append(allocator.enter(1, [0], is_draining=True))
        assert allocator.claim(1, 0.0)[0] > 100
    assert [(deal.slot, deal.slots, deal.dealt) for deal in deals] == [
        (1, 2, 4),
        (1, 2, 4),
        (1, 3, 6),
    ]
