"""What an exact epoch needs to make up for a lost part. The coordinator never opens a receipt."""

from __future__ import annotations

from collections.abc import Collection

from dsrun.bounded import BoundedDict
from dsrun.net.messages.trainers import Receipt
from dsrun.net.messages.workers import NoteSuspect, RunnerEnded

# Watched parts are slow, so they give way to plain ones when no runner has died for this long.
_WATCH_S = 60.0
_MOST_BARREN_TRIES = 3
_SUSPECTS_KEPT = 100


class Receipts:
    """What the ranks say that they have got. A lost part's heir waits until all have said so."""

    def __init__(self) -> None:
        self.asked = 0
        self.received: dict[int, Receipt] = {}  # Each rank's latest, which holds its earlier ones.
        # What the epoch's positions leave out. None while the epoch is about to start over.
        self.base: list[Receipt] | None = None
        self._answered: dict[int, int] = {}
        self._unseen: dict[int, dict[int, Receipt]] = {}  # By the rank that has yet to see them.

    def note(self, reader: int, receipt: Receipt, asked: int) -> None:
        self.received[reader], self._answered[reader] = receipt, asked

    def are_in(self, readers: Collection[int]) -> bool:
        return all(self._answered.get(reader, 0) >= self.asked for reader in readers)

    def exchange(self, reader: int, settled: Receipt | None, readers: set[int]) -> list[Receipt]:
        """Pass on what ranks consumed long ago, which fills the gaps in each one's state.

        The first rank gathers all and hands out their union, so the cost is linear in the ranks.
        """
        if settled:
            first = min(readers | {reader})
            for other in readers - {reader} if reader == first else [first]:
                self._unseen.setdefault(other, {})[reader] = settled
        return list(self._unseen.pop(reader, {}).values())


class Watch:
    """Tells an example that kills its runner from bad luck, by where watched runners die."""

    def __init__(self) -> None:
        self.until = 0.0
        self._suspects: BoundedDict[bytes, bool] = BoundedDict(_SUSPECTS_KEPT)
        self._barren_tries = 0

    def judge(
        self, ended: RunnerEnded, last: NoteSuspect | None, *, is_blind: bool, now: float
    ) -> str | None:
        """Why the epoch must fail, if so. `is_blind` is for a part that ran without a watch."""
        if ended.is_fatal or last:
            self.until = now + _WATCH_S
        if is_blind:
            return None
        suspect = last if last and last.label else None
        if suspect and suspect.label in self._suspects:
            return f"each time at {suspect.text}"
        if suspect:
            self._suspects[suspect.label] = True
        if last and last.has_delivered:
            self._barren_tries = 0
        elif ended.is_crash or suspect:
            self._barren_tries += 1
        if self._barren_tries < _MOST_BARREN_TRIES:
            return None
        where = f", the last time at {suspect.text}" if suspect else ""
        return f"{self._barren_tries} times in a row before it gave an element{where}"
