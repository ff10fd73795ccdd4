"""Keeps a runner's place in data that can only be read in order, such as a file of records.

A *runner* is a process that loads data for a trainer, the user's training process. When a runner is
lost, the next one reads the same data again up to the trainer's place. A running checksum shows
whether it has met the same items on the way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

# A callback that is told each item's position before the work on that item, so that an error or a
# crash can be blamed on it.
At = Callable[[int], None]


class Source(Protocol):
    """One reading, from front to back, of data that can only be read in order."""

    has_ended: bool

    def read(self, offset: int, at: At) -> Any:
        """The next item, which is at `offset`. If there is none, it sets `has_ended`."""

    def add_to_checksum(self, checksum: int, item: Any) -> int: ...


_S = TypeVar("_S", bound=Source)


class Cursor(Generic[_S]):
    """Reads a source, and keeps the count of its items so far in `offset`, and their `checksum`."""

    def __init__(self, source: _S, offset: int = 0, checksum: int = 0) -> None:
        self.source, self.offset, self.checksum = source, offset, checksum

    def next(self, at: At) -> Any:
        item = self.source.read(self.offset, at)
        if not self.source.has_ended:
            self.checksum = self.source.add_to_checksum(self.checksum, item)
            self.offset += 1
        return item

    def skip_to(self, offset: int, at: At) -> None:
        """Reads and drops items until it stands at `offset`, or the source has ended."""
        while self.offset < offset and not self.source.has_ended:
            self.next(at)

    def catch_up(self, offset: int, checksum: int, at: At) -> bool:
        """Skips to where an earlier reading stood, and says whether this one is the same so far."""
        self.skip_to(offset, at)
        return (self.offset, self.checksum) == (offset, checksum)
