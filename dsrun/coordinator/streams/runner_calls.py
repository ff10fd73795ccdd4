"""What the coordinator answers to the graphs that run in workers. See engine.callbacks."""

from __future__ import annotations

import time
from typing import Any

from dsrun.coordinator.registry import Roster
from dsrun.coordinator.sessions import Handler, Peer
from dsrun.coordinator.status.rates import Window
from dsrun.coordinator.streams.epoch import Epoch, Part
from dsrun.coordinator.streams.epochs import Answer, Epochs
from dsrun.coordinator.streams.split_allocator import Ledger

# TensorFlow's worker can be asked for an element before its agent has reported it up.
_REPORTED_S = 5.0


class Gates:
    def __init__(self, epochs: Epochs, roster: Roster) -> None:
        self._epochs = epochs
        self._roster = roster
        self.windows: dict[str, Window] = {}  # Each worker's counters, by its life.

    def handlers(self) -> dict[str, Handler]:
        names = "begin", "enter", "claim", "has_work", "dropped"
        return {**{name: getattr(self, name) for name in names}, "worker.beat": self._beat}

    def _find(self, task: str, life: str) -> tuple[Epoch, Part] | None:
        """None where the epoch is closed, or the part is no longer this worker's."""
        key, _, number = task.partition("/")
        if epoch := self._epochs.open.get(key):
            for part in [epoch.parts[int(number)]] if number else epoch.parts:
                if part.runs_on(life) and not part.loss:
                    return epoch, part
        return None

    async def begin(self, peer: Peer, task: str, life: str) -> Answer:
        if found := self._find(task, life):
            found[1].begun = True
        return {"granted": bool(found)}

    async def _enrol(self, task: str, life: str) -> None:
        """The dispatcher gives its jobs to every worker, without asking the coordinator."""
        if task in self._epochs.open and not self._find(task, life):
            await self._roster.changed.until(lambda: bool(self._roster.living(life)), _REPORTED_S)
            worker, epoch = self._roster.living(life), self._epochs.open.get(task)
            if worker and epoch and not self._find(task, life):
                epoch.add_part(worker)

    async def enter(self, peer: Peer, task: str, life: str, gate: int, **sizes: int) -> Answer:
        await self._enrol(task, life)
        if not (found := self._find(task, life)):
            return {}
        epoch, part = found
        if gate not in epoch.ledgers:
            epoch.ledgers[gate] = Ledger(**sizes, floor=epoch.floors.get(gate))
        return epoch.ledgers[gate].enter(part.number, epoch.dealt_to() or [part.number])

    async def claim(self, peer: Peer, task: str, life: str, gate: int) -> Answer:
        found = self._find(task, life)
        if not found or found[1].excused or gate not in found[0].ledgers:
            return {}
        return {"piece": found[0].ledgers[gate].claim(found[1].number)}

    async def has_work(self, peer: Peer, task: str, life: str) -> Answer:
        await self._enrol(task, life)
        found = self._find(task, life)
        return {"has_work": bool(found and found[0].has_work_for(found[1]))}

    async def dropped(self, peer: Peer, task: str, life: str, count: int) -> Answer:
        if found := self._find(task, life):
            found[0].dropped += count
        return {}

    async def _beat(self, peer: Peer, life: str, tasks: list[str], totals: Any) -> Answer:
        if life not in self.windows:
            self.windows[life] = Window()
            peer.on_close(lambda: self.windows.pop(life, None))
        self.windows[life].add(time.monotonic(), totals)
        return {"over": [task for task in tasks if not self._find(task, life)]}
