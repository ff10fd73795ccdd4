"""The coordinator's record of who reads what: runs, their epochs, and each epoch's pieces.

A member lasts as long as the session that announced it, and a rank reads an epoch as long as the
session that opened it. So a trainer that dies needs no clean-up, and one that pauses loses nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from dsrun.engine.rpc import Dispatcher
from dsrun.errors import ConfigError, DsrunError, ServiceUnavailableError
from dsrun.service.ledger import Ledger
from dsrun.service.runs import Lobby, Member, Run

Answer = dict[str, Any]


class _Signal:
    """Wakes the requests that wait for a change."""

    def __init__(self) -> None:
        self._waiters: list[asyncio.Future[None]] = []

    def fire(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while not condition():
            if loop.time() >= deadline:
                return False
            self._waiters.append(waiter := loop.create_future())
            await asyncio.wait([waiter], timeout=deadline - loop.time())
        return True


@dataclasses.dataclass(eq=False)
class _Epoch:
    key: str
    run: Run
    number: int
    dispatcher: str
    workers: list[int]
    readers: set[int] = dataclasses.field(default_factory=set)
    clients: list[int] = dataclasses.field(default_factory=list)
    ledgers: dict[int, Ledger] = dataclasses.field(default_factory=dict)
    dropped: int = 0
    received: dict[int, int] = dataclasses.field(default_factory=dict)
    last_step: int | None = None
    changed: _Signal = dataclasses.field(default_factory=_Signal)

    def is_expected(self, member: Member) -> bool:
        if member.gone:  # One that never read may yet be replaced.
            return not member.next_epoch and not all(other.gone for other in self.run.members)
        return member.next_epoch <= self.number

    def steps(self) -> int:
        """How many elements every rank that still takes part has received."""
        counts = [
            self.received.get(member.rank, 0)
            for member in self.run.members
            if self.is_expected(member)
            or (member.rank in self.readers and member.next_epoch == self.number + 1)
        ]
        return min(counts + ([] if self.last_step is None else [self.last_step]), default=0)


class Epochs:
    def __init__(self, members: Callable[[], Answer], timeout_s: float) -> None:
        self._status = members
        self._timeout_s = timeout_s
        self._lobby = Lobby()
        self._lobby_changed = _Signal()
        self._members: dict[str, Member] = {}
        self._epochs: dict[str, _Epoch] = {}

    def handlers(self) -> dict[str, Callable[..., Awaitable[Answer]]]:
        names = "announce open_epoch hold step epoch_report enter claim dropped closed_epochs"
        return {name: getattr(self, name) for name in names.split()}

    async def announce(self, peer: Any, **fields: Any) -> Answer:
        member, token = Member(**fields), secrets.token_hex(8)
        self._members[token] = member
        self._lobby.add(member)
        self._lobby_changed.fire()

        def withdraw() -> None:
            self._lobby.remove(self._members.pop(token))
            self._review(member.run)

        peer.on_close(withdraw)
        return {"member": token}

    async def open_epoch(self, peer: Any, member: str, wait_s: float) -> Answer:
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
        status = self._status()
        epoch = reader.run.epochs.get(reader.next_epoch) or self._begin(reader, status)
        reader.next_epoch += 1
        epoch.readers.add(reader.rank)
        self._review(epoch.run)

        def leave() -> None:
            epoch.readers.discard(reader.rank)
            self._review(epoch.run)

        peer.on_close(leave)
        return {
            "epoch": epoch.key,
            "number": epoch.number,
            "seeds": epoch.run.seeds,
            "dispatcher": epoch.dispatcher,
        }

    def _begin(self, reader: Member, status: Answer) -> _Epoch:
        assert reader.run is not None
        workers = [
            worker["rank"]
            for worker in status["workers"]
            if worker["dispatcher"] == reader.dispatcher and worker["state"] == "up"
        ]
        if not workers:
            raise ServiceUnavailableError("The service has no worker up. See `dsrun status`.")
        dispatcher = status["dispatchers"][reader.dispatcher]["address"]
        key = f"dsrun-{secrets.token_hex(12)}"
        epoch = _Epoch(key, reader.run, reader.next_epoch, dispatcher, workers)
        self._epochs[key] = reader.run.epochs[epoch.number] = epoch
        return epoch

    def _review(self, run: Run | None) -> None:
        """Close the run's epochs that no rank reads, and that none has yet to reach."""
        for epoch in list(run.epochs.values()) if run else []:
            epoch.changed.fire()
            if not epoch.readers and not any(map(epoch.is_expected, epoch.run.members)):
                del self._epochs[epoch.key], epoch.run.epochs[epoch.number]
                asyncio.get_running_loop().run_in_executor(None, self._release, epoch)

    def _release(self, epoch: _Epoch) -> None:
        with contextlib.closing(Dispatcher(epoch.dispatcher, self._timeout_s)) as dispatcher:
            with contextlib.suppress(DsrunError):  # A dispatcher that is gone holds nothing.
                for client in epoch.clients:
                    dispatcher.release(client)

    def _open(self, key: str) -> _Epoch:
        if key not in self._epochs:
            raise ServiceUnavailableError("The service has closed this epoch. Start a new one.")
        return self._epochs[key]

    async def hold(self, peer: Any, epoch: str, client: int) -> Answer:
        """Take over a rank's claim on the dispatcher's job, which must outlast the slowest rank."""
        self._open(epoch).clients.append(client)
        return {}

    async def step(
        self, peer: Any, epoch: str, rank: int, received: int, ended: bool, seen: int, wait_s: float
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

    async def epoch_report(self, peer: Any, epoch: str) -> Answer:
        state = self._open(epoch)
        return {"dropped": state.dropped}

    async def enter(self, peer: Any, epoch: str, gate: int, worker: int, **sizes: int) -> Answer:
        state = self._epochs.get(epoch)
        if state is None:
            return {}
        if gate not in state.ledgers:
            state.ledgers[gate] = Ledger(state.workers, **sizes)
        return state.ledgers[gate].enter(worker)

    async def claim(self, peer: Any, epoch: str, gate: int, worker: int) -> Answer:
        state = self._epochs.get(epoch)
        return {"piece": state.ledgers[gate].claim(worker)} if state else {}

    async def dropped(self, peer: Any, epoch: str, count: int) -> Answer:
        if epoch in self._epochs:
            self._epochs[epoch].dropped += count
        return {}

    async def closed_epochs(self, peer: Any, epochs: list[str]) -> Answer:
        return {"epochs": [key for key in epochs if key not in self._epochs]}
