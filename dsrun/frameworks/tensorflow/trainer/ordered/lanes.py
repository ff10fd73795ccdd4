"""A pass over a segment that turns each input, such as a file, into any number of elements.

A *segment* is a run of costly steps that workers apply to the trainer's inputs, and a *pass* goes
through those inputs once. What comes of one input is a *lane*: in
`files.interleave(TFRecordDataset)`, each file's records are one. A lane is read by one *runner*, a
process on a worker, in requests for some elements each (*splits*). Its `Window` holds the splits
that have been asked for and not yet taken, and the pass's `Pace` sizes them by the time and the
bytes of earlier ones.

The trainer's graph gets each lane as a dataset, and interleaves those as it would files. Lanes
whose turn has yet to come are read ahead, as far as a bounded buffer allows.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Sequence

import msgspec
import numpy as np

from dsrun.client.loaders.scheduler import TICK_S
from dsrun.client.loaders.splits import Split
from dsrun.client.loaders.window import Window
from dsrun.frameworks.tensorflow.trainer.common.passes import PASSES
from dsrun.frameworks.tensorflow.trainer.ordered.program import SegmentSetup
from dsrun.frameworks.tensorflow.trainer.ordered.segment_pass import (
    AHEAD_BYTES,
    LANE,
    Item,
    SegmentPass,
    SkeletonRun,
    SplitReader,
)
from dsrun.net.arrays import Batch
from dsrun.net.messages.segments import Ask, Made
from dsrun.randomness import derive

log = logging.getLogger("dsrun")

_LANES_AHEAD_EACH = 2  # For each worker, so many lanes are opened before their turn.
_UNDER_WAY = 2  # A lane's unanswered splits, so that its runner never waits for a request.
_SINGLES_UNDER_WAY = 8  # The same, where a split holds only one element, as for a generator.
# The most splits that a lane holds, answered or not. If it is the only open lane it holds far
# fewer, since it does not have to wait for its turn, and more would gain nothing.
_MOST_SPLITS = 1024


class Lane(SplitReader):
    """Asks for the elements that come of one input, and gives them in their order.

    The trainer's graph takes it for a *feed*, an object that opens a reader for each iterator (see
    common/passes.py). A lane is read only once, so it is its own reader.
    """

    def __init__(self, owner: LanePass, inputs: Batch, position: int) -> None:
        """`position` is the index of the first of the `inputs` among those of the pass."""
        super().__init__(owner)
        self.transfer = owner.setup.segment.transfer
        self._owner, self._inputs, self._position = owner, inputs, position
        self._ask = owner.run.ask_for(owner.setup, derive(owner.key, position) >> 1)
        runners = owner.run.pool
        # The splits of one chain go to the same runner, in order.
        self._window = Window(runners, runners.new_chain())
        # The elements asked for so far, and the checksum and the number of those that were taken.
        self._asked = self._checksum = self._units = 0
        self._making_s = 0.0
        self._has_answer = self._has_ended = False

    def open(self) -> Lane:
        return self

    def top_up(self, room_bytes: float, is_alone: bool) -> None:
        """Ask for more splits, as far as `room_bytes` allows. The caller holds the pass's lock.

        `is_alone` says that no other lane is open. A lane that holds no split always gets one,
        whatever the room. Until its first answer, it has only that one under way.
        """
        pace, window = self._owner.pace, self._window
        depth = _UNDER_WAY if self._owner.setup.split_limit > 1 else _SINGLES_UNDER_WAY
        most_splits = 2 * depth if is_alone else _MOST_SPLITS
        answers = [split.value for split in window if split.is_done]
        for made, _ in filter(None, answers):
            self._note(made)
        under_way = len(window) - len(answers)
        while not self._has_ended and under_way < (depth if self._has_answer else 1):
            count = max(1, min(pace.count, int(room_bytes / pace.unit_bytes) // _UNDER_WAY))
            other_bytes = room_bytes - count * pace.unit_bytes
            if window and not window.has_room(most_splits, other_bytes, pace.unit_bytes):
                return
            # If workers cache the segment, the split must have the size that it had in earlier
            # passes.
            count = self._owner.cache_map.count((self._position, self._asked), count)
            ask = msgspec.structs.replace(self._ask, offset=self._asked, count=count)
            split = self._owner.ask(window, ask, self._inputs, self._position)
            if self._owner.setup.may_move and self._has_answer:
                self._let_move(ask, split)
            self._asked, under_way = self._asked + count, under_way + 1

    def _let_move(self, latest: Ask, split: Split) -> None:
        """Allow another worker to take this lane over, once it has read up to the request `latest`.

        That worker is first sent a copy of the request that only seeks, and gives no elements.
        """
        arrays = self._inputs.arrays
        self._window.let_move(
            split.name, lambda: (msgspec.structs.replace(latest, only_seeks=True), arrays)
        )

    def _note(self, made: Made) -> None:
        """Learn from an answer whether the lane has ended, and what another runner must check.

        Later requests carry the checksum of the lane's first element, and those of the files that
        it has opened (`stamps`). A runner that takes the lane over compares them with its own.
        """
        if made.checksums and not self._has_answer:
            self._ask.first_checksum = made.checksums[0]
        self._has_answer, self._ask.stamps = True, max(self._ask.stamps, made.stamps, key=len)
        if made.ended:
            self._has_ended = True
            self._window.release()

    def _next_items(self, timeout_s: float) -> Sequence[Item] | None:
        owner = self._owner
        with owner.changed:
            owner.top_up(self)
            if not self._window:
                raise StopIteration
            first = self._window.first
        if not self._window.wait(first, timeout_s):
            return None
        with owner.changed:
            if not self._window:
                raise StopIteration
            made, items = self._take(self._window)
            self._note(made)
            self._making_s += made.making_s
            self._units += sum(item.count for item in items if isinstance(item, Batch))
            if made.ended:
                owner.pace.note_inputs(self._inputs.count, self._units, self._making_s)
                self.close()
            owner.top_up(self)
        # A lane that may differ from reading to reading has three checksums: of its first element,
        # of all before this split, and of all up to this split's end.
        if made.checksums:
            if made.checksums[1] != self._checksum:
                log.warning(
                    "%s was read again on %s after a fault, and gave other elements than before. "
                    "This epoch may lack some, and may have others twice.",
                    first.name(0),
                    first.where,
                )
            self._checksum = made.checksums[2]
        return items

    def close(self) -> None:
        with self._owner.changed:
            self._has_ended = True
            self._window.close()
            self._owner.forget(self)


class LanePass(SegmentPass):
    """Makes a lane of each input in a thread, and keeps all open lanes asking for splits."""

    def __init__(self, run: SkeletonRun, setup: SegmentSetup, key: int) -> None:
        super().__init__(run, setup, key)
        self._lanes: dict[Lane, None] = {}  # Those that still have splits to take.
        # What the reader has yet to get: lanes, errors among the inputs, and None for their end.
        self._ahead: collections.deque[Lane | Exception | None] = collections.deque()
        self._wants_inputs = True

    def _ask_for_splits(self) -> None:
        """Keep making lanes of the next inputs, and keep all open lanes asking for splits."""
        position = 0
        while True:
            with self.changed:
                for lane in self._lanes:
                    self.top_up(lane)
                if self.is_closed or not (self._wants_inputs or self._lanes):
                    return
                most = _LANES_AHEAD_EACH * self.run.pool.workers
                if not self._wants_inputs or len(self._ahead) >= most:
                    # Answers don't notify this condition, so open lanes have to be polled.
                    self.changed.wait(TICK_S / 4 if self._lanes else None)
                    continue
            inputs, error = self.next_inputs(
                # If workers cache the segment, the lane gets as many inputs as in earlier passes.
                self.cache_map.count((position, LANE), self._inputs_each())
            )
            with self.changed:
                if self._wants_inputs and inputs:
                    lane = Lane(self, inputs, position)
                    self._lanes[lane] = None
                    self._ahead.append(lane)
                    position += inputs.count
                if self._wants_inputs and (error or not inputs):
                    self._ahead.append(error)
                    self._wants_inputs = error is not None
                self.changed.notify_all()

    def _inputs_each(self) -> int:
        """How many inputs go into the next lane.

        Opening a lane costs milliseconds, so short inputs share one, in a number that depends on
        their measured time. That is possible only if the lanes are read one after the other, as by
        flat_map. Nor may the segment be keyed: its random draws are then seeded by the position in
        the lane, which must not depend on timing.
        """
        is_free = self.setup.segment.is_chained and not self.setup.is_keyed
        return self.pace.inputs if is_free else 1

    def top_up(self, lane: Lane) -> None:
        """Let a lane ask for more, within its share of the bytes that may be read ahead."""
        lane.top_up(AHEAD_BYTES / max(len(self._lanes), 2), len(self._lanes) == 1)

    def forget(self, lane: Lane) -> None:
        self._lanes.pop(lane, None)
        self.changed.notify_all()

    def next_lane(self, timeout_s: float) -> Lane | Exception | None:
        """The next lane or error, or None if that is late. Raises StopIteration at the end."""
        with self.changed:
            if not self.changed.wait_for(lambda: self._ahead or self.is_closed, timeout_s):
                return None
            if self.is_closed or self._ahead[0] is None:
                raise StopIteration
            self.changed.notify_all()
            return self._ahead.popleft()

    def drop_those_ahead(self) -> None:
        """Make no more lanes, and close those that the graph has not been given. The rest go on."""
        with self.changed:
            self._wants_inputs = False
            for lane in self._ahead:
                if isinstance(lane, Lane):
                    lane.close()
            self._ahead = collections.deque([None])
            self.changed.notify_all()

    def close(self) -> None:
        with self.changed:
            super().close()
            self.drop_those_ahead()
            for lane in list(self._lanes):
                lane.close()


class LaneNumbers(SplitReader):
    """The reader of a LanePass. It gives the number by which a graph can open each lane."""

    def __init__(self, owner: LanePass) -> None:
        super().__init__(owner)
        self._owner = owner

    def _next_items(self, timeout_s: float) -> Sequence[Item] | None:
        lane = self._owner.next_lane(timeout_s)
        if isinstance(lane, Lane):
            # The count is 0, so that a lane's number is not metered as an element.
            return [Batch([np.array(PASSES.number_of(lane), np.int64)], 0)]
        return None if lane is None else [lane]

    def close(self) -> None:
        self._owner.drop_those_ahead()
