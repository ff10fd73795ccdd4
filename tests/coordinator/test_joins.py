"""The pools in which workers join their last batches."""

import random

import msgspec
import pytest

from dsrun.coordinator.streams.joins import Join
from dsrun.net.messages.workers import PIECE_BYTES, LeaveJoin


def exchange(join, part, examples, live, number=0, unit=4, is_endless=False):
    join.give(part, msgspec.msgpack.encode(examples))
    join.leave(part, LeaveJoin(0, number, unit, is_endless, task=""), live)
    pieces = list(iter(lambda: join.take(part), b""))
    assert all(len(piece) <= PIECE_BYTES for piece in pieces)
    return msgspec.msgpack.decode(b"".join(pieces)) if pieces else []


@pytest.mark.parametrize("seed", range(20))
def test_each_pass_has_one_short_batch_at_most_however_parts_overtake_each_other(seed):
    chance, join, parts = random.Random(seed), Join(), range(5)
    turns = chance.sample([*parts] * 3, 15)
    given, taken = [[], [], []], [[], [], []]
    for index, part in enumerate(turns):
        number = turns[:index].count(part)
        examples = [chance.randbytes(8) for _ in range(chance.randrange(4))]
        given[number] += examples
        taken[number].append(exchange(join, part, examples, parts, number))
    for examples, shares in zip(given, taken):
        assert sorted(example for share in shares for example in share) == sorted(examples)
        assert not any(len(share) % 4 for share in shares[:-1])
    assert not join.holds_examples


def test_an_example_may_be_larger_than_a_message():
    examples = [bytes(3 * PIECE_BYTES), b"small"]
    assert exchange(Join(), 0, examples, [0]) == examples


def test_an_endless_stream_does_not_wait_for_ever_for_a_slow_part():
    join = Join()
    taken = [exchange(join, 0, [b"%d" % n], [0, 1], n, is_endless=True) for n in range(200)]
    assert sum(map(len, taken)) > 200 - 9 * 4
