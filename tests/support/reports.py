"""Status documents made up for tests. Each entry starts out healthy."""

from dsrun.coordinator.status.bottleneck import judge


def worker(rank=0, **changes):
    place = {"rank": rank, "dispatcher": 0, "host": "cpu", "address": f"10.0.0.1:{40000 + rank}"}
    life = {"state": "up", "failure": None, "restarts": 0, "up_s": 60.0, "counted": True}
    usage = {"cpu_cores": 1.0, "memory_bytes": 3e8, "idle_cores": 32.0}
    rates = {"elements_per_s": 10.0, "bytes_per_s": 1e7, "making": 1.0, "sending": 0.01}
    return {**place, **life, **usage, **rates, **changes}


def trainer(waiting=0.0, **changes):
    place = {"id": 0, "dispatcher": 0, "job": "job", "rank": 0, "size": 1, "host": "gpu"}
    rates = {"elements_per_s": 20.0, "bytes_per_s": 2e7, "fed_per_s": None, "receiving": 0.01}
    waits = {"waiting": waiting, "starved": waiting, "waiting_is_exact": True}
    return {**place, "state": "reading", "epoch": 0, "elements": 99, **rates, **waits, **changes}


def workers(count, **changes):
    return [worker(rank, **changes) for rank in range(count)]


def report(workers, trainers, dispatchers=1, **changes):
    servers = [worker(index=index, address="grpc://10.0.0.1:5050") for index in range(dispatchers)]
    document = {"state": "ready", "service_id": "0123456789ab", "time": 0.0, "epochs": 1}
    document |= {"losses": [], "losses_total": 0, "warnings": [], "dispatchers": servers}
    document |= {"workers": workers, "trainers": trainers, **changes}
    return {**document, "verdict": judge(document).to_dict()}
