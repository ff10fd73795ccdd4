"""Measures the time in each step of a tf.data pipeline, with TensorFlow's profiler.

The profiler writes a *trace*, with an *event* for each run of an operation and each call of an
iterator. This module adds those up by the user's *steps*, such as "map(decode)". The time in Python
code is measured by worker.sampling.
"""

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

# The name that TensorFlow gives a traced function, as in __inference_Dataset_map_decode_12. The
# groups are the dataset's method and the user's function.
_USERS_FUNCTION = re.compile(r"__inference_Dataset_(flat_map|[a-z]+)_(.+?)_\d+")
# The time in these iterators counts as waiting for files, and that in _COMPUTING as computing.
_READERS = ("TFRecord", "TextLine", "FixedLengthRecord", "CSV", "Load")
_COMPUTING = {"Batch": "batch", "PaddedBatch": "padded_batch", "Shuffle": "shuffle"}
_FILE_OPS = ("ReadFile", "MatchingFiles", "WriteFile")
# Operations whose names end like this only call something else, whose time is counted in other
# events, or as Python code.
_CALLS = ("PyFunc", "PyFuncStateless", "PartitionedCall", "Dataset", "SingleElement", "If", "While")

# The graphs that this process has run most recently. Whoever runs one appends it.
graphs: collections.deque[GraphDef] = collections.deque(maxlen=8)


@contextlib.contextmanager
def tracer() -> Iterator[list[ProfileEntry]]:
    """Profile this process during a `with` block. The list that it gives is filled at the end."""
    entries: list[ProfileEntry] = []
    with tempfile.TemporaryDirectory() as folder:
        # The options trace the host's operations at level 2, and neither Python nor devices.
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
    """The picoseconds in each operation and iterator of a trace, less the events nested in it."""
    times: dict[str, int] = collections.defaultdict(int)
    for plane in space.planes:
        names = {key: each.name for key, each in plane.event_metadata.items()}
        # Keep the iterators, and the operations, whose events are named "name:Type".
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

    The keys are the operations' names, since an event tells nothing more. A map whose operations
    have no events gets a key such as "::Map::Map" instead, which is how the name of its iterator
    ends. If several steps have an operation of one name, they are all given, joined by "or".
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
        # Where rows are small, the planner may put a batch's maps into a function of its own, where
        # they run in one thread. Their operations then have no events. But their iterators have,
        # under names such as "Batch::Map::Map", which tell how many maps before the batch each one
        # is.
        maps = [n for n in function.node_def if n.op == "MapDataset" and name.startswith("dsrun_")]
        for depth, node in enumerate(reversed(maps), 1):
            match = _USERS_FUNCTION.match(node.attr["f"].func.name)
            if match and not node.attr["use_inter_op_parallelism"].b:
                steps["::Map" * depth].add(f"map({match[2]})")
    return {event: " or ".join(sorted(names)) for event, names in steps.items()}


def _entry(event: str, time_s: float, steps: dict[str, str]) -> ProfileEntry | None:
    """The profile's row for an event, or None if the event is to be left out.

    That is so if its time is counted in another row, or if it belongs to none of the user's steps.
    Most iterators are left out too, since they spend their time waiting for other threads.

    An operation's event is named "name:Type", as in "resize/ResizeBilinear:ResizeBilinear". An
    iterator's is named by the path from the outermost iterator down to itself, as in
    "Iterator::Root::Prefetch::BatchV2".
    """
    name, _, op = event.rpartition(":")
    if "Iterator::" in event:
        # These are the maps that run in one thread (see _steps_by_event). A name that starts with
        # "Iterator::" is not within a function, and so is not one of them.
        if inline := re.search(r"Batch(?:V2)?((?:::Map)+)$", event):
            step = steps.get(inline[1]) if not event.startswith("Iterator::") else None
            return ProfileEntry(step, "", time_s) if step else None
        # Drop the version and the index of an input, as in "BatchV2" and "TFRecord[0]".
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
    # "_Mkl" marks the oneDNN kernel that TensorFlow has put in place of the user's operation.
    return ProfileEntry(step, op.removeprefix("_Mkl"), time_s)
