"""A sampling profiler for a runner's own threads, behind `dsrun status --profile`.

A *runner* is a process that runs the user's pipeline or dataset. The profiler runs inside it, since
attaching to another process takes rights that few clusters grant.

Time is counted by *place*, which is a *step*, such as one of the user's functions, and a detail,
such as a line of it. It counts as computing if the thread was running, and otherwise as waiting.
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

_OWN = OWN_STEP, "collating and sending"  # The place for dsrun's own Python.
_GAP_S = 0.005  # The mean time between two samples.
_PACKAGES = "site-packages", "dist-packages"
_OURS = (os.path.dirname(dsrun.__file__) + os.sep, "<frozen ")
# dsrun itself calls into these packages, so their frames never name a step.
_CALLED_BY_US = (
    "tensorflow/",
    "numpy/",
    "msgspec/",
    "cloudpickle/",
    "torch/utils/data/_utils/fetch.py",
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep

Place = tuple[str, str]  # A step, and what it is doing within that.


# A tracer is a context in which a framework records its own steps, such as TensorFlow's operations.
# At its end it fills the list that it has yielded. It can't tell computing from waiting, so it
# counts all the time of steps that read data as waiting, and that of other steps as computing.
Tracer = Callable[[], AbstractContextManager[list[ProfileEntry]]]

_native_ids: dict[int, int] = {}  # The kernel's id of each noted thread, by Python's id.
_profiling = threading.Lock()
_jitter = random.Random()  # The user's draws come from the global one.


def note_thread() -> None:
    """Lets the profiler find the calling thread, which runs Python code but is not Python's own."""
    _native_ids[threading.get_ident()] = threading.get_native_id()


def profile(seconds: float, tracer: Tracer | None) -> list[ProfileEntry]:
    """Samples all threads for so long, and returns the time that they spent in each place.

    The steps that a framework's `tracer` has recorded meanwhile are included.
    """
    # This counts samples by their place, if any, and by whether the thread was running.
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
    """Corrects the traced steps by `running_s`, the time that threads ran outside Python.

    The steps that compute explain a part of that time. What exceeds it was spent by the steps that
    read, so that much of their waiting becomes computing. Any rest was spent by threads that help
    the steps that compute, and is shared among those, up to one helper for each core.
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
    # Python's record of the main thread has the id from before the fork.
    known[threading.main_thread().ident or 0] = os.getpid()
    idents = {native: ident for ident, native in (_native_ids | known).items()}
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb", 0) as stat:
            frame = sys._current_frames().get(idents[thread]) if thread in idents else None
            place = place_of(frame)
            # A thread whose innermost frame is TensorFlow's is inside that, and not at dsrun's
            # work.
            is_own = frame is not None and "/tensorflow/python/" not in frame.f_code.co_filename
            del frame
            # This read gives up the interpreter lock, so a thread that was only waiting for that
            # lock shows as running.
            is_running = stat.read(256).rpartition(b") ")[2].startswith(b"R")
            yield place or (_OWN if is_running and is_own else None), is_running


def place_of(frame: FrameType | None, caller: FrameType | None = None) -> Place | None:
    """The place that a stack's time is counted for, or None if the stack has no such frame.

    That is the innermost of the user's own functions, or else the outermost of an installed
    package. The standard library and dsrun never count, nor do the `caller` and the frames that
    called it.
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
