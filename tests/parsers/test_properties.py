import random

import pytest

from tests.parsers.damage import Choices
from tests.parsers.targets import KINDS, TARGETS, message

RUNS = 1500


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_gives_a_value_or_dsruns_own_error(target):
    draws = random.Random(0)
    accepted = sum(bool(target(Choices(draws.randbytes(48)))) for _ in range(RUNS))
    assert 0.1 * RUNS < accepted < 0.9 * RUNS


def test_every_kind_of_message_comes_back_as_it_was():
    assert 50 < len(KINDS) < 256
    assert [kind for index, kind in enumerate(KINDS) if not message(Choices([index]))] == []
