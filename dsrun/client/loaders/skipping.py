"""skip_errors: how many failing samples a pass may leave out."""

from __future__ import annotations

import logging

log = logging.getLogger("dsrun")


class SkipBudget:
    """Counts the failures of one rank's pass."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used = 0

    def spend(self, error: Exception, also: str = "") -> None:
        """Log the error, or raise it if no more may be left out. `also` is what goes with it."""
        if self._used >= self.limit:
            if self.limit:
                log.warning(
                    "More samples have failed in this pass than skip_errors=%d.", self.limit
                )
            raise error
        self._used += 1
        log.warning("Left out%s (%d of %d allowed): %s", also, self._used, self.limit, error)
