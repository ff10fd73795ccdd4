"""The coordinator without sockets or processes, on a clock that the test controls."""

import asyncio
import collections
import gc
import os
import types

import msgspec
import pytest

from dsrun import PipelineError, TfDataServiceConfig
from dsrun.config import configfile
from dsrun.config.service_options import ServiceOptions
from dsrun.config.workdir import Record
from dsrun.coordinator import dispatchers, registry
from dsrun.coordinator.service_state import TICK_S, Coordinator
from dsrun.coordinator.sessions import Peer
from dsrun.coordinator.streams import epoch as epoch_module
from dsrun.coordinator.streams.epochs import IDLE_LIFETIME_S
from dsrun.net.messages import agents, trainers, workers
from dsrun.net.messages.status import Route
from tests.support import reports
from tests.support.clock import Clock

TIMEOUT_S = 20
SIZES = workers.GateSizes(unit=1, dealt=1, total=1000, largest=0)


class Session:
    def __init__(self, service):
        self._service = service
        self.peer = Peer("127.0.0.1", "127.0.0.1", self.close)

    async def __call__(self, call):
        return await self._service.coordinator.sessions.handle(self.peer, msgspec.to_builtins(call))

    def close(self):
        self.peer.closed()


class Agent(Session):
    async def register(self, rank):
        place = await self(agents.Register(rank, "a", 1, ["127.0.0.1"], "m"))
        self.rank, self._runs_dispatcher = place.rank, place.runs_dispatcher
        self.incarnation = os.urandom(6).hex()
        self.address = f"{self.incarnation}:1"
        return self

    async def start(self):
        await self(agents.Loaded(self.rank))
        await self(agents.WorkerStarting(self.rank, self.address))
        server = self.address, 1, Route([], "", "", 0), 0, self.incarnation
        for role in ["dispatcher"] * self._runs_dispatcher + ["worker"]:
            await self(agents.ServerUp(self.rank, role, *server))
        return self

    async def orders(self):
        return await self(agents.PollOrders(self.rank, agents.Orders(), agents.AgentHeartbeat(), 0))

    async def work(self, task):
        """Begin a task as its runner would, and claim a split."""
        where = {"task": task, "incarnation": self.incarnation}
        assert await self(workers.BeginTask(**where))
        assert await self(workers.EnterGate(0, 0, SIZES, **where))
        return await self(workers.ClaimSplit(0, **where))


class Trainer(Session):
    async def open(self, pipeline="p", **fields):
        place = {"rank": 0, "size": 1, "dispatcher": 0, "job": "", "origin": ("a", 1, 1, 1)}
        token = await self(
            trainers.Announce(trainers.StreamSpec(**place, pipeline=pipeline, **fields))
        )
        is_sweep = fields.get("is_sweep")
        self.epoch = await self(
            trainers.OpenSweep(token) if is_sweep else trainers.OpenEpoch(token, None, 0)
        )
        return self

    async def poll(self, *finished):
        call = trainers.PollAssignments(self.epoch.key, self.epoch.reader, None, list(finished))
        return await self(call)

    async def task_of(self, agent):
        parts = (await self.poll()).parts
        (number,) = [n for n, worker in parts.items() if worker.incarnation == agent.incarnation]
        return number, f"{self.epoch.key}/{number}"


class Service:
    def __init__(self, folder, ranks=2, **options):
        self.clock, self.path, self.ranks = Clock(), folder / "c.json", ranks
        config = TfDataServiceConfig(1, ranks, "compute", {}, b"key", TIMEOUT_S, "id")
        options = ServiceOptions(timeout_s=TIMEOUT_S, **options)
        self.coordinator = Coordinator(
            config, options, self.path, Record(), has_tensorflow=True, clock=self.clock
        )
        self.status = self.coordinator.status

    async def join(self, rank=None):
        return await (await Agent(self).register(rank)).start()

    async def start(self):
        return [await self.join(rank) for rank in range(self.ranks)]

    async def pass_time(self, seconds, *heard):
        for _ in range(round(seconds / TICK_S)):
            self.clock.now += TICK_S
            for agent in heard:
                await agent.orders()
            self.coordinator.tick()

    def states(self):
        return [worker.state for worker in self.status().workers]


def in_a_loop(test):
    def run(tmp_path, monkeypatch):
        asyncio.run(test(tmp_path, monkeypatch))

    return run


