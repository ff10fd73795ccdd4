"""The runner of an ordered tf.data stream: the process that runs its segments on one worker.

A *segment* is a run of a pipeline's costly steps, such as `map(load).map(augment)`. The trainer
sends requests (`Ask`) with some inputs, and the runner answers (`Made`) with what the segment makes
of them. A new iterator would take 10 to 50 ms, so the segment's iterator lasts from request to
request. It gives the results for each set of inputs in one *round*, and marks the round's end with
a flag. Small elements come out of it stacked, in *packs*.

A *lane* is a round over an input that gives many elements, such as a file. It is read over several
requests, each for a *split* of `count` elements from an `offset` on. Those requests have the same
*chain* number, and go to one runner. A runner that takes a lane over first reads up to the offset.
It compares each file's *stamp*, a checksum from the first reading, to see that it has not changed.

Where random numbers must repeat, each element or lane has a *key*, a number from which they are
derived. Python's generators are seeded with that key and with the request's *salts*, one for each
generator.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Union

import msgspec
import numpy as np
import tensorflow as tf

from dsrun import randomness
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph import eager, parallelism
from dsrun.frameworks.tensorflow.graph.nodes import GraphDef, const
from dsrun.frameworks.tensorflow.graph.transfer import SegmentCodec
from dsrun.frameworks.tensorflow.runner.common import checksums, graph_resources, profiler
from dsrun.frameworks.tensorflow.runner.common.python_calls import PythonCalls
from dsrun.frameworks.tensorflow.runner.common.python_state import StepWatches
from dsrun.frameworks.tensorflow.runner.ordered.answer_cache import Answer, AnswerCache, count_of
from dsrun.net.arrays import PACK_ELEMENTS, Batch, joined
from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.local import LocalChannel
from dsrun.net.messages.data import Failure
from dsrun.net.messages.segments import Ask, EpochValues, Made, Segments, SegmentSpec
from dsrun.net.payload import LoaderTask
from dsrun.worker import loader_runner, memory
from dsrun.worker.loader_runner import LoaderRunner
from dsrun.worker.runner import CacheRoom, WorkerLink

# The callbacks that a segment's graph calls. plan.ordered.segment_graphs writes them into it.
INPUTS, FIRST_KEY, RESEED = "dsrun_inputs", "dsrun_first_key", "dsrun_reseed"
PACK_SIZE, NOTE_FILES = "dsrun_pack_size", "dsrun_note_files"
_MATCHES_NO_CHECKSUM = -1  # So the trainer warns that a lane has come out differently.
# A lane keeps the pack size that it began with, and its first request may be very small, since the
# trainer does not yet know how fast elements come.
_LEAST_PACK = 8
_LONGEST_ERROR = 100_000
# What eager execution adds around an error's message.
_EAGER_MARKS = re.compile(r"^{{function_node \S+}} | \[Op:\w+\] name: $")
_SAMPLED_VALUES = 1024  # About so many values of a large array go into a checksum.

Item = Union[Batch, Failure]


class SegmentGraph:
    """One segment's dataset in one epoch, with the variables that dsrun has added to it."""

    def __init__(
        self, spec: SegmentSpec, name: str, epoch: EpochValues, python: PythonCalls
    ) -> None:
        """Build the dataset with the epoch's seeds.

        `name` is added to the names of dsrun's variables, so that no two graphs share one.
        """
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
        # If the segment has Python code, building the dataset loads that, and so sets these two.
        python.generators, python.watches = [], StepWatches([])
        self.dataset = eager.build(graph.SerializeToString())
        self.generators, self.watches = python.generators, python.watches
        self.idle: list[eager.ArrayIterator] = []  # Each is between two rounds.

    def iterator(self) -> eager.ArrayIterator:
        """An iterator that is ready for a round. An idle one is used again, to save making one."""
        types = [tf.bool, *map(tf.as_dtype, self.spec.types)]
        return self.idle.pop() if self.idle else eager.ArrayIterator(self.dataset, types)

    def close(self) -> None:
        """Free the iterators and variables, and so also the Python code, whose handle one holds."""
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
    rest: Batch | None = None  # What is left of a pack that was given out in part.
    position: int = 0  # How many elements and errors have been given out.
    first_checksum: int = 0  # The value of `checksum` after the first read.
    checksum: int = 0  # Of the elements that have been given out, if the lane may vary.
    files: list[tuple[bytes, int]] = dataclasses.field(default_factory=list)  # With their stamps.
    # The states of Python's random generators, saved while other lanes are read.
    draws: list[Any] = dataclasses.field(default_factory=list)

    def read(self, most: float, report: Callable[[int], None]) -> Iterator[Item]:
        """Give up to `most` further elements, in batches, and call `report` to show progress.

        If elements come one at a time, an error is given as a Failure, and counts as one element.
        If they come in packs it is raised, since it has cost the pack's other elements too.
        """
        stop = self.position + most
        while self.iterator and self.position < stop:
            report(0)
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
        """The iterator's next pack, or None at the round's end, when the iterator becomes idle."""
        is_element, *arrays = iterator.next() or [np.array(False)]
        if is_element:
            return Batch(arrays, len(arrays[0]) if self.graph.spec.is_packed else 1)
        self.graph.idle.append(iterator)
        self.iterator = None
        return None

    def _note(self, arrays: Sequence[np.ndarray], count: int) -> None:
        """Count the elements that are given out, and add them to the checksum if the lane may vary.

        A lane may vary if a second reading can give other elements, as with Python code.
        """
        for array in arrays if self.graph.spec.may_vary else []:
            flat = array.reshape(-1)
            # The stride is odd, and so never zero.
            flat = flat[:: flat.size // _SAMPLED_VALUES | 1]
            content = b"".join(flat) if array.dtype == object else flat.tobytes()
            self.checksum = zlib.crc32(content, self.checksum)
        if not self.position:
            self.first_checksum = self.checksum
        self.position += count


class _SegmentTask(LoaderTask):
    """Makes splits of any of a stream's segments, in any of its epochs."""

    def __init__(
        self, segments: Segments, contents: Sequence[memoryview], key: bytes, room: CacheRoom
    ) -> None:
        graph_resources.load_op_libraries(segments.modules, key)
        self._specs = segments.specs
        self._constants = [
            graph_resources.hold_constant(name, value, content)
            for (name, value), content in zip(segments.constants.items(), contents)
        ]
        self._python = PythonCalls(key)
        self._graphs: dict[tuple[int, int | None], SegmentGraph] = {}  # By segment and epoch.
        self._caches = [
            AnswerCache(spec.cache, room) if spec.cache else None for spec in self._specs
        ]
        self._lanes: dict[int, Round] = {}  # By chain.
        self._files: list[tuple[bytes, int]] = []  # Of the lane that is being read.
        private.register_raw_callback(INPUTS, lambda: self._inputs)
        private.register_callback(FIRST_KEY, lambda: np.int64(self._ask.key))
        private.register_callback(PACK_SIZE, lambda: np.int64(self._pack_size))
        private.register_callback(RESEED, self._reseed)
        private.register_callback(NOTE_FILES, self._note_files)

    def make(self, request: Any, chain: int, at: Callable[[int], None]) -> tuple[Any, int]:
        """Answer a request, from the cache or by running its segment.

        Returns the answer and its number of elements. `request` is an Ask and its input arrays, and
        `at` is called to show progress.
        """
        ask: Ask
        self._ask, self._inputs = ask, _ = request
        make = functools.partial(self._make, ask, chain, at)
        cache = self._caches[ask.segment]
        answer = cache.answer(ask, self._inputs, make) if cache else make()
        return answer, count_of(answer[0])

    def _make(self, ask: Ask, chain: int, report: Callable[[int], None]) -> Answer:
        """Run a request's segment. The graph fetches the request's inputs through callbacks."""
        report(0)
        self._graph = graph = self._graph_for(ask)
        memory.keep_what_is_freed()
        spec = graph.spec
        width = spec.width if spec.width > 0 else len(os.sched_getaffinity(0))
        made, start = Made(ask.segment, [], 0.0, width), time.perf_counter()
        try:
            items = self._read(ask, chain, made, report, singly=spec.goes_singly)
        except tf.errors.OpError:  # Read again without packs, to learn which element failed.
            self._lanes.pop(chain, None)
            items = self._read(ask, chain, made, report, singly=True)
        arrays: list[np.ndarray] = []
        for item in _joined_between_errors(items) if spec.is_packed else items:
            made.items.append(item.count if isinstance(item, Batch) else item)
            arrays += item.arrays if isinstance(item, Batch) else []
        # If the Python code has changed its own state, the trainer has to run that step itself.
        made.changes = graph.watches.found(is_last=made.ended)
        made.making_s = time.perf_counter() - start
        return made, arrays

    def _graph_for(self, ask: Ask) -> SegmentGraph:
        """The request's segment as a dataset, which is built once, or once for each epoch."""
        spec = self._specs[ask.segment]
        key = ask.segment, ask.epoch.chain if spec.is_per_epoch else None
        if key not in self._graphs:
            self._graphs[key] = SegmentGraph(spec, f"_{key[0]}_{key[1]}", ask.epoch, self._python)
        return self._graphs[key]

    def _begin_round(self, singly: bool) -> Round:
        """Begin a round of the current request's graph, and choose the size of its packs."""
        graph, wanted = self._graph, max(self._ask.count, _LEAST_PACK)
        wanted = min(wanted, PACK_ELEMENTS) if graph.spec.has_lanes else PACK_ELEMENTS
        self._pack_size = wanted if graph.spec.is_packed and not singly else 1
        return Round(graph, graph.iterator(), self._pack_size)

    def _read(
        self, ask: Ask, chain: int, made: Made, report: Callable[[int], None], *, singly: bool
    ) -> list[Item]:
        """The elements and errors that a request asks for, read without packs if `singly` is set.

        For a lane, this also writes into `made` whether it has ended, and its stamps and checksums.
        With `ask.only_seeks` it only brings the lane to the offset, to prepare for taking it over.
        """
        if not self._graph.spec.has_lanes:
            return list(self._begin_round(singly).read(float("inf"), report))
        lane, early = self._lanes.get(chain), []
        if lane and lane.position < ask.offset and not lane.graph.spec.may_vary:
            with self._reading(lane):
                _catch_up(lane, ask, report)  # Another runner has made the splits in between.
        # The lane is new to this runner, or is at a place from which it can't go on. So it is read
        # from its start, and its files must be as they were in the first reading.
        elif lane is None or (lane.iterator and lane.position != ask.offset):
            lane = self._lanes[chain] = self._begin_round(singly)
            with self._reading(lane):
                early = _catch_up(lane, ask, report)
            for (path, _), stamp in zip(lane.files, ask.stamps if ask.offset else ()):
                if checksums.has_changed(stamp, checksums.of_files([path]), [path]):
                    del self._lanes[chain]
                    raise checksums.error_about(path)
        if ask.only_seeks:
            return []
        before = _MATCHES_NO_CHECKSUM if early else lane.checksum
        with self._reading(lane):
            items = [*early, *lane.read(ask.count - len(early), report)]
        made.ended, made.stamps = lane.iterator is None, [stamp for _, stamp in lane.files]
        if lane.graph.spec.may_vary:
            made.checksums = lane.first_checksum, before, lane.checksum
        return items

    @contextlib.contextmanager
    def _reading(self, lane: Round) -> Iterator[None]:
        """While a lane is read, note the files that it opens, and give it its own random numbers.

        Several lanes are read in turns, and share Python's generators. If the request has salts,
        those are seeded when a lane begins, and their states are saved and restored around each
        turn. So a lane has one unbroken series of random numbers, even if its code sets a seed of
        its own.
        """
        own, self._files = self._graph.generators, lane.files
        if lane.draws:
            randomness.restore_all(lane.draws, own)
        elif self._ask.salts:
            self._reseed(self._ask.key)
        yield
        lane.draws = randomness.save_all(own) if self._ask.salts else []

    def _note_files(self, folder: bytes, *names: Any) -> list[Any]:
        """Stamp the files that the current lane is about to open."""
        for path in checksums.files_among(names, folder):
            self._files.append((path, checksums.dated(checksums.of_files([path]))))
        return []

    def _reseed(self, key: Any) -> None:
        """Seed Python's generators for the element or lane with this key."""
        seeds = [randomness.derive(salt, int(key)) for salt in self._ask.salts]
        randomness.seed_each(seeds, self._graph.generators)

    def release(self, chain: int) -> None:
        """Drop what was kept for a chain that has ended. A chain stands for a lane or an epoch."""
        self._lanes.pop(chain, None)
        for key in [key for key in self._graphs if key[1] == chain]:
            self._graphs.pop(key).close()

    def close(self) -> None:
        """Close the pipeline's generators and files, as they would be closed locally."""
        self._lanes.clear()
        for graph in self._graphs.values():
            graph.close()
        self._python.drop_all()


def _catch_up(lane: Round, ask: Ask, report: Callable[[int], None]) -> list[Item]:
    """Read a lane up to the request's offset, and drop what another runner has delivered.

    If the first element is not the one that was delivered, as where the lane reads from a queue,
    nothing is dropped. That element is then returned, to be delivered as the one at the offset.
    Otherwise the result is empty.
    """
    if ask.offset and ask.first_checksum is not None:
        first = list(lane.read(1, report))
        if lane.first_checksum != ask.first_checksum:
            lane.position = ask.offset + len(first)
            return first
    for _ in lane.read(ask.offset - lane.position, report):
        pass
    return []


def _joined_between_errors(items: Sequence[Item]) -> Iterator[Item]:
    """The same items, with each run of elements stacked into one batch."""
    for are_elements, group in itertools.groupby(items, lambda item: isinstance(item, Batch)):
        run: list[Any] = list(group)
        yield from [joined(run)] if are_elements else run


def main(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    """Load the stream's segments from the trainer's channel, and answer its requests.

    `control` leads to the worker that has started this process, and that hands it that channel.
    """
    worker = WorkerLink(control, to_coordinator, profiler.tracer)
    config, channel = worker.setup.config, next(worker.orders(), None)
    if not isinstance(channel, Channel):
        return

    def unpack(data: memoryview, buffers: list[memoryview]) -> tuple[_SegmentTask, LoaderRunner]:
        segments = msgspec.msgpack.decode(data, type=Segments)
        runner = LoaderRunner(channel, SegmentCodec(segments.specs), worker, segments.compression)
        return _SegmentTask(segments, buffers, config.key, worker.cache_room), runner

    with contextlib.suppress(*ENDINGS):
        if loaded := loader_runner.load(channel, config.service_id, unpack):
            loaded[1].serve(loaded[0])
