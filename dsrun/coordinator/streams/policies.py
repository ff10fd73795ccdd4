"""The rules in which the kinds of epoch differ. `Epoch` holds the state, and asks these what to do.

A *part* is one worker's share of a tf.data epoch, which a *runner* process on that worker makes.
Each epoch has two policies, chosen by its stream:

- A `Sharing` says how workers share the stream, and so who gets a part and when the epoch ends.
- A `Recovery` says what happens when a part's runner goes away.

An epoch is *exhausted* once one of its parts has run to the end of the stream. A *replacement* is a
new part that makes what a lost one has not delivered. A *watched* part tells the coordinator of
each example before it works on it, by a *label* that identifies the example. A *suspect* is an
example at which a runner has died.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dsrun.bounded import BoundedDict
from dsrun.net.messages.trainers import StreamSpec
from dsrun.net.messages.workers import NoteSuspect, RunnerEnded

if TYPE_CHECKING:
    from dsrun.coordinator.streams.epoch import Part

# Watched parts are slow, so they give way to plain ones when no runner has died for this long.
_WATCH_S = 60.0
_MOST_FRUITLESS_TRIES = 3  # So many deaths in a row, with no element given, fail the epoch.
_SUSPECTS_KEPT = 100


class Sharing:
    """The usual way to share a stream: the workers divide its positions among them."""

    # Whether an epoch that was broken off can go on from what the ranks know of it.
    can_resume = True

    def is_complete(self, *, is_exhausted: bool) -> bool:
        """Whether the epoch is over, given that none of its parts is still running."""
        return is_exhausted

    def wants_part(self, *, is_exhausted: bool, has_had_part: bool) -> bool:
        """Whether a free worker should get a new part.

        `has_had_part` says that this worker, or one with its rank before a restart, has had one in
        this epoch.
        """
        return not is_exhausted


class EndlessCopies(Sharing):
    """Each worker runs the whole of an endless stream, so there is always work for one more."""

    def wants_part(self, *, is_exhausted: bool, has_had_part: bool) -> bool:
        return True


class FiniteCopies(Sharing):
    """Each worker runs the whole of a finite stream, once: a second copy would repeat elements."""

    can_resume = False

    def is_complete(self, *, is_exhausted: bool) -> bool:
        return True

    def wants_part(self, *, is_exhausted: bool, has_had_part: bool) -> bool:
        return not has_had_part


class Recovery:
    """The rules for a stream whose examples are not tracked, so that a lost part loses data."""

    # Whether a new part can make just what a lost or stopped one has not delivered.
    replaces_parts = False
    # Whether trainers report the parts that they have read to the end.
    readers_report = True

    def __init__(self, *, is_endless: bool) -> None:
        # Whether the stream starts anew once the part that had all of its work is lost.
        self.restarts_after_loss = is_endless
        # Whether a running part is stopped for a replacement that finds no idle worker.
        self.preempts_parts = False
        # Whether a rank that is far behind can still read the epoch after it was closed.
        self.serves_late_ranks = is_endless
        # Parts that begin before this time are watched: they announce each example.
        self.watch_until = 0.0

    def can_move(self, part: Part) -> bool:
        """Whether the part can go to another worker as it is, having delivered nothing."""
        return not part.begun

    def fatal_cause(self, ended: RunnerEnded, parts: Sequence[Part], now: float) -> str | None:
        """Judge the death of the runner that held `parts`.

        Returns how it died if the epoch must fail, and None if the epoch can go on.

        Here the worker's own judgement decides: `ended.is_fatal` says that the death was no bad
        luck.
        """
        return ended.cause if ended.is_fatal else None


class StockRecovery(Recovery):
    """The rules for a stream that TensorFlow's own reader reads, which tells dsrun nothing.

    Its parts never move, since nobody knows whether they have delivered anything.
    """

    readers_report = False

    def can_move(self, part: Part) -> bool:
        return False


class ExactRecovery(Recovery):
    """The rules for a stream whose examples are tracked, so that a lost part is made again.

    To make it again would never end if an example kills its runner. So after a crash, parts are
    watched, and where they die tells such an example from bad luck.
    """

    replaces_parts = True

    def __init__(self, *, is_endless: bool) -> None:
        super().__init__(is_endless=is_endless)
        self.restarts_after_loss = False
        self.preempts_parts = is_endless  # No worker of an endless stream comes free by itself.
        self.serves_late_ranks = True
        self._suspects: BoundedDict[bytes, bool] = BoundedDict(_SUSPECTS_KEPT)  # By label.
        self._fruitless_tries = 0  # Deaths in a row of runners that had given no element.

    def fatal_cause(self, ended: RunnerEnded, parts: Sequence[Part], now: float) -> str | None:
        """Judge a runner's death. It is fatal only if it forms a pattern with earlier deaths.

        A death that looks like no bad luck, or is that of a watched part, has new parts watched for
        a while.
        """
        for part in parts:
            if ended.is_fatal or part.last_note:
                self.watch_until = now + _WATCH_S
            if part.begun and not part.is_watched:
                continue  # Nothing is known of where it died.
            if pattern := self._find_pattern(ended, part.last_note):
                return f"{ended.cause} {pattern}"
        return None

    def _find_pattern(self, ended: RunnerEnded, last: NoteSuspect | None) -> str | None:
        """Record a death, and describe it if it repeats earlier ones too well to be bad luck.

        That is a second death at the same example, or several in a row before any element was
        given. `last` is the runner's last announcement, which has a label if it was at an example.
        """
        suspect = last if last and last.label else None
        if suspect:
            if suspect.label in self._suspects:
                return f"each time at {suspect.text}"
            self._suspects[suspect.label] = True
        if last and last.has_delivered:
            self._fruitless_tries = 0
        elif ended.is_crash or suspect:  # A runner that was killed at no example does not count.
            self._fruitless_tries += 1
        if self._fruitless_tries < _MOST_FRUITLESS_TRIES:
            return None
        where = f", the last time at {suspect.text}" if suspect else ""
        return f"{self._fruitless_tries} times in a row before it gave an element{where}"


def sharing_for(stream: StreamSpec) -> Sharing:
    if stream.divided:
        return Sharing()
    return EndlessCopies() if stream.endless else FiniteCopies()


def recovery_for(stream: StreamSpec) -> Recovery:
    if stream.is_exact:
        return ExactRecovery(is_endless=stream.endless)
    kind = StockRecovery if stream.by_tensorflow else Recovery
    return kind(is_endless=stream.endless)
