"""Turning parsed JSON into typed messages."""

import sys

from tests.support.jobs import ROOT, finished

# Its types are new, and take long enough to prepare that another thread gets its turn meanwhile.
RACE = """
import concurrent.futures, sys, threading
import msgspec
from dsrun.net import messages

sys.setswitchinterval(1e-6)
barrier = threading.Barrier(4)

def read(kind):
    barrier.wait()
    return messages.convert({"inner": {"count": 1}, "count": 2}, kind).inner.count

with concurrent.futures.ThreadPoolExecutor(4) as pool:
    for _ in range(300):
        inner = msgspec.defstruct("Inner", [("count", "int")])
        kind = msgspec.defstruct("Outer", [("inner", inner), ("count", "int")])
        assert list(pool.map(read, [kind] * 4)) == [1] * 4
"""


def test_threads_may_read_their_first_message_of_a_type_at_once():
    assert finished([sys.executable, "-c", RACE], cwd=ROOT) == (0, "")
