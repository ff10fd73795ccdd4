"""The buffer between the threads that read from workers and the thread that trains.

Each reading thread has an *inlet*. It reserves *credit*, a number of elements that it may ask its
worker for, and delivers them as they arrive. The *depth* is how many elements may be asked for or
waiting at once, and follows the trainer's pace. A *pack* is several elements that travel together,
in one `Batch`.

Several trainer ranks may share an epoch, each with a buffer of its own. Where they must take the
same number of elements, an element is released only once it is *agreed*: the coordinator has said
that every rank has received as many.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from dsrun.net.arrays import PACK_ELEMENTS, Batch, joined
from dsrun.process import threads

# A rank asks ahead for what it takes in this time, which covers a link's round trip.
_AHEAD_S = 0.1
_AHEAD_BYTES_EACH = 4 << 20  # The most that it asks ahead for each inlet.
_MOST_BYTES = 512 << 20  # The most for the whole buffer, which always has room for two elements.
_FIRST_DEPTH = 16  # The greatest depth until the size of an element is known.
_JOINED_BYTES = 256 * 1024  # The largest size up to which `take` joins packs.


@dataclasses.dataclass(eq=False)
class Inlet:
    """The buffer's record of one reading thread: its credit, its count, and its queued elements."""

    # Each inlet has its own, since waking all readers costs more the more there are.
    may_ask: threading.Condition
    asked: int = 0  # Credit for elements that have not arrived yet.
    received: int = 0
    is_open: bool = True
    waiting: collections.deque[Batch] = dataclasses.field(default_factory=collections.deque)


