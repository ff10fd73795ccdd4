"""The split allocator and the runners' masks, which together own each position once."""

import itertools
import pickle
from random import Random

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dsrun.coordinator.streams.split_allocator import SplitAllocator
from dsrun.frameworks.tensorflow.runner.unordered import masks
from dsrun.net.ids import NO_RUNS, Runs
from dsrun.net.messages.workers import EnterGate, GateSizes


def enter(allocator, part, number, available, **options):
    return allocator.enter(part, EnterGate(0, number, None, task=""), available, **options)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    total=st.integers(0, 3000),
    is_known=st.booleans(),
    unit=st.sampled_from([1, 3, 128]),
    dealt=st.sampled_from([1, 50, 1 << 40]),
    founders=st.integers(1, 5),
    joiners=st.integers(0, 2),
    losses=st.integers(0, 3),
    left_out=st.sampled_from([0, 0.5]),
    random=st.integers(0, 2**32).map(Random),
)
def test_each_position_has_one_owner_in_each_pass(
    total, is_known, unit, dealt, founders, joiners, losses, left_out, random
):
    """A lost part has delivered about half of its positions, and its replacement does the rest."""
    allocator = SplitAllocator(GateSizes(unit, dealt, total if is_known else -1, 0), is_exact=True)
    dice, clock = np.random.RandomState(random.getrandbits(32)), itertools.count(0, 0.01)
    owners = (dice.random_sample((3, total)) < left_out).astype(int)
    bases, present = list(map(runs_of, owners)), list(range(founders))

    def run(part, held):
        first, dones = allocator.first_of(part)[0], list(map(runs_of, owners))
        for number in range(first, len(owners)):
            deal = enter(allocator, part, number, present.copy())
            owned = masks.owned(deal, unit, lambda: allocator.claim(part, next(clock)))
            for position, mask in masks.masks(owned, bases[number], dones[number], 0):
                mine = np.flatnonzero(mask[: max(0, total - position)]) + position
                edges = np.flatnonzero(np.diff(mask)) + 1 + position
                assert left_out or losses or not (edges % unit).any(), "a batch was cut in two"
                is_delivered = dice.random_sample(len(mine)) < 0.5
                owners[number, mine[is_delivered]] += 1
                held.append((number, mine[~is_delivered]))
                yield True
                if position + len(mask) >= total:
                    break
        for number, positions in held:
            owners[number, positions] += 1

    running = {part: run(part, []) for part in range(founders + joiners)}
    parts, replacements = set(running), list(range(100, 100 + losses))
    while running:
        part = random.choice(list(running))
        if not next(running[part], False):
            del running[part]
            present[:] = [other for other in present if other != part]
        elif replacements and random.random() < 0.1:
            allocator.transfer(part, replacement := replacements.pop())
            present[:] = [replacement if other == part else other for other in present]
            del running[part]
            running[replacement], parts = run(replacement, []), parts - {part} | {replacement}
        missing = np.argwhere(owners == 0)
        allocator.settle((int(missing[0][0]), 0) if len(missing) else (0, 0))
        allocator.keep_only(parts)
    assert (owners == 1).all()


def runs_of(flags):
    edges = np.flatnonzero(np.diff(np.concatenate([[0], flags > 0, [0]])))
    return Runs(edges[::2], edges[1::2]) if len(edges) else NO_RUNS


def test_settled_splits_are_forgotten_and_the_others_go_to_the_replacement():
    allocator = SplitAllocator(GateSizes(1, 1, -1, 1), is_exact=True)
    allocator.enter(0, EnterGate(0, 0, None, left_out=10, task=""), [0])
    splits = [allocator.claim(0, 0.0) for _ in range(50)]
    allocator.settle((0, 40))
    allocator.transfer(0, 1)
    assert enter(allocator, 1, 0, [1]).splits == [split for split in splits if split[1] > 30]


def test_an_endless_stream_with_changing_parts_takes_constant_memory():
    allocator, sizes = SplitAllocator(GateSizes(1, 2, 100, 0)), []
    for number in range(3000):
        parts = [0, number + 1]  # One stays. Another comes for each pass, and is lost in it.
        assert enter(allocator, 0, number, parts).own == [0]
        assert allocator.claim(0, number) == (4, 5)
        assert enter(allocator, number + 1, 0, parts).own == [1] * (number == 0)
        allocator.keep_only([0])
        sizes.append(len(pickle.dumps(allocator)))
    assert sizes[-1] == sizes[300]


def test_a_part_that_lags_still_gets_what_was_dealt_to_it_and_nothing_else():
    allocator = SplitAllocator(GateSizes(1, 2, 100, 0))
    for number, parts in enumerate([[0, 1], [0, 1], [0, 1, 2], [0]]):
        enter(allocator, 0, number, parts)
        allocator.keep_only([0, 1, 2])
    deals = []
    while allocator.is_owed_by(1):
        deals.append(enter(allocator, 1, len(deals), [0], is_draining=True))
        assert allocator.claim(1, 0.0)[0] > 100
    assert [(*deal.own, deal.slots, deal.dealt) for deal in deals] == [
        (1, 2, 4),
        (1, 2, 4),
        (1, 3, 6),
    ]
