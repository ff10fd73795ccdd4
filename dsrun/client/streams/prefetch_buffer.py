"""Where the threads that read workers meet the one that trains."""

from __future__ import annotations

import collections
import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from dsrun.frameworks.tensorflow.graph.transfer import PACK_ELEMENTS
from dsrun.net import codec
from dsrun.net.codec import Parcel

# A rank asks ahead for what it takes in this time, which covers a link's round trip.
_AHEAD_S = 0.1
_AHEAD_BYTES_EACH = 4 << 20
_MOST_BYTES = 512 << 20
_FIRST_DEPTH = 16  # Until the size of an element is known.
_JOINED_BYTES = 256 * 1024


@dataclasses.dataclass(eq=False)
class Line:
    """One connection to a worker."""

    asked: int = 0
    received: int = 0
    is_open: bool = True
    waiting: collections.deque[Parcel] = dataclasses.field(default_factory=collections.deque)


class Inbox:
    """Lets readers ask for no more than this rank may take, since nothing can be handed back."""

    def __init__(
        self,
        quota: float = math.inf,
        window: float | None = None,
        *,
        packed: bool = False,
        in_turn: bool = False,
    ) -> None:
        """With a `window`, elements count only once `agree` says that all ranks have as many.

        `in_turn` takes one from each line after the other, which gives all trainers one order.
        """
        self._lock = threading.RLock()
        self._for_trainer = threading.Condition(self._lock)
        self._for_readers = threading.Condition(self._lock)
        self._for_ranks = threading.Condition(self._lock)
        self._quota = quota
        self._window = window
        self._packed = packed
        self._in_turn = in_turn
        self._lines: set[Line] = set()
        self._order: collections.deque[Line] = collections.deque()  # To take from.
        self._turns: collections.deque[Line] = collections.deque()  # That wait for room.
        self._asked = self._received = self._taken = self._agreed = 0
        self._element_bytes = 0.0
        self._recent, self._recent_since, self._taken_at = [0.0, 0.0], 0.0, 0.0
        self._complete = self._final = self._closed = False
        self._error: Exception | None = None

    def spawn(self, target: Callable[..., None], *arguments: Any) -> None:
        """Run a reader in a thread. Its error goes to the trainer."""

        def guarded() -> None:
            try:
                target(*arguments)
            except Exception as error:
                self.fail(error)

        threading.Thread(target=guarded, name="dsrun-reader", daemon=True).start()

    def open_line(self) -> Line:
        with self._lock:
            self._lines.add(line := Line())
            # A worker that comes later may take long to catch up. It gets turns once it has.
            if self._in_turn and not self._received:
                self._order.append(line)
            return line

    def reserve(self, line: Line) -> int | None:
        """More credit for a line. This waits only if it has none. None: no more is needed."""
        with self._lock:
            if not line.asked:
                # Lines take turns, or one worker could get all the requests of a slow trainer.
                self._turns.append(line)
                self._for_readers.wait_for(
                    lambda: self._is_over() or not line.is_open or self._is_next(line)
                )
                self._turns.remove(line)
                if self._turns:
                    self._for_readers.notify_all()
                credit = self._room(line)
            else:
                credit = 0 if self._turns else self._room(line)
                credit *= 3 * credit >= line.asked  # Small grants would break up the packs.
            if self._is_over() or not line.is_open:
                return 0 if line.asked and line.is_open and not self._closed else None
            line.asked += credit
            self._asked += credit
            return credit

    def _is_next(self, line: Line) -> bool:
        is_due = self._in_turn or (self._turns[0] is line and self._is_worth_a_grant())
        return is_due and self._room(line) > 0

    def _is_worth_a_grant(self) -> bool:
        """Each grant wakes a thread on both sides, so where many elements are held, it waits."""
        depth = self._depth()
        free = depth - (self._received + self._asked - self._taken)
        return free >= depth // (2 * len(self._lines or [0]))

    def _room(self, line: Line) -> int:
        if self._in_turn:
            return max(0, 2 - line.asked - len(line.waiting))
        depth, held = self._depth(), self._received + self._asked
        most = min(self._quota, self._taken + depth)
        if self._window is not None:
            most = min(most, self._agreed + self._window)
        return int(max(0, min(most - held, max(1, depth // len(self._lines or [0])) - line.asked)))

    def _depth(self) -> int:
        """How many elements may be asked for, or wait here."""
        lines = len(self._lines)
        if not self._element_bytes:
            return min(lines + 1, _FIRST_DEPTH)
        ahead = min(max(self._recent), lines * _AHEAD_BYTES_EACH / self._element_bytes)
        return int(max(2, min(lines + 1 + ahead, _MOST_BYTES / self._element_bytes)))

    def _is_over(self) -> bool:
        return self._closed or self._final or bool(self._error) or self._received >= self._quota

    def deliver(self, line: Line, parcel: Parcel, size_bytes: int) -> None:
        with self._lock:
            if not line.is_open or self._closed:
                return
            line.asked -= parcel.count
            line.received += parcel.count
            line.waiting.append(parcel)
            self._asked -= parcel.count
            self._received += parcel.count
            # What a large element says counts at once, and what a small one says slowly.
            self._element_bytes = max(size_bytes / parcel.count + 64, 0.9 * self._element_bytes)
            if not (self._in_turn and line in self._order):
                self._order.append(line)
            self._for_trainer.notify()
            self._for_ranks.notify()
            if self._is_over():
                self._for_readers.notify_all()

    def close_line(self, line: Line) -> bool:
        """Take nothing more from it, so that its count is final. False if that was so before."""
        with self._lock:
            was_open, line.is_open = line.is_open, False
            self._asked -= line.asked
            line.asked = 0
            self._lines.discard(line)
            self._wake_all()
            return was_open

    def complete(self, is_complete: bool = True) -> None:
        """No further line will be opened."""
        with self._lock:
            self._complete = is_complete
            self._wake_all()

    def _wake_all(self) -> None:
        for condition in self._for_trainer, self._for_readers, self._for_ranks:
            condition.notify_all()

    def _is_dry(self) -> bool:
        return (self._complete and not self._lines) or self._received >= self._quota

    def progress(self) -> tuple[int, bool, int] | None:
        """Wait for news for the other ranks: received, whether that is all, and agreed so far."""

        def is_done() -> bool:
            return self._closed or self._final or bool(self._error)

        with self._lock:
            self._for_ranks.wait_for(
                lambda: is_done() or self._is_dry() or self._received > self._agreed
            )
            return None if is_done() else (self._received, self._is_dry(), self._agreed)

    def agree(self, steps: int, final: bool) -> None:
        with self._lock:
            self._agreed, self._final = max(steps, self._agreed), final
            self._wake_all()

    def take(self, timeout_s: float) -> Parcel | None:
        """The next elements, or None if there are none yet. Raises StopIteration at the end."""
        with self._lock:
            self._for_trainer.wait_for(
                lambda: self._ready() or self._ended() or self._error, timeout_s
            )
            if self._ready():
                return self._pop()
            if self._error:
                raise self._error
            if self._ended():
                raise StopIteration
            return None

    def _ready(self) -> bool:
        while self._order and not (self._order[0].waiting or self._order[0].is_open):
            self._order.popleft()
        is_agreed = self._window is None or self._taken < self._agreed
        return is_agreed and bool(self._order and self._order[0].waiting)

    def _pop(self) -> Parcel:
        before = self._taken
        taken = [self._pop_one()]
        while self._packed and self._ready():
            count = self._taken - before + self._order[0].waiting[0].count
            if count > PACK_ELEMENTS or count * self._element_bytes > _JOINED_BYTES:
                break
            taken.append(self._pop_one())
        parcel = codec.joined(taken)
        self._note_pace(parcel.count)
        if self._turns and (self._in_turn or self._is_worth_a_grant()):
            self._for_readers.notify_all()
        return parcel

    def _note_pace(self, count: int) -> None:
        """Keep how much was taken in this span of `_AHEAD_S`, and in the one before."""
        now = time.monotonic()
        if now - self._recent_since > _AHEAD_S:
            is_stale = now - self._recent_since > 2 * _AHEAD_S
            self._recent, self._recent_since = [0 if is_stale else self._recent[1], 0], now
        # A slow trainer takes a whole pack at once too, and would hoard ever larger ones.
        self._recent[1] += count * _AHEAD_S / max(now - self._taken_at, _AHEAD_S)
        self._taken_at = now

    def _pop_one(self) -> Parcel:
        line = self._order.popleft()
        parcel = line.waiting.popleft()
        if self._window is not None:
            parcel, rest = parcel.split(self._agreed - self._taken)
            if rest:
                line.waiting.appendleft(rest)
                self._order.appendleft(line)
        if self._in_turn:
            self._order.append(line)
        self._taken += parcel.count
        return parcel

    def _ended(self) -> bool:
        if self._window is None:
            return self._closed or self._is_dry()
        return self._closed or (self._final and not self._asked)

    @property
    def left_over(self) -> int:
        return self._received - self._taken

    def fail(self, error: Exception) -> None:
        with self._lock:
            if not (self._closed or self._error or self._ended()):
                self._error = error
            self._wake_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for line in self._order:
                line.waiting.clear()
            self._order.clear()
            self._wake_all()
