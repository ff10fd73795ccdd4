"""One rank's side of one pipeline on the service, over all of its epochs."""

from __future__ import annotations

import collections
import dataclasses
import os
import socket
import weakref

import tensorflow as tf

from dsrun.client import files
from dsrun.client.epoch import EpochReader, Share
from dsrun.client.job import Source
from dsrun.client.target import Target
from dsrun.engine.rpc import Dispatcher
from dsrun.engine.transfer import Transfer
from dsrun.errors import ConfigError
from dsrun.plan.planner import Plan
from dsrun.plan.program import Program
from dsrun.protocol.connection import Connection
from dsrun.protocol.placement import Placement

# A wider window keeps more requests in flight, and leaves more over at the end of an epoch.
_WIDEST_WINDOW = 4

ALONE = Placement(0, 1, "caller")

_sent: collections.Counter[tuple[str, int]] = collections.Counter()


def announce(
    target: Target,
    plan: Plan,
    transfer: Transfer,
    place: Placement = ALONE,
    lockstep: bool = False,
    job_name: str | None = None,
) -> Source:
    """Tell the service about a stream, which lasts as long as the result does.

    `place` is among the ranks that share the stream. They are awaited at the first read.
    """
    program, timeout_s = Program(plan, transfer), target.config.timeout
    with Dispatcher.of(target.dispatcher, timeout_s) as dispatcher:
        files.check_readable(plan.paths, dispatcher, target.workers, timeout_s)
        while program.constants:
            name, graph = program.constants.popitem()
            if not dispatcher.has(name):
                dispatcher.register(name, graph)
    pipeline = f"{plan.fingerprint}/{plan.setting.divided}/{transfer.compress}/{transfer.use_lane}"
    _sent[pipeline, place.rank] += 1
    session = Connection(target.config)
    try:
        member = session.call(
            "announce",
            name=job_name,
            cached=transfer.cached,
            compress=transfer.compress,
            rank=place.rank,
            size=place.size,
            dispatcher=target.dispatcher["index"],
            job=f"name/{job_name}" if job_name else place.job_id,
            pipeline=pipeline,
            shards=plan.shards,
            lockstep=lockstep,
            seeds=plan.seeds,
            origin=[socket.gethostname(), os.getppid(), os.getpid(), _sent[pipeline, place.rank]],
        )["member"]
    except BaseException:
        session.close()
        raise
    source = Source(target.config, member, program, transfer)
    weakref.finalize(source, session.close)
    return source


class Stream:
    def __init__(
        self, source: Source, place: Placement, lockstep: bool, total: int, trainer_id: str
    ) -> None:
        """`total` is the tf.data cardinality of an epoch over all ranks."""
        self.transfer = source.transfer
        self._source = source
        self._place = place
        self._lockstep = lockstep
        self._total = total
        self._trainer_id = trainer_id
        self._even = self._opened = False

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
        if self._trainer_id and self._opened:
            raise ConfigError(
                "A dataset with trainer_id is one endless stream, and can be iterated only once. "
                "Keep the first iterator, or send the dataset again to go on from where it is."
            )
        self._opened = True
        share = Share(expected=self.cardinality, trainer_id=self._trainer_id)
        if self._place.size > 1 and self.cardinality >= 0:
            reports = self._lockstep and self._place.rank == 0
            left_over = self._total % self._place.size * reports
            share = dataclasses.replace(share, quota=self.cardinality, left_over=left_over)
        elif self._lockstep and self._total == tf.data.UNKNOWN_CARDINALITY:
            share = Share(window=min(self._source.config.workers_per_dispatcher, _WIDEST_WINDOW))
        return EpochReader(self._source, share)
