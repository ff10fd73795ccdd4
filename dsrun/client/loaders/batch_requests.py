"""What a DataLoader asks of a runner for a batch, and how it names and skips failing samples."""

from __future__ import annotations

import dataclasses
import logging
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsrun.net.messages.data import Failure


class BatchRequest(NamedTuple):
    """Asks a runner for the batch of these `indices`, with random generators seeded by `seed`.

    If it `is_partial`, it has only a few of a batch's samples, which its collation may refuse. A
    piece of a batch begins at the batch's sample `start`. Each `block` of samples has a seed of its
    own.
    """

    seed: int
    indices: list[Any]
    is_partial: bool = False
    block: int = 0
    start: int = 0


class Incomplete(NamedTuple):
    """A batch without the samples that failed."""

    batch: Any
    failures: list[Failure]
    is_empty: bool = False


@dataclasses.dataclass(frozen=True)
class PassOptions:
    """How one pass over a DataLoader is read.

    `depth` batches are under way for each worker. `prepare` is applied to each as it arrives.
    """

    depth: int
    timeout_s: float
    skip_errors: int = 0
    prepare: Callable[[Any], Any] | None = None
    is_in_order: bool = True
    is_persistent: bool = False
    least: int = 0  # So many batches would be under way in torch.
    can_divide: bool = False  # Samples are loaded one by one, and stacked by a default collation.
    has_fixed_order: bool = False  # Nothing that the program does during a pass changes it.


def few_samples(requests: Sequence[BatchRequest]) -> list[BatchRequest]:
    """Picks about four samples of these batches for a probe, in pairs since mixup needs two."""
    spread = [*requests[:1], *requests[:0:-1]]
    few = [one._replace(indices=one.indices[:2], is_partial=True) for one in spread]
    return few[: 2 if few and len(few[0].indices) > 1 else 4]


def name(indices: list[Any], position: int) -> str:
    """Names, for an error message, the sample at `position` in a batch, or else the batch."""
    if 0 <= position < len(indices) or len(indices) == 1:
        return f"Sample {_shown(indices[max(position, 0) % len(indices)])}"
    more = f" and {len(indices) - 64} more" if len(indices) > 64 else ""
    return f"The batch of samples {', '.join(map(_shown, indices[:64]))}{more}"


def _shown(index: Any) -> str:
    index = index.tolist() if hasattr(index, "tolist") else index
    return repr(index) if isinstance(index, str) else reprlib.repr(index)


log = logging.getLogger("dsrun")


class SkipBudget:
    """Counts the failing samples that one rank's pass leaves out, up to its skip_errors."""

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
