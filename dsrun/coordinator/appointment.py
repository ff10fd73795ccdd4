"""Says which rank runs the coordinator, and whether it has taken over from one that was lost.

The coordinator is the part of a service that keeps track of its workers and trainers. This module
is separate so that a rank can import it without importing the coordinator and asyncio.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from dsrun.net.messages import Message


@dataclasses.dataclass(frozen=True)
class Appointment:
    """The circumstances in which one coordinator runs: on which `rank`, and whether as a successor.

    A successor takes over from a coordinator that was lost. It is ready as soon as its own rank is,
    and does not wait for the others, since any of them may have been lost too. `tell` sends a
    message to dsrun's launcher. It is None if something else has started the ranks.
    """

    rank: int = 0
    is_successor: bool = False
    tell: Callable[[Message], None] | None = None


FIRST = Appointment()
