"""One rank's side of one pipeline on the service, over all of its epochs."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import socket
import weakref

import numpy as np
import tensorflow as tf

from dsrun.bounded import BoundedDict
from dsrun.client.streams import files
from dsrun.client.streams.epoch_reader import EpochReader, Share
from dsrun.client.streams.lease import Source
from dsrun.client.streams.membership import Membership
from dsrun.client.streams.state import State
from dsrun.client.target import ALONE, Target
from dsrun.config.placement import Placement
from dsrun.errors import PipelineError
from dsrun.frameworks.tensorflow.graph.transfer import Transfer
from dsrun.frameworks.tensorflow.plan import function_state
from dsrun.frameworks.tensorflow.plan.plan import Plan
from dsrun.frameworks.tensorflow.plan.program import Program
from dsrun.frameworks.tensorflow.private import worker_error
from dsrun.frameworks.tensorflow.trainer.passes import Reader
from dsrun.frameworks.tensorflow.trainer.peeks import Peeks
from dsrun.net.arrays import FLAT, TIMED
from dsrun.net.messages.data import Failure, StartTask
from dsrun.net.messages.trainers import EpochHistory, Seeds, StreamSpec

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
    is_asserted: bool = False  # The total rests on an assert_cardinality, which may be wrong.
    endless: bool = False
    by_tensorflow: bool = False
    compression: str | None = None
    launch: str | None = None  # Its id, where several of its processes may give one rank.

    def turns(self, before: int = 0) -> int:
        """How many elements this rank gets where the ranks take them in turn, if that is known.

        `before` is how many of the epoch's are gone already.
        """
        rank, size, total = self.place.rank, self.place.size, max(0, self.total - before)
        if self.total < 0:
            return self.total
        return total // size if self.lockstep else len(range(rank, total, size))

    def turns_after(self, state: State) -> int:
        """The same for the rest of an epoch that is under way."""
        turns = self.turns(state.before)
        return turns if turns < 0 else max(0, turns - state.taken)


def join(
    target: Target, plan: Plan, reading: Reading, seeds: Seeds, loaded: State | None
) -> Membership:
    """Tell the service about a stream. The other ranks are awaited at the first read."""
    place, job_name = reading.place, reading.job_name
    pipeline = f"{plan.fingerprint}/{plan.setting.divided}/{plan.setting.optimize}"
    _sent[pipeline, place.rank] = count = _sent.get((pipeline, place.rank), 0) + 1
    stream = StreamSpec(
        rank=place.rank,
        size=place.size,
        dispatcher=target.group,
        job=f"name/{job_name}" if job_name else place.job_id or reading.launch or "",
        pipeline=pipeline,
        origin=(socket.gethostname(), os.getppid(), os.getpid(), count),
        shards=plan.shards,
        seeds=seeds,
        name=job_name,
        is_sweep=bool(reading.trainer_id),
        compress=reading.compression == "snappy",
        lockstep=reading.lockstep,
        divided=plan.setting.divided,
        endless=reading.endless,
        is_exact=bool(plan.tracing.width),
        by_tensorflow=reading.by_tensorflow,
        is_ordered=bool(plan.skeleton),
        cycles=function_state.cycle_lengths(plan.original) if plan.skeleton else [],
        has_partners=reading.launch is not None,
    )
    if loaded:
        _resume(stream, loaded)
    name = "/".join(filter(None, [job_name, reading.trainer_id])) or plan.fingerprint[:6]
    membership = Membership(target, name, stream)
    try:
        files.check_readable(plan.paths, membership.session)
    except BaseException:
        membership.session.close()
        raise
    return membership


def _resume(stream: StreamSpec, state: State) -> None:
    """To the coordinator, a loaded state is as an epoch that a restart has broken off."""
    place = (state.epoch + 1, 0) if state.has_ended else (state.epoch, state.taken)
    is_in_step = stream.lockstep and not stream.is_ordered
    kind = "an ordered stream's state" if stream.is_ordered else "a state"
    stream.resumes = "epoch {} after {} elements".format(*place) if is_in_step else kind
    if not stream.is_ordered:
        stream.next_epoch = state.epoch + (state.is_under_way or state.has_ended)
        if stream.next_epoch > state.epoch:
            stream.history = {state.epoch: EpochHistory(state.is_under_way, received=state.receipt)}


def announce(
    target: Target,
    plan: Plan,
    program: Program,
    transfer: Transfer,
    reading: Reading,
    loaded: State | None = None,
) -> Source:
    """An unordered stream, which lasts as long as the result does."""
    types = [spec.dtype.as_datatype_enum for spec in transfer.rows]
    constants = {
        digest: (constant.value, constant.content) for digest, constant in program.constants.items()
    }
    task = StartTask(
        "",
        types,
        transfer.packing,
        transfer.compression,
        reading.trainer_id,
        {digest: value for digest, (value, _) in constants.items()},
        plan.modules,
        plan.tracing,
    )
    dtypes = [dtype.as_numpy_dtype for dtype in transfer.carriers]
    if plan.tracing.width:  # For the labels.
        dtypes.append(object if transfer.packing in (TIMED, FLAT) else np.uint8)
    membership = join(target, plan, reading, loaded.seeds if loaded else list(plan.seeds), loaded)
    gates = max(1, len(plan.heads))
    source = Source(
        membership,
        program.for_epoch,
        task,
        constants,
        dtypes,
        _rebuild_error,
        gates,
        transfer.whole,
    )
    weakref.finalize(source, membership.session.close)
    return source


def _rebuild_error(failure: Failure, worker: str) -> Exception:
    text = f"On {worker}: {failure.summary}"
    return worker_error(failure.code, text) if failure.code else PipelineError(text)


class Stream:
    """Opens each of a stream's epochs, with this rank's share of it."""

    def __init__(self, source: Source, transfer: Transfer, reading: Reading, start: State) -> None:
        self.transfer = transfer
        self.meter = source.session.meter
        self._source, self._reading = source, reading
        self._begun = start if start.is_under_way else None
        self._even = False
        whole = functools.partial(EpochReader, source, Share(expected=self.cardinality))
        self._peeks = Peeks(whole) if reading.trainer_id else None

    @property
    def seeds(self) -> Seeds:
        return self._source.membership.seeds

    @property
    def cardinality(self) -> int:
        """Of this rank's share."""
        reading = self._reading
        is_certain = reading.place.size == 1 or reading.total < 0 or reading.lockstep or self._even
        return reading.turns() if is_certain else tf.data.UNKNOWN_CARDINALITY

    @property
    def first_length(self) -> int:
        """The same for the next pass, which is shorter if it resumes an epoch."""
        is_shorter = self._begun and self.cardinality >= 0
        return (
            self._reading.turns_after(self._begun)
            if self._begun and is_shorter
            else self.cardinality
        )

    def share_evenly(self) -> int:
        """Give up first come, first served, for a reader that needs the same count each epoch."""
        self._even = True
        return self.cardinality

    def open(self) -> Reader:
        if self._peeks:
            return self._peeks.open()
        reading, length, begun, self._begun = self._reading, self.first_length, self._begun, None
        share, place = Share(expected=length), reading.place
        if place.size > 1 and length >= 0:
            reports = reading.lockstep and place.rank == 0
            left_over = (reading.total - (begun.before if begun else 0)) % place.size * reports
            share = dataclasses.replace(share, quota=length, left_over=left_over)
            if reading.lockstep:  # A quota alone would not keep them in step through a loss.
                checks = reports and reading.is_asserted
                share = dataclasses.replace(share, window=math.inf, checks_the_rest=checks)
        elif reading.lockstep and reading.total == tf.data.UNKNOWN_CARDINALITY:
            workers = self._source.session.config.workers_per_dispatcher
            share = Share(window=min(workers, _WIDEST_WINDOW))
        return EpochReader(self._source, share, (begun.epoch, begun.receipt) if begun else None)
