"""A segment's graph in a runner. It runs in rounds, one for each request's inputs."""

from __future__ import annotations

import dataclasses
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Union

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import eager, parallelism
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const
from dsrun.frameworks.tensorflow.runner.common import profiler
from dsrun.frameworks.tensorflow.runner.common.python_calls import PythonCalls
from dsrun.frameworks.tensorflow.runner.common.python_state import StepWatches
from dsrun.net.arrays import Batch
from dsrun.net.messages.data import Failure
from dsrun.net.messages.segments import EpochValues, SegmentSpec

_LONGEST_ERROR = 100_000
_EAGER_MARKS = re.compile(r"^{{function_node \S+}} | \[Op:\w+\] name: $")
_SAMPLED_VALUES = 1024

Item = Union[Batch, Failure]


class SegmentGraph:
    """One segment's dataset in one epoch, with the variables that dsrun has added to it."""

    def __init__(
        self, spec: SegmentSpec, name: str, epoch: EpochValues, python: PythonCalls
    ) -> None:
        graph, self.spec = GraphDef.FromString(spec.graph), spec
        self._variables: set[bytes] = set()
        for node in [*graph.node, *(n for f in graph.library.function for n in f.node_def)]:
            if node.name in epoch.constants:
                node.attr["value"].CopyFrom(const(epoch.constants[node.name]).attrs["value"])
            elif node.op == "VarHandleOp" and node.attr["shared_name"].s.startswith(b"dsrun_"):
                node.attr["shared_name"].s += name.encode()
                self._variables.add(node.attr["shared_name"].s)
        if not parallelism.IS_LOOK_AHEAD_SAFE:
            parallelism.stop_looking_ahead(graph)
        profiler.graphs.append(graph)
        python.generators, python.watches = [], StepWatches([])
        self.dataset = eager.build(graph.SerializeToString())
        self.generators, self.watches = python.generators, python.watches
        self.idle: list[eager.ArrayIterator] = []  # Each is between two rounds.

    def iterator(self) -> eager.ArrayIterator:
        types = [tf.bool, *map(tf.as_dtype, self.spec.types)]
        return self.idle.pop() if self.idle else eager.ArrayIterator(self.dataset, types)

    def close(self) -> None:
        """The copy of the Python code ends with its variable."""
        self.idle.clear()
        self.watches = StepWatches([])
        for name in self._variables:
            handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=name)
            tf.raw_ops.DestroyResourceOp(resource=handle, ignore_lookup_error=True)


@dataclasses.dataclass
class Round:
    """One round of a graph, which gives what comes of one request's inputs."""

    graph: SegmentGraph
    iterator: eager.ArrayIterator | None  # None after the round's end.
    pack_size: int
    rest: Batch | None = None
    position: int = 0
    first_checksum: int = 0
    checksum: int = 0
    files: list[tuple[bytes, int]] = dataclasses.field(default_factory=list)  # With their stamps.
    draws: list[Any] = dataclasses.field(default_factory=list)  # Python's generators, at rest.

    def read(self, most: float, at: Callable[[int], None]) -> Iterator[Item]:
        """An error counts as one element. One that cuts a pack short is raised."""
        stop = self.position + most
        while self.iterator and self.position < stop:
            at(0)
            try:
                pack = self.rest or self._next(self.iterator)
            except tf.errors.OpError as error:
                if self.pack_size > 1:
                    raise
                self.position += 1
                text = _EAGER_MARKS.sub("", error.message[:_LONGEST_ERROR])
                yield Failure(text, code=error.error_code)
                continue
            if pack:
                batch, self.rest = pack.split(int(min(stop - self.position, pack.count)))
                self._note(batch.arrays, batch.count)
                yield batch

    def _next(self, iterator: eager.ArrayIterator) -> Batch | None:
        is_element, *arrays = iterator.next() or [np.array(False)]
        if is_element:
            return Batch(arrays, len(arrays[0]) if self.graph.spec.is_packed else 1)
        self.graph.idle.append(iterator)
        self.iterator = None
        return None

    def _note(self, arrays: Sequence[np.ndarray], count: int) -> None:
        for array in arrays if self.graph.spec.may_vary else []:
            flat = array.reshape(-1)
            flat = flat[:: flat.size // _SAMPLED_VALUES | 1]
            content = b"".join(flat) if array.dtype == object else flat.tobytes()
            self.checksum = zlib.crc32(content, self.checksum)
        if not self.position:
            self.first_checksum = self.checksum
        self.position += count
