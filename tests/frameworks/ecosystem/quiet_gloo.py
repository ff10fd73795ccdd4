"""Once imported, a program waits for gloo's threads to rest before it forks and before it exits.

They free a collective's tensors after the call has returned, and take the GIL to do so. With or
without dsrun, that aborts a Python that is shutting down. In a fork it can leave the child, such as
a DataLoader's worker, waiting for ever on the lock of Python's list of threads.
"""

import atexit
import contextlib
import os
import time

import psutil


def _gloos_threads():
    """Each thread's status and its count of context switches, by its id."""
    threads = {}
    for entry in psutil.Process().threads():
        with contextlib.suppress(psutil.NoSuchProcess):
            thread = psutil.Process(entry.id)  # Linux describes a thread as it does a process.
            if thread.name() == "pt_gloo_runloop":
                threads[entry.id] = thread.status(), thread.num_ctx_switches().voluntary
    return threads


def _await_rest():
    """Waits until all of them sleep, and none has run since the look before.

    One look is not enough, because a thread that waits for the GIL sleeps too.
    """
    deadline, before = time.monotonic() + 30, {}
    while (now := _gloos_threads()) != before or any(
        status != psutil.STATUS_SLEEPING for status, _ in now.values()
    ):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gloo's threads do not rest: {now}")
        before = now
        time.sleep(0.001)


os.register_at_fork(before=_await_rest)
atexit.register(_await_rest)
