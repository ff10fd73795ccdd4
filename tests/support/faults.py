"""Real faults for a running service, and ways to see what came of them."""

import os
import signal

import psutil

from tests.support.processes import kill_together
from tests.support.waiting import is_running, wait_until

# Half of it tells a freeze, which a process on a busy machine must not be taken for.
TIMEOUT_S = 10
# A coordinator that falls silent has a successor after half of the timeout and 3 s more, and
# trainers must not have given up by then. This is the least that docs/faults.md advises.
MOVE_TIMEOUT_S = 20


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
    kill_together(service.processes)
    service.process.wait()
    wait_until(lambda: not any(map(is_running, service.processes())))
