"""Keeps one rank reading the right workers, while they come and go and the service restarts.

A *part* is one worker's share of an epoch, which a *runner* process on that worker makes.
`AssignmentWatcher` asks the coordinator which parts there are, and runs a `PartReader` for each, in
a thread. A reader grants its runner *credit*, the number of elements that it may send, and puts
those into its *inlet* of the prefetch buffer. A *lease* is this rank's hold on the epoch at one
coordinator, and a *receipt* lists the examples that the rank has received.
"""

from __future__ import annotations

import contextlib
import enum
import logging
import math
import socket
import threading
import time
from collections.abc import Mapping

import msgspec
import numpy as np

from dsrun import logs
from dsrun.bounded import BoundedDict
from dsrun.client.connection import NoRunnerError, WorkerConnection, WorkerList
from dsrun.client.streams.delivery_log import DeliveryLog
from dsrun.client.streams.membership import AnnouncedStream, EpochLease
from dsrun.client.streams.prefetch_buffer import PrefetchBuffer
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net import blobs, codec, network
from dsrun.net.arrays import Batch
from dsrun.net.buffers import Receiver
from dsrun.net.calls import Connection
from dsrun.net.channel import ENDINGS, Channel
from dsrun.net.messages.data import Credit, Elements, EndOfPart, NeedConstant, OpenStream, Ready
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
_NOTICED_S = 0.05 * POLL_S  # A shorter wait for data between two polls counts as none.
_RETRY_S = 0.1
_STUCK_FACTOR = 5

_reached: BoundedDict[str, bool] = BoundedDict(10_000)  # Gateways that have let this process in.


class PartOutcome(enum.Enum):
    """Why a PartReader has stopped."""

    ENDED = enum.auto()  # The runner has sent the part's last element.
    BROKEN = enum.auto()  # The connection broke.
    UNNEEDED = enum.auto()  # The rank wants no more of the part.


