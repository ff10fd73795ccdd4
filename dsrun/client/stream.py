"""One rank's side of one pipeline on the service, over all of its epochs."""

from __future__ import annotations

import collections
import os
import socket
import weakref
from typing import Any

import tensorflow as tf

from dsrun.client.epoch import EpochReader, Share
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import Transfer
from dsrun.plan.planner import Plan
from dsrun.plan.program import Program
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.protocol.connection import Connection
from dsrun.protocol.placement import Placement

# A wider window keeps more requests in flight, and leaves more over at the end of an epoch.
_WIDEST_WINDOW = 4

_sent: collections.Counter[tuple[str, int]] = collections.Counter()


class Stream:
    def __init__(
        self,
        config: TfDataServiceConfig,
        plan: Plan,
        transfer: Transfer,
        place: Placement,
        lockstep: bool,
        total: int,
    ) -> None:
        """`place` is among the ranks that share the stream; `total` is a tf.data cardinality."""
        self.transfer = transfer
        self._config = config
        self._plan = plan
        self._program = Program(plan, transfer)
        self._place = place
        self._lockstep = lockstep and place.size > 1
        self._total = total
        self._even = False
        self._member = ""

    def announce(self, dispatcher_index: int, dispatcher: Dispatcher, job: str) -> None:
        """Tell the service about this stream. The other ranks are awaited at the first read."""
        while self._program.constants:
            name, graph = self._program.constants.popitem()
            if not dispatcher.has(name):
                dispatcher.register(name, graph)
        pipeline = f"{self._plan.fingerprint}/{self._plan.setting.divided}/{self.transfer}"
        _sent[pipeline, self._place.rank] += 1
        origin: list[Any] = [socket.gethostname(), os.getppid(), os.getpid()]
        session = Connection(self._config)
        weakref.finalize(self, session.close)
        self._member = session.call(
            "announce",
            rank=self._place.rank,
            size=self._place.size,
            dispatcher=dispatcher_index,
            job=job,
            pipeline=pipeline,
            shards=self._plan.shards,
            lockstep=self._lockstep,
            seeds=self._plan.seeds,
            origin=[*origin, _sent[pipeline, self._place.rank]],
        )["member"]
        del self._plan  # It holds a copy of the in-memory data.

    @property
    def cardinality(self) -> int:
        """Of this rank's share."""
        rank, size = self._place.rank, self._place.size
        if size == 1 or self._total < 0:
            return self._total
        if self._lockstep:
            return self._total // size
        return len(range(rank, self._total, size)) if self._even else tf.data.UNKNOWN_CARDINALITY

    def share_evenly(self) -> int:
        """Give up first come, first served, for a reader that needs the same count each epoch."""
        self._even = True
        return self.cardinality

    def open(self) -> EpochReader:
        rank, size = self._place.rank, self._place.size
        share = Share(rank)
        if size > 1 and self.cardinality >= 0:
            left_over = self._total % size if self._lockstep and rank == 0 else 0
            share = Share(rank, quota=self.cardinality, left_over=left_over)
        elif self._lockstep and self._total == tf.data.UNKNOWN_CARDINALITY:
            share = Share(rank, window=min(self._config.workers_per_dispatcher, _WIDEST_WINDOW))
        return EpochReader(
            self._config, self._member, self._program.for_epoch, self.transfer, share
        )
