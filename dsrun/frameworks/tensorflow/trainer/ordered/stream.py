"""One rank's side of an ordered stream, over all of its epochs.

Each epoch has a skeleton graph of its own, with that epoch's seeds. The dataset that the user gets
takes this graph from a feed, as its only element, and then reads the dataset that it describes.
"""

from __future__ import annotations

import collections
import concurrent.futures
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from dsrun.client.loaders.service import LoaderService
from dsrun.client.loaders.sources import SelfLoadingRunners
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.streams.membership import Membership
from dsrun.client.streams.state import State
from dsrun.client.target import Target
from dsrun.frameworks.tensorflow.graph import eager, stages, tensors
from dsrun.frameworks.tensorflow.graph.arrivals import Decoding
from dsrun.frameworks.tensorflow.graph.nodes import Node, Specs, make
from dsrun.frameworks.tensorflow.plan.skeleton import LANES
from dsrun.frameworks.tensorflow.private import register_callback
from dsrun.frameworks.tensorflow.trainer.ordered import program
from dsrun.frameworks.tensorflow.trainer.ordered.homes import SplitHomes
from dsrun.frameworks.tensorflow.trainer.ordered.lanes import LaneNumbers, LanePass
from dsrun.frameworks.tensorflow.trainer.ordered.maps import MapPass
from dsrun.frameworks.tensorflow.trainer.ordered.pace import Pace
from dsrun.frameworks.tensorflow.trainer.ordered.program import Graphs, OrderedProgram, Stage
from dsrun.frameworks.tensorflow.trainer.ordered.segment_pass import SegmentPass
from dsrun.frameworks.tensorflow.trainer.passes import PASSES, ElementError, Reader
from dsrun.frameworks.tensorflow.trainer.stream import Reading
from dsrun.net.messages.segments import Ask, EpochValues
from dsrun.net.messages.trainers import Receipt, Seeds
from dsrun.process import threads
from dsrun.randomness import derive

_ERRORS_KEPT = 16


class _AsGraph:
    """A feed whose elements are graphs, each of which stands for its dataset's elements."""

    def __init__(self, specs: Specs) -> None:
        self.carriers = [tf.string]
        self._specs = specs

    def receiving(self, graphs: Node, finish: Callable[[Node], Node]) -> Node:
        # Asking for a second graph ends the epoch, so the optimizer must add no read-ahead here.
        graphs = stages.once_for_each(stages.counting(1), graphs)
        return finish(
            stages.flat_mapped(graphs, self._specs, lambda g: make("DatasetFromGraph", g))
        )


class OrderedStream:
    """Its runners start with the first epoch, and last as long as it does."""

    def __init__(
        self,
        target: Target,
        membership: Membership,
        ordered: OrderedProgram,
        specs: Specs,
        reading: Reading,
        start: State,
    ) -> None:
        self.transfer: Decoding = _AsGraph(specs)
        self.program, self.cardinality = ordered, reading.turns()
        self._begun = start if start.is_under_way else None
        self._reading = reading
        self.meter = membership.session.meter
        self.rank = membership.rank
        self.paces = [Pace(stage.most) for stage in ordered.graphs.stages]
        self.homes = [SplitHomes(is_cached=bool(s.segment.cache)) for s in ordered.graphs.stages]
        self._target, self._membership = target, membership
        self._numbers = itertools.count(start.epoch + start.has_ended)
        self._starting = threading.Lock()
        self._splits: SplitStream | None = None
        self._seeds: concurrent.futures.Future[Seeds] | None = None
        weakref.finalize(self, membership.session.close)

    @property
    def seeds(self) -> Seeds:
        return self._membership.seeds

    @property
    def first_length(self) -> int:
        return self._reading.turns_after(self._begun) if self._begun else self.cardinality

    def open(self) -> Reader:
        with self._starting:
            if self._splits is None:
                target = self._target
                service = LoaderService(lambda: target, None, session=self._membership.session)
                self._splits = SplitStream(SelfLoadingRunners(service, self.program.payload))
            if self._seeds is None or (self._seeds.done() and self._seeds.exception()):
                self._seeds = seeds = concurrent.futures.Future[Seeds]()
                agree = self._membership.agree_on_seeds
                threads.start("seeds", lambda: seeds.set_result(agree()), seeds.set_exception)
            self.meter.epoch = number = next(self._numbers)
            graphs, begun, self._begun = self.program.graphs, self._begun, None
            if begun:
                own = [begun.taken] * self._reading.place.size
                graphs = self.program.graphs_after(
                    [*begun.earlier, own], begun.before + begun.taken
                )
            return _Epoch(self, number, graphs, self._splits, self._seeds)

    def share_evenly(self) -> int:
        return self.cardinality


