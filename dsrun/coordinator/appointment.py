"""Says which rank runs the coordinator, and whether it has taken over from one that was lost.

It is apart so that an agent can import it without the coordinator and asyncio.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from dsrun.net.messages import Message


@dataclasses.dataclass(frozen=True)
class Appointment:
    """The circumstances in which one coordinator runs: on which `rank`, and whether as a successor.

    `tell` sends a message to dsrun's launcher, where that started the ranks. A successor is ready
    with its own rank. The others come as they can, since any may be lost too.
    """

    rank: int = 0
    is_successor: bool = False
    tell: Callable[[Message], None] | None = None


FIRST = Appointment()
