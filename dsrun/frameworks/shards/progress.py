"""How far one rank has got in an epoch of shards, and how a saved state is resumed.

A *shard* is a file, or another value from which records are read, and goes by its index among all
`count` shards. Each of the `size` ranks (training processes) has a *queue*: its share of the
shards, in the order in which it opens them. A *mark* is the place that has been reached in one
shard.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from dsrun import randomness
from dsrun.client import states
from dsrun.errors import ConfigError

_COUNTS = "epoch", "rank", "size", "begun"


@dataclasses.dataclass(eq=False)
class Mark:
    """A shard by its index, how many of its records were consumed, and their checksum."""

    shard: int
    offset: int = 0
    checksum: int = 0

    def to_list(self) -> list[int]:
        return [self.shard, self.offset, self.checksum]


@dataclasses.dataclass
class ShardProgress:
    """One rank's place in an epoch of shards, as a saved state holds it.

    The rank has `begun` so many shards of its queue. The `open` ones take turns to give a record,
    and the first has the next turn.
    """

    epoch: int
    rank: int
    size: int
    begun: int = 0
    open: collections.deque[Mark] = dataclasses.field(default_factory=collections.deque)
    # The queue, if it was dealt out anew for another number of ranks. None means the usual share.
    dealt: list[Mark] | None = None
    # Under as_dataset(), TensorFlow's threads take the records while the program may save the
    # state.
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)

    @property
    def is_fresh(self) -> bool:
        """Whether it stands at the very start of an epoch."""
        return not self.begun and self.dealt is None

    def queue(self, count: int, shuffle_seed: int | None) -> list[Mark]:
        """This rank's shards in this epoch, in their order, out of `count`."""
        if self.dealt is not None:
            return [dataclasses.replace(mark) for mark in self.dealt]
        order = list(range(count))
        # It sorts by a hash, since a library's shuffle may change between releases and so break
        # saved states.
        if shuffle_seed is not None:
            order.sort(key=lambda shard: randomness.derive(shuffle_seed, self.epoch, shard))
        return [Mark(shard) for shard in order[self.rank :: self.size]]

    def check(self, count: int, shuffle_seed: int | None) -> None:
        """Raises ConfigError if no pass can have led to this state."""
        queue = [mark.shard for mark in self.queue(count, shuffle_seed)] if self.size else []
        opened = [mark.shard for mark in self.open]
        is_twice = len(set(opened)) < len(opened) or len(set(queue)) < len(queue)
        is_outside = self.begun > len(queue) or not set(opened) <= set(queue[: self.begun])
        if self.rank >= self.size or is_twice or is_outside:
            raise ConfigError(
                "This state is damaged: its rank, 'begun' and 'open' don't fit together. Pass what "
                "state_dict() returned."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, lock=threading.RLock())

    def to_dict(self) -> dict[str, Any]:
        with self.lock:
            return {
                **{name: getattr(self, name) for name in _COUNTS},
                "open": [mark.to_list() for mark in self.open],
                "dealt": None if self.dealt is None else [mark.to_list() for mark in self.dealt],
            }

    @staticmethod
    def from_dict(saved: Mapping[str, Any], count: int) -> ShardProgress:
        epoch, rank, size, begun = (states.count(saved, n) for n in _COUNTS)
        opened = collections.deque(_marks(saved, "open", count))
        dealt = None if states.field(saved, "dealt") is None else _marks(saved, "dealt", count)
        return ShardProgress(epoch, rank, size, begun, opened, dealt)


def _marks(saved: Mapping[str, Any], name: str, count: int) -> list[Mark]:
    """Parses a saved list of marks, and raises ConfigError if it is damaged."""
    rows = states.field(saved, name)
    try:
        marks = [Mark(*(states.whole(name, number) for number in row)) for row in rows]
    except (TypeError, ConfigError):
        marks = None
    if marks is None or any(mark.shard >= count for mark in marks):
        raise ConfigError(f"This state's {name!r} is damaged. Pass what state_dict() returned.")
    return marks


def resumed(
    saved: Sequence[ShardProgress], rank: int, size: int, count: int, shuffle_seed: int | None
) -> ShardProgress:
    """This rank's progress, from its own saved one or from those of all former ranks.

    With another number of ranks, the shards that are left are dealt out anew.
    """
    for own in saved:
        if (own.rank, own.size) == (rank, size):
            return own
    epoch = min(other.epoch for other in saved)
    if all(other.is_fresh and other.epoch == epoch for other in saved):
        return ShardProgress(epoch, rank, size)
    saved = sorted(saved, key=lambda other: other.rank)
    if [(other.rank, other.size) for other in saved] != [
        (n, len(saved)) for n in range(len(saved))
    ]:
        raise ConfigError(
            f"This state was saved in mid-epoch by rank {saved[0].rank} of {saved[0].size}, "
            f"and this is rank {rank} of {size}. Give each rank its own state, or give every rank "
            "a list of the states of all the earlier ranks."
        )
    # Ranks that have finished the earliest epoch have nothing left of it. They must stand at the
    # very start of the next one, since what they had read of that would be read again.
    behind = [other for other in saved if other.epoch == epoch]
    if any(
        not other.is_fresh or other.epoch > epoch + 1 for other in saved if other.epoch != epoch
    ):
        raise ConfigError(
            "These states are from the middle of different epochs, so only the same number of "
            "ranks can go on from them."
        )
    # Half-read shards keep their marks and come first, followed by those that nobody has begun.
    left = [mark for other in behind for mark in other.open]
    left += [mark for other in behind for mark in other.queue(count, shuffle_seed)[other.begun :]]
    return ShardProgress(epoch, rank, size, dealt=left[rank::size])
