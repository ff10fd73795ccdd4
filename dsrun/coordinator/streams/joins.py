"""Pools the examples that workers have left for a last batch, so that only one batch is short.

In `filter(...).batch(32)`, each worker would end with a short batch of its own. So a *join* is put
just before the batching. There each worker gives its last few examples to a pool in the
coordinator, and takes back as many whole batches as the pool then holds. The last worker takes the
rest.

A *part* is one worker's share of an epoch, and a *pass* is one round of a repeated input. Lists of
examples travel encoded, in *pieces* of a limited size.
"""

from __future__ import annotations

import collections
from collections.abc import Collection

import msgspec

from dsrun.net.messages.workers import PIECE_BYTES, LeaveJoin

# In an endless stream a slow worker falls behind without bound. So a pool that is more than this
# many passes old no longer waits for it, and goes into the present pass's pool.
_PASSES_AWAITED = 8


class Join:
    """The pools of one join, one for each pass.

    In each pass, each part calls `give`, `leave` and `take`, and never waits for another part.
    """

    def __init__(self) -> None:
        # How many each part has left.
        self._passes: collections.Counter[int] = collections.Counter()
        self._pools: dict[int, list[bytes]] = {}  # By pass.
        self._given: dict[int, bytearray] = collections.defaultdict(bytearray)  # By part.
        self._owed: dict[int, memoryview] = {}  # What each part has yet to take.

    @property
    def holds_examples(self) -> bool:
        return bool(self._pools)

    @property
    def oldest_pass(self) -> int:
        return min(self._pools)

    def give(self, part: int, piece: bytes) -> None:
        """Add a piece to the encoded list of a part's leftover examples."""
        self._given[part] += piece

    def leave(self, part: int, call: LeaveJoin, live: Collection[int]) -> bool:
        """Pool what a part has given, and set aside for it the whole batches that the pool fills.

        `call.number` is the pass, and `call.unit` the number of examples in a batch. With a unit of
        0, nothing is set aside, except that the last of the `live` parts to leave a pass always
        gets all. Returns whether the part has got another's examples, or left some of its own.
        """
        number, pool = call.number, []
        self._passes[part] = number + 1
        for other in list(self._pools):
            if other == number or (call.is_endless and other < number - _PASSES_AWAITED):
                pool += self._pools.pop(other)
        from_others = len(pool)
        if given := self._given.pop(part, None):
            pool += msgspec.msgpack.decode(given, type=list[bytes])
        taken = len(pool)
        if any(self._passes[other] <= number for other in live):
            taken = taken - taken % call.unit if call.unit else 0
        if pool[taken:]:
            self._pools[number] = pool[taken:]
        if taken:
            self._owed[part] = memoryview(msgspec.msgpack.encode(pool[:taken]))
        takes_from_others = from_others > 0 and taken > 0
        leaves_its_own = bool(given) and taken < len(pool)
        return takes_from_others or leaves_its_own

    def take(self, part: int) -> bytes:
        """The next piece of the encoded list that was set aside for a part. Empty at the end."""
        owed = self._owed.pop(part, memoryview(b""))
        if len(owed) > PIECE_BYTES:
            self._owed[part] = owed[PIECE_BYTES:]
        return bytes(owed[:PIECE_BYTES])
