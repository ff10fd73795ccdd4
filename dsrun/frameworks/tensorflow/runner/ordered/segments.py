"""The runner of one ordered tf.data stream on one worker. It runs the stream's segments."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf

from dsrun import randomness
from dsrun.frameworks.tensorflow import private
from dsrun.frameworks.tensorflow.graph.transfer import SegmentCodec
from dsrun.frameworks.tensorflow.runner.common import checksums, graph_resources, profiler
from dsrun.frameworks.tensorflow.runner.common.python_calls import PythonCalls
from dsrun.frameworks.tensorflow.runner.ordered.answer_cache import Answer, AnswerCache, count_of
from dsrun.frameworks.tensorflow.runner.ordered.rounds import Item, Round, SegmentGraph
from dsrun.net.arrays import PACK_ELEMENTS, Batch, joined
from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.local import LocalChannel
from dsrun.net.messages.segments import Ask, Made, Segments
from dsrun.net.payload import LoaderTask
from dsrun.worker import loading, memory
from dsrun.worker.cache_room import CacheRoom
from dsrun.worker.loader_runner import LoaderRunner
from dsrun.worker.runner import WorkerLink

INPUTS, FIRST_KEY, RESEED = "dsrun_inputs", "dsrun_first_key", "dsrun_reseed"
PACK_SIZE, NOTE_FILES = "dsrun_pack_size", "dsrun_note_files"
_LEAST_PACK = 8  # A lane keeps the size that it began with, perhaps before its pace was known.


class _SegmentTask(LoaderTask):
    """Makes splits of any of a stream's segments, in any of its epochs."""

    def __init__(
        self,
        segments: Segments,
        contents: Sequence[memoryview],
        key: bytes,
        room: CacheRoom,
    ) -> None:
        graph_resources.load_op_libraries(segments.modules, key)
        self._specs = segments.specs
        self._constants = list(
            map(
                graph_resources.hold_constant,
                segments.constants,
                segments.constants.values(),
                contents,
            )
        )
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
        ask: Ask
        self._ask, self._inputs = ask, _ = request
        make = functools.partial(self._make, ask, chain, at)
        cache = self._caches[ask.segment]
        answer = cache.answer(ask, self._inputs, make) if cache else make()
        return answer, count_of(answer[0])

    def _make(self, ask: Ask, chain: int, at: Callable[[int], None]) -> Answer:
        at(0)
        self._graph = graph = self._graph_for(ask)
        memory.keep_what_is_freed()
        spec = graph.spec
        width = spec.width if spec.width > 0 else len(os.sched_getaffinity(0))
        made, start = Made(ask.segment, [], 0.0, width), time.perf_counter()
        try:
            items = self._read(ask, chain, made, at, singly=spec.goes_singly)
        except tf.errors.OpError:  # Once more, to learn which element it was.
            self._lanes.pop(chain, None)
            items = self._read(ask, chain, made, at, singly=True)
        arrays: list[np.ndarray] = []
        for item in _in_packs(items) if spec.is_packed else items:
            made.items.append(item.count if isinstance(item, Batch) else item)
            arrays += item.arrays if isinstance(item, Batch) else []
        made.changes = graph.watches.found(is_last=made.ended)
        made.making_s = time.perf_counter() - start
        return made, arrays

    def _graph_for(self, ask: Ask) -> SegmentGraph:
        spec = self._specs[ask.segment]
        key = ask.segment, ask.epoch.chain if spec.is_per_epoch else None
        if key not in self._graphs:
            self._graphs[key] = SegmentGraph(spec, f"_{key[0]}_{key[1]}", ask.epoch, self._python)
        return self._graphs[key]

    def _begin(self, singly: bool) -> Round:
        graph, wanted = self._graph, max(self._ask.count, _LEAST_PACK)
        wanted = min(wanted, PACK_ELEMENTS) if graph.spec.has_lanes else PACK_ELEMENTS
        self._pack_size = wanted if graph.spec.is_packed and not singly else 1
        return Round(graph, graph.iterator(), self._pack_size)

    def _read(
        self, ask: Ask, chain: int, made: Made, at: Callable[[int], None], *, singly: bool
    ) -> list[Item]:
        if not self._graph.spec.has_lanes:
            return list(self._begin(singly).read(float("inf"), at))
        lane, early = self._lanes.get(chain), []
        if lane and lane.position < ask.offset and not lane.graph.spec.may_vary:
            with self._drawing(lane):
                _catch_up(lane, ask, at)  # Another runner has made the splits in between.
        elif lane is None or (lane.iterator and lane.position != ask.offset):
            lane = self._lanes[chain] = self._begin(singly)
            with self._drawing(lane):
                early = _catch_up(lane, ask, at)
            for (path, _), then in zip(lane.files, ask.stamps if ask.offset else ()):
                if checksums.has_changed(
                    then, checksums.of_values([checksums.of_file(path)]), [path]
                ):
                    del self._lanes[chain]
                    raise checksums.error_about(path)
        if ask.only_seeks:
            return []
        before = -1 if early else lane.checksum
        with self._drawing(lane):
            items = [*early, *lane.read(ask.count - len(early), at)]
        made.ended, made.stamps = lane.iterator is None, [stamp for _, stamp in lane.files]
        if lane.graph.spec.may_vary:
            made.checksums = lane.first_checksum, before, lane.checksum
        return items

    @contextlib.contextmanager
    def _drawing(self, lane: Round) -> Iterator[None]:
        """A lane's Python code has one run of random numbers, which a seed of its own may set."""
        own, self._files = self._graph.generators, lane.files
        if lane.draws:
            randomness.restore_all(lane.draws, own)
        elif self._ask.salts:
            self._reseed(self._ask.key)
        yield
        lane.draws = randomness.save_all(own) if self._ask.salts else []

    def _note_files(self, folder: bytes, *names: Any) -> list[Any]:
        for path in checksums.files_among(names, folder):
            self._files.append(
                (path, checksums.dated(checksums.of_values([checksums.of_file(path)])))
            )
        return []

    def _reseed(self, key: Any) -> None:
        seeds = [randomness.derive(salt, int(key)) for salt in self._ask.salts]
        randomness.seed_each(seeds, self._graph.generators)

    def release(self, chain: int) -> None:
        """A lane's chain, or an epoch's."""
        self._lanes.pop(chain, None)
        for key in [key for key in self._graphs if key[1] == chain]:
            self._graphs.pop(key).close()

    def close(self) -> None:
        """Its generators and files are closed, as they would be locally."""
        self._lanes.clear()
        for graph in self._graphs.values():
            graph.close()
        self._python.drop_all()


