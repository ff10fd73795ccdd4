"""Real faults for a running service, and ways to see what came of them."""

import os
import signal

import psutil

from tests.support.processes import signal_each
from tests.support.waiting import is_running, wait_until

# The lowest that still leaves a busy machine time to import TensorFlow. Half of it tells a freeze.
TIMEOUT_S = 20


def worker(service, rank):
    return next(entry for entry in service.status()["workers"] if entry["rank"] == rank)


def dispatcher(service):
    return service.status()["dispatchers"][0]


def agent_of(server):
    return psutil.Process(server["agent_pid"])


def replaced(service, server, timeout_s=30):
    """Wait for another process to serve in this one's place, and return its entry."""

    def successor():
        now = worker(service, server["rank"]) if "rank" in server else dispatcher(service)
        return now if now["state"] == "up" and now["pid"] != server["pid"] else None

    return wait_until(successor, timeout_s, service.log)


def restart(service, server):
    os.kill(server["pid"], signal.SIGKILL)
    return replaced(service, server)


def kill_everything(service):
    """As a power cut would: nothing gets the chance to tidy up, or to tell anyone."""
    processes = service.processes()
    for number in signal.SIGSTOP, signal.SIGKILL:
        signal_each(filter(is_running, processes), number)
    service.process.wait()
    wait_until(lambda: not any(map(is_running, processes)))
