"""Agents, workers and trainers that speak the coordinator's protocol, and do nothing else."""

from __future__ import annotations

import asyncio
import itertools
import random
import socket
import time
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.net import authentication, calls, messages, network
from dsrun.net.messages import Answer, Call, Reply, agents, trainers, workers
from dsrun.net.messages.status import Route, TrainerInfo

HEARTBEAT_S = 1.0
RANKS_PER_HOST = 16


class Session(asyncio.Protocol):
    """Lighter than the coordinator's side, so that the coordinator is what is measured."""

    def __init__(self, signer: authentication.Signer) -> None:
        self._signer, self._buffer, self._turn = signer, b"", asyncio.Lock()
        self._reply: asyncio.Future[Any] | None = None

    @staticmethod
    async def open(config: TfDataServiceConfig) -> Session:
        def connect() -> tuple[socket.socket, authentication.Signer]:
            sock = socket.create_connection(config.addresses["lo"][0], config.timeout)
            deadline = time.monotonic() + config.timeout
            greeting = authentication.greet_coordinator(sock, config.key, deadline)
            key = authentication.host_token() + config.key
            signer = authentication.prove(sock, greeting, key, deadline)
            authentication.await_proof(sock, signer, deadline)
            return sock, signer

        sock, signer = await asyncio.to_thread(connect)
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(lambda: Session(signer), sock=sock))[1]

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(ConnectionError("The coordinator ended a session."))

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        header, body = (
            self._buffer[: authentication.HEADER.size],
            self._buffer[authentication.HEADER.size :],
        )
        if body and len(body) == authentication.body_length(header) and self._reply:
            self._buffer = b""
            if not self._reply.done():
                self._reply.set_result(self._signer.unpack(header, body))

    async def call(self, request: Call[Reply]) -> Reply:
        async with self._turn:
            self._reply = asyncio.get_running_loop().create_future()
            self._transport.write(self._signer.pack(request))
            return calls.reply_of(request, messages.one_of(await self._reply, Answer))


class Rank:
    """An agent with its worker. `port` is one that the benchmark holds, and nothing serves."""

    def __init__(self, config: TfDataServiceConfig, rank: int, port: int) -> None:
        self.incarnation = f"{rank:012x}"
        self.splits: list[tuple[int, int]] = []
        self.waits_s: list[float] = []
        self._config, self._rank, self._port = config, rank, port
        self._orders = agents.Orders()
        self._new_orders = asyncio.Event()
        self._tasks: list[str] = []

    async def live(self) -> None:
        session, polls = await Session.open(self._config), await Session.open(self._config)
        host = f"cpu{self._rank // RANKS_PER_HOST:03}.cluster.example"
        place = await session.call(agents.Register(self._rank, host, 1, [network.LOOPBACK], host))
        await asyncio.gather(self._poll(polls), self._serve(session, place.runs_dispatcher))

    async def _poll(self, polls: Session) -> None:
        usage = agents.HostUsage(0.5, {"worker": agents.ServerUsage(0.987, 456_789_012)})
        heartbeat = agents.AgentHeartbeat(usage=usage)
        while True:
            poll = agents.PollOrders(self._rank, self._orders, heartbeat, HEARTBEAT_S)
            self._orders = await polls.call(poll)
            self._new_orders.set()

    async def _await_order(self, name: str) -> None:
        while not getattr(self._orders, name):
            self._new_orders.clear()
            await self._new_orders.wait()

    async def _serve(self, session: Session, runs_dispatcher: bool) -> None:
        rank, address = self._rank, network.format_address(network.LOOPBACK, self._port)
        route = Route([network.LOOPBACK], f"{rank:016x}", network.identity(), self._port)
        server = address, 1, route, 0, self.incarnation
        await session.call(agents.Loaded(rank))
        await self._await_order("locality")
        if runs_dispatcher:
            await session.call(agents.ServerUp(rank, agents.DISPATCHER, *server))
        await self._await_order("dispatcher")
        await session.call(agents.WorkerStarting(rank, address))
        self._worker = await Session.open(self._config)
        await session.call(agents.ServerUp(rank, agents.WORKER, *server))
        await asyncio.sleep(random.uniform(0, HEARTBEAT_S))
        for second in itertools.count():
            totals = workers.Totals(len(self.splits), 1e6 * len(self.splits), second)
            await self._worker.call(
                workers.WorkerHeartbeat(self.incarnation, [], self._tasks, totals)
            )
            await asyncio.sleep(HEARTBEAT_S)

    async def enter(self, task: str) -> None:
        self._tasks, where = [task], {"task": task, "incarnation": self.incarnation}
        if not await self._worker.call(workers.BeginTask(**where)):
            raise AssertionError(f"Rank {self._rank} was refused its part.")
        await self._worker.call(workers.EnterGate(0, 0, workers.GateSizes(1, 1, -1, 0), **where))

    async def claim(self, position_s: float, until: float) -> None:
        """Like a real worker, it takes time for each position, and then asks for the next split."""
        claim = workers.ClaimSplit(0, task=self._tasks[0], incarnation=self.incarnation)
        while (start := time.monotonic()) < until:
            self.splits.append(split := await self._worker.call(claim))
            self.waits_s.append(time.monotonic() - start)
            if work_s := position_s * (split[1] - split[0]):
                await asyncio.sleep(work_s)


async def train(
    config: TfDataServiceConfig, rank: int, size: int, tasks: asyncio.Future[dict[str, str]]
) -> None:
    """One rank of a shared stream. `tasks` gets each worker's task, by its incarnation."""
    session, epochs = await Session.open(config), await Session.open(config)
    place = {"job": "scale", "rank": rank, "size": size, "dispatcher": 0}
    await session.call(trainers.OpenSession(TrainerInfo(**place, host=f"gpu{rank // 8}", pid=1)))
    stream = trainers.StreamSpec(**place, pipeline="p", name="scale", origin=("gpu", 1, rank, 1))
    token = await session.call(trainers.Announce(stream))
    epoch = await epochs.call(trainers.OpenEpoch(token, None, config.timeout))
    update, version = trainers.WorkerUpdate(), None
    for second in itertools.count():
        meter = trainers.Meter(0, 100 * second, 10**8 * second, second, second / 4)
        update = await session.call(trainers.TrainerHeartbeat(meter, update.version, [])) or update
        answer = await epochs.call(trainers.PollAssignments(epoch.key, rank, version))
        version = answer.version
        if not tasks.done():
            tasks.set_result({w.incarnation: f"{epoch.key}/{n}" for n, w in answer.parts.items()})
        await asyncio.sleep(HEARTBEAT_S)
