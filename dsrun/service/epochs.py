"""The coordinator's record of who reads what: runs, their epochs, and each epoch's pieces.

A member lasts as long as the session that announced it, and a rank reads an epoch as long as the
session that opened it. So a trainer that dies needs no clean-up, and one that pauses loses nothing.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.protocol import routes
from dsrun.service import dispatching
from dsrun.service.changes import Changes
from dsrun.service.epoch import Epoch
from dsrun.service.ledger import Ledger
from dsrun.service.roster import Roster
from dsrun.service.runs import Lobby, Member, Run
from dsrun.service.sessions import Handler, Peer

Answer = dict[str, Any]


class Epochs:
    def __init__(self, roster: Roster, timeout_s: float, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called when a worker may no longer be needed."""
        self._roster = roster
        self._timeout_s = timeout_s
        self._on_progress = on_progress
        self._lobby = Lobby()
        self._lobby_changed = Changes()
        self._members: dict[str, Member] = {}
        self._epochs: dict[str, Epoch] = {}

    def handlers(self) -> dict[str, Handler]:
        for_trainers = "open_epoch", "hold", "refresh", "step"
        for_workers = "enter", "claim", "has_work", "dropped", "closed_epochs"
        return {name: getattr(self, name) for name in (*for_trainers, *for_workers)}

    def excuse(self, worker: int) -> None:
        for epoch in self._epochs.values():
            epoch.excuse(worker)

    def need(self, worker: int) -> bool:
        return any(epoch.needs(worker) for epoch in self._epochs.values())

    def worker_gone(self, worker: int) -> None:
        for epoch in self._epochs.values():
            if epoch.needs(worker) and (entry := self._roster.worker(worker)):
                epoch.loss = (
                    f"Epoch {epoch.number} is incomplete: {routes.label(entry)} went away with a "
                    "part of it. The next epoch runs on the remaining workers."
                )

    def has_job(self, job: str) -> bool:
        return any(member.job == job for member in self._members.values())

    def announce(self, peer: Peer, member: Member) -> Answer:
        token = secrets.token_hex(8)
        self._members[token] = member
        self._lobby.add(member)
        self._lobby_changed.fire()

        def withdraw() -> None:
            self._lobby.remove(self._members.pop(token))
            self.review(member.run)

        peer.on_close(withdraw)
        return {"member": token}

    async def open_epoch(self, peer: Peer, member: str, wait_s: float) -> Answer:
        """Start a member's next epoch, once all the ranks of its run have been announced."""
        reader = self._members.get(member)
        if reader is None:
            raise ServiceUnavailableError(
                "The service no longer knows this dataset. Call send_to_data_service again."
            )
        reader.waiting = True
        try:
            if not await self._lobby_changed.until(lambda: self._lobby.gather(reader), wait_s):
                raise self._lobby.absence(reader, wait_s)
        finally:
            reader.waiting = False
            self._lobby_changed.fire()
        assert reader.run is not None
        epoch = reader.run.epochs.get(reader.next_epoch) or self.begin(reader.run, reader)
        reader.next_epoch += 1
        return self.admit(peer, epoch, reader.rank)

    def admit(self, peer: Peer, epoch: Epoch, reader: int) -> Answer:
        epoch.readers.add(reader)
        self.review(epoch.run)

        def leave() -> None:
            epoch.readers.discard(reader)
            self.review(epoch.run)

        peer.on_close(leave)
        return {
            "epoch": epoch.key,
            "number": epoch.number,
            "reader": reader,
            "seeds": epoch.run.seeds,
            "dispatcher": self._roster.dispatcher(epoch.group),
        }

    def begin(self, run: Run, reader: Member) -> Epoch:
        workers = self._roster.workers(reader.dispatcher)
        up: dict[int, set[int]] = {r: set() for r, w in workers.items() if w["state"] == "up"}
        if not up:
            raise ServiceUnavailableError("The service has no worker up. See `dsrun status`.")
        key = f"dsrun-{secrets.token_hex(12)}"
        epoch = Epoch(key, run, reader.next_epoch, reader.dispatcher, up)
        self._epochs[key] = run.epochs[epoch.number] = epoch
        return epoch

    def review(self, run: Run | None) -> None:
        """Close the run's epochs that no rank reads, and that none has yet to reach."""
        for epoch in list(run.epochs.values()) if run else []:
            epoch.changed.fire()
            if not epoch.readers and not any(map(epoch.is_expected, epoch.run.members)):
                del self._epochs[epoch.key], epoch.run.epochs[epoch.number]
                if dispatcher := self._roster.dispatcher(epoch.group):
                    asyncio.get_running_loop().run_in_executor(
                        None, dispatching.release, dispatcher, epoch.clients, self._timeout_s
                    )
        self._on_progress()

    def _open(self, key: str) -> Epoch:
        if key not in self._epochs:
            raise ServiceUnavailableError("The service has closed this epoch. Start a new one.")
        return self._epochs[key]

    async def hold(self, peer: Peer, epoch: str, client: int) -> Answer:
        """Take over a rank's claim on the dispatcher's job, which must outlast the slowest rank."""
        self._open(epoch).clients.append(client)
        return {}

    async def refresh(self, peer: Peer, epoch: str, rank: int, ended: list[int]) -> Answer:
        """Note the workers that a rank has read to the end, and name those it has yet to read."""
        state = self._open(epoch)
        if state.loss:
            raise ServiceUnavailableError(state.loss)
        if ended:
            state.note_ends(rank, ended)
            self._on_progress()
        new = []
        for number, worker in self._roster.workers(state.group).items():
            takes_part = worker["state"] == "up" or number in state.workers
            reading = rank in state.workers.get(number, ())
            if takes_part and not reading and number not in state.emptied:
                state.workers.setdefault(number, set()).add(rank)
                new.append(worker)
        return {"workers": new, "dropped": state.dropped}

    async def step(
        self,
        peer: Peer,
        epoch: str,
        rank: int,
        received: int,
        ended: bool,
        seen: int,
        wait_s: float,
    ) -> Answer:
        """Note a lockstep rank's progress, and wait until all ranks are past step `seen`."""
        state = self._open(epoch)
        if state.run.members[rank].next_epoch > state.number + 1:
            raise ConfigError(
                "With round_robin=True a rank reads one epoch at a time, and this iterator was "
                "replaced by a newer one. Read from that one, or send the dataset a second time."
            )
        state.received[rank] = received
        if ended:
            known = state.last_step
            state.last_step = received if known is None else min(known, received)
        state.changed.fire()
        moved = await state.changed.until(
            lambda: state.steps() > seen or state.steps() == state.last_step, wait_s
        )
        for member in state.run.members:
            if not moved and member.gone and state.is_expected(member):
                raise ServiceUnavailableError(
                    f"Rank {member.rank} ended, or dropped this dataset, without reading it, so "
                    "the ranks can't stay in step. Read it on every rank."
                )
        return {"steps": state.steps(), "final": state.steps() == state.last_step}

    async def enter(self, peer: Peer, epoch: str, gate: int, worker: int, **sizes: int) -> Answer:
        state = self._epochs.get(epoch)
        if state is None:
            return {}
        if gate not in state.ledgers:
            state.ledgers[gate] = Ledger(**sizes)
        return state.ledgers[gate].enter(worker, state.dealt_to())

    async def claim(self, peer: Peer, epoch: str, gate: int, worker: int) -> Answer:
        state = self._epochs.get(epoch)
        if state is None or worker in state.excused:
            return {}
        return {"piece": state.ledgers[gate].claim(worker)}

    async def has_work(self, peer: Peer, epoch: str, worker: int) -> Answer:
        return {"has_work": epoch in self._epochs and self._epochs[epoch].has_work_for(worker)}

    async def dropped(self, peer: Peer, epoch: str, count: int) -> Answer:
        if epoch in self._epochs:
            self._epochs[epoch].dropped += count
        return {}

    async def closed_epochs(self, peer: Peer, epochs: list[str]) -> Answer:
        return {"epochs": [key for key in epochs if key not in self._epochs]}
