"""How large one service can grow: `python -m benchmarks.scale [WORKERS...]`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks import dispatcher_calls, stand_ins
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.net import messages, network
from dsrun.net.messages.status import GetReport, Shutdown
from dsrun.process.vitals import cpu_ns

_TRAINERS = 32
_POSITION_S = 0.001
_PHASE_S = 4.0

_COORDINATOR = """
import json, pathlib, sys
from dsrun.coordinator.hosting import host_service
from dsrun.config.service_options import ServiceOptions

options = ServiceOptions(timeout_s=120, interfaces=("lo",))
with host_service(pathlib.Path(sys.argv[1]), options, int(sys.argv[2])) as hosted:
    print(json.dumps(hosted.config.to_dict()), flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def _timed(pid: int, into: dict[str, Any], name: str) -> Iterator[None]:
    start, start_ns = time.monotonic(), cpu_ns(pid)
    yield
    took_s, cpu_s = time.monotonic() - start, (cpu_ns(pid) - start_ns) / 1e9
    into[name] = {"s": took_s, "cpu_s": cpu_s, "cores": cpu_s / took_s}


class _Trial:
    def __init__(self, path: Path, config: TfDataServiceConfig, pid: int, phase_s: float) -> None:
        self.figures: dict[str, Any] = {}
        self._path, self._config, self._pid, self._phase_s = path, config, pid, phase_s
        self._background: list[asyncio.Future[None]] = []

    async def _await(self, step: Awaitable[Any]) -> Any:
        """A stand-in that fails ends the trial."""
        task = asyncio.ensure_future(step)
        done, _ = await asyncio.wait([task, *self._background], return_when="FIRST_COMPLETED")
        for finished in done:
            finished.result()
        return task.result()

    async def _ready(self) -> None:
        while not self._path.exists():
            await asyncio.sleep(0.01)

    async def run(self, workers: int, port: int) -> None:
        ranks = [stand_ins.Rank(self._config, rank, port) for rank in range(workers)]
        with _timed(self._pid, self.figures, "start"):
            self._background.append(asyncio.gather(*(rank.live() for rank in ranks)))
            await self._await(self._ready())
        await self._await(asyncio.sleep(stand_ins.HEARTBEAT_S))
        with _timed(self._pid, self.figures, "idle"):
            await self._await(asyncio.sleep(self._phase_s))
        with _timed(self._pid, self.figures, "epoch_start"):
            tasks = asyncio.get_running_loop().create_future()
            trainers = (
                stand_ins.train(self._config, r, _TRAINERS, tasks) for r in range(_TRAINERS)
            )
            self._background.append(asyncio.gather(*trainers))
            names = await self._await(tasks)
            await self._await(
                asyncio.gather(*(rank.enter(names[rank.incarnation]) for rank in ranks))
            )
        until = time.monotonic() + self._phase_s  # In this time the splits also find their size.
        claims = (rank.claim(_POSITION_S, until) for rank in ranks)
        await self._await(asyncio.gather(self._ask_status(workers, until), *claims))
        await self._claim("busy", ranks, _POSITION_S)
        await self._claim("flat_out", ranks, 0.0)
        self.figures["memory_mb"] = psutil.Process(self._pid).memory_info().rss / 1e6
        splits = sorted(split for rank in ranks for split in rank.splits)
        if any(one[1] != other[0] for one, other in zip(splits, splits[1:])):
            raise AssertionError("The splits overlap, or leave a gap.")
        # Or the coordinator would take each stand-in's end for a lost worker.
        await (await stand_ins.Session.open(self._config)).call(Shutdown())
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    async def _claim(self, name: str, ranks: Sequence[stand_ins.Rank], position_s: float) -> None:
        before = [len(rank.splits) for rank in ranks]
        for rank in ranks:
            rank.waits_s.clear()
        with _timed(self._pid, self.figures, name):
            until = time.monotonic() + self._phase_s
            await self._await(asyncio.gather(*(rank.claim(position_s, until) for rank in ranks)))
        waits_s, phase = [s for rank in ranks for s in rank.waits_s], self.figures[name]
        phase["claims_per_s"] = len(waits_s) / phase["s"]
        phase["claims_per_cpu_s"] = len(waits_s) / phase["cpu_s"]
        phase["claim_ms"] = 1000 * statistics.median(waits_s)
        if position_s:
            splits = [split for rank, old in zip(ranks, before) for split in rank.splits[old:]]
            work_s = position_s * sum(stop - first for first, stop in splits)
            phase["working_share"] = work_s / (work_s + sum(waits_s))

    async def _ask_status(self, workers: int, until: float) -> None:
        session, times_s = await stand_ins.Session.open(self._config), []
        while not times_s or time.monotonic() < until:
            start = time.monotonic()
            report = await session.call(GetReport())
            times_s.append(time.monotonic() - start)
            await asyncio.sleep(min(stand_ins.HEARTBEAT_S, self._phase_s))
        if sum(worker.state == "up" for worker in report.workers) != workers:
            raise AssertionError("The coordinator has lost workers.")
        size_kb = len(messages.encode(report)) / 1e3
        self.figures["status"] = {"ms": 1000 * statistics.median(times_s), "kb": size_kb}


def coordinator(workers: int, phase_s: float = _PHASE_S) -> dict[str, Any]:
    """The figures of a real coordinator, in a process of its own."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reserved:
        reserved.bind((network.LOOPBACK, 0))
        path, pipe = Path(folder) / "compute.json", subprocess.PIPE
        argv = [sys.executable, "-c", _COORDINATOR, str(path), str(workers)]
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe) as process:
            try:
                config = TfDataServiceConfig.from_dict(json.loads(process.stdout.readline()))
                trial = _Trial(path, config, process.pid, phase_s)
                asyncio.run(trial.run(workers, reserved.getsockname()[1]))
            finally:
                process.kill()
    return trial.figures


def _show(name: str, figures: dict[str, Any]) -> None:
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    print(json.dumps({name: rounded}), flush=True)


def main(arguments: Sequence[str]) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    for workers in map(int, arguments or [100, 300, 1000]):
        _show(f"coordinator with {workers} workers", coordinator(workers))
    if not arguments:
        for name, journal in ("dispatcher", False), ("dispatcher with a journal", True):
            _show(name, dispatcher_calls.measure(journal))


if __name__ == "__main__":
    main(sys.argv[1:])
