"""One coordinator's time in office: the first one's, or that of a successor."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from dsrun.net.messages import Message


@dataclasses.dataclass(frozen=True)
class Term:
    """`rank` runs the coordinator. `tell` reaches dsrun's launcher, where that started the ranks.

    A successor is ready with its own rank. The others come as they can, since any may be lost too.
    """

    rank: int = 0
    is_successor: bool = False
    tell: Callable[[Message], None] | None = None


FIRST = Term()
