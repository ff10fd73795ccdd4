"""Looks at a runner's threads again and again, to tell where the time goes. See `status --profile`.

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
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import NamedTuple, Optional

import dsrun
from dsrun.net.messages.status import ProfileEntry

OVERHEAD = "dsrun and the framework"
_GAP_S = 0.005
_PACKAGES = "site-packages", "dist-packages"
_OURS = (os.path.dirname(dsrun.__file__) + os.sep, "<frozen ")
_STANDARD = sysconfig.get_path("stdlib") + os.sep

Place = tuple[str, str]  # A step, and what it is doing within that.


class Sample(NamedTuple):
    """What one thread did at one moment. `place` is None outside of the user's Python."""

    time: float
    thread: int
    is_running: bool
    place: Place | None


# While it is open, a framework records its own steps. Afterwards it can tell a sample's.
Tracer = Callable[[], AbstractContextManager[Callable[[Sample], Optional[Place]]]]

_native_ids: dict[int, int] = {}
_profiling = threading.Lock()
_dice = random.Random()  # The user's draws come from the global one.


def note_thread() -> None:
    """For a thread that runs the user's Python, and that Python has not started."""
    _native_ids[threading.get_ident()] = threading.get_native_id()


def profile(seconds: float, tracer: Tracer | None) -> list[ProfileEntry]:
    with _profiling:
        with tracer() if tracer else contextlib.nullcontext(lambda _: None) as find:
            samples, start = [], time.monotonic()
            while time.monotonic() - start < seconds:
                samples += _round()
                time.sleep(_dice.uniform(0, 2 * _GAP_S))
        each_s = (time.monotonic() - start) / max(
            1, *collections.Counter(s.thread for s in samples).values(), 1
        )
        entries: dict[Place, ProfileEntry] = {}
        for sample in samples:
            place = sample.place or find(sample) or ((OVERHEAD, "") if sample.is_running else None)
            if place:
                entry = entries.setdefault(place, ProfileEntry(*place))
                entry.computing_s += each_s * sample.is_running
                entry.waiting_s += each_s * (not sample.is_running)
        return list(entries.values())


def _round() -> list[Sample]:
    known = _native_ids | {t.ident or 0: t.native_id or 0 for t in threading.enumerate()}
    idents, samples = {native: ident for ident, native in known.items()}, []
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb", 0) as stat:
            place = _place(sys._current_frames().get(idents[thread])) if thread in idents else None
            # The read gives up the interpreter lock, so a thread that awaited that is running.
            now, state = time.monotonic(), stat.read(256).rpartition(b") ")[2][:1]
            samples.append(Sample(now, thread, state == b"R", place))
    return samples


def _place(frame: FrameType | None) -> Place | None:
    """The innermost of the user's own functions, or else the outermost of an installed package."""
    found, callee = None, None
    while frame:
        path = frame.f_code.co_filename
        package = next((path.partition(f"/{p}/")[2] for p in _PACKAGES if f"/{p}/" in path), "")
        if not (path.startswith(_OURS) or package.startswith("tensorflow/")):
            if not (package or path.startswith(_STANDARD)):
                return _named(frame, os.path.basename(path), callee)
            found = _named(frame, package, callee) if package else found
        frame, callee = frame.f_back, frame
    return found


def _named(frame: FrameType, file: str, callee: FrameType | None) -> Place:
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    called = f", {callee.f_code.co_name}()" if callee else ""
    return f"{name} ({file}:{code.co_firstlineno})", f"line {frame.f_lineno}{called}"
