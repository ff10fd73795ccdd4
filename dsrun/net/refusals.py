"""Counts the connections that were turned away, and logs them at a bounded rate."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable

from dsrun import logs
from dsrun.net.messages import ProtocolError

_log = logging.getLogger(__name__)

PERIOD_S = 60.0
MOST_LINES = 10  # At most this many lines are logged in each period, and no two alike.
# These three are reasons for a refusal, worded to follow "Refused WHO: ".
NO_PROOF = "it did not prove the key"
INNER_PORT = "that port is for the service's own use"
CHANGED = "it was changed on its way, so the connection ends"


class ChangedError(ProtocolError):
    """What has arrived is not what the other side encrypted."""

    def __str__(self) -> str:
        return CHANGED


class Refusals:
    """The count and the log of one process's refusals. Any thread may use it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.total = 0
        self._clock = clock
        self._lock = threading.Lock()
        self._since, self._unlogged = -math.inf, 0
        self._logged: set[tuple[str, str]] = set()

    def note(self, who: str, why: str, count: int = 1) -> None:
        """Counts a refusal, and logs it unless this period has had the same line, or too many."""
        with self._lock:
            self.total += count
            if (now := self._clock()) - self._since >= PERIOD_S:
                self._since, self._logged = now, set()
            if (who, why) in self._logged or len(self._logged) >= MOST_LINES:
                self._unlogged += count
                return
            self._logged.add((who, why))
            others, self._unlogged = self._unlogged + count - 1, 0
        more = f" {others:,} other refusal(s) have no line of their own." if others else ""
        _log.warning("Refused %s: %s.%s", who, why, more, extra=logs.event("refused"))


def is_stranger(error: BaseException) -> bool:
    """Whether a handshake's error shows a caller without the key, and not one that only hung up."""
    import ssl

    return isinstance(error, (ProtocolError, ssl.SSLError))
