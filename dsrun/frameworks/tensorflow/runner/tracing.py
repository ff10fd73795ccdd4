"""Tells from TensorFlow's profiler which tf.data step a thread was in. See worker.sampling."""

from __future__ import annotations

import bisect
import collections
import contextlib
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef
from dsrun.worker.sampling import Place, Sample

_MARK = "dsrun_mark"
_USERS_FUNCTION = re.compile(r"__inference_Dataset_(flat_map|[a-z]+)_(.+?)_\d+")
_READERS = ("TFRecord", "TextLine", "FixedLengthRecord", "CSV", "Load", "Sleep")
_CALLS = ("PyFunc", "PartitionedCall", "DatasetToSingleElement")  # Others do their work.
_DEEPEST = 64

graphs: collections.deque[GraphDef] = collections.deque(maxlen=8)  # The latest that have been run.

_Event = tuple[float, float, str]


@contextlib.contextmanager
def tracer() -> Iterator[Callable[[Sample], Place | None]]:
    events: dict[int, list[_Event]] = {}
    steps: dict[str, str] = {}

    def find(sample: Sample) -> Place | None:
        own = events.get(sample.thread, [])
        stop = bisect.bisect(own, (sample.time,))
        around = (
            name for _, end, name in own[max(0, stop - _DEEPEST) : stop][::-1] if end > sample.time
        )
        return _place(next(around, ""), steps, is_running=sample.is_running)

    with tempfile.TemporaryDirectory() as folder:
        tf.profiler.experimental.start(folder, tf.profiler.experimental.ProfilerOptions(2, 0, 0))
        try:
            with tf.profiler.experimental.Trace(_MARK):
                marked_at = time.monotonic()
            yield find
        finally:
            tf.profiler.experimental.stop()
        for path in Path(folder).rglob("*.xplane.pb"):
            events.update(_events(private.parse_trace(path.read_bytes()), marked_at))
    steps.update(_steps(graphs.copy()))


def _events(space: Any, marked_at: float) -> dict[int, list[_Event]]:
    """Each thread's operations and iterators, on the samples' clock."""
    found: dict[int, list[_Event]] = collections.defaultdict(list)
    for plane in space.planes:
        names = {number: metadata.name for number, metadata in plane.event_metadata.items()}
        names = {number: name for number, name in names.items() if ":" in name or name == _MARK}
        origin_ns = min((line.timestamp_ns for line in plane.lines), default=0)
        for line in plane.lines:
            for event in line.events:
                if name := names.get(event.metadata_id):
                    start = (line.timestamp_ns - origin_ns) / 1e9 + event.offset_ps / 1e12
                    found[line.id].append((start, start + event.duration_ps / 1e12, name))
    marks = (start for start, _, name in found[threading.get_native_id()] if name == _MARK)
    shift = marked_at - next(marks, 0.0)
    return {
        thread: sorted((start + shift, end + shift, name) for start, end, name in own)
        for thread, own in found.items()
    }


def _steps(latest: Iterable[GraphDef]) -> dict[str, str]:
    """The step that each operation is in. Its event has only its name and its type."""
    functions = {f.signature.name: f for graph in latest for f in graph.library.function}
    steps: dict[str, set[str]] = collections.defaultdict(set)

    def note(function: Any, step: str) -> None:
        for node in function.node_def:
            steps[f"{node.name.rpartition('/')[2]}:{node.op}"].add(step)
            for called in {node.op, *(attr.func.name for attr in node.attr.values())}:
                if called in functions and not _USERS_FUNCTION.match(called):
                    note(functions[called], step)

    for name, function in functions.items():
        if match := _USERS_FUNCTION.match(name):
            note(function, f"{match[1]}({match[2]})")
    return {event: " or ".join(sorted(names)) for event, names in steps.items()}


def _place(event: str, steps: dict[str, str], *, is_running: bool) -> Place | None:
    """An iterator that sleeps is waiting for another thread, unless it reads files."""
    if event.startswith("Iterator::"):
        kind = re.sub(r"(V\d)?(\[\d+\])?$", "", event.rpartition("::")[2])
        if kind in _READERS:
            return f"{kind}Dataset", "reading"
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind.removeprefix("Parallel")).lower()
        return (name, "") if is_running and kind.endswith(("Batch", "Shuffle")) else None
    step, op = steps.get(event.rpartition("/")[2]), event.rpartition(":")[2]
    if op.startswith("ParseExample") and not step:
        return "parse_example", op
    return (step, op) if step and (is_running or not op.endswith(_CALLS)) else None
