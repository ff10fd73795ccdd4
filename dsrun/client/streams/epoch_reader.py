"""Reads one epoch of an unordered tf.data stream for one rank, and checks its length at the end.

In an unordered stream, the workers divide the pipeline's input, and elements are taken as they
come. Background threads, which an `AssignmentWatcher` runs, fill a prefetch buffer from the
workers, and the trainer's thread takes from it.

A stream is *exact* if its examples are tracked by id, so that a lost worker's can be made again. A
*receipt* is a set of such ids. A *sweep* is an endless stream that several trainers read by name,
with `trainer_id`, as TensorFlow's cross-trainer cache has it.
"""

from __future__ import annotations

import dataclasses
import logging
import math
import time
from collections.abc import Sequence

import numpy as np

from dsrun.client.streams.assignments import AssignmentWatcher
from dsrun.client.streams.delivery_log import DeliveryLog
from dsrun.client.streams.membership import AnnouncedStream
from dsrun.client.streams.prefetch_buffer import PrefetchBuffer
from dsrun.errors import PipelineError
from dsrun.net.arrays import PLANNED, TIMED
from dsrun.net.messages.trainers import Receipt

log = logging.getLogger("dsrun")


UNKNOWN_LENGTH = -2  # As tf.data has it. -1 is an endless stream.


@dataclasses.dataclass(frozen=True)
class Share:
    """How much of an epoch one rank takes."""

    quota: float = math.inf  # The most elements that it takes.
    # Set where all ranks must take the same number of elements, step by step. It is how many
    # elements this rank may fetch beyond those that all ranks have.
    window: float | None = None
    # How many elements no rank takes, because the epoch does not divide evenly. It is set only if
    # that is known in advance, and only on rank 0, which warns for all.
    left_over: int = 0
    # Whether to check that no more than `left_over` elements follow the last step, as the
    # pipeline's assert_cardinality() would.
    checks_the_rest: bool = False
    expected: int = UNKNOWN_LENGTH  # This rank's number of elements, by the cardinality.


class EpochReader:
    """Gives the trainer an epoch's elements, and checks their number at the end."""

    def __init__(
        self, source: AnnouncedStream, share: Share, begun: tuple[int, Receipt] | None = None
    ) -> None:
        """`begun` is the epoch that a loaded state is in, and what was consumed of it."""
        number, consumed = begun or (None, Receipt())
        width, is_shared = source.task.tracing.width, source.membership.is_shared
        self._deliveries: DeliveryLog | None = None
        if width:  # The stream is exact: its elements have labels.
            self._deliveries = DeliveryLog(width, source.gates, consumed, is_shared=is_shared)
        self._session = source.session
        self._timeout_s = source.session.config.timeout
        self._share = share
        self._is_sweep = bool(source.task.trainer_id)
        self._buffer = PrefetchBuffer(
            share.quota,
            share.window,
            packed=source.task.packing in (TIMED, PLANNED),
            in_turn=self._is_sweep,
            surplus=share.left_over + 1 if share.checks_the_rest else 0,
        )
        in_step = share.window is not None
        self._watcher = AssignmentWatcher(
            source, self._buffer, self._deliveries, in_step=in_step, number=number
        )
        self._taken = 0
        self._starved_s = 0.0
        self._closed = False

    @property
    def number(self) -> int | None:
        """The epoch's number, once the coordinator has opened it."""
        return self._watcher.number

    def receipt(self, consumed: int) -> Receipt:
        """Which examples are done with after the first `consumed` elements, for a saved state."""
        return self._deliveries.receipt(consumed) if self._deliveries else Receipt()

    def poll(self, timeout_s: float) -> Sequence[np.ndarray] | None:
        """The next elements as arrays, or None if none came in time.

        Raises StopIteration at the epoch's end, and PipelineError if its length is not as declared.
        """
        start, meter = time.monotonic(), self._session.meter
        try:
            # A rank with nothing to take must still open the epoch, or it would fall one behind.
            batch = self._buffer.take(timeout_s) if self._watcher.begun.wait(timeout_s) else None
        except StopIteration:
            self._finish()
            raise
        meter.waited_s += time.monotonic() - start
        if batch is None:
            self._note_starving(timeout_s)
            return None
        self._taken += batch.count
        meter.elements += batch.count
        if self._deliveries:
            self._deliveries.note_taken(batch.count)
        self._starved_s, self._watcher.unreachable = 0.0, None
        if 0 <= self._share.expected < self._taken:
            raise self._miscounted("more")
        return batch.arrays

    def _note_starving(self, for_s: float) -> None:
        """Add to the time without data. Past the timeout, raise its cause if known, or warn."""
        self._session.check()
        self._starved_s += for_s
        if self._starved_s > self._timeout_s:
            self._starved_s = 0.0
            if self._watcher.unreachable:
                raise self._watcher.unreachable
            log.warning(
                "No data has come for %g s. The pipeline is slow or filters everything out, or "
                "another rank of a round_robin run is behind.",
                self._timeout_s,
            )

    def _miscounted(self, found: str) -> PipelineError:
        """The error for an epoch whose length is not what its dataset declares."""
        expected = self._share.expected if self._share.expected >= 0 else "infinitely many"
        return PipelineError(
            f"By its cardinality this epoch has {expected} elements, and it gave {found}. Check "
            "the pipeline's assert_cardinality(), and that what it repeats is not empty."
        )

    def _finish(self) -> None:
        """At the epoch's end, raise or warn if elements are missing or left over, and close it."""
        if self._closed:
            return
        share, watcher = self._share, self._watcher
        if self._is_sweep:
            raise PipelineError(
                "The cross-trainer cache needs an infinite dataset, and this one has ended. "
                "End the pipeline with repeat()."
            )
        if self._taken != share.expected:
            watcher.log_last_losses()
        elif share.checks_the_rest and self._buffer.left_over > share.left_over:
            raise self._miscounted("more")
        # A short epoch is an error, unless a lost worker explains it. An endless one never may end.
        if share.expected not in (UNKNOWN_LENGTH, self._taken):
            if not watcher.is_lossy or share.expected < 0:
                raise self._miscounted(f"only {self._taken}")
            message = "Epoch %d ends with %d of this rank's %d elements."
            log.warning(message, watcher.number, self._taken, share.expected)
        # After a loss, the number that was known in advance no longer holds.
        if left_over := self._buffer.left_over or (0 if watcher.is_lossy else share.left_over):
            log.warning(
                "Epoch %d: %d element(s) left over, so that all ranks take the same number.",
                watcher.number,
                left_over,
            )
        self.close()

    def close(self) -> None:
        self._closed = True
        self._buffer.close()
        self._watcher.close()
