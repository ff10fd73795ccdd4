"""Reports made up for tests. Each entry starts out healthy."""

from dsrun.coordinator.status.bottleneck import judge
from dsrun.net.messages.status import DispatcherStats, Report, Route, TrainerStats, WorkerStats

SERVER = {
    "host": "cpu",
    "pid": 2,
    "agent_pid": 1,
    "incarnation": "a",
    "route": Route([], "", "", 0),
}
USAGE = {"cpu_cores": 1.0, "memory_bytes": 3e8}


def worker(rank=0, **changes):
    place = {"rank": rank, "dispatcher": 0, "address": f"10.0.0.1:{40000 + rank}", "up_s": 60.0}
    rates = {"elements_per_s": 10.0, "bytes_per_s": 1e7, "making": 1.0, "sending": 0.01}
    return WorkerStats(**{**SERVER, **USAGE, **place, **rates, "idle_cores": 32.0, **changes})


def trainer(waiting=0.0, **changes):
    place = {"id": 0, "dispatcher": 0, "job": "job", "rank": 0, "size": 1, "host": "gpu", "pid": 3}
    totals = {"state": "reading", "epoch": 0, "elements": 99}
    rates = {"elements_per_s": 20.0, "bytes_per_s": 2e7, "receiving": 0.01}
    waits = {"waiting": waiting, "starved": waiting, "waiting_is_exact": True}
    return TrainerStats(**{**place, **totals, **rates, **waits, **changes})


def workers(count, **changes):
    return [worker(rank, **changes) for rank in range(count)]


def report(workers, trainers, dispatchers=1, **changes):
    address = "grpc://10.0.0.1:5050"
    servers = [
        DispatcherStats(**SERVER, **USAGE, index=n, address=address) for n in range(dispatchers)
    ]
    fields = {"state": "ready", "service_id": "0123456789ab", "time": 0.0, "epochs": 1}
    fields |= {"losses": [], "losses_total": 0, "warnings": [], "dispatchers": servers, **changes}
    verdict = judge(fields["state"], workers, trainers, dispatchers)
    return Report(**fields, workers=workers, trainers=trainers, verdict=verdict)
