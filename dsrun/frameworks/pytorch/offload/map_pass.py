"""The batches of an offloaded map-style loader that are under way, and who makes them.

The first few go to torch's own streams, which is right for any dataset, and needs no waiting. By
then the trials have shown whether any runner can make the rest. The place of that change is fixed,
so the batches do not depend on who is quick. Large batches that can be divided do wait for the
trials, because those take less time than one runner needs for such a batch.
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
from typing import Any, cast

from dsrun import randomness
from dsrun.client.loaders.batch_requests import BatchRequest, PassOptions, name
from dsrun.client.loaders.batch_window import BatchWindow, Made, Slot
from dsrun.frameworks.pytorch.iterables.lanes import Lane
from dsrun.frameworks.pytorch.iterables.requests import Bookmark, Pass
from dsrun.frameworks.pytorch.offload import trials
from dsrun.frameworks.pytorch.offload.map_task import AnyBatch, Drew, Worker
from dsrun.frameworks.pytorch.offload.runners import Workers
from dsrun.net import failures
from dsrun.process import threads

_TRIED_SAMPLES = 12  # The trials take about as long as so many samples.
_LARGE_BATCH = 64


@dataclasses.dataclass(eq=False)
class _Batch(Slot):
    """One that has been read from the sampler. A stream's has a `lane`."""

    number: int = 0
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
        self._any: BatchWindow | None = None
        self._streams_because: Future[str] | None = None
        self._batches: collections.deque[_Batch] = collections.deque()
        self._undecided: collections.deque[_Batch] = collections.deque()  # The last of those.
        self._asking = threading.RLock()
        self._begun, self._in_streams = 0, 0 if is_resumable else -1  # Not known yet.

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def read_ahead(self) -> int:
        """How many batches can be of use at once, beyond torch's own number."""
        return self._any.read_ahead if self._any else 0

    def begin(self, passes: int, length: int) -> None:
        self.cancel()
        self._passes = passes
        self._shared = self._workers.provider.shared_contents() if self._begun else []
        for lane in self._lanes:
            lane.begin(Pass(self._begun, self._shared), length // self._workers.count)
        self._begun += 1
        if self._any:
            self._any.begin_pass()

    def ask(self, number: int, indices: Any) -> None:
        # With the indices in it, ranks that have the same seed still draw other numbers.
        seed = randomness.derive(self._worker.base_seed, self._passes, number, _numbers(indices))
        with self._asking:
            if self._in_streams < 0:
                is_large = self._options.can_divide and len(indices) >= _LARGE_BATCH
                rounds = math.ceil(_TRIED_SAMPLES / max(1, len(indices)))
                waits = is_large and not self._workers.were_streams
                self._in_streams = 0 if waits else rounds * self._workers.count
            self._batches.append(batch := _Batch(BatchRequest(seed, indices), number=number))
            self._undecided.append(batch)

    def start_trials(self) -> None:
        """Call it once the first batches have been asked for."""
        if self._batches and not self._streams_because:
            workers, own = self._workers, weakref.ref(self)
            self._trials = tried = trials.Trials(
                workers.provider, self._worker, [b.request for b in self._batches]
            )
            workers.provider.check_with([tried.first])
            if not any(batch.splits for batch in self._batches):
                workers.provider.begin()
            self._streams_because = decided = Future[str]()
            decided.add_done_callback(functools.partial(_send_if_alive, own))
            decide = functools.partial(workers.decide, tried)
            threads.start("link", lambda: decided.set_result(decide()), decided.set_exception)

    def wait(self) -> Made:
        """Takes the next batch. After a timeout it is still the next."""
        while not (made := self._next()):
            pass
        if type(made.value) is Drew:
            self._return_to_streams(trials.draws_from(made.value.path))
            return self.wait()
        with self._asking:
            self._batches.remove(cast(_Batch, made.slot))
        return made

    def _next(self) -> Made | None:
        streams, first = self._workers.streams, self._batches[0]
        if not first.splits:
            assert self._streams_because
            streams.await_(self._streams_because, self._options.timeout_s)
            self.send()
        with self._asking:
            ready = [first] if self._options.is_in_order else [b for b in self._batches if b.splits]
        if self._any:
            batch = cast(_Batch, self._any.wait(ready))
        else:
            awaited = {batch.awaited: batch for batch in ready}
            batch = awaited[streams.insist(list(awaited), self._options.timeout_s)]
        if not self._any or batch.lane:
            return _from_its_stream(batch)
        with self._asking:
            return self._any.finished(batch)

    def end_unused_streams(self) -> None:
        is_unused = self._any and self._lanes and not self._trials.fixed
        if is_unused and not any(batch.lane for batch in self._batches):
            self._lanes = []
            self._workers.streams.close()

    def cancel(self) -> None:
        """Takes no lock, because the garbage collector may call it in any thread."""
        self._batches, self._undecided = collections.deque(), collections.deque()
        for lane in self._lanes:
            lane.window.cancel()
        if self._any:
            self._any.cancel()

    def _return_to_streams(self, why: str) -> None:
        """No batch that they have missed has drawn from a fixed generator, so theirs are right."""
        with self._asking:
            self._streams_because = Future()
            self._streams_because.set_result(self._workers.note_streams(why))
            assert self._any
            self._any.cancel()
            self._any = None
            self._undecided = collections.deque(batch for batch in self._batches if not batch.lane)
            self.send()

    def send(self) -> None:
        """Asks for the batches whose way is known."""
        with self._asking:
            decided, undecided = self._streams_because, self._undecided
            while undecided:
                is_free = self._passes or undecided[0].number >= self._in_streams
                if is_free and (not (decided and decided.done()) or decided.exception()):
                    break
                if is_free and decided and not decided.result():
                    self._ask_any(undecided.popleft())
                else:
                    self._ask_stream(undecided.popleft())
            if self._any:
                self._any.send()

    def _ask_stream(self, batch: _Batch) -> None:
        batch.lane, indices = self._lane_for(batch), batch.request.indices
        probe = functools.partial(trials.probe, self._worker, [batch.request])
        batch.splits = [batch.lane.ask(1, probe, indices, functools.partial(name, indices))]

    def _lane_for(self, batch: _Batch) -> Lane:
        turn = batch.number % len(self._lanes)
        if self._options.is_in_order:
            return self._lanes[turn]
        owed = collections.Counter(
            b.lane for b in self._batches if b.splits and not b.awaited.is_done
        )
        return min(self._lanes[turn:] + self._lanes[:turn], key=owed.__getitem__)

    def _ask_any(self, batch: _Batch) -> None:
        if not self._any:
            self._any = BatchWindow(self._workers.any_runners(), self._options, checks_splits=True)
        worker = self._worker._replace(id=batch.number % self._workers.count)
        batch.wrap = functools.partial(
            AnyBatch, worker=worker, shared=self._shared, fixed=self._trials.fixed
        )
        self._any.add(batch)


def _from_its_stream(batch: _Batch) -> Made:
    assert batch.lane
    split = batch.splits[0]
    batch.was_remote = split.worker >= 0
    if split.error:
        batch.lane.window.drop(split)
        return Made(batch, split, error=split.error)
    (item,) = batch.lane.take(split).items
    if failure := item.failure:
        return Made(
            batch, split, error=failures.rebuild(failure, split.name(failure.position), split.where)
        )
    return Made(batch, split, item.batch)


def _send_if_alive(own: weakref.ref[MapBatches], _: object) -> None:
    if (alive := own()) is not None:
        alive.send()


def _numbers(indices: Any) -> list[int]:
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return []