class PrefetchBuffer:
    """Holds received elements, and grants credit for no more than this rank may take.

    That limit matters because an element that has been sent can't be handed back for another rank.
    """

    def __init__(
        self,
        quota: float = math.inf,
        window: float | None = None,
        *,
        packed: bool = False,
        in_turn: bool = False,
        surplus: int = 0,
    ) -> None:
        """`quota` is the most elements that this rank takes.

        With a `window`, elements are released only as far as `agree` says, and this rank fetches at
        most that many beyond. If they are `packed`, `take` joins small packs. `in_turn` takes one
        from each inlet after the other, so that trainers which read the same elements get them in
        the same order. Once all ranks have their quota, it fetches up to `surplus` more, only to
        see whether the epoch is longer than it claims.
        """
        self._lock = threading.RLock()
        self._for_trainer = threading.Condition(self._lock)
        self._for_ranks = threading.Condition(self._lock)  # Wakes the caller of `progress`.
        self._quota = quota
        self._surplus = surplus
        self._window = window
        self._packed = packed
        self._in_turn = in_turn
        self._inlets: set[Inlet] = set()
        # The inlets to take from next: an entry for each waiting pack, or with `in_turn`, for each
        # inlet.
        self._order: collections.deque[Inlet] = collections.deque()
        # The inlets that wait for credit.
        self._queued: collections.deque[Inlet] = collections.deque()
        self._asked = self._received = self._taken = self._agreed = 0
        self._element_bytes = 0.0
        # `_recent` is how much was taken in the last span of _AHEAD_S, and in the present one.
        self._recent, self._recent_since, self._taken_at = [0.0, 0.0], 0.0, 0.0
        # `_complete` says that no further inlet will be opened, and `_final` that the ranks have
        # agreed on the epoch's length.
        self._complete = self._final = self._closed = False
        self._error: Exception | None = None

    def spawn(self, target: Callable[..., None], *arguments: Any) -> None:
        """Run a reader in a thread. Its error goes to the trainer."""
        threads.start("reader", lambda: target(*arguments), self.fail)

    def open_inlet(self) -> Inlet:
        with self._lock:
            self._inlets.add(inlet := Inlet(threading.Condition(self._lock)))
            # A worker that comes later may take long to catch up. It gets turns once it has.
            if self._in_turn and not self._received:
                self._order.append(inlet)
            return inlet

    def reserve(self, inlet: Inlet) -> int | None:
        """Grant an inlet more credit, which may be 0, or return None if it should stop reading.

        It waits only if the inlet has no credit left.
        """
        with self._lock:
            if not inlet.asked:
                # Inlets take turns, or one worker could get all the requests of a slow trainer.
                self._queued.append(inlet)
                inlet.may_ask.wait_for(
                    lambda: self._needs_no_more() or not inlet.is_open or self._is_next(inlet)
                )
                self._queued.remove(inlet)
                credit = self._room(inlet)
            else:
                # An inlet that still has credit gets more only if no other is waiting for some.
                credit = 0 if self._queued else self._room(inlet)
                if 3 * credit < inlet.asked:  # Small grants would break up the packs.
                    credit = 0
            if self._needs_no_more() or not inlet.is_open:
                # An inlet goes on reading until what it has already asked for has arrived.
                return 0 if inlet.asked and inlet.is_open and not self._closed else None
            inlet.asked += credit
            self._asked += credit
            self._wake_next()
            return credit

    def _wake_next(self) -> None:
        """Wake the inlet whose turn it is to get credit, or with `in_turn`, any that has room."""
        for inlet in itertools.islice(self._queued, None if self._in_turn else 1):
            if self._is_next(inlet):
                inlet.may_ask.notify()

    def _is_next(self, inlet: Inlet) -> bool:
        """Whether a waiting inlet may have credit now."""
        is_first = self._queued[0] is inlet
        is_due = self._in_turn or (is_first and (self._final or self._is_worth_a_grant()))
        return is_due and self._room(inlet) > 0

    def _is_worth_a_grant(self) -> bool:
        """Whether enough of the buffer is free to grant credit.

        Each grant wakes a thread on both sides, so a well-filled buffer grants in bulk.
        """
        depth = self._depth()
        free = depth - (self._received + self._asked - self._taken)
        return free >= depth // (2 * (len(self._inlets) or 1))

    def _room(self, inlet: Inlet) -> int:
        """How much more credit an inlet can have, by the rank's limits and its share of depth."""
        if self._in_turn:
            return max(0, 2 - inlet.asked - len(inlet.waiting))  # One to take, and one on its way.
        depth, held = self._depth(), self._received + self._asked
        most = min(self._quota, self._taken + depth)
        if self._window is not None:
            most = min(most, self._agreed + self._window)
        if self._final:
            most = self._quota + self._surplus
        fair_share = max(1, depth // (len(self._inlets) or 1))
        return int(max(0, min(most - held, fair_share - inlet.asked)))

    def _depth(self) -> int:
        """How many elements may be asked for, or wait here.

        That is one for each inlet, one more, and what the trainer takes in _AHEAD_S, within the
        limits on bytes.
        """
        inlets = len(self._inlets)
        if not self._element_bytes:
            return min(inlets + 1, _FIRST_DEPTH)
        ahead = min(max(self._recent), inlets * _AHEAD_BYTES_EACH / self._element_bytes)
        return int(max(2, min(inlets + 1 + ahead, _MOST_BYTES / self._element_bytes)))

    def _needs_no_more(self) -> bool:
        """Whether the readers should stop asking: the rank has enough, has failed or is done."""
        is_served = self._final or self._received >= self._quota
        return self._closed or bool(self._error) or (is_served and not self._seeks_surplus())

    def _seeks_surplus(self) -> bool:
        """Whether it still looks for elements beyond the quota, in order to count them."""
        # The ranks have ended before their quota, as after a loss, so there is no surplus to find.
        is_cut_short = self._final and self._agreed < self._quota
        is_found = self._received >= self._quota + self._surplus
        return bool(self._surplus) and not (is_cut_short or is_found or self._is_drained())

    def _is_drained(self) -> bool:
        """Whether all inlets are closed, and no other will be opened."""
        return self._complete and not self._inlets

    def deliver(self, inlet: Inlet, batch: Batch, size_bytes: int) -> bool:
        """Queue elements for the trainer. Returns False if the inlet or the buffer is closed.

        Except with `in_turn`, they are taken in the order in which they are delivered.
        """
        with self._lock:
            if not inlet.is_open or self._closed:
                return False
            inlet.asked -= batch.count
            inlet.received += batch.count
            inlet.waiting.append(batch)
            self._asked -= batch.count
            self._received += batch.count
            # The estimate rises at once with a large element, and falls slowly with small ones. The
            # 64 bytes stand for the overhead of an element, however small.
            self._element_bytes = max(size_bytes / batch.count + 64, 0.9 * self._element_bytes)
            if not (self._in_turn and inlet in self._order):
                self._order.append(inlet)
            self._for_trainer.notify()
            self._for_ranks.notify()
            if self._needs_no_more():
                self._wake_all()
            return True

    def close_inlet(self, inlet: Inlet) -> bool:
        """Accept nothing more from an inlet, so that its count is final.

        Returns whether it was open.
        """
        with self._lock:
            was_open, inlet.is_open = inlet.is_open, False
            self._asked -= inlet.asked
            inlet.asked = 0
            self._inlets.discard(inlet)
            self._wake_all()
            return was_open

    def complete(self, is_complete: bool = True) -> None:
        """Say that no further inlet will be opened, or with False, take that back."""
        with self._lock:
            self._complete = is_complete
            self._wake_all()

    def _wake_all(self) -> None:
        self._for_trainer.notify_all()
        self._for_ranks.notify_all()
        for inlet in self._queued:
            inlet.may_ask.notify_all()

    def _has_all(self) -> bool:
        """Whether this rank has received all that it will."""
        return self._is_drained() or self._received >= self._quota

    def progress(self) -> tuple[int, bool, int] | None:
        """Wait until this rank has progress to tell the other ranks.

        Returns the elements received, whether that is all, and the steps agreed so far. The result
        is None once there will be nothing more to tell.
        """

        def is_done() -> bool:
            return self._closed or self._final or bool(self._error)

        with self._lock:
            self._for_ranks.wait_for(
                lambda: is_done() or self._has_all() or self._received > self._agreed
            )
            return None if is_done() else (self._received, self._has_all(), self._agreed)

    def agree(self, steps: int, final: bool) -> None:
        """Release the first `steps` elements, which all ranks have.

        If `final`, the epoch ends there.
        """
        with self._lock:
            self._agreed, self._final = max(steps, self._agreed), final
            self._wake_all()

    def take(self, timeout_s: float) -> Batch | None:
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
        """Whether the trainer may take an element now. It first drops inlets that are used up."""
        while self._order and not (self._order[0].waiting or self._order[0].is_open):
            self._order.popleft()
        is_agreed = self._window is None or self._taken < self._agreed
        return is_agreed and bool(self._order and self._order[0].waiting)

    def _pop(self) -> Batch:
        """Take the next pack, joined with those after it as long as the result stays small."""
        before = self._taken
        taken = [self._pop_one()]
        while self._packed and self._ready():
            count = self._taken - before + self._order[0].waiting[0].count
            if count > PACK_ELEMENTS or count * self._element_bytes > _JOINED_BYTES:
                break
            taken.append(self._pop_one())
        batch = joined(taken)
        self._note_pace(batch.count)
        self._wake_next()
        return batch

    def _note_pace(self, count: int) -> None:
        """Keep how much was taken in this span of `_AHEAD_S`, and in the one before."""
        now = time.monotonic()
        if now - self._recent_since > _AHEAD_S:
            is_stale = now - self._recent_since > 2 * _AHEAD_S
            self._recent, self._recent_since = [0 if is_stale else self._recent[1], 0], now
        # A pack counts only by the share of it that falls within _AHEAD_S of the trainer's time. A
        # slow trainer takes a whole pack at once too, and would otherwise hoard ever larger ones.
        self._recent[1] += count * _AHEAD_S / max(now - self._taken_at, _AHEAD_S)
        self._taken_at = now

    def _pop_one(self) -> Batch:
        """Take the next pack, or as much of it as the ranks have agreed on."""
        inlet = self._order.popleft()
        batch = inlet.waiting.popleft()
        if self._window is not None:
            batch, rest = batch.split(self._agreed - self._taken)
            if rest:
                inlet.waiting.appendleft(rest)
                self._order.appendleft(inlet)
        if self._in_turn:
            self._order.append(inlet)
        self._taken += batch.count
        return batch

    def _ended(self) -> bool:
        """Whether the epoch is over once the trainer has taken what is ready."""
        if self._window is None:
            return self._closed or self._has_all()
        return self._closed or (self._final and not (self._asked or self._seeks_surplus()))

    @property
    def left_over(self) -> int:
        """How many elements have arrived and have not been taken."""
        return self._received - self._taken

    def fail(self, error: Exception) -> None:
        """Have `take` raise an error, after the elements that are ready.

        It does nothing if the epoch has ended or failed before.
        """
        with self._lock:
            if not (self._closed or self._error or self._ended()):
                self._error = error
            self._wake_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for inlet in self._order:
                inlet.waiting.clear()
            self._order.clear()
            self._wake_all()
