"""Keeps the batches of an offloaded map-style loader under way, and chooses who makes each.

A *runner* is a process on the service, or a fork of the trainer (the user's training process), that
makes batches. There are two ways to use runners. A *stream* is one runner that makes the batches of
one of torch's workers, in order, which is right for any dataset. Or *any runner* makes any batch,
which uses the whole service. *Trials* in forks of the trainer lead to the *decision* between the
two.

The first few batches go to the streams, which needs no waiting, and the trials run meanwhile. The
place of the change is fixed, so the batches do not depend on who is quick. Large batches that
several runners can share do wait for the trials, because those take less time than one runner needs
for such a batch.

A *pass* is one iteration over the loader. A *split* is one request to a runner, with its answer.
The *provider* starts the runners, and uses a host only once it has answered a *probe*, a request
for a few samples, as a fork does. A random generator is *unseeded* if torch's seed does not reach
it.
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
from dsrun.frameworks.pytorch.requests import (
    AnyRunnerBatch,
    Bookmark,
    NeedsItsStream,
    Pass,
    TorchWorker,
)
from dsrun.frameworks.pytorch.trainer.offload import runners
from dsrun.frameworks.pytorch.trainer.offload.runners import LoaderRunners
from dsrun.frameworks.pytorch.trainer.streams import WorkerStream
from dsrun.net import failures
from dsrun.process import threads

_TRIED_SAMPLES = 12  # The trials take about as long as so many samples.
_LARGE_BATCH = 64


@dataclasses.dataclass(eq=False)
class _Batch(Slot):
    """A batch whose indices have been read from the sampler. It has a `stream` if one makes it."""

    number: int = 0
    stream: WorkerStream | None = None


class MapBatches:
    """The queue of a map-style loader's batches, from the sampler to the training loop.

    It serves one set of torch's workers, and only persistent ones `begin` a second pass. A pass
    that `is_resumable` waits for the trials, since a stream's draws depend on where it began.
    """

    def __init__(
        self, workers: LoaderRunners, base_seed: int, options: PassOptions, is_resumable: bool
    ) -> None:
        self._workers, self._options = workers, options
        self._worker = TorchWorker(0, base_seed, secrets.randbits(128))
        marks = [Bookmark(n, base_seed, secrets.randbits(128)) for n in range(workers.count)]
        self._streams = [WorkerStream(workers.stream_pool, mark, options.prepare) for mark in marks]
        self._any_runner: BatchWindow | None = None  # The batches that any runner may make.
        # The trials' result: the reason why streams are needed, or "" if any runner will do.
        self._decision: Future[str] | None = None
        self._batches: collections.deque[_Batch] = collections.deque()
        # The last of those batches, which have not been sent to any runner yet.
        self._undecided: collections.deque[_Batch] = collections.deque()
        # Guards the queues, since the trials' thread also sends batches once it has decided.
        self._asking = threading.RLock()
        # How many passes these runners have begun.
        self._begun = 0
        # How many of the first pass's batches go to the streams without waiting for the decision.
        # It is None until the first batch shows their size.
        self._stream_batches: int | None = 0 if is_resumable else None

    def __len__(self) -> int:
        return len(self._batches)

    @property
    def read_ahead(self) -> int:
        """How many batches can be of use at once, beyond torch's own number."""
        return self._any_runner.read_ahead if self._any_runner else 0

    def begin(self, passes: int, length: int) -> None:
        """Starts a pass of about `length` batches.

        `passes` counts those that came before it, also before a resume.
        """
        self.cancel()
        self._passes = passes
        # Runners that are kept for a later pass need what the dataset's shared memory holds by now.
        self._shared = self._workers.provider.shared_contents() if self._begun else []
        for stream in self._streams:
            stream.begin(Pass(self._begun, self._shared), length // self._workers.count)
        self._begun += 1
        if self._any_runner:
            self._any_runner.begin_pass()

    def add(self, number: int, indices: Any) -> None:
        """Queues the pass's batch of this number, for `send`."""
        # The indices go into the batch's seed, so that ranks with the same base seed still draw
        # different numbers.
        integers = _as_integers(indices)
        seed = randomness.derive(self._worker.base_seed, self._passes, number, integers)
        with self._asking:
            if self._stream_batches is None:
                self._stream_batches = self._batches_during_trials(len(indices))
            self._batches.append(batch := _Batch(BatchRequest(seed, indices), number=number))
            self._undecided.append(batch)

    def _batches_during_trials(self, batch_size: int) -> int:
        """How many batches keep the streams busy during the trials. Large ones wait instead.

        They do not wait if the loader's last pass ran as streams, since this one probably will too.
        """
        is_large = self._options.can_divide and batch_size >= _LARGE_BATCH
        if is_large and not self._workers.ran_as_streams:
            return 0
        return math.ceil(_TRIED_SAMPLES / max(1, batch_size)) * self._workers.count

    def start_trials(self) -> None:
        """Starts the trials in a thread, unless they have run. They try the first batches."""
        if self._batches and not self._decision:
            workers, own = self._workers, weakref.ref(self)
            self._trials = tried = runners.Trials(
                workers.provider, self._worker, [b.request for b in self._batches]
            )
            workers.provider.check_with([tried.first])
            # The provider lets forks make a first batch before it turns to the service. If every
            # batch waits for the trials, there is no such batch, so it begins at once.
            if not any(batch.splits for batch in self._batches):
                workers.provider.begin()
            self._decision = decided = Future[str]()
            decided.add_done_callback(functools.partial(_send_if_alive, own))
            decide = functools.partial(workers.decide, tried)
            threads.start("link", lambda: decided.set_result(decide()), decided.set_exception)

    def wait(self) -> Made:
        """Waits for the next batch, and takes it. After a timeout it is still the next.

        If a runner answers that the batch needs its stream, the pass goes back to streams.
        """
        while not (made := self._try_next()):
            pass
        if type(made.value) is NeedsItsStream:
            self._return_to_streams(runners.draws_from(made.value.path))
            return self.wait()
        with self._asking:
            self._batches.remove(cast(_Batch, made.slot))
        return made

    def _try_next(self) -> Made | None:
        """Waits for one more answer, and returns its batch, or None if that is not yet whole."""
        pool, first = self._workers.stream_pool, self._batches[0]
        # A batch without splits has not been sent, because it is waiting for the decision.
        if not first.splits:
            assert self._decision
            pool.await_(self._decision, self._options.timeout_s)
            self.send()
        with self._asking:
            ready = [first] if self._options.is_in_order else [b for b in self._batches if b.splits]
        if self._any_runner:
            batch = cast(_Batch, self._any_runner.wait(ready))
        else:
            awaited = {batch.awaited: batch for batch in ready}
            batch = awaited[pool.insist(list(awaited), self._options.timeout_s)]
        if not self._any_runner or batch.stream:
            return _from_its_stream(batch)
        with self._asking:
            return self._any_runner.finished(batch)

    def end_unused_streams(self) -> None:
        """Ends the streams' runners once they owe no batch, and no later one can need them."""
        # A dataset with an unseeded generator keeps its streams, in case a later batch draws from
        # that.
        is_unused = self._any_runner and self._streams and not self._trials.unseeded
        if is_unused and not any(batch.stream for batch in self._batches):
            self._streams = []
            self._workers.stream_pool.close()

    def cancel(self) -> None:
        """Drops all batches, with no lock: the garbage collector may call it in any thread."""
        self._batches, self._undecided = collections.deque(), collections.deque()
        for stream in self._streams:
            stream.window.cancel()
        if self._any_runner:
            self._any_runner.cancel()

    def _return_to_streams(self, why: str) -> None:
        """Reverses the decision, since a batch has drawn from a generator that torch does not seed.

        The batches that other runners have made meanwhile have drawn from no such generator. So the
        streams' copies of those generators are still in the state that torch's workers would have.
        """
        with self._asking:
            self._workers.note_streams(why)
            self._decision = Future()
            self._decision.set_result(why)
            assert self._any_runner
            self._any_runner.cancel()
            self._any_runner = None
            self._undecided = collections.deque(b for b in self._batches if not b.stream)
            self.send()

    def send(self) -> None:
        """Sends the batches to runners, up to the first that has to wait for the decision."""
        with self._asking:
            decision, undecided = self._decision, self._undecided
            while undecided:
                if not self._passes and undecided[0].number < (self._stream_batches or 0):
                    self._ask_stream(undecided.popleft())
                # If the trials have failed, nothing is sent, and `_try_next` raises their error.
                elif not (decision and decision.done()) or decision.exception():
                    break
                elif decision.result():
                    self._ask_stream(undecided.popleft())
                else:
                    self._ask_any_runner(undecided.popleft())
            if self._any_runner:
                self._any_runner.send()

    def _ask_stream(self, batch: _Batch) -> None:
        """Asks one of the streams for a batch."""
        batch.stream, indices = self._stream_for(batch), batch.request.indices
        probe = functools.partial(runners.first_samples_probe, self._worker, [batch.request])
        batch.splits = [batch.stream.ask(1, probe, indices, functools.partial(name, indices))]

    def _stream_for(self, batch: _Batch) -> WorkerStream:
        """The stream whose turn it is, or with `in_order=False` the least busy one."""
        turn = batch.number % len(self._streams)
        if self._options.is_in_order:
            return self._streams[turn]
        owed = collections.Counter(
            b.stream for b in self._batches if b.splits and not b.awaited.is_done
        )
        return min(self._streams[turn:] + self._streams[:turn], key=owed.__getitem__)

    def _ask_any_runner(self, batch: _Batch) -> None:
        """Queues a batch for whichever runner is free. The first call starts the pool of those."""
        if not self._any_runner:
            pool = self._workers.new_pool()
            self._any_runner = BatchWindow(pool, self._options, checks_splits=True)
        worker = self._worker._replace(id=batch.number % self._workers.count)
        batch.wrap = functools.partial(
            AnyRunnerBatch, worker=worker, shared=self._shared, unseeded=self._trials.unseeded
        )
        self._any_runner.add(batch)


def _from_its_stream(batch: _Batch) -> Made:
    """Takes a finished batch, or the error in its place, from the stream that has made it."""
    assert batch.stream
    split = batch.splits[0]
    batch.was_remote = split.worker >= 0
    if split.error:
        batch.stream.window.drop(split)
        return Made(batch, split, error=split.error)
    (item,) = batch.stream.take(split).items
    if failure := item.failure:
        error = failures.rebuild(failure, split.name(failure.position), split.where)
        return Made(batch, split, error=error)
    return Made(batch, split, item.batch)


def _send_if_alive(own: weakref.ref[MapBatches], _: object) -> None:
    """Sends the batches that have waited for the decision, unless their queue has been dropped."""
    if (alive := own()) is not None:
        alive.send()


def _as_integers(indices: Any) -> list[int]:
    """A batch's indices as integers, or none if they are other keys."""
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return []
