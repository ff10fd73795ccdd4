"""Registers this rank with the coordinator as a reader of a stream, ordered or unordered.

A *rank* is one process of the training job, and the *coordinator* is the service's central server.
A *stream* is one pipeline as the service delivers it, which several ranks may share. Its *plan*
says how the workers run it. The plan of an *ordered* stream, which keeps the local order, has a
`skeleton`. A *state* is a rank's saved place in a stream.
"""

from __future__ import annotations

import dataclasses
import os
import socket

import tensorflow as tf

from dsrun.bounded import BoundedDict
from dsrun.client.streams import files
from dsrun.client.streams.membership import Membership
from dsrun.client.streams.state import State
from dsrun.client.target import ALONE, Target
from dsrun.config.placement import Placement
from dsrun.frameworks.tensorflow.plan.common import function_state
from dsrun.frameworks.tensorflow.plan.common.plan import Plan
from dsrun.net.messages.trainers import EpochHistory, Seeds, StreamSpec

# How often this process has sent each pipeline as each rank. The coordinator uses the count to
# match one rank's nth call with the nth call of the others.
_sent: BoundedDict[tuple[str, int], int] = BoundedDict(10_000)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """How this rank reads a stream: with which other ranks, and how long an epoch is."""

    place: Placement = ALONE  # Among the ranks that share the stream.
    lockstep: bool = False  # Those ranks take equally many elements.
    job_name: str | None = None
    trainer_id: str = ""  # Set where several trainers all read the same endless stream.
    total: int = tf.data.UNKNOWN_CARDINALITY  # The elements of an epoch, over all ranks.
    is_asserted: bool = False  # The total rests on an assert_cardinality, which may be wrong.
    endless: bool = False
    by_tensorflow: bool = False  # TensorFlow's own workers and reader are used.
    compression: str | None = None
    # The id of this process's launch, if several of its processes may give the same rank, as under
    # model parallelism.
    launch: str | None = None

    def turns(self, before: int = 0) -> int:
        """How many elements of an epoch this rank gets, if the ranks take them in turn.

        `before` is how many of the epoch's elements are gone already. In lockstep, a last round
        that has too few for all ranks is left out. If the total is unknown or infinite, the result
        is tf.data's negative number for that.
        """
        rank, size, total = self.place.rank, self.place.size, max(0, self.total - before)
        if self.total < 0:
            return self.total
        return total // size if self.lockstep else len(range(rank, total, size))

    def turns_after(self, state: State) -> int:
        """How many elements this rank has left of the epoch that `state` is in, if known."""
        turns = self.turns(state.before)
        return turns if turns < 0 else max(0, turns - state.taken)


def join(
    target: Target, plan: Plan, reading: ReadOptions, seeds: Seeds, loaded: State | None
) -> Membership:
    """Tell the service about a stream, and check that its workers can read the pipeline's files.

    `seeds` are this rank's seeds for the pipeline's shuffles, and `loaded` is the state to go on
    from, if any. This does not wait for the other ranks, which happens at the first read.
    """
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
        is_exact=bool(plan.tracing.width),  # Its examples have ids, so a fault loses none.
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
    """Write into `stream` where a loaded state goes on.

    To the coordinator, that is like an epoch that a restart of the service has broken off.
    """
    place = (state.epoch + 1, 0) if state.has_ended else (state.epoch, state.taken)
    is_in_step = stream.lockstep and not stream.is_ordered
    kind = "an ordered stream's state" if stream.is_ordered else "a state"
    # Ranks can share a stream only if this text is the same for all. So it names the place only
    # where they must be at the same step.
    stream.resumes = "epoch {} after {} elements".format(*place) if is_in_step else kind
    if not stream.is_ordered:
        stream.next_epoch = state.epoch
        if state.is_under_way or state.has_ended:
            stream.next_epoch += 1
            stream.history = {state.epoch: EpochHistory(state.is_under_way, received=state.receipt)}