def objects_in(root):
    """How many objects can be reached from one, short of code and of the event loop."""
    seen, waiting = {id(root)}, [root]
    while waiting:
        for other in gc.get_referents(waiting.pop()):
            shared = type, types.ModuleType, types.FunctionType, asyncio.AbstractEventLoop
            if id(other) not in seen and not isinstance(other, shared):
                seen.add(id(other))
                waiting.append(other)
    return len(seen)


@in_a_loop
async def test_ten_thousand_joins_and_leaves_under_an_endless_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatchers, "MOST_RETIRED", 50)
    monkeypatch.setattr(epoch_module, "_LOSSES_KEPT", 5)
    monkeypatch.setattr("logging.Logger.isEnabledFor", lambda *_: False)
    service = Service(tmp_path)
    founders = await service.start()
    trainer, sizes, claimed = await Trainer(service).open(endless=True), [], []
    for number in range(10_000):
        joiner = await service.join()
        part, task = await trainer.task_of(joiner)
        claimed.append(await joiner.work(task))
        if is_orderly := number % 2:
            assert await joiner(agents.AskToLeave(joiner.rank))
            await trainer.poll(trainers.FinishedPart(part, joiner.incarnation, True))
            assert (await joiner.orders()).stop.status == 0
        joiner.close()
        if not is_orderly:
            await trainer.poll(trainers.FinishedPart(part, joiner.incarnation, False))
        await service.pass_time(TICK_S, *founders)
        if number % 1000 == 999:
            sizes.append(objects_in(service.coordinator))
    assert all(one[1] == following[0] for one, following in zip(claimed, claimed[1:]))
    assert max(sizes) <= sizes[0] + 20
    status = service.status()
    assert collections.Counter(service.states()) == {"up": 2, "left": 4, "lost": 4}
    assert (status.losses_total, max(worker.rank for worker in status.workers)) == (5000, 10)
    assert "more than 50 addresses" in status.warnings[0]
    await service.pass_time(registry.DEPARTED_SHOWN_S, *founders)
    assert service.states() == ["up", "up"]


@in_a_loop
async def test_departed_workers_cost_one_call_a_round_until_a_job_begins(tmp_path, monkeypatch):
    calls, with_tasks = [], set()

    class Dispatcher:
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def complete_tasks_of(self, address):
            calls.append(address)
            had_tasks = address in with_tasks
            with_tasks.discard(address)
            return had_tasks

    async def calls_of_a_round():
        calls.clear()
        await service.coordinator.retired.finish_tasks()
        assert not with_tasks
        return len(calls)

    monkeypatch.setattr(dispatchers, "_connect", lambda registry, info: Dispatcher())
    service = Service(tmp_path)
    await service.start()
    joiners = [await service.join() for _ in range(200)]
    for joiner in joiners:
        joiner.close()
    assert [await calls_of_a_round() for _ in range(3)] == [200, 1, 1]
    with_tasks.update(joiner.address for joiner in joiners)
    assert [await calls_of_a_round() for _ in range(2)] == [200, 1]


@in_a_loop
async def test_the_timeout_does_not_count_the_import_of_a_framework(tmp_path, monkeypatch):
    service = Service(tmp_path)
    ranks = [await Agent(service).register(rank) for rank in range(2)]
    await ranks[0].start()
    await service.pass_time(10 * TIMEOUT_S, *ranks)
    assert service.status().state == "starting"
    await ranks[1](agents.Loaded(1))
    await service.pass_time(TIMEOUT_S, *ranks)
    assert service.status().state == "starting"
    await service.pass_time(TICK_S, *ranks)
    reason = service.coordinator.outcome.reason
    assert "not ready in 20 s: rank 1 on a has not started its worker" in reason
    assert configfile.read_failed_start(service.path).reason == reason


@in_a_loop
async def test_an_import_that_never_ends_fails_the_start(tmp_path, monkeypatch):
    service = Service(tmp_path, ranks=1)
    await service.pass_time(700, await Agent(service).register(0))
    assert "Rank 0 on a has not imported its framework" in service.coordinator.outcome.reason


@in_a_loop
async def test_a_silent_rank_is_lost_but_not_through_a_pause_of_this_host(tmp_path, monkeypatch):
    service = Service(tmp_path)
    await service.start()
    service.clock.now += 3600
    await service.pass_time(TIMEOUT_S / 2)
    assert service.states() == ["up", "up"]
    await service.pass_time(TICK_S)
    assert service.states() == ["up", "lost"]


