"""One rank's side of one pipeline on the service, over all of its epochs."""

from __future__ import annotations

import dataclasses
import math
import os
import socket
import weakref

import tensorflow as tf

from dsrun.bounded import BoundedDict
from dsrun.client.streams import files
from dsrun.client.streams.epoch_reader import EpochReader, Share
from dsrun.client.streams.lease import Source
from dsrun.client.streams.membership import Membership
from dsrun.client.target import ALONE, Target
from dsrun.config.placement import Placement
from dsrun.errors import ConfigError, PipelineError
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan.planner import Plan
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.frameworks.tensorflow.private import worker_error
from dsrun.net.messages.data import ConstantValue, Failure, StartTask
from dsrun.net.messages.trainers import StreamSpec

# A wider window keeps more requests in flight, and leaves more over at the end of an epoch.
_WIDEST_WINDOW = 4

# How often this process has sent each pipeline as each rank, to pair up the ranks' calls.
_sent: BoundedDict[tuple[str, int], int] = BoundedDict(10_000)


@dataclasses.dataclass(frozen=True)
class Reading:
    """How a stream is read. `place` is among the ranks that share it."""

    place: Placement = ALONE
    lockstep: bool = False
    job_name: str | None = None
    trainer_id: str = ""
    total: int = tf.data.UNKNOWN_CARDINALITY  # Of an epoch, over all ranks.
    endless: bool = False
    by_tensorflow: bool = False


def announce(
    target: Target, plan: Plan, program: Program, transfer: Transfer, reading: Reading
) -> Source:
    """Tell the service about a stream, which lasts as long as the result does.

    The other ranks are awaited at the first read.
    """
    place, job_name = reading.place, reading.job_name
    pipeline = f"{plan.fingerprint}/{plan.setting.divided}/{plan.setting.optimize}"
    _sent[pipeline, place.rank] = count = _sent.get((pipeline, place.rank), 0) + 1
    stream = StreamSpec(
        rank=place.rank,
        size=place.size,
        dispatcher=target.group,
        job=f"name/{job_name}" if job_name else place.job_id,
        pipeline=pipeline,
        origin=(socket.gethostname(), os.getppid(), os.getpid(), count),
        shards=plan.shards,
        seeds=plan.seeds,
        name=job_name,
        is_sweep=bool(reading.trainer_id),
        compress=transfer.compression == "snappy",
        lockstep=reading.lockstep,
        divided=plan.setting.divided,
        endless=reading.endless,
        total=reading.total,
        by_tensorflow=reading.by_tensorflow,
    )
    name = "/".join(filter(None, [job_name, reading.trainer_id])) or plan.fingerprint[:6]
    membership = Membership(target, name, stream)
    types = [dtype.as_datatype_enum for dtype in transfer.carriers]
    constants = {
        digest: (ConstantValue(constant.type, constant.shape), constant.content)
        for digest, constant in program.constants.items()
    }
    task = StartTask(
        "", types, transfer.packing, transfer.compression, reading.trainer_id, list(constants)
    )
    dtypes = [dtype.as_numpy_dtype for dtype in transfer.carriers]
    source = Source(membership, program.for_epoch, task, constants, dtypes, _rebuild_error)
    close = weakref.finalize(source, membership.session.close)
    try:
        files.check_readable(plan.paths, membership.session)
    except BaseException:
        close()
        raise
    return source


def _rebuild_error(failure: Failure, worker: str) -> Exception:
    text = f"On {worker}: {failure.summary}"
    return worker_error(failure.code, text) if failure.code else PipelineError(text)


class Stream:
    """Opens each of a stream's epochs, with this rank's share of it."""

    def __init__(self, source: Source, transfer: Transfer, reading: Reading) -> None:
        self.transfer = transfer
        self.meter = source.session.meter
        self._source = source
        self._place = reading.place
        self._lockstep = reading.lockstep
        self._total = reading.total
        self._trainer_id = reading.trainer_id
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
        share = Share(expected=self.cardinality)
        if self._place.size > 1 and self.cardinality >= 0:
            reports = self._lockstep and self._place.rank == 0
            left_over = self._total % self._place.size * reports
            share = dataclasses.replace(share, quota=self.cardinality, left_over=left_over)
            if self._lockstep:  # A quota alone would not keep them in step through a loss.
                share = dataclasses.replace(share, window=math.inf)
        elif self._lockstep and self._total == tf.data.UNKNOWN_CARDINALITY:
            workers = self._source.session.config.workers_per_dispatcher
            share = Share(window=min(workers, _WIDEST_WINDOW))
        return EpochReader(self._source, share)
