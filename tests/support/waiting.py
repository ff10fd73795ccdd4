"""Waiting on a condition, never for a fixed time."""

import time

import psutil


def wait_until(condition, timeout_s=30.0, what=None):
    """The condition's first true value. `what` (text, or a function) explains a failure."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            described = what() if callable(what) else what or condition
            raise AssertionError(f"Still false after {timeout_s} s: {described}")
        time.sleep(0.02)
    return value


def is_running(process):
    """For a pid or a psutil.Process. A zombie has ended: in a container nobody may collect it."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
