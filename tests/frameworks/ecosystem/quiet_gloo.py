"""Once imported, a program waits for gloo's threads to rest before it forks and before it exits.

They free a collective's tensors after the call has returned, and take the GIL to do so. With or
without dsrun, that aborts a Python that is shutting down. In a fork it can leave the child, such as
a DataLoader's worker, waiting for ever on the lock of Python's list of threads.
"""

import atexit
import contextlib
import os
import time
from pathlib import Path


def _gloos_threads():
    """The state of each, and how often it has left its core."""
    threads = {}
    for path in Path("/proc/self/task").glob("*/status"):
        with contextlib.suppress(OSError):
            status = dict(line.split(":\t", 1) for line in path.read_text().splitlines())
            if status["Name"] == "pt_gloo_runloop":
                threads[path] = status["State"][0], status["voluntary_ctxt_switches"]
    return threads


def _await_rest():
    """One that waits for the GIL sleeps too, but it would have run between two looks."""
    deadline, before = time.monotonic() + 30, {}
    while (now := _gloos_threads()) != before or any(state != "S" for state, _ in now.values()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gloo's threads do not rest: {now}")
        before = now
        time.sleep(0.001)


os.register_at_fork(before=_await_rest)
atexit.register(_await_rest)
