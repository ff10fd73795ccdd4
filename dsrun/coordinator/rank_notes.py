"""What the ranks of one loader say of themselves, so that each can notice that they disagree."""

from __future__ import annotations

from dsrun.bounded import BoundedDict
from dsrun.coordinator.changes import Changes
from dsrun.coordinator.sessions import Peer
from dsrun.net.messages import Handler
from dsrun.net.messages.trainers import CompareRanks, Comparison

_LOADERS_REMEMBERED = 10_000


class RankNotes:
    """A note lasts as long as its session. A rank with loaders that are alike has several."""

    def __init__(self) -> None:
        self._notes: dict[str, dict[Peer, CompareRanks]] = {}
        # Two of the ranks that have read, also of those that have left since.
        self._readers: BoundedDict[str, set[int]] = BoundedDict(_LOADERS_REMEMBERED)
        self._changes = Changes()

    def handlers(self) -> list[Handler]:
        return [CompareRanks.handled_by(self._compare)]

    async def _compare(self, peer: Peer, note: CompareRanks) -> Comparison:
        notes = self._notes.setdefault(note.loader, {})
        if peer not in notes:
            peer.on_close(lambda: self._forget(note.loader, peer))
        notes[peer] = note
        if note.epoch is not None and len(readers := self._readers.get(note.loader, set())) < 2:
            self._readers[note.loader] = readers | {note.rank}
        self._changes.fire()
        await self._changes.until(lambda: self._of(note).is_same is not None, note.wait_s)
        return self._of(note)

    def _forget(self, loader: str, peer: Peer) -> None:
        del self._notes[loader][peer]
        if not self._notes[loader]:
            del self._notes[loader]

    def _of(self, note: CompareRanks) -> Comparison:
        by_rank: dict[int, list[CompareRanks]] = {}
        for each in self._notes[note.loader].values():
            by_rank.setdefault(each.rank, []).append(each)
        own = sum(each.checksum is not None for each in by_rank.pop(note.rank))
        found = Comparison(has_company=bool(self._readers.get(note.loader, set()) - {note.rank}))
        for rank, notes in by_rank.items():
            epochs = [each.epoch for each in notes if each.epoch is not None]
            if epochs and note.epoch not in epochs:
                found.other_epoch = rank, epochs[-1]
            checksums = [each.checksum for each in notes if each.checksum is not None]
            if note.checksum in checksums:
                found.is_same = True
            elif found.is_same is None and len(checksums) >= own > 0:
                found.is_same = False
        return found
