"""The time in each tf.data step, from TensorFlow's profiler. See worker.sampling."""

from __future__ import annotations

import collections
import contextlib
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef
from dsrun.net.messages.status import ProfileEntry

_USERS_FUNCTION = re.compile(r"__inference_Dataset_(flat_map|[a-z]+)_(.+?)_\d+")
_READERS = ("TFRecord", "TextLine", "FixedLengthRecord", "CSV", "Load")
_COMPUTING = {"Batch": "batch", "PaddedBatch": "padded_batch", "Shuffle": "shuffle"}
_FILE_OPS = ("ReadFile", "MatchingFiles", "WriteFile")
# The work of these is in other events, or in Python.
_CALLS = ("PyFunc", "PyFuncStateless", "PartitionedCall", "Dataset", "SingleElement", "If", "While")

graphs: collections.deque[GraphDef] = collections.deque(maxlen=8)  # The latest that have been run.


@contextlib.contextmanager
def tracer() -> Iterator[list[ProfileEntry]]:
    """Profile this process during a `with` block. The list that it gives is filled at the end."""
    entries: list[ProfileEntry] = []
    with tempfile.TemporaryDirectory() as folder:
        tf.profiler.experimental.start(folder, tf.profiler.experimental.ProfilerOptions(2, 0, 0))
        try:
            yield entries
        finally:
            tf.profiler.experimental.stop()
        steps = _steps_by_event(graphs.copy())
        for path in Path(folder).rglob("*.xplane.pb"):
            times = _own_times(private.parse_trace(path.read_bytes()))
            entries += filter(None, (_entry(name, ps / 1e12, steps) for name, ps in times.items()))


def _own_times(space: Any) -> dict[str, int]:
    """The picoseconds in each operation and iterator of a trace, less those that it has called."""
    times: dict[str, int] = collections.defaultdict(int)
    for plane in space.planes:
        names = {key: each.name for key, each in plane.event_metadata.items()}
        names = {
            key: n for key, n in names.items() if re.fullmatch(r"\w*Iterator::.*|[^:]+:\w+", n)
        }
        for line in plane.lines:
            events = [(e.offset_ps, -e.duration_ps, e.metadata_id) for e in line.events]
            around: list[tuple[int, str]] = []  # The end and name of each enclosing event.
            for start, minus_ps, key in sorted(event for event in events if event[2] in names):
                duration_ps = -minus_ps  # Negated, so that an event sorts before those within it.
                while around and around[-1][0] <= start:
                    around.pop()
                if around:
                    times[around[-1][1]] -= duration_ps
                times[names[key]] += duration_ps
                around.append((start + duration_ps, names[key]))
    return times


def _steps_by_event(latest: Iterable[GraphDef]) -> dict[str, str]:
    """The user's step, such as "map(decode)", that each operation of these graphs is in.

    It goes by the operation's name, which is all that a trace's event tells.
    """
    functions = {f.signature.name: f for graph in latest for f in graph.library.function}
    steps: dict[str, set[str]] = collections.defaultdict(set)

    def note(function: Any, step: str) -> None:
        for node in function.node_def:
            steps[node.name].add(step)
            for called in {node.op, *(attr.func.name for attr in node.attr.values())}:
                if called in functions and not _USERS_FUNCTION.match(called):
                    note(functions[called], step)

    for name, function in functions.items():
        if match := _USERS_FUNCTION.match(name):
            note(function, f"{match[1]}({match[2]})")
        # Maps that run in one thread have no events for operations. Their iterators' names tell
        # how far before the batch they are.
        maps = [n for n in function.node_def if n.op == "MapDataset" and name.startswith("dsrun_")]
        for depth, node in enumerate(reversed(maps), 1):
            match = _USERS_FUNCTION.match(node.attr["f"].func.name)
            if match and not node.attr["use_inter_op_parallelism"].b:
                steps["::Map" * depth].add(f"map({match[2]})")
    return {event: " or ".join(sorted(names)) for event, names in steps.items()}


def _entry(event: str, time_s: float, steps: dict[str, str]) -> ProfileEntry | None:
    """The profile's row for an event, or None if its time is in another row or is only waiting.

    Most iterators spend their time waiting for other threads.
    """
    name, _, op = event.rpartition(":")
    if "Iterator::" in event:
        if inline := re.search(r"Batch(?:V2)?((?:::Map)+)$", event):
            step = steps.get(inline[1]) if not event.startswith("Iterator::") else None
            return ProfileEntry(step, "", time_s) if step else None
        kind = re.sub(r"(V\d)?(\[\d+\])?$", "", op)
        if kind in _READERS:
            return ProfileEntry(f"{kind}Dataset", "reading", waiting_s=time_s)
        return ProfileEntry(_COMPUTING[kind], "", time_s) if kind in _COMPUTING else None
    # TensorFlow puts the names of the functions that it inlines in front.
    endings = (name.split("/", cut)[-1] for cut in range(name.count("/") + 1))
    step = next(filter(None, map(steps.get, endings)), None)
    if not step or op.endswith(_CALLS) or time_s <= 0:
        return None
    if op in _FILE_OPS:
        return ProfileEntry(step, op, waiting_s=time_s)
    return ProfileEntry(step, op.removeprefix("_Mkl"), time_s)
