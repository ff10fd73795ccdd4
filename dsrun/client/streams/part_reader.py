"""Reads one part of an epoch from its runner."""

from __future__ import annotations

import math
import socket
import time

import msgspec
import numpy as np

from dsrun.bounded import BoundedDict
from dsrun.client.connection import NoRunnerError, WorkerConnection
from dsrun.client.streams.lease import EpochLease
from dsrun.client.streams.ledger import Ledger
from dsrun.client.streams.prefetch_buffer import PrefetchBuffer
from dsrun.errors import ServiceUnavailableError
from dsrun.net import blobs, codec, network
from dsrun.net.arrays import Batch
from dsrun.net.buffers import Receiver
from dsrun.net.channel import Channel
from dsrun.net.messages.data import Credit, Elements, EndOfPart, NeedConstant, OpenStream, Ready
from dsrun.net.messages.status import WorkerInfo

_RETRY_S = 0.1
_STUCK_FACTOR = 5
_reached: BoundedDict[str, bool] = BoundedDict(10_000)  # Gateways that have let this process in.


class Patience:
    """How long one of an epoch's runners may be silent: far longer than any has been so far.

    Before the first answer, nothing tells a hang from a large shuffle buffer that is filling.
    """

    def __init__(self) -> None:
        self.limit_s = math.inf

    def note(self, silence_s: float) -> None:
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
        ledger: Ledger | None,
        patience: Patience,
    ) -> None:
        self._ledger, self._patience = ledger, patience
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

    def run(self) -> bool | None:
        """True at the part's end, False if the connection broke, and None if no more is needed.

        Raises NoRunnerError, and the pipeline's own errors as they are.
        """
        try:
            channel = self._connect()
            return self._read(channel) if channel else None
        except OSError:
            return False
        finally:
            self.close()

    def _connect(self) -> Channel | None:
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

    def _read(self, channel: Channel) -> bool | None:
        meter, self._asked_at = self._meter, None
        receiver = Receiver(channel, self._source.session.buffers, self.worker.rank)
        while (credit := self._buffer.reserve(self.inlet)) is not None:
            self._asked_at = meter.waited_s
            if credit:
                grant = Credit(credit, receiver.link.s_per_byte)
                channel.send(grant, offers=receiver.offers(self.inlet.asked))
            message = self._connection.expect(channel, Elements, EndOfPart)
            assert isinstance(message, (Elements, EndOfPart))
            self._patience.note(self.silence_s)
            self._asked_at = None
            if message.dropped and self._ledger:
                self._ledger.note_dropped(message.dropped)
            if isinstance(message, EndOfPart):
                receiver.finish()
                return True
            start = time.monotonic()
            encoded = receiver.read(message.layout)
            took_s, size_bytes = time.monotonic() - start, encoded.size_bytes
            meter.bytes += size_bytes
            meter.receiving_s += took_s
            if message.marks:  # Before the elements count as delivered.
                self._lease.note_marks(message.marks)
            arrays = codec.decode_arrays(encoded, self._source.dtypes)
            self._deliver(arrays, message.count, size_bytes)
            del encoded, arrays
        return None

    def _deliver(self, arrays: list[np.ndarray], count: int, size_bytes: int) -> None:
        whole = self._source.whole
        if not (ledger := self._ledger):
            self._buffer.deliver(self.inlet, Batch(arrays, count, whole), size_bytes)
            return
        with ledger.lock:
            if self._buffer.deliver(self.inlet, Batch(arrays[:-1], count, whole), size_bytes):
                ledger.note(arrays[-1], count)

    def _unreachable(self, error: Exception) -> ServiceUnavailableError:
        if isinstance(error, ServiceUnavailableError):
            return error
        cause = network.describe(error, self._source.session.config.timeout)
        return ServiceUnavailableError(
            f"{socket.gethostname()} can't reach {self.worker.label}: {cause}. Check the "
            "firewall, and see `dsrun status`."
        )

    def close(self) -> None:
        self._connection.close()
