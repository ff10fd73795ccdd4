"""The batches of an offloaded map-style loader that are under way, and who makes them.

The first few go to torch's own streams, which is right for any dataset, and needs no waiting. By
then the trials have shown whether any runner can make the rest. The place of that change is fixed,
so the batches do not depend on who is quick.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import operator
import secrets
import threading
import weakref
from concurrent.futures import Future
from typing import Any

from dsrun import randomness
from dsrun.client.loaders import batches
from dsrun.client.loaders.batches import BatchRequest, PassOptions
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.loaders.splits import Split
from dsrun.frameworks.pytorch.iterables.lanes import Lane
from dsrun.frameworks.pytorch.iterables.requests import Bookmark, Pass
from dsrun.frameworks.pytorch.offload import trials
from dsrun.frameworks.pytorch.offload.map_task import AnyBatch, Drew, Worker
from dsrun.frameworks.pytorch.offload.runners import Workers
from dsrun.net import failures
from dsrun.process import threads

_TRIED_SAMPLES = 12  # The trials take about as long as so many samples.


@dataclasses.dataclass(eq=False)
class _Batch:
    """One that has been read from the sampler. It has a `split` once its way is known."""

    number: int
    request: BatchRequest
    split: Split | None = None
    lane: Lane | None = None


class MapBatches:
    """For one set of torch's workers. Only persistent ones `begin` a second pass.

    A pass that `is_resumable` waits for the trials, since a stream's draws depend on its start.
    """

    def __init__(
        self, workers: Workers, base_seed: int, options: PassOptions, is_resumable: bool
    ) -> None:
        self._workers, self._options = workers, options
        self._worker = Worker(0, base_seed, secrets.randbits(128))
        marks = [Bookmark(n, base_seed, secrets.randbits(128)) for n in range(workers.count)]
        self._lanes = [Lane(workers.streams, mark, options.prepare) for mark in marks]
        self._any: SplitStream | None = None
        self._streams_because: Future[str] | None = None
        self._window: collections.deque[_Batch] = collections.deque()
        self._asking = threading.RLock()
        self._begun, self._in_streams = 0, 0 if is_resumable else -1  # Not known yet.
        self.was_remote = False  # Whether the service made the latest batch.

    def __len__(self) -> int:
        return len(self._window)

    @property
    def runners(self) -> int:
        """How many can work at once, beyond torch's own number."""
        return self._any.workers if self._any else 0

    def begin(self, passes: int, length: int) -> None:
        self.cancel()
        self._passes = passes
        self._shared = self._workers.source.shared_contents() if self._begun else []
        for lane in self._lanes:
            lane.begin(Pass(self._begun, self._shared), length // self._workers.count)
        self._begun += 1

    def ask(self, number: int, indices: Any) -> None:
        # With the indices in it, ranks that have the same seed still draw other numbers.
        seed = randomness.derive(self._worker.base_seed, self._passes, number, _numbers(indices))
        with self._asking:
            if self._in_streams < 0:
                rounds = math.ceil(_TRIED_SAMPLES / max(1, len(indices)))
                self._in_streams = rounds * self._workers.count
            self._window.append(_Batch(number, BatchRequest(seed, indices)))
            self._send()

    def start_trials(self) -> None:
        """Call it once the first batches have been asked for."""
        if self._window and not self._streams_because:
            workers, own = self._workers, weakref.ref(self)
            self._trials = tried = trials.Trials(
                workers.source, self._worker, [b.request for b in self._window]
            )
            workers.source.check_with([tried.first])
            if not any(batch.split for batch in self._window):
                workers.source.begin()
            self._streams_because = decided = Future[str]()
            decided.add_done_callback(functools.partial(_send_if_alive, own))
            decide = functools.partial(workers.decide, tried)
            threads.start("link", lambda: decided.set_result(decide()), decided.set_exception)

    def wait(self) -> _Batch:
        """For the next batch to take. After a timeout it is still the next."""
        streams, first = self._workers.streams, self._window[0]
        if not first.split:
            assert self._streams_because
            streams.await_(self._streams_because, self._options.timeout_s)
            self._send()
        ready = [first] if self._options.is_in_order else [b for b in self._window if b.split]
        done = (self._any or streams).insist(
            [b.split for b in ready if b.split], self._options.timeout_s
        )
        if type(done.value) is Drew:
            self._return_to_streams(trials.draws_from(done.value.path))
            return self.wait()
        with self._asking:
            self._window.remove(batch := next(b for b in ready if b.split is done))
        return batch

    def take(self, batch: _Batch) -> Any:
        split = batch.split
        assert split
        self.was_remote = split.worker >= 0
        if not batch.lane:
            return split.take()
        (item,) = batch.lane.take(split).items
        if item.failure:
            raise failures.rebuild(item.failure, split.name(item.failure.position), split.where)
        return item.batch

    def end_unused_streams(self) -> None:
        is_unused = self._any and self._lanes and not self._trials.fixed
        if is_unused and not any(batch.lane for batch in self._window):
            self._lanes = []
            self._workers.streams.close()

    def cancel(self) -> None:
        """Takes no lock, because the garbage collector may call it in any thread."""
        window, self._window = self._window, collections.deque()
        for batch in window:
            if batch.split:
                batch.split.cancel()

    def _return_to_streams(self, why: str) -> None:
        """No batch that they have missed has drawn from a fixed generator, so theirs are right."""
        with self._asking:
            self._streams_because = Future()
            self._streams_because.set_result(self._workers.note_streams(why))
            for batch in self._window:
                if batch.split and not batch.lane:
                    batch.split.cancel()
                    batch.split = None
            self._any = None
            self._send()

    def _send(self) -> None:
        with self._asking:
            decided = self._streams_because
            for batch in [batch for batch in self._window if not batch.split]:
                name = functools.partial(batches.name, batch.request.indices)
                if self._passes or batch.number >= self._in_streams:
                    if not (decided and decided.done()) or decided.exception():
                        return
                    if not decided.result():
                        batch.split = self._ask_any(batch, name)
                        continue
                batch.lane = self._lane_for(batch)
                probe = functools.partial(trials.probe, self._worker, [batch.request])
                batch.split = batch.lane.ask(1, probe, batch.request.indices, name)

    def _lane_for(self, batch: _Batch) -> Lane:
        turn = batch.number % len(self._lanes)
        if self._options.is_in_order:
            return self._lanes[turn]
        owed = collections.Counter(b.lane for b in self._window if b.split and not b.split.is_done)
        return min(self._lanes[turn:] + self._lanes[:turn], key=owed.__getitem__)

    def _ask_any(self, batch: _Batch, name: Any) -> Split:
        self._any = self._any or self._workers.any_runners()
        worker = self._worker._replace(id=batch.number % self._workers.count)
        request = AnyBatch(batch.request, worker, self._shared, self._trials.fixed)
        probe = functools.partial(Probe, request, is_of_split=True)
        return self._any.ask(request, name, prepare=self._options.prepare, probe=probe)


def _send_if_alive(own: weakref.ref[MapBatches], _: object) -> None:
    if (alive := own()) is not None:
        alive._send()


def _numbers(indices: Any) -> list[int]:
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return []
