"""Pools the examples that workers have left for a last batch, so that only one batch is short."""

from __future__ import annotations

import collections
from collections.abc import Collection

import msgspec

from dsrun.net.messages.workers import PIECE_BYTES, LeaveJoin

# In an endless stream a slow worker falls behind without bound, so it is awaited only so long.
_PASSES_AWAITED = 8


class Join:
    """One place in an epoch's graph. Each part comes to it once in each pass, and never waits."""

    def __init__(self) -> None:
        self._passes: collections.Counter[int] = collections.Counter()  # That each part has left.
        self._pools: dict[int, list[bytes]] = {}  # By pass.
        self._given: dict[int, bytearray] = collections.defaultdict(bytearray)
        self._owed: dict[int, memoryview] = {}

    @property
    def holds_examples(self) -> bool:
        return bool(self._pools)

    @property
    def oldest_pass(self) -> int:
        return min(self._pools)

    def give(self, part: int, piece: bytes) -> None:
        self._given[part] += piece

    def leave(self, part: int, call: LeaveJoin, live: Collection[int]) -> bool:
        """The part is owed the batches that the pool now fills. The last one to leave gets all.

        Returns whether examples have changed hands.
        """
        number, pool = call.number, []
        self._passes[part] = number + 1
        for other in list(self._pools):
            if other == number or (call.is_endless and other < number - _PASSES_AWAITED):
                pool += self._pools.pop(other)
        pooled = len(pool)
        if given := self._given.pop(part, None):
            pool += msgspec.msgpack.decode(given, type=list[bytes])
        taken = len(pool)
        if any(self._passes[other] <= number for other in live):
            taken = taken - taken % call.unit if call.unit else 0
        if pool[taken:]:
            self._pools[number] = pool[taken:]
        if taken:
            self._owed[part] = memoryview(msgspec.msgpack.encode(pool[:taken]))
        return bool((pooled and taken) or (given and taken < len(pool)))

    def take(self, part: int) -> bytes:
        """The next piece of what the part is owed."""
        owed = self._owed.pop(part, memoryview(b""))
        if len(owed) > PIECE_BYTES:
            self._owed[part] = owed[PIECE_BYTES:]
        return bytes(owed[:PIECE_BYTES])
