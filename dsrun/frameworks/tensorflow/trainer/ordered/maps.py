"""A pass over a segment that turns each input into few elements, as maps and filters do.

A *segment* is a run of costly steps that workers apply to the trainer's inputs, and a *pass* goes
through those inputs once. A *split* is a request with some consecutive inputs, which any worker can
take. The pass's `Window` holds the splits that have been asked for and not yet taken, and its
`Pace` says how many inputs the next one should have. See segment_pass.py for the base classes.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence

from dsrun.client.loaders.window import Window
from dsrun.frameworks.tensorflow.trainer.ordered.program import SegmentSetup
from dsrun.frameworks.tensorflow.trainer.ordered.segment_pass import (
    AHEAD_BYTES,
    Item,
    SegmentPass,
    SkeletonRun,
    SplitReader,
)

# The window's splits for each worker. Two keep a worker busy. The others are finished splits that
# wait for a slower one before them.
_SPLITS_EACH = 4
_WATCHED_TOGETHER = 2  # The inputs in a first split, where the segment runs Python code.


class MapPass(SegmentPass, SplitReader):
    """Asks for splits of inputs in a thread, and gives their results in the inputs' order.

    Only a window of splits is under way, so a late worker holds up the others and fills no buffer.
    """

    def __init__(self, run: SkeletonRun, setup: SegmentSetup, key: int) -> None:
        SegmentPass.__init__(self, run, setup, key)
        SplitReader.__init__(self, self)
        self._window = Window(run.pool)
        # The errors among the inputs, each with the number of splits that come before it.
        self._input_errors: collections.deque[tuple[int, Exception]] = collections.deque()
        self._taken = 0
        self._has_all_inputs = False

    def _ask_for_splits(self) -> None:
        """Keep reading inputs and asking for splits of them, whenever the window has room."""
        # Workers watch the Python code of `setup.steps` for state. A first call may only set
        # something up, and it takes a second one to tell. So until the pace has measured a split,
        # each has two inputs.
        least = _WATCHED_TOGETHER if self.setup.steps else 1
        position, most = self.setup.first_position, 1
        while self._await_room():
            start = time.monotonic()
            wanted = max(min(self.pace.count, most), 1 if self.pace.has_measures else least)
            # If workers cache the segment, the split must have the size that it had in earlier
            # passes.
            inputs, error = self.next_inputs(self.cache_map.count((position, 0), wanted))
            # Inputs that come slowly must not wait for a split to fill. So if these took long to
            # read, the next split has at most half as many.
            is_slow = time.monotonic() - start > 2 * self.pace.limits.seconds
            most = max(1, inputs.count // 2) if inputs and is_slow else 4 * self.pace.count
            with self.changed:
                if self.is_closed:  # A runner would keep the graph of an epoch that has ended.
                    return
                # The run gets new runners when the trainer changes something that they have copies
                # of.
                self._window.switch_to(self.run.pool)
                if inputs:
                    # Each input's random draws are seeded by the pass's key plus the input's
                    # position.
                    ask = self.run.ask_for(self.setup, self.key + position)
                    self.ask(self._window, ask, inputs, position)
                    position += inputs.count
                if error:
                    self._input_errors.append((self._taken + len(self._window), error))
                self._has_all_inputs = not (inputs or error)
                self.changed.notify_all()
            if self._has_all_inputs:
                return

    def _await_room(self) -> bool:
        """Wait until another split may be asked for. Returns False if the pass is closed.

        An error among the inputs takes up the room of a split. Two splits are always allowed,
        however large they are.
        """

        def has_room() -> bool:
            window, errors = self._window, len(self._input_errors)
            most = _SPLITS_EACH * self.run.pool.workers - errors
            is_nearly_empty = len(window) + errors < 2
            return is_nearly_empty or window.has_room(most, AHEAD_BYTES, self.pace.unit_bytes)

        with self.changed:
            self.changed.wait_for(lambda: self.is_closed or has_room())
            return not self.is_closed

    def _next_items(self, timeout_s: float) -> Sequence[Item] | None:
        window, errors = self._window, self._input_errors
        with self.changed:
            if not self.changed.wait_for(
                lambda: window or errors or self._has_all_inputs or self.is_closed, timeout_s
            ):
                return None
            if self.is_closed or not (window or errors):
                raise StopIteration
            if errors and errors[0][0] == self._taken:
                self.changed.notify_all()
                return [errors.popleft()[1]]
            first = window.first
        if not window.wait(first, timeout_s):
            return None
        with self.changed:
            if self.is_closed:
                raise StopIteration
            _, items = self._take(window)
            self._taken += 1
            self.changed.notify_all()
            return items

    def close(self) -> None:
        with self.changed:
            super().close()
            self._window.cancel()
            self._input_errors.clear()
