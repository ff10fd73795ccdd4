"""Runs one planned graph in a runner, and takes its elements, in packs where they are small.

Each graph gets a TensorFlow session of its own. That keeps its tables and variables apart from
those of other epochs, frees them at its end, and lets another thread cancel a step.

A *pack* is several elements in one message. With TIMED packing they are stacked as they come. With
FLAT packing, which is for elements whose shapes differ, their values are put in a row. With PLANNED
packing, the graph itself batches them. Without packing, each element goes alone.

An element's *label* says what examples it holds. Its *token* is an array whose freeing shows that
those examples have left the pipeline.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dsrun.frameworks.tensorflow.graph import labels, parallelism, stages
from dsrun.frameworks.tensorflow.graph.nodes import (
    AttrValue,
    GraphDef,
    Node,
    Specs,
    const,
    emit_steps,
    make,
    signature,
    types_of,
)
from dsrun.frameworks.tensorflow.graph.transfer import PACK_BYTES
from dsrun.frameworks.tensorflow.private import fast_step
from dsrun.frameworks.tensorflow.runner.unordered.labeller import Labeller
from dsrun.net.arrays import FLAT, PACK_ELEMENTS, TIMED, Batch, flattened

# The longest that an element waits for others to join its pack, while they keep coming.
_PACK_S = 0.025
# A pause counts against the pack size for this long, so a stream of bursts is not held back.
_MEMORY_S = 1.0
_WARM_UP_ELEMENTS = 4
_MOST_FLAT_PACK_BYTES = 4 * PACK_BYTES
_LEAST_PACK = 3  # Setting up a timed one costs as much as two messages.

# oneDNN's rewrite looks up each type of operation once for each thread, in 5 to 10 ms. So the
# threads that start pipelines must outlast them.
_starter = concurrent.futures.ThreadPoolExecutor(64, "dsrun-start")


class Pipeline:
    """A graph's iterator. One thread at a time calls `next`, and any thread may close it."""

    def __init__(
        self, graph: GraphDef, types: Sequence[int], packing: str, labeller: Labeller | None = None
    ) -> None:
        """Prepare a session for a graph whose elements have these `types`.

        With a `labeller`, a batch's last array has its labels. Their tokens are not fetched, so
        they end with the step.
        """
        self._packing, self._labeller = packing, labeller
        extra = [dtype.as_datatype_enum for dtype in labels.TYPES] if labeller else []
        fetched = range(len(types) + bool(labeller))
        self._pack_size = _PackSize(is_flat=packing == FLAT)
        self._stepping = threading.Lock()
        self._rest: Batch | None = None
        self._error: tf.errors.OpError | None = None  # That has ended a pack.
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)  # The caller's thread.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.experimental.executor_type = "SINGLE_THREADED_EXECUTOR"  # Also to make the iterator.
        config.experimental.disable_thread_spinning = True  # Other runners need the cores.
        steps = _graph_of_steps((*types, *extra), timed=packing == TIMED)
        self._session = tf.compat.v1.Session(graph=steps, config=config)
        self._one = fast_step(self._session, [], [f"next:{i}" for i in fetched])
        if packing == TIMED:
            self._timed_pack = fast_step(self._session, ["most:0"], [f"pack:{i}" for i in fetched])
        if not parallelism.IS_LOOK_AHEAD_SAFE:
            parallelism.stop_looking_ahead(graph)  # Looking ahead can crash TensorFlow 2.15.
        self._graph: bytes | None = graph.SerializeToString()

    def next(self, most: int) -> Batch | None:
        """Up to `most` elements, or None at the end. Raises the pipeline's errors."""
        while self._rest is None:
            with self._stepping:
                if (made := self._make(most)) is None:
                    return None
            self._rest = self._labeller.note_made(made, self._packing) if self._labeller else made
        batch, self._rest = self._rest.split(most)
        return batch

    def _make(self, most: int) -> Batch | None:
        """Run the session for one element or pack. The first call makes the iterator."""
        if self._graph is not None:
            _starter.submit(self._session.run, "start", {"graph:0": self._graph}).result()
            self._graph = None
        start, most = time.monotonic(), min(most, self._pack_size.most)
        try:
            if self._error:
                raise self._error
            if self._packing == FLAT:
                batch = self._flat_pack(most, start + _PACK_S)
            elif self._packing == TIMED and most > 1:
                arrays = _arrays(self._timed_pack(np.array(most, np.int64)))
                batch = Batch(arrays, len(arrays[0]))
            elif self._packing == TIMED:
                batch = Batch([array[np.newaxis] for array in _arrays(self._one())])
            else:  # PLANNED packing, or none.
                arrays = _arrays(self._one())
                return Batch(arrays, len(arrays[0]) if self._packing else 1)
        except tf.errors.OutOfRangeError:
            return None
        self._pack_size.note(batch, time.monotonic() - start)
        return batch

    def _flat_pack(self, most: int, deadline: float) -> Batch:
        """Take elements until the deadline. An error after the first is kept for the next call."""
        elements = [_arrays(self._one())]
        try:
            while len(elements) < most and time.monotonic() < deadline:
                elements.append(_arrays(self._one()))
        except tf.errors.OpError as error:
            self._error = error.with_traceback(None)
        return flattened(elements)

    def close(self) -> None:
        """End the pipeline and wait for its threads, which a slow function can delay."""
        with contextlib.suppress(tf.errors.OpError):
            # The iterator goes first, or its threads would log errors about its missing tables.
            self._session.run("stop")
        self._session.close()
        with self._stepping:
            self._rest = None