@in_a_loop
async def test_a_leaving_worker_waits_for_its_readers_until_the_timeout(tmp_path, monkeypatch):
    service = Service(tmp_path)
    ranks = await service.start()
    trainer = await Trainer(service).open()
    await ranks[1].work((await trainer.task_of(ranks[1]))[1])
    assert await ranks[1](agents.AskToLeave(1))
    await service.pass_time(TIMEOUT_S - TICK_S, *ranks)
    assert (await ranks[1].orders()).stop is None
    await service.pass_time(TICK_S, *ranks)
    assert (await ranks[1].orders()).stop.status == 0
    ranks[1].close()
    assert (service.states(), service.status().losses_total) == (["up", "lost"], 1)


@in_a_loop
async def test_a_runners_end_touches_its_own_job_alone(tmp_path, monkeypatch):
    service = Service(tmp_path)
    _, agent = await service.start()
    guilty, innocent = [await Trainer(service).open(name) for name in "ab"]
    tasks = [(await trainer.task_of(agent))[1] for trainer in (guilty, innocent)]
    for task in tasks:
        await agent.work(task)
    ended = agent.incarnation, guilty.epoch.run, "was killed by SIGSEGV"
    await agent(workers.RunnerEnded(*ended, is_fatal=False))
    assert (await guilty.task_of(agent))[1] != tasks[0]
    assert [len((await trainer.poll()).losses) for trainer in (guilty, innocent)] == [1, 0]
    await agent(workers.RunnerEnded(*ended, is_fatal=True))
    with pytest.raises(PipelineError, match=r"worker 1 on a .* was killed by SIGSEGV"):
        await guilty.poll()
    assert (await innocent.task_of(agent))[1] == tasks[1]
    guilty.close()
    jobs = [trainer.epoch.run for trainer in (guilty, innocent)]
    heartbeat = workers.WorkerHeartbeat(agent.incarnation, jobs, tasks, workers.Totals())
    assert await agent(heartbeat) == workers.Ended(jobs[:1], tasks[:1])


@in_a_loop
async def test_a_sweep_outlives_its_trials_for_a_while_and_forgets_them(tmp_path, monkeypatch):
    service, sizes = Service(tmp_path), []
    ranks = await service.start()
    for _ in range(300):
        trial = await Trainer(service).open(name="sweep", is_sweep=True, endless=True)
        await trial.poll()
        trial.close()
        sizes.append(objects_in(service.coordinator))
    assert sizes[-1] <= sizes[0] + 2
    await service.pass_time(IDLE_LIFETIME_S - TICK_S, *ranks)
    assert service.status().epochs == 1
    await service.pass_time(TICK_S, *ranks)
    assert (service.status().epochs, service.coordinator.epochs.runs) == (0, {})


@in_a_loop
async def test_the_idle_timeout_runs_from_the_last_trainer(tmp_path, monkeypatch):
    service = Service(tmp_path, idle_timeout_s=5)
    ranks, trainer = await service.start(), Session(service)
    await service.pass_time(TIMEOUT_S - 1, *ranks)
    await trainer(trainers.UseGroup(0, False, 0))
    await service.pass_time(100, *ranks)
    trainer.close()
    await service.pass_time(5 - TICK_S, *ranks)
    assert service.status().state == "ready"
    await service.pass_time(TICK_S, *ranks)
    assert service.coordinator.outcome.status == 0


def test_an_epoch_that_starts_over_for_a_replacement_awaits_the_receipts():
    """A part that began without them would give again what the ranks have received."""
    place = {"rank": 0, "size": 1, "dispatcher": 0, "job": "", "origin": ("a", 1, 1, 1)}
    stream = trainers.StreamSpec(**place, pipeline="p", endless=True, is_exact=True)
    epoch = epoch_module.Epoch("key", None, 0, stream, pytest.fail)
    staying, lost = (reports.worker(rank, incarnation=str(rank)) for rank in range(2))
    epoch.readers.add(0)
    epoch.assign_parts([staying, lost], 0.0)
    for part in epoch.parts.values():
        epoch.begin(part, 0.0)
    epoch.parts[0].has_traded = True
    epoch.runner_gone(lost.incarnation, 1.0)
    epoch.receipts.note(0, trainers.Receipt(b"earlier"), epoch.receipts.asked)
    epoch.assign_parts([staying], 60.0)
    assert not epoch.parts
    epoch.receipts.note(0, latest := trainers.Receipt(b"latest"), epoch.receipts.asked)
    epoch.assign_parts([staying], 61.0)
    assert [epoch.begin(part, 61.0).base for part in epoch.parts.values()] == [[latest]]
