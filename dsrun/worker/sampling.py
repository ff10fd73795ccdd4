"""A sampling profiler for a runner's own threads, behind `dsrun status --profile`.

It runs in the runner, since attaching to another process takes rights that few clusters grant.
"""

from __future__ import annotations

import collections
import contextlib
import os
import random
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType

import dsrun
from dsrun.net.messages.status import OWN_STEP, ProfileEntry

_OWN = OWN_STEP, "collating and sending"
_GAP_S = 0.005
_PACKAGES = "site-packages", "dist-packages"
_OURS = (os.path.dirname(dsrun.__file__) + os.sep, "<frozen ")
_CALLED_BY_US = (
    "tensorflow/",
    "numpy/",
    "msgspec/",
    "cloudpickle/",
    "torch/utils/data/_utils/fetch.py",
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep

Place = tuple[str, str]  # A step, and what it is doing within that.


# While it is open, a framework records its own steps, and at its end it fills the list with them.
# It counts all time in steps that read as waiting, since it can't tell.
Tracer = Callable[[], AbstractContextManager[list[ProfileEntry]]]

_native_ids: dict[int, int] = {}
_profiling = threading.Lock()
_jitter = random.Random()  # The user's draws come from the global one.


def note_thread() -> None:
    """Lets the profiler find the calling thread, which runs Python but was not started by it."""
    _native_ids[threading.get_ident()] = threading.get_native_id()


def profile(seconds: float, tracer: Tracer | None) -> list[ProfileEntry]:
    """Samples all threads for so long, and returns the time that they spent in each place.

    The steps that a framework's `tracer` has recorded meanwhile are included.
    """
    counts: collections.Counter[tuple[Place | None, bool]] = collections.Counter()
    with _profiling, tracer() if tracer else contextlib.nullcontext([]) as traced:
        rounds, start = 0, time.monotonic()
        while not rounds or time.monotonic() - start < seconds:
            counts.update(_sample_threads())
            rounds += 1
            time.sleep(_jitter.uniform(0, 2 * _GAP_S))
        each_s = (time.monotonic() - start) / rounds
    _credit_running_time(each_s * counts[None, True], traced)
    sampled = [
        ProfileEntry(*place, each_s * counts[place, True], each_s * counts[place, False])
        for place in {place for place, _ in counts if place}
    ]
    return [*sampled, *traced]


def _credit_running_time(running_s: float, traced: list[ProfileEntry]) -> None:
    """Adds the time that threads ran outside Python to the traced steps' computing time.

    What exceeds the steps that compute was spent by those that read, which the tracer counts as
    waiting. Any rest was spent by threads that help the steps that compute.
    """
    computing_s, reading_s = sum(e.computing_s for e in traced), sum(e.waiting_s for e in traced)
    rest_s = max(0.0, running_s - computing_s)
    helpers = min(max(0.0, rest_s - reading_s) / (computing_s or 1), len(os.sched_getaffinity(0)))
    for entry in traced:
        moved_s = entry.waiting_s * min(1.0, rest_s / (reading_s or 1))
        entry.computing_s += moved_s + entry.computing_s * helpers
        entry.waiting_s -= moved_s


def _sample_threads() -> Iterator[tuple[Place | None, bool]]:
    """For each other thread: its place in the user's Python, if any, and whether it is running."""
    known = {thread.ident or 0: thread.native_id or 0 for thread in threading.enumerate()}
    known[threading.main_thread().ident or 0] = os.getpid()  # Its record is from before the fork.
    idents = {native: ident for ident, native in (_native_ids | known).items()}
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb", 0) as stat:
            frame = sys._current_frames().get(idents[thread]) if thread in idents else None
            place = place_of(frame)
            is_own = frame is not None and "/tensorflow/python/" not in frame.f_code.co_filename
            del frame
            # The read gives up the interpreter lock, so a thread that awaited that is running.
            is_running = stat.read(256).rpartition(b") ")[2].startswith(b"R")
            yield place or (_OWN if is_running and is_own else None), is_running


def place_of(frame: FrameType | None, caller: FrameType | None = None) -> Place | None:
    """The place that a stack's time is counted for, or None if the stack has no such frame.

    That is the innermost of the user's own functions, or else the outermost of an installed
    package. The `caller` and the frames around it do not count.
    """
    found, callee = None, None
    while frame and frame is not caller:
        path = frame.f_code.co_filename
        package = next((path.partition(f"/{p}/")[2] for p in _PACKAGES if f"/{p}/" in path), "")
        if not (path.startswith(_OURS) or package.startswith(_CALLED_BY_US)):
            if not (package or path.startswith(_STANDARD)):
                return _describe_place(frame, os.path.basename(path), callee)
            found = _describe_place(frame, package, callee) if package else found
        frame, callee = frame.f_back, frame
    return found


def _describe_place(frame: FrameType, file: str, callee: FrameType | None) -> Place:
    """Names a frame's function and file, and the line and the call that it is at."""
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    called = f", {callee.f_code.co_name}()" if callee else ""
    return f"{name} ({file}:{code.co_firstlineno})", f"line {frame.f_lineno}{called}"