def _arrays(values: Sequence[Any]) -> list[np.ndarray]:
    return [np.asarray(value, object if isinstance(value, bytes) else None) for value in values]


class _PackSize:
    """Decides the `most` elements that a pack may hold, from how fast they have been coming."""

    def __init__(self, *, is_flat: bool) -> None:
        self.most = 1
        self._most_bytes = _MOST_FLAT_PACK_BYTES if is_flat else PACK_BYTES
        self._least = 1 if is_flat else _LEAST_PACK
        self._seen = 0
        self._elements = self._busy_s = 0.0

    def note(self, batch: Batch, took_s: float) -> None:
        """Update `most` from a pack and the time that it took to make.

        A pack is limited by what comes within _PACK_S at the recent rate, by its bytes, by a share
        of the elements seen so far, and by PACK_ELEMENTS.
        """
        self._seen += batch.count
        if self._seen == batch.count:
            return  # The first also paid for the pipeline's start.
        kept = max(0.0, 1 - took_s / _MEMORY_S)
        self._elements = self._elements * kept + batch.count
        self._busy_s = self._busy_s * kept + took_s
        by_time = _PACK_S * self._elements / max(self._busy_s, 1e-9)
        by_size = self._most_bytes * batch.count / max(batch.size_bytes, 1)
        by_experience = self._seen / _WARM_UP_ELEMENTS
        most = int(min(by_time, by_size, by_experience, PACK_ELEMENTS))
        self.most = most if most >= self._least else 1


@functools.lru_cache(maxsize=64)
def _graph_of_steps(types: tuple[int, ...], *, timed: bool) -> tf.Graph:
    """A graph with the steps "start", "next" and "stop", and if `timed` also "pack"."""
    specs = [tf.TensorSpec(None, tf.as_dtype(number)) for number in types]
    declared = signature(specs)
    # With a shared name, an iterator gets a runtime in which functions can't call functions.
    iterator = make("IteratorV2", shared_name="", container="", **declared)
    dataset = make("DatasetFromGraph", _placeholder("graph", tf.string))
    nothing = stages.mapped(
        stages.counting(0), specs, lambda _: [stages.zero(s.dtype) for s in specs]
    )
    element = make("IteratorGetNextSync", iterator, **declared)
    by_name = {
        "start": make("MakeIterator", dataset, iterator),
        "next": element,
        **({"pack": _timed_pack(iterator, specs)} if timed else {}),
        "stop": make("MakeIterator", nothing, iterator),
    }
    with tf.Graph().as_default() as graph, tf.device("CPU"):
        named = [dataclasses.replace(node, name=name) for name, node in by_name.items()]
        tf.import_graph_def(emit_steps(named), name="")
    return graph


def _timed_pack(iterator: Node, specs: Specs) -> Node:
    """The next element, and those that follow it within the time of a pack."""
    declared, most = signature(specs), _placeholder("most", tf.int64)
    began = make("Timestamp")
    deadline = make("AddV2", began, const(_PACK_S, tf.float64), T=tf.float64)
    first = make("IteratorGetNextSync", iterator, **declared)
    first = dataclasses.replace(first, controls=(began,))
    head = make(
        "TensorDataset",
        *(first[index] for index in range(len(specs))),
        Toutput_types=types_of(specs),
        output_shapes=declared["output_shapes"],
    )
    turns = stages.taken_while(
        make("RangeDataset", const(1), most, const(1), **signature([stages.INDEX])),
        lambda _, deadline: [make("Less", make("Timestamp"), deadline, T=tf.float64)],
        [(deadline, tf.float64)],
    )

    def fetch(_: Node, iterator: Node) -> list[Node]:
        element = make("IteratorGetNextSync", iterator, **declared)
        return [element[index] for index in range(len(specs))]

    rest = stages.mapped(turns, specs, fetch, [(iterator, tf.resource)])
    rest = rest.with_attrs(preserve_cardinality=False)  # So the iterator's end is this map's.
    both = make("ConcatenateDataset", head, rest, **declared)
    batch = make("BatchDatasetV2", both, most, const(False, tf.bool), **declared)
    return make("DatasetToSingleElement", batch, **declared)


def _placeholder(name: str, dtype: tf.DType) -> Node:
    node = make("Placeholder", dtype=dtype, shape=AttrValue(shape={}))
    return dataclasses.replace(node, name=name)
