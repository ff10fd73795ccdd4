"""Keeps one rank reading the right workers, while they come and go and the service restarts."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Mapping

import msgspec

from dsrun import logs
from dsrun.client.connection import NoRunnerError, WorkerList
from dsrun.client.streams.lease import EpochLease, Source
from dsrun.client.streams.ledger import Ledger
from dsrun.client.streams.part_reader import PartReader, Patience
from dsrun.client.streams.prefetch_buffer import PrefetchBuffer
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.calls import Connection
from dsrun.net.messages.status import Loss, WorkerInfo
from dsrun.net.messages.trainers import AwaitStep, FinishedPart, PollAssignments
from dsrun.process import threads

log = logging.getLogger("dsrun")

POLL_S = 1.0  # How soon a worker that joins is read.
_URGENT_POLL_S = 0.1
_URGENT_S = 5.0  # After a loss, while its worker is being restarted.
# If a worker's agent is heard this long after the worker stopped answering this rank, the worker
# is alive and the fault is in the network.
_UNREACHABLE_S = 3.0
_NOTICED_S = 0.05 * POLL_S


class AssignmentWatcher:
    """Polls the coordinator for an epoch's parts, and has one reader for each."""

    def __init__(
        self,
        source: Source,
        buffer: PrefetchBuffer,
        ledger: Ledger | None,
        *,
        in_step: bool,
        number: int | None = None,
    ) -> None:
        """An exact stream has a `ledger`. `number` names an epoch that a loaded state has begun."""
        self.begun = threading.Event()
        self.number = number
        self._ledger = ledger
        self.is_lossy = False
        self.unreachable: ServiceUnavailableError | None = None
        self._without_runner: set[str] = set()  # The workers that could not start one.
        self._source = source
        self._lock = source.membership.lock
        self._buffer = buffer
        self._in_step = in_step
        self._lease = EpochLease(source)
        self._closed = False
        self._wake = threading.Event()
        self._polling = threading.Lock()
        # By the part's number and its worker's incarnation.
        self._readers: WorkerList[tuple[int, str], PartReader] = WorkerList()
        self._finished: list[FinishedPart] = []  # That the coordinator has yet to hear of.
        self._version: int | None = None
        self._logged: set[int] = set()  # Losses.
        self._asked = self._answered = 0  # The coordinator's requests for a receipt.
        self._has_history = False
        self._urgent_until = self._waited_s = 0.0
        self._patience = Patience()
        with self._lock:
            source.membership.suspensions.add(self._suspend)
        self._buffer.spawn(self._run)

    def _run(self) -> None:
        try:
            self._follow_each_coordinator()
        except Exception as error:
            self._buffer.fail(error)  # First, so that the trainer finds it when it is let through.
        self.begun.set()

    def _follow_each_coordinator(self) -> None:
        while True:
            with self._lock:
                if self._closed:
                    return
                self._lease = EpochLease(self._source, self._lease.history)
                connections = self._source.session.connections
            try:
                self._follow(self._lease)
            except ServiceUnavailableError as error:
                self._suspend()
                if not self._closed:
                    self._source.membership.await_return(error, connections, lambda: self._closed)

    def _follow(self, lease: EpochLease) -> None:
        lease.open(self.number)
        self._has_history = True
        with self._polling:
            self._is_resumed = self.number is not None
            self._readers, self._finished, self._version = WorkerList(), [], None
            self._logged, self._asked, self._answered = set(), 0, 0
            self.number = self._source.session.meter.epoch = lease.epoch.number
        self._poll(lease)
        self.begun.set()
        if self._in_step:
            self._buffer.spawn(self._keep_step, lease)
        while not self._closed:
            is_calm = self._readers and time.monotonic() > self._urgent_until
            self._wake.wait(POLL_S if is_calm else _URGENT_POLL_S)
            self._wake.clear()
            if not self._closed:
                self._poll(lease)

    def _poll(self, lease: EpochLease) -> None:
        with self._polling:
            if self._ledger:
                self._give_up_stuck_parts(lease)
            self._poll_once(lease)
            while self._finished or self._answered < self._asked:  # An answer can call for more.
                self._poll_once(lease)

    def _poll_once(self, lease: EpochLease) -> None:
        """Report the parts that are finished, and start or stop readers as the answer says."""
        with self._lock:
            finished, self._finished = self._finished, []
        failing = [r for r in self._readers.connections() if r.failure and r.inlet.is_open]
        epoch, ranks = lease.epoch, [reader.worker.rank for reader in failing]
        poll = PollAssignments(epoch.key, epoch.reader, self._version, finished, ranks)
        before_s, self._waited_s = self._waited_s, self._source.session.meter.waited_s
        poll.has_waited = self._waited_s - before_s > _NOTICED_S
        if self._ledger:
            poll.settled, poll.lows = self._ledger.settle()
            if self._answered < self._asked:
                poll.received, poll.asked = self._ledger.received(), self._asked
        answer = lease.coordinator.call(poll)
        self._answered = self._asked
        for done in finished:
            self._readers.by_key.pop((done.part, done.incarnation), None)
        for reader, silent_s in zip(failing, answer.silent_s):
            self._give_up_if_unreachable(lease, reader, silent_s)
        if answer.parts is not None:
            self._read_exactly(lease, answer.parts)
            self._log_losses(answer.losses)
            self._version, self._asked = answer.version, answer.asked
        if self._ledger and answer.settled:
            self._ledger.note_settled(answer.settled)
        with self._lock:
            if not (self._finished or lease.closed.is_set()):
                self._buffer.complete(answer.complete)

    def _read_exactly(self, lease: EpochLease, parts: Mapping[int, WorkerInfo]) -> None:
        def start(key: tuple[int, str], worker: WorkerInfo) -> PartReader:
            reader = PartReader(lease, key[0], worker, self._buffer, self._ledger, self._patience)
            self._buffer.spawn(self._read, lease, reader)
            return reader

        with self._lock:
            if not (lease.closed.is_set() or self._closed):
                wanted = {(number, worker.incarnation): worker for number, worker in parts.items()}
                self._readers.follow(wanted, start, lambda r: self._finish(lease, r, ended=False))

    def _read(self, lease: EpochLease, reader: PartReader) -> None:
        try:
            ended = reader.run()
        except NoRunnerError as error:
            ended = False  # The coordinator then gives the part to another worker.
            self._without_runner.add(reader.worker.incarnation)
            if all(w.incarnation in self._without_runner for w in self._source.session.serving()):
                self.unreachable = error
        if ended is not None:
            self._finish(lease, reader, ended=ended)

    def _finish(self, lease: EpochLease, reader: PartReader, *, ended: bool) -> None:
        reader.close()
        inlet = reader.inlet
        with self._lock:
            if inlet.is_open and not ended:  # First: without inlets, a complete epoch ends.
                self._buffer.complete(False)
                self.is_lossy |= inlet.received > 0 and not self._ledger
            if self._buffer.close_inlet(inlet) and not lease.closed.is_set():
                self._finished.append(FinishedPart(reader.part, reader.worker.incarnation, ended))
        if not ended:
            self._urgent_until = time.monotonic() + _URGENT_S
        self._wake.set()

    def _give_up_if_unreachable(
        self, lease: EpochLease, reader: PartReader, silent_s: float
    ) -> None:
        failure = reader.failure
        if failure and time.monotonic() - silent_s - reader.failing_since > _UNREACHABLE_S:
            if not reader.was_ever_reached:  # A firewall, most likely, and that will not pass.
                raise failure
            log.warning("%s This epoch goes on without it.", failure)
            self.unreachable = failure
            self._finish(lease, reader, ended=False)

    def _give_up_stuck_parts(self, lease: EpochLease) -> None:
        """Reports the parts that seem to hang as lost, so that others make what they owe."""
        limit_s = max(self._source.session.config.timeout / 2, self._patience.limit_s)
        for reader in self._readers.connections():
            if reader.inlet.is_open and (silence_s := reader.silence_s) > limit_s:
                message = "The pipeline on %s has made no progress for %.0f s, and is replaced."
                log.warning(message, reader.worker.label, silence_s)
                self._patience.note(silence_s)  # If it was only slow, the next gets longer.
                self._finish(lease, reader, ended=False)

    def _log_losses(self, losses: Mapping[int, Loss]) -> None:
        logged, self._logged = self._logged, set(losses)
        self.is_lossy |= bool(losses)
        if self._source.task.trainer_id and self._version is None:
            if self._is_resumed:
                log.warning("The service was restarted, so this job's stream starts again.")
            return  # What a sweep lost before this trainer came is not this trainer's loss.
        for number, loss in losses.items():
            if number not in logged:
                self._urgent_until = time.monotonic() + _URGENT_S
                event = logs.event("loss", loss=msgspec.to_builtins(loss))
                log.warning("%s", loss.describe(), extra=event)

    def _keep_step(self, lease: EpochLease) -> None:
        session, epoch = self._source.session, lease.epoch
        try:
            polls = lease.own(Connection(session.config))
            while not lease.closed.is_set() and (progress := self._buffer.progress()):
                step = AwaitStep(epoch.key, epoch.reader, *progress, session.config.timeout)
                agreed = polls.call(step)
                if agreed.final:
                    self._poll(lease)  # A loss may be why the epoch ends.
                    lease.history.last_step = agreed.steps
                self._buffer.agree(agreed.steps, agreed.final)
        except ServiceUnavailableError:
            if not lease.closed.is_set():
                connections = session.connections
                self._wake.set()
                session.catch_up(lease.closed.is_set)
                if not lease.closed.is_set() and connections == session.connections:
                    raise

    def log_last_losses(self) -> None:
        """At the epoch's end, hear of any loss that has not been logged yet."""
        try:
            with self._polling:
                while self._finished:
                    self._poll_once(self._lease)
        except ServiceUnavailableError as error:
            if not self._ledger:
                log.warning("Epoch %s may have lost elements: %s", self.number, error)

    def _suspend(self) -> None:
        with self._lock:
            self._lease.close()
            self._stop_reading()
        self._wake.set()

    def _stop_reading(self) -> None:
        for reader in self._readers.connections():
            reader.close()
            if reader.inlet.is_open:
                self._buffer.complete(False)  # Or what was in flight would be lost in silence.
            self._buffer.close_inlet(reader.inlet)
        is_needed = self._source.membership.is_shared or not self._closed
        if self._ledger and self._has_history and is_needed:
            self._lease.history.received = self._ledger.received()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._stop_reading()
            self._source.membership.suspensions.discard(self._suspend)
            self._lease.history.open = False
            if self._ledger and self._lease.is_open and self._source.membership.is_shared:
                threads.start("farewell", self._say_farewell, lambda error: None)
            else:
                self._lease.close()
        self._wake.set()
        self.begun.set()

    def _say_farewell(self) -> None:
        """A part that is lost later must not give the other ranks what this one has had."""
        lease = self._lease
        with contextlib.suppress(DsrunError), self._polling, contextlib.closing(lease):
            if lease.is_open:
                key, reader, received = lease.epoch.key, lease.epoch.reader, lease.history.received
                lease.coordinator.call(
                    PollAssignments(key, reader, self._version, received=received)
                )
        self._wake.set()
