"""The coordinator's ledger and the workers' masks, which together own each position once."""

from random import Random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dsrun.coordinator.streams.split_allocator import Ledger
from dsrun.frameworks.tensorflow.runner import masks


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
    ledger = Ledger(unit, dealt, total if is_known else -1, 0)
    owners = np.zeros((2, total), int)

    def run(worker):
        for owned in owners:
            start, position = ledger.enter(worker, list(range(founders))), 0
            for mask in masks.masks(start, unit, lambda: ledger.claim(worker)):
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
    assert (owners == 1).all()