class _Epoch:
    """Gives its graph, and when it is asked again, says whether all went well."""

    def __init__(
        self,
        stream: OrderedStream,
        number: int,
        graphs: Graphs,
        splits: SplitStream,
        seeds: concurrent.futures.Future[Seeds],
    ) -> None:
        self.splits, self.paces, self.homes = splits, stream.paces, stream.homes
        self.failure: Exception | None = None
        self.number, self._graphs = number, graphs
        self._stream, self._agreement = stream, seeds
        self._feeds: list[_SegmentFeed] = []
        self._lock = threading.RLock()
        self._passes: weakref.WeakSet[SegmentPass] = weakref.WeakSet()
        self._inputs: dict[int, tf.Tensor] = {}
        self._raised: collections.deque[Exception] = collections.deque(maxlen=_ERRORS_KEPT)
        self._has_begun = self._is_closed = False
        self._pin = splits.pin()
        _epochs[id(self)] = self

    def receipt(self, consumed: int) -> Receipt:
        """The count says all."""
        return Receipt()

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        if self._has_begun:
            self.close()
            raise self.failure or StopIteration
        if not concurrent.futures.wait([self._agreement], timeout_s).done:
            return None
        ordered, self._has_begun = self._stream.program, True
        self._seeds = self._agreement.result()
        self._constants = ordered.constants_for(self.number, self._seeds)
        self._feeds = [_SegmentFeed(self, stage) for stage in self._graphs.stages]
        self._values = {feed.node_name: PASSES.number_of(feed) for feed in self._feeds}
        self._values |= {**self._constants, program.EPOCH_NODE: id(self)}
        return [tensors.boxed(program.serialized(self._graphs.root, self._values))]

    def begin(self, stage: Stage, number: int) -> Reader:
        """The segment's pass with this number."""
        rank = self._stream.rank if stage.segment.is_own else 0
        key = derive(self._seeds[stage.salts][0][0], self.number, stage.number, number, rank) >> 1
        owner = (LanePass if stage.segment.has_lanes else MapPass)(self, stage, key)
        with self._lock:
            self._passes.add(owner)
            owner.close() if self._is_closed else owner.start()
        return LaneNumbers(owner) if isinstance(owner, LanePass) else owner

    def inputs_of(self, stage: Stage) -> tf.Tensor:
        """All passes read one dataset, so that a shuffle in it changes from each to the next."""
        with self._lock:
            if stage.number not in self._inputs:
                graph = program.serialized(stage.inputs, self._values)
                self._inputs[stage.number] = eager.build(graph)
            return self._inputs[stage.number]

    def ask_for(self, stage: Stage, key: int) -> Ask:
        stream = self._stream
        epoch = EpochValues(self._pin.number, self._constants)
        salts = [seed for seed, *_ in self._seeds[stage.salts][1:]]
        link_s_per_byte = stream.meter.receiving_s / max(stream.program.codec.received_bytes, 1)
        return Ask(stage.number, epoch, key, salts, link_s_per_byte)

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error

    def raised(self, stage: Stage, error: Exception) -> ElementError:
        """What to raise inside a graph, from where the error comes out as mere text."""
        self._raised.append(error)
        if stage.is_last and not stage.segment.lossy:
            PASSES.note_error(self._stream, error)
        return ElementError(error)

    def cause_of(self, error: tf.errors.OpError) -> Exception:
        """The error that `raised` has sent through a graph, if this is one."""
        found = (cause for cause in reversed(self._raised.copy()) if str(cause) in error.message)
        return next(found, error.with_traceback(None))

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._feeds, self._inputs = [], {}
            self._raised.clear()
            for owner in list(self._passes):
                owner.close()
            self.splits.release_everywhere(self._pin)


class _SegmentFeed:
    """One segment in one epoch. Under a repeat, it is opened for each pass."""

    def __init__(self, epoch: _Epoch, stage: Stage) -> None:
        segment, passes = stage.segment, itertools.count()
        self.transfer = LANES if segment.has_lanes else segment.transfer
        self.node_name = segment.feed.name
        self._begin, self._passes = functools.partial(epoch.begin, stage), passes

    def open(self) -> Reader:
        return self._begin(next(self._passes))


_epochs: weakref.WeakValueDictionary[int, _Epoch] = weakref.WeakValueDictionary()


def _is_sound(number: np.ndarray) -> bool:
    epoch = _epochs.get(int(number))
    return epoch is not None and epoch.failure is None


register_callback(program.IS_SOUND, _is_sound)
