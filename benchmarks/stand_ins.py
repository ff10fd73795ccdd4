"""Agents, workers and trainers that speak the coordinator's protocol, and do nothing else."""

from __future__ import annotations

import asyncio
import itertools
import random
import socket
import time
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.net import authentication, network
from dsrun.net.calls import introduce

BEAT_S = 1.0
RANKS_PER_HOST = 16


class Session(asyncio.Protocol):
    """Lighter than the coordinator's side, so that the coordinator is what is measured."""

    def __init__(self, signer: authentication.Signer) -> None:
        self._signer, self._buffer, self._turn = signer, b"", asyncio.Lock()
        self._reply: asyncio.Future[dict[str, Any]] | None = None

    @staticmethod
    async def open(config: TfDataServiceConfig) -> Session:
        def connect() -> tuple[socket.socket, authentication.Signer]:
            sock = socket.create_connection(config.addresses["lo"][0], config.timeout)
            return sock, introduce(sock, config.key, time.monotonic() + config.timeout)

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

    async def call(self, method: str, /, **params: Any) -> dict[str, Any]:
        async with self._turn:
            self._reply = asyncio.get_running_loop().create_future()
            self._transport.write(self._signer.pack({"method": method, "params": params}))
            return authentication.result_of(await self._reply)


class Rank:
    """An agent with its worker. `port` is one that the benchmark holds, and nothing serves."""

    def __init__(self, config: TfDataServiceConfig, rank: int, port: int) -> None:
        self.life = f"{rank:012x}"
        self.pieces: list[list[int]] = []
        self.waits_s: list[float] = []
        self._config, self._rank, self._port = config, rank, port
        self._orders: dict[str, Any] = {}
        self._news = asyncio.Event()
        self._tasks: list[str] = []

    async def live(self) -> None:
        session, polls = await Session.open(self._config), await Session.open(self._config)
        host = f"cpu{self._rank // RANKS_PER_HOST:03}.cluster.example"
        about = {"host": host, "pid": 1, "hosts": [network.LOOPBACK], "machine": host}
        place = await session.call("agent.register", rank=self._rank, **about)
        await asyncio.gather(self._poll(polls), self._serve(session, place["runs_dispatcher"]))

    async def _poll(self, polls: Session) -> None:
        usage = {"idle_cores": 0.5, "worker": {"cpu_cores": 0.987, "memory_bytes": 456_789_012}}
        beat = {"relayed": False, "trouble": None, "usage": usage}
        while True:
            self._orders = await polls.call(
                "agent.orders", rank=self._rank, known=self._orders, beat=beat, wait_s=BEAT_S
            )
            self._news.set()

    async def _await_order(self, name: str) -> None:
        while not self._orders.get(name):
            self._news.clear()
            await self._news.wait()

    async def _serve(self, session: Session, runs_dispatcher: bool) -> None:
        address = network.joined(network.LOOPBACK, self._port)
        route = {"hosts": [network.LOOPBACK], "door": f"{self._rank:016x}"}
        route |= {"network": network.identity(), "inner_port": self._port}
        server = {"address": address, "pid": 1, "route": route, "restarts": 0, "life": self.life}
        await session.call("agent.loaded", rank=self._rank)
        await self._await_order("placement")
        if runs_dispatcher:
            await session.call("agent.server_up", rank=self._rank, role="dispatcher", **server)
        await self._await_order("dispatcher")
        await session.call("agent.worker_starts", rank=self._rank, address=address)
        self._worker = await Session.open(self._config)
        await session.call("agent.server_up", rank=self._rank, role="worker", **server)
        await asyncio.sleep(random.uniform(0, BEAT_S))
        for beats in itertools.count():
            count = len(self.pieces)
            totals = {"elements": count, "bytes": 1e6 * count, "making_s": beats, "sending_s": 0}
            await self._worker.call("worker.beat", life=self.life, tasks=self._tasks, totals=totals)
            await asyncio.sleep(BEAT_S)

    async def enter(self, task: str) -> None:
        self._tasks, where = [task], {"task": task, "life": self.life}
        if not (await self._worker.call("begin", **where))["granted"]:
            raise AssertionError(f"Rank {self._rank} was refused its part.")
        await self._worker.call("enter", **where, gate=0, unit=1, dealt=1, total=-1, largest=0)

    async def claim(self, position_s: float, until: float) -> None:
        """Like a real worker, it takes time for each position, and then asks for the next piece."""
        while (start := time.monotonic()) < until:
            answer = await self._worker.call("claim", task=self._tasks[0], life=self.life, gate=0)
            self.pieces.append(answer["piece"])
            self.waits_s.append(time.monotonic() - start)
            if work_s := position_s * (answer["piece"][1] - answer["piece"][0]):
                await asyncio.sleep(work_s)


async def train(
    config: TfDataServiceConfig, rank: int, size: int, tasks: asyncio.Future[dict[str, str]]
) -> None:
    """One rank of a shared stream. `tasks` gets each worker's task, by its life."""
    session, epochs = await Session.open(config), await Session.open(config)
    place = {"job": "scale", "rank": rank, "size": size}
    await session.call("trainer.hello", group=0, host=f"gpu{rank // 8}", pid=1, **place)
    stream = {"dispatcher": 0, "pipeline": "p", "shards": [], "seeds": [], "lockstep": False}
    stream |= {"name": "scale", "cached": False, "compress": False, "origin": ["gpu", 1, rank, 1]}
    member = (await session.call("announce", **place, **stream))["member"]
    epoch = await epochs.call("open_epoch", member=member, number=None, wait_s=config.timeout)
    where, roster, parts = {"epoch": epoch["epoch"], "rank": rank}, None, None
    for beats in itertools.count():
        meter = {"epoch": 0, "elements": 100 * beats, "bytes": 1e8 * beats, "receiving_s": 0}
        meter |= {"waited_s": beats, "blocked_s": beats / 4}
        news = await session.call("trainer.beat", meter=meter, version=roster, clients=[])
        roster = news.get("version", roster)
        news = await epochs.call("refresh", **where, version=parts, settled=[], failing=[])
        parts = news.get("version", parts)
        if not tasks.done():
            tasks.set_result({w["life"]: f"{epoch['epoch']}/{n}" for n, w in news["parts"]})
        await asyncio.sleep(BEAT_S)