class AssignmentWatcher:
    """Polls the coordinator for an epoch's parts, and has one reader for each."""

    def __init__(
        self,
        source: AnnouncedStream,
        buffer: PrefetchBuffer,
        deliveries: DeliveryLog | None,
        *,
        in_step: bool,
        number: int | None = None,
    ) -> None:
        """Start to read an epoch in the background.

        Only an exact stream, whose examples are tracked, has `deliveries`. With `in_step`, all
        ranks agree on each step. `number` names an epoch that a loaded state has begun.
        """
        self.begun = threading.Event()  # Set once the epoch is open, or never will be.
        self.number = number
        self.is_lossy = False  # Some of the epoch's data may be lost.
        self.unreachable: ServiceUnavailableError | None = None  # To raise if no data comes.
        self._deliveries = deliveries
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
        self._version: int | None = None  # Of the list of parts that it last got.
        self._logged: set[int] = set()  # The numbers of losses.
        self._asked = self._answered = 0  # The coordinator's requests for a receipt.
        self._has_opened = False
        self._urgent_until = self._waited_s = 0.0
        self._silence_limit = SilenceLimit()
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
        """Read the epoch until it is closed, opening it again whenever the service is back."""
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
        """Open the epoch at the present coordinator, and poll that until the epoch is closed."""
        lease.open(self.number)
        self._has_opened = True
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
        """Poll the coordinator, and again for as long as there is something to tell it."""
        with self._polling:
            if self._deliveries:
                self._give_up_stuck_parts(lease)
            self._poll_once(lease)
            while self._finished or self._answered < self._asked:  # An answer can call for more.
                self._poll_once(lease)

    def _poll_once(self, lease: EpochLease) -> None:
        """Report the parts that are finished, and start or stop readers as the answer says.

        The poll also says whether the trainer has waited for data since the last poll. An exact
        stream adds what is *settled*: the examples consumed so long ago that every state saved from
        here on has them. `lows` are the positions before which all is settled. The answer brings
        what other ranks have settled.
        """
        with self._lock:
            finished, self._finished = self._finished, []
        failing = [r for r in self._readers.connections() if r.failure and r.inlet.is_open]
        epoch, ranks = lease.epoch, [reader.worker.rank for reader in failing]
        poll = PollAssignments(epoch.key, epoch.reader, self._version, finished, ranks)
        before_s, self._waited_s = self._waited_s, self._source.session.meter.waited_s
        poll.has_waited = self._waited_s - before_s > _NOTICED_S
        if self._deliveries:
            poll.settled, poll.lows = self._deliveries.settle()
            if self._answered < self._asked:
                poll.received, poll.asked = self._deliveries.receipt(), self._asked
        answer = lease.coordinator.call(poll)
        self._answered = self._asked
        for done in finished:
            self._readers.by_key.pop((done.part, done.incarnation), None)
        for reader, silent_s in zip(failing, answer.silent_s):
            self._give_up_if_unreachable(lease, reader, silent_s)
        if answer.parts is not None:
            self._match_readers(lease, answer.parts)
            self._log_losses(answer.losses)
            self._version, self._asked = answer.version, answer.asked
        if self._deliveries and answer.settled:
            self._deliveries.note_settled(answer.settled)
        with self._lock:
            if not (self._finished or lease.closed.is_set()):
                self._buffer.complete(answer.complete)

    def _match_readers(self, lease: EpochLease, parts: Mapping[int, WorkerInfo]) -> None:
        """Start a reader for each of these parts that has none, and stop all other readers."""

        def start(key: tuple[int, str], worker: WorkerInfo) -> PartReader:
            reader = PartReader(
                lease, key[0], worker, self._buffer, self._deliveries, self._silence_limit
            )
            self._buffer.spawn(self._read, lease, reader)
            return reader

        with self._lock:
            if not (lease.closed.is_set() or self._closed):
                wanted = {(number, worker.incarnation): worker for number, worker in parts.items()}
                self._readers.follow(wanted, start, lambda r: self._finish(lease, r, ended=False))

    def _read(self, lease: EpochLease, reader: PartReader) -> None:
        """Run a part's reader in this thread, and report how it has stopped."""
        try:
            outcome = reader.run()
        except NoRunnerError as error:
            outcome = PartOutcome.BROKEN  # The coordinator then gives the part to another worker.
            self._without_runner.add(reader.worker.incarnation)
            if all(w.incarnation in self._without_runner for w in self._source.session.serving()):
                self.unreachable = error
        if outcome is not PartOutcome.UNNEEDED:
            self._finish(lease, reader, ended=outcome is PartOutcome.ENDED)

    def _finish(self, lease: EpochLease, reader: PartReader, *, ended: bool) -> None:
        """Stop a reader, and note for the next poll that its part has `ended` or is broken.

        A broken part first withdraws the buffer's mark that the epoch is complete. Otherwise,
        closing the last inlet would end the epoch before the coordinator has heard of the break.
        """
        reader.close()
        inlet = reader.inlet
        with self._lock:
            if inlet.is_open and not ended:  # First: without inlets, a complete epoch ends.
                self._buffer.complete(False)
                self.is_lossy |= inlet.received > 0 and not self._deliveries
            if self._buffer.close_inlet(inlet) and not lease.closed.is_set():
                self._finished.append(FinishedPart(reader.part, reader.worker.incarnation, ended))
        if not ended:
            self._urgent_until = time.monotonic() + _URGENT_S
        self._wake.set()

    def _give_up_if_unreachable(
        self, lease: EpochLease, reader: PartReader, silent_s: float
    ) -> None:
        """Give up a worker that this rank can't reach, though the coordinator still hears its
        agent.

        `silent_s` is how long ago it last did. If this process has never reached that worker, it
        raises.
        """
        failure = reader.failure
        if failure and time.monotonic() - silent_s - reader.failing_since > _UNREACHABLE_S:
            if not reader.was_ever_reached:  # A firewall, most likely, and that will not pass.
                raise failure
            log.warning("%s This epoch goes on without it.", failure)
            self.unreachable = failure
            self._finish(lease, reader, ended=False)

    def _give_up_stuck_parts(self, lease: EpochLease) -> None:
        """Report the parts that seem to hang as lost, so that others make what they owe."""
        limit_s = max(self._source.session.config.timeout / 2, self._silence_limit.limit_s)
        for reader in self._readers.connections():
            if reader.inlet.is_open and (silence_s := reader.silence_s) > limit_s:
                message = "The pipeline on %s has made no progress for %.0f s, and is replaced."
                log.warning(message, reader.worker.label, silence_s)
                self._silence_limit.note(silence_s)  # If it was only slow, the next gets longer.
                self._finish(lease, reader, ended=False)

    def _log_losses(self, losses: Mapping[int, Loss]) -> None:
        """Warn of each loss of data that this rank has not warned of yet.

        A task with a `trainer_id` belongs to a sweep, in which several trainers share one running
        epoch. The losses in the first answer date from before this trainer joined, and are skipped.
        """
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
        """Tell the coordinator how many elements this rank has, and release those that all ranks
        have.

        If the coordinator is lost, the error is raised only if the lease is still open and the
        session has not connected again. A new lease starts this thread anew.
        """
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
        """At the epoch's end, report any parts still unreported, and log the losses in the answer.

        If every finished part has been reported, the coordinator is not asked.
        """
        try:
            with self._polling:
                while self._finished:
                    self._poll_once(self._lease)
        except ServiceUnavailableError as error:
            if not self._deliveries:
                log.warning("Epoch %s may have lost elements: %s", self.number, error)

    def _suspend(self) -> None:
        """Stop reading under the present coordinator, so that the epoch can go on at the next."""
        with self._lock:
            self._lease.close()
            self._stop_reading()
        self._wake.set()

    def _stop_reading(self) -> None:
        """Close all readers, and keep what was received for a new coordinator or other ranks."""
        for reader in self._readers.connections():
            reader.close()
            if reader.inlet.is_open:
                self._buffer.complete(False)  # Or what was in flight would be lost in silence.
            self._buffer.close_inlet(reader.inlet)
        is_needed = self._source.membership.is_shared or not self._closed
        if self._deliveries and self._has_opened and is_needed:
            self._lease.history.received = self._deliveries.receipt()

    def close(self) -> None:
        """Stop reading, and leave the epoch."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._stop_reading()
            self._source.membership.suspensions.discard(self._suspend)
            self._lease.history.open = False
            if self._deliveries and self._lease.is_open and self._source.membership.is_shared:
                threads.start("farewell", self._send_last_receipt, lambda error: None)
            else:
                self._lease.close()
        self._wake.set()
        self.begun.set()

    def _send_last_receipt(self) -> None:
        """Tell the coordinator what this rank has received, and then close the lease.

        A part that is lost later must not give the other ranks what this one has had.
        """
        lease = self._lease
        with contextlib.suppress(DsrunError), self._polling, contextlib.closing(lease):
            if lease.is_open:
                key, reader, received = lease.epoch.key, lease.epoch.reader, lease.history.received
                lease.coordinator.call(
                    PollAssignments(key, reader, self._version, received=received)
                )
        self._wake.set()


class SilenceLimit:
    """How long one of an epoch's runners may be silent: far longer than any has been so far.

    Before the first answer, nothing tells a hang from a large shuffle buffer that is filling.
    """

    def __init__(self) -> None:
        self.limit_s = math.inf

    def note(self, silence_s: float) -> None:
        """Raise the limit to a multiple of a silence that has been seen."""
        limit_s = _STUCK_FACTOR * silence_s
        self.limit_s = limit_s if self.limit_s == math.inf else max(self.limit_s, limit_s)


class PartReader:
    """Grants a runner credit, and puts the elements that it sends into the prefetch buffer."""

    def __init__(
        self,
        lease: EpochLease,
        part: int,
        worker: WorkerInfo,
        buffer: PrefetchBuffer,
        deliveries: DeliveryLog | None,
        silence_limit: SilenceLimit,
    ) -> None:
        self._deliveries, self._silence_limit = deliveries, silence_limit
        self.part, self.worker = part, worker
        self.inlet = buffer.open_inlet()
        self.failure: ServiceUnavailableError | None = None  # While it can't connect.
        self.failing_since = 0.0
        self._lease, self._source, self._buffer = lease, lease.source, buffer
        rebuild = lease.source.rebuild_error
        self._connection = WorkerConnection(worker, lambda failure: rebuild(failure, worker.label))
        self._meter = lease.source.session.meter
        self._asked_at: float | None = self._meter.waited_s

    @property
    def silence_s(self) -> float:
        """How long the trainer has waited for elements while the runner owed it an answer."""
        asked_at = self._asked_at
        return 0.0 if asked_at is None else self._meter.waited_s - asked_at

    @property
    def was_ever_reached(self) -> bool:
        return self.worker.route.gateway in _reached

    def run(self) -> PartOutcome:
        """Connect, and read until there is a reason to stop.

        Raises NoRunnerError, and the pipeline's own errors as they are.
        """
        try:
            channel = self._connect()
            return self._read(channel) if channel else PartOutcome.UNNEEDED
        except ENDINGS:
            return PartOutcome.BROKEN
        finally:
            self.close()

    def _connect(self) -> Channel | None:
        """Keep trying to start the part on its worker. Returns None if it is closed first."""
        while not self._connection.is_closed:
            try:
                channel = self._start_task()
            except NoRunnerError:
                raise
            except (OSError, ServiceUnavailableError) as error:
                # No element was under way, so trying again costs nothing.
                self.failing_since = self.failing_since or time.monotonic()
                self.failure = self._unreachable(error)
                time.sleep(_RETRY_S)
            else:
                self.failure = None
                return channel
        return None

    def _start_task(self) -> Channel:
        """Connect to the worker, and send its runner the graph and the constants that it lacks.

        The task's `proof` is the graph's digest, by which the runner checks the bytes that follow.
        """
        source, epoch, connection = self._source, self._lease.epoch, self._connection
        channel = connection.open(source.session.config, OpenStream(epoch.run))
        _reached[self.worker.route.gateway] = True
        self.failure = None  # The runner may take long to start, and that is not the network.
        name, graph = f"{epoch.key}/{self.part}", self._lease.graph
        task = msgspec.structs.replace(source.task, task=name, proof=blobs.proof_of([graph]))
        channel.send(task, [graph])
        while isinstance(need := connection.expect(channel, NeedConstant, Ready), NeedConstant):
            value, content = source.constants[need.name]
            channel.send(value, [content])
        return channel

    def _read(self, channel: Channel) -> PartOutcome:
        """Grant credit and receive elements, until the part ends or the rank wants no more.

        A grant offers a runner on this host blocks of memory to fill. A message's `dropped` lists
        examples that the pipeline has left out, and its `marks` say how far the runner has got in
        the input.
        """
        meter, self._asked_at = self._meter, None
        receiver = Receiver(channel, self._source.session.buffers, self.worker.rank)
        while (credit := self._buffer.reserve(self.inlet)) is not None:
            self._asked_at = meter.waited_s
            if credit:
                grant = Credit(credit, receiver.link.s_per_byte)
                channel.send(grant, offers=receiver.offers(self.inlet.asked))
            message = self._connection.expect(channel, Elements, EndOfPart)
            assert isinstance(message, (Elements, EndOfPart))
            self._silence_limit.note(self.silence_s)
            self._asked_at = None
            if message.dropped and self._deliveries:
                self._deliveries.note_dropped(message.dropped)
            if isinstance(message, EndOfPart):
                receiver.finish()
                return PartOutcome.ENDED
            start = time.monotonic()
            encoded = receiver.read(message.layout)
            took_s, size_bytes = time.monotonic() - start, encoded.size_bytes
            meter.bytes += size_bytes
            meter.receiving_s += took_s
            if message.marks:  # Before the elements count as delivered.
                self._lease.note_marks(message.marks)
            arrays = codec.decode_arrays(encoded, self._source.dtypes)
            self._deliver(arrays, message.count, size_bytes)
            del encoded, arrays  # Or this thread would hold their memory while it waits.
        return PartOutcome.UNNEEDED

    def _deliver(self, arrays: list[np.ndarray], count: int, size_bytes: int) -> None:
        """Put elements into the buffer, and an exact stream's labels into the log.

        In an exact stream, the last array holds the labels, which say what examples these are.
        The first `whole` arrays are not stacked, and belong to all of the elements.
        """
        whole = self._source.whole
        if not (deliveries := self._deliveries):
            self._buffer.deliver(self.inlet, Batch(arrays, count, whole), size_bytes)
            return
        with deliveries.lock:
            if self._buffer.deliver(self.inlet, Batch(arrays[:-1], count, whole), size_bytes):
                deliveries.note(arrays[-1], count)

    def _unreachable(self, error: Exception) -> ServiceUnavailableError:
        """The error to show a user for a failure to connect to the worker."""
        if isinstance(error, ServiceUnavailableError):
            return error
        cause = network.describe(error, self._source.session.config.timeout)
        return ServiceUnavailableError(
            f"{socket.gethostname()} can't reach {self.worker.label}: {cause}. Check the "
            "firewall, and see `dsrun status`."
        )

    def close(self) -> None:
        self._connection.close()
