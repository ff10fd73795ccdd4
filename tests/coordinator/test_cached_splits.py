"""Splits go back to the worker that has cached them."""

import itertools

from dsrun.coordinator.streams.split_allocator import CachedSplits


def deal(cached, lags):
    shares = cached.deal(lags, 10, 8)
    owned = {rank: {n for split in own for n in range(*split)} for rank, own in shares.items()}
    assert sorted(itertools.chain(*owned.values())) == list(range(cached.stop))
    return owned


def test_what_was_dealt_and_claimed_stays_where_it_is():
    cached = CachedSplits()
    first = deal(cached, {0: 0, 1: 0})
    cached.note(160, 500, 1)
    cached.note(600, 700, 0)  # After a split that nobody keeps.
    assert deal(cached, {0: 0, 1: 0}) == {0: first[0], 1: first[1] | set(range(160, 500))}


def test_only_as_much_moves_as_workers_that_come_and_go_call_for():
    cached = CachedSplits()
    three = deal(cached, dict.fromkeys(range(3), 0))
    four = deal(cached, dict.fromkeys(range(4), 0))
    assert [len(four[rank]) for rank in range(4)] == [60] * 4
    assert all(four[rank] < three[rank] for rank in range(3))
    two = deal(cached, {1: 0, 3: 0})
    assert (len(two[1]), two[1] > four[1], two[3] > four[3]) == (120, True, True)


def test_a_worker_that_falls_behind_gets_less_until_it_has_caught_up():
    cached = CachedSplits()
    usual = deal(cached, {0: 0, 1: 0})
    assert [len(deal(cached, {0: 0, 1: lag})[1]) for lag in range(7)] == [80, 80, 60, 40, 20, 0, 0]
    assert deal(cached, {0: 0, 1: 0}) == usual
