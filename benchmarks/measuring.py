"""What the figures of `dsrun status` cost: `python -m benchmarks.measuring`.

Rates vary by more than the cost, so this compares CPU time.
"""

from __future__ import annotations

import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
import timeit
import types
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import dsrun
from benchmarks import peers, workloads
from dsrun.agent.usage import UsageMonitor
from dsrun.net import network
from dsrun.net.calls import Connection
from dsrun.net.messages.status import GetReport
from dsrun.net.messages.trainers import Meter
from dsrun.net.messages.workers import Totals
from dsrun.process.vitals import cpu_ns
from dsrun.worker.orders import Runners

_RANKS = 2
_PHASE_S = 10.0


def _counting_s() -> float:
    """The clock readings and sums for one element that has a message to itself, on both sides."""
    meter, totals, lock, now = Meter(), Totals(), threading.Lock(), time.monotonic

    def count() -> None:
        asked_at, made_at = now(), now()
        with lock:
            totals.elements += 1
            totals.bytes += 1
            totals.making_s += made_at - asked_at
            totals.sending_s += now() - made_at
        meter.receiving_s += now() - now()
        meter.waited_s += now() - now()
        meter.blocked_s += now() - now()
        meter.bytes += 1
        meter.elements += 1

    return timeit.timeit(count, number=100_000, timer=time.thread_time) / 100_000


def _sampling_cores(worker: dict[str, Any]) -> float:
    """An agent's samples of a worker, made here in a thread of their own."""
    before = set(threading.enumerate())
    runners = Runners([process.pid for process in peers.worker_processes([worker])], 0.0)
    measured = types.SimpleNamespace(pid=worker["pid"], runners=runners)
    usage = UsageMonitor({"worker": measured}.get, print)
    (thread,) = set(threading.enumerate()) - before
    time.sleep(_PHASE_S)
    used_s = time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    usage.close()
    if not usage.latest.servers["worker"].memory_bytes:
        raise AssertionError("The worker was not measured.")
    return used_s / _PHASE_S


def _cores(groups: dict[str, list[int]], step: Callable[[], object]) -> dict[str, float]:
    """What each group of processes uses while `step` is repeated."""
    before = {name: sum(map(cpu_ns, pids)) for name, pids in groups.items()}
    start, steps = time.monotonic(), 0
    while (took_s := time.monotonic() - start) < _PHASE_S:
        step()
        steps += 1
    used = {k: (sum(map(cpu_ns, pids)) - before[k]) / 1e9 / took_s for k, pids in groups.items()}
    return {**used, "steps_per_s": steps / took_s}


def _measure(config: dsrun.TfDataServiceConfig, port: int) -> dict[str, float]:
    workers = config.compute_client().status()["workers"]
    dispatcher = config.compute_client().status()["dispatchers"][0]

    def groups() -> dict[str, list[int]]:
        found = {"agents": [w["agent_pid"] for w in workers], "trainer": [psutil.Process().pid]}
        for worker in workers:
            servers = [process.pid for process in peers.worker_processes([worker])]
            found[f"rank {worker['rank']}"] = [worker["agent_pid"], *servers]
        found["rank 0"].append(dispatcher["pid"])
        return found

    def look() -> None:
        with Connection(config) as connection:
            connection.call(GetReport())
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        direct.open(f"http://{network.LOOPBACK}:{port}/metrics").read()
        time.sleep(1)

    time.sleep(_PHASE_S / 2)  # Until the start is over.
    idle, watched = _cores(groups(), lambda: time.sleep(1)), _cores(groups(), look)
    iterator = iter(dsrun.send_to_data_service(workloads.rows_in_memory(), config))
    for _ in range(100):
        workloads.check_rows(next(iterator))
    busy = _cores(groups(), lambda: next(iterator))
    workloads.check_rows(next(iterator))
    whole = busy["rank 0"] + busy["rank 1"] + busy["trainer"]
    counting_s, sampling = _counting_s(), _sampling_cores(workers[1])
    return {
        "idle rank 0, % of a core": 100 * idle["rank 0"],
        "idle rank 1, % of a core": 100 * idle["rank 1"],
        "idle rank 0, watched and scraped each second, % of a core": 100 * watched["rank 0"],
        "sampling a worker, % of a core": 100 * sampling,
        "counting an element, us": 1e6 * counting_s,
        "all CPU time of an element, us": 1e6 * whole / busy["steps_per_s"],
        "cores in use by the busy stream": whole,
        "counting, % of that": 100 * counting_s * busy["steps_per_s"] / whole,
        "sampling, % of that": 100 * _RANKS * sampling / whole,
        "all that agents and coordinator do, % of that": 100 * busy["agents"] / whole,
    }


def main() -> None:
    with socket.create_server((network.LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "compute.json"
        argv = ["-np", _RANKS, "--network-interface", "lo", "compute", path, "--metrics-port", port]
        with subprocess.Popen([sys.executable, "-m", "dsrun", *map(str, argv)]) as service:
            try:
                figures = _measure(dsrun.TfDataServiceConfig.read(path, True, timeout=120), port)
            finally:
                service.terminate()
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()
