"""Sets of ids behave as Python's sets of the same ids do."""

import itertools

import hypothesis
import numpy as np
from hypothesis import strategies as st

from dsrun.net import ids
from dsrun.net.ids import IdSet

WIDTH, SIDE = 3, 4
# The last of each row stands for all that lie beyond it.
ALL = list(itertools.product(range(2), range(SIDE + 1), range(SIDE + 1)))

numbers = st.integers(0, SIDE)
spans = st.one_of(
    st.tuples(st.tuples(st.integers(0, 1), st.integers(0, SIDE - 1)), numbers, numbers | st.none()),
    st.tuples(st.tuples(st.integers(0, 1)), numbers, numbers | st.none()),
)
sets = st.lists(spans, max_size=8)
quick = hypothesis.settings(max_examples=150, deadline=None, database=None, derandomize=True)


def both(drawn):
    """An IdSet, and the ids of ALL that it has."""
    ranges, members = [], set()
    for prefix, start, stop in drawn:
        parent, place = [*prefix, 0, 0][:WIDTH], len(prefix)
        is_open = stop is None
        made = (
            ids.rest_of(parent, place, start)
            if is_open
            else ids.children(parent, place, start, stop)
        )
        ranges.append(made)
        indices = range(start, SIDE + 1 if is_open else stop)
        members |= {each for each in ALL if each[:place] == prefix and each[place] in indices}
    return IdSet(WIDTH, ranges), members


def members_of(found):
    ranges = np.concatenate([ids.children([a, b, 0], 2, c, c + 1) for a, b, c in ALL])
    return set(itertools.compress(ALL, found.covers(ranges)))


@quick
@hypothesis.given(sets, sets)
def test_union_difference_and_intersection(first, second):
    (a, in_a), (b, in_b) = both(first), both(second)
    assert members_of(a | b) == in_a | in_b
    assert members_of(a - b) == in_a - in_b
    assert members_of(a & b) == in_a & in_b
    assert members_of(IdSet.decode(WIDTH, a.encode(), b.encode())) == in_a | in_b


@quick
@hypothesis.given(sets)
def test_the_positions_that_are_whole_and_the_others(drawn):
    found, members = both(drawn)
    for number in range(2):
        rows = [{each for each in ALL if each[:2] == (number, at)} for at in range(SIDE + 1)]
        free = [at for at, row in enumerate(rows) if not row <= members]
        runs = found.whole_children(ids.pass_id(0, number, WIDTH), 1)
        assert np.flatnonzero(~runs.covers(np.arange(SIDE + 1))).tolist() == free
        assert runs.nth_free(np.arange(len(free))).tolist() == free
        if free:
            assert (
                found.first_missing(0, number) == (number, free[0]) == (number, runs.first_free(0))
            )
        for at in range(SIDE):
            assert found.touches(ids.children([number, 0, 0], 1, at, at + 1)) == bool(
                rows[at] & members
            )


def test_neighbours_become_one_range_in_any_order():
    order = np.random.RandomState(0).permutation(70_000)  # Some keys end in zero bytes.
    labels = ids.labels_of(ids.children([5, 0], 1, order, order + 1))
    assert ids.first_id(labels[3], 2) == [5, order[3]]
    found = IdSet(2, [ids.ranges_of(labels, 2)])
    assert np.array_equal(found.ranges, ids.children([5, 0], 1, 0, 70_000))
