"""A pass over a segment that turns each input into few elements. Any worker can take a split."""

from __future__ import annotations

import collections
import time
from collections.abc import Sequence

from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.loaders.splits import Split
from dsrun.frameworks.tensorflow.trainer.ordered.pace import SPLIT_S
from dsrun.frameworks.tensorflow.trainer.ordered.program import Stage
from dsrun.frameworks.tensorflow.trainer.ordered.segment_pass import (
    AHEAD_BYTES,
    Epoch,
    InOrder,
    Item,
    SegmentPass,
)

# Two keep a worker busy. The others are finished splits that wait for a slower one before them.
_SPLITS_EACH = 4
_WATCHED_TOGETHER = 2


class MapPass(SegmentPass, InOrder):
    """Keeps a window of splits going, so a late worker holds up the others and fills nothing."""

    def __init__(self, epoch: Epoch, stage: Stage, key: int) -> None:
        SegmentPass.__init__(self, epoch, stage, key)
        InOrder.__init__(self, self)
        # Each with the bytes that are expected of it, and its runners. None is the end.
        self._window: collections.deque[tuple[Split | Exception | None, float, SplitStream]]
        self._window = collections.deque()

    def _feed(self) -> None:
        # Only a second call shows whether what Python code has set up in the first is state.
        least = _WATCHED_TOGETHER if self.stage.steps else 1
        position, most = self.stage.first, 1
        while self._await_room():
            start = time.monotonic()
            wanted = max(min(self.pace.count, most), least if self.pace.is_new else 1)
            inputs, error = self.gather(self.homes.count((position, 0), wanted))
            # Inputs that come slowly must not wait for a split to fill.
            is_slow = time.monotonic() - start > 2 * SPLIT_S
            most = max(1, inputs.count // 2) if inputs and is_slow else 4 * self.pace.count
            with self.changed:
                if self.is_closed:  # A runner would keep the graph of an epoch that has ended.
                    return
                splits = self.epoch.splits
                if inputs:
                    ask = self.epoch.ask_for(self.stage, self.key + position)
                    split = self.ask(splits, ask, inputs, position)
                    self._window.append((split, inputs.count * self.pace.unit_bytes, splits))
                    position += inputs.count
                if error or not inputs:
                    self._window.append((error, 0, splits))
                self.changed.notify_all()
            if not (inputs or error):
                return

    def _await_room(self) -> bool:
        def has_room() -> bool:
            held_bytes = sum(size_bytes for _, size_bytes, _ in self._window)
            is_short = len(self._window) < _SPLITS_EACH * self.epoch.splits.workers
            return len(self._window) < 2 or (is_short and held_bytes < AHEAD_BYTES)

        with self.changed:
            self.changed.wait_for(lambda: self.is_closed or has_room())
            return not self.is_closed

    def _more(self, timeout_s: float) -> Sequence[Item] | None:
        with self.changed:
            if not self.changed.wait_for(lambda: self._window or self.is_closed, timeout_s):
                return None
            if self.is_closed or self._window[0][0] is None:
                raise StopIteration
            first, _, splits = self._window[0]
            assert first
        if isinstance(first, Split) and not splits.wait(first, timeout_s):
            return None
        with self.changed:
            if self.is_closed:
                raise StopIteration
            self._window.popleft()
            self.changed.notify_all()
        return self._unpacked(first)[1] if isinstance(first, Split) else [first]

    def close(self) -> None:
        with self.changed:
            super().close()
            for entry, *_ in self._window:
                if isinstance(entry, Split):
                    entry.cancel()
            self._window.clear()
