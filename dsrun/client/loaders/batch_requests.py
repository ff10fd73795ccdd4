"""What a DataLoader asks of a runner for a batch, and how it names and skips failing samples.

A runner is a process that loads samples and collates them, on one of the service's workers or in a
fork of the trainer. A pass is one iterator's reading of an epoch. A probe is a small trial request,
whose answer from a worker's host is compared with the answer from a fork.
"""

from __future__ import annotations

import dataclasses
import logging
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsrun.net.messages.data import Failure


class BatchRequest(NamedTuple):
    """Asks a runner for the batch of these `indices`, with random generators seeded by `seed`.

    A request that `is_partial` is a probe with only a few of a batch's samples, which `collate_fn`
    may refuse. Where several runners each make a piece of one batch, `start` is the position of
    this piece's first sample in the batch. The generators are seeded anew after every `block`
    samples, so that the draws do not depend on where the batch is cut. A `block` of 0 seeds them
    only once.
    """

    seed: int
    indices: list[Any]
    is_partial: bool = False
    block: int = 0
    start: int = 0


class Incomplete(NamedTuple):
    """A batch without the samples that failed. It `is_empty` if all of them did."""

    batch: Any
    failures: list[Failure]
    is_empty: bool = False


@dataclasses.dataclass(frozen=True)
class PassOptions:
    """How one pass over a DataLoader is read.

    `depth` is the loader's prefetch_factor: how many batches are under way for each worker. A
    `timeout_s` of 0 means no limit. `prepare` is applied to each batch as it arrives, for example
    to pin its memory.
    """

    depth: int
    timeout_s: float
    skip_errors: int = 0
    prepare: Callable[[Any], Any] | None = None
    is_in_order: bool = True  # False lets a batch overtake earlier ones that are slower.
    is_persistent: bool = False  # The runners are kept for the next pass.
    least: int = 0  # How many batches torch's own workers would have under way. 0 if unknown.
    # Whether a batch may be cut into pieces for several runners. That requires samples which are
    # loaded one by one, and stacked by a default collation.
    can_divide: bool = False
    has_fixed_order: bool = False  # Nothing that the program does in a pass changes the order.


def few_samples(requests: Sequence[BatchRequest]) -> list[BatchRequest]:
    """Picks up to four samples of these batches for a probe.

    They come in pairs, since a collation such as mixup needs two samples. The pairs are from the
    first batch and the last. Batches of one sample give four requests instead.
    """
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
    """Formats a sample's index for a message. Only a text is never shortened."""
    index = index.tolist() if hasattr(index, "tolist") else index
    return repr(index) if isinstance(index, str) else reprlib.repr(index)


log = logging.getLogger("dsrun")


class SkipBudget:
    """Counts the failing samples that one rank's pass leaves out, up to its skip_errors."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used = 0

    def spend(self, error: Exception, also: str = "") -> None:
        """Logs a failed sample's error, or raises it if no more samples may be left out.

        `also` is put into the warning, to name other data that is left out with the sample.
        """
        if self._used >= self.limit:
            if self.limit:
                log.warning(
                    "More samples have failed in this pass than skip_errors=%d.", self.limit
                )
            raise error
        self._used += 1
        log.warning("Left out%s (%d of %d allowed): %s", also, self._used, self.limit, error)
