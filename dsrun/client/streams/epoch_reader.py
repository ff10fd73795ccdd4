"""One rank's pass over one epoch."""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dsrun.client.streams.assignments import Follower
from dsrun.client.streams.lease import Source
from dsrun.client.streams.prefetch_buffer import Inbox
from dsrun.errors import PipelineError

log = logging.getLogger("dsrun")


@dataclasses.dataclass(frozen=True)
class Share:
    """How much of an epoch one rank takes."""

    quota: float = math.inf
    window: float | None = None  # Where ranks must agree on each step: how far one may run ahead.
    left_over: int = 0  # Known in advance; one rank reports it for all.
    expected: int = tf.data.UNKNOWN_CARDINALITY  # What the dataset says of its length.
    trainer_id: str = ""  # Its place in the cross-trainer cache.


class EpochReader:
    def __init__(self, source: Source, share: Share) -> None:
        self._presence = source.presence
        self._timeout_s = source.presence.config.timeout
        self._share = share
        self._inbox = Inbox(
            share.quota,
            share.window,
            packed=bool(source.transfer.packing),
            in_turn=bool(share.trainer_id),
        )
        in_step = share.window is not None
        self._follower = Follower(source, self._inbox, share.trainer_id, in_step=in_step)
        self._taken = 0
        self._starved_s = 0.0
        self._closed = False

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        start, meter = time.monotonic(), self._presence.meter
        try:
            # A rank with nothing to take must still open the epoch, or it would fall one behind.
            parcel = self._inbox.take(timeout_s) if self._follower.begun.wait(timeout_s) else None
        except StopIteration:
            self._finish()
            raise
        meter.waited_s += time.monotonic() - start
        if parcel is None:
            self._note_starving(timeout_s)
            return None
        self._taken += parcel.count
        meter.elements += parcel.count
        self._starved_s, self._follower.unreachable = 0.0, None
        if 0 <= self._share.expected < self._taken:
            raise self._miscounted("more")
        return parcel.arrays

    def _note_starving(self, for_s: float) -> None:
        self._presence.check()
        self._starved_s += for_s
        if self._starved_s > self._timeout_s:
            self._starved_s = 0.0
            if self._follower.unreachable:
                raise self._follower.unreachable
            log.warning(
                "No data has come for %g s. The pipeline is slow or filters everything out, or "
                "another rank of a round_robin run is behind.",
                self._timeout_s,
            )

    def _miscounted(self, found: str) -> PipelineError:
        expected = self._share.expected if self._share.expected >= 0 else "infinitely many"
        return PipelineError(
            f"By its cardinality this epoch has {expected} elements, and it gave {found}. Check "
            "the pipeline's assert_cardinality(), and that what it repeats is not empty."
        )

    def _finish(self) -> None:
        if self._closed:
            return
        share, follower = self._share, self._follower
        if share.trainer_id:
            raise PipelineError(
                "The cross-trainer cache needs an infinite dataset, and this one has ended. "
                "End the pipeline with repeat()."
            )
        if self._taken != share.expected:
            follower.report()
        if share.expected not in (tf.data.UNKNOWN_CARDINALITY, self._taken):
            if not follower.is_lossy or share.expected < 0:
                raise self._miscounted(f"only {self._taken}")
            message = "Epoch %d ends with %d of this rank's %d elements."
            log.warning(message, follower.number, self._taken, share.expected)
        if left_over := self._inbox.left_over or (0 if follower.is_lossy else share.left_over):
            log.warning(
                "Epoch %d: %d element(s) left over, so that all ranks take the same number.",
                follower.number,
                left_over,
            )
        if follower.dropped:
            log.warning(
                "Epoch %d: drop_remainder dropped %d example(s), from each worker's last batch.",
                follower.number,
                follower.dropped,
            )
        self.close()

    def close(self) -> None:
        self._closed = True
        self._inbox.close()
        self._follower.close()
