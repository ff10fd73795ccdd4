"""Compares a loader with the same loader on the other trainer ranks, to catch mistakes.

The ranks don't talk to each other. Each tells the service's coordinator its epoch and a checksum,
of its sampler's order or of its first batches, and learns how the others' compare.
"""

from __future__ import annotations

import atexit
import logging
import os
import threading

from dsrun.client import ranks
from dsrun.client.target import Target
from dsrun.config import moves, placement
from dsrun.errors import DsrunError
from dsrun.net.calls import Connection
from dsrun.net.messages.trainers import CompareRanks, Comparison

log = logging.getLogger("dsrun")

_CONNECT_S = 2.0
# How long to wait for another rank's checksum. The wait is short where the ranks were given by hand
# and not by a launcher, since those may be no more than several loaders in one process.
_LAUNCHED_WAIT_S = 30.0
_BY_HAND_WAIT_S = 2.0
_COMPANY_S = 10.0  # How long after this rank's first pass the others may take to begin reading.

_exiting = threading.Event()
_lone_checks: set[threading.Thread] = set()  # The threads that are waiting out _COMPANY_S.


class OtherRanks:
    """Notices ranks that read the same data, are in another epoch, or never read a loader.

    Each rank leaves a note at the coordinator, and gets back how the others' notes compare. Nothing
    here raises if the service does not answer, since the code that reads the data reports that.
    """

    def __init__(self, target: Target, loader: str) -> None:
        """`loader` is a description of the loader that is the same on every rank."""
        launched = placement.from_environment()
        # This tells training runs apart. torch's ranks all have the same MASTER_PORT.
        job = launched.job_id if launched else os.environ.get("MASTER_PORT", "")
        self.target, self.pid = target, os.getpid()
        self._note = CompareRanks(
            f"{job}/{target.place.size}/{loader}", target.place.rank, None, None
        )
        self._connection: Connection | None = None
        self._has_warned = self._has_checked_company = False

    def have_same(self, checksum: int, wait: bool = False) -> bool | None:
        """Publishes this rank's checksum, and returns whether another rank has given the same.

        The result is None if that can't be told yet. With `wait`, the others get some time to give
        theirs.
        """
        self._note.checksum = checksum
        limit_s = _LAUNCHED_WAIT_S if ranks.is_size_known(None) else _BY_HAND_WAIT_S
        return self._compare(min(limit_s, self.target.config.timeout) if wait else 0.0).is_same

    def begin(self, epoch: int) -> None:
        """Tells the other ranks which epoch this one has begun."""
        self._note.epoch = epoch
        self._compare()

    def check_epoch(self) -> None:
        """Warns once if another rank is in another epoch.

        Call it well inside a pass, since ranks don't begin an epoch at the same moment.
        """
        if not self._has_warned and (other := self._compare().other_epoch):
            self._has_warned = True
            log.warning(
                "Rank %d is in epoch %d of this loader and rank %d in epoch %d, so their shares "
                "may overlap. Each iter() begins an epoch; call set_epoch() on every rank.",
                self._note.rank,
                self._note.epoch,
                *other,
            )

    def check_company(self) -> None:
        """Warns once if no other rank reads this loader. Call it at the end of a pass.

        The others get some more time, in another thread.
        """
        if not self._has_checked_company:
            self._has_checked_company = True
            if not self._compare().has_company:
                thread = threading.Thread(target=self._warn_if_alone, daemon=True)
                _lone_checks.add(thread)
                thread.start()

    def _warn_if_alone(self) -> None:
        _exiting.wait(_COMPANY_S)
        if not self._compare().has_company:
            log.warning(
                "Only rank %d of %d has read this loader, so it saw only its share of the data. "
                "To give one rank everything, make the loader with rank=0, size=1.",
                self._note.rank,
                self.target.place.size,
            )
        _lone_checks.discard(threading.current_thread())

    def _compare(self, wait_s: float = 0.0) -> Comparison:
        """Sends this rank's note. It waits up to `wait_s` for another rank's checksum.

        If the service can't be reached, the result is one that leads to no warning.
        """
        self._note.wait_s = wait_s
        try:
            self._connection = self._connection or moves.find(self.target.config, _CONNECT_S)
            return self._connection.call(self._note)
        except DsrunError:
            self._connection = None
            return Comparison(has_company=True)

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()


@atexit.register
def _finish_checks() -> None:
    """Ends the waits of `check_company`, so that its warnings come before the program exits."""
    _exiting.set()
    for thread in _lone_checks.copy():
        thread.join(_CONNECT_S)