def _catch_up(lane: Round, ask: Ask, at: Callable[[int], None]) -> list[Item]:
    """Pass over what another runner has delivered. Returns what must be delivered after all.

    A lane that begins differently this time, such as one that reads a queue, has nothing to skip.
    """
    if ask.offset and ask.first_checksum is not None:
        first = list(lane.read(1, at))
        if lane.first_checksum != ask.first_checksum:
            lane.position = ask.offset + len(first)
            return first
    for _ in lane.read(ask.offset - lane.position, at):
        pass
    return []


def _in_packs(items: Sequence[Item]) -> Iterator[Item]:
    run: list[Batch] = []
    for item in items:
        if isinstance(item, Batch):
            run.append(item)
        else:
            if run:
                yield joined(run)
            yield item
            run = []
    if run:
        yield joined(run)


def main(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    worker = WorkerLink(control, to_coordinator, profiler.tracer)
    config, channel = worker.setup.config, next(worker.orders(), None)
    if not isinstance(channel, Channel):
        return

    def unpack(data: memoryview, buffers: list[memoryview]) -> tuple[_SegmentTask, LoaderRunner]:
        segments = msgspec.msgpack.decode(data, type=Segments)
        runner = LoaderRunner(channel, SegmentCodec(segments.specs), worker, segments.compression)
        return _SegmentTask(segments, buffers, config.key, worker.cache_room), runner

    with contextlib.suppress(*ENDINGS):
        if loaded := loading.load(channel, config.service_id, unpack):
            loaded[1].serve(loaded[0])
