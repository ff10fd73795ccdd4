"""Reads an offloaded loader's sampler further ahead than torch would, if that changes nothing.

A loader is *offloaded* if a dsrun service does the work of its worker processes. By itself, torch
keeps prefetch_factor * num_workers batches under way, which is too few for a larger service. But an
*early* read, which torch would not have made yet, can change the batches: the sampler may share a
random generator with the training loop, or the loop may change its weights. So both are watched
for, and either ends the reading ahead.
"""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from dsrun import randomness
from dsrun.frameworks.python import checksums
from dsrun.frameworks.pytorch.trainer import sampling
from dsrun.frameworks.pytorch.trainer.offload.runners import PassHistory

log = logging.getLogger("dsrun")

_GLOBALS = 3  # Saved states begin with those of random, NumPy and torch.
_MOST_WEIGHTS = 10_000  # A longer list would take too long to compare at each batch.


class _PutOffDraws(NamedTuple):
    """What the early read of item `number` did to the random generators, and was undone.

    A state in `after` is None where that generator did not change.
    """

    number: int
    before: list[bytes]
    after: list[Any]


class ReadAhead:
    """Reads a sampler for one pass.

    An early read's random draws are undone, and applied when torch would have made them. No further
    early read is made until then. `history` lasts from pass to pass, and records whether this
    loader's sampler may still be read early.
    """

    def __init__(self, loader: Any, history: PassHistory) -> None:
        self._samplers, self._history = sampling.samplers_of(loader), history
        self._own = sampling.generators_of(self._samplers, loader.generator)
        self._may_change = not sampling.has_fixed_order(loader)
        self._has_ended = False
        self._count = 0
        self._put_off: _PutOffDraws | None = None
        self._error: Exception | None = None
        # A checksum of the samplers' settings after the last read, if that read was early.
        self._settings: int | None = None

    def items(self, read: Callable[[], Any], due: int, wanted: int) -> Iterator[Any]:
        """Yields items from `read`, until `due` have been read in all, or `wanted` if it can.

        `due` is how many torch would have read by now. A sampler's error is raised only when it is
        due.
        """
        # Random draws are watched for only where a read can be early, and the order is not fixed.
        is_watched = self._may_change and self._history.may_read_ahead and wanted > due
        is_compared = self._settings is not None and self._history.may_read_ahead
        if is_compared and self._settings != self._settings_checksum():
            self._give_up("is changed during the pass")
        if self._put_off and self._put_off.number <= due:
            self._apply_draws(self._put_off)
        while not self._has_ended and self._count < self._limit(due, wanted):
            before = randomness.save_all(self._own) if is_watched else []
            self._count += 1
            try:
                found = [read()]
            except Exception as error:
                found, self._has_ended = [], True
                self._error = None if isinstance(error, StopIteration) else error
            if is_watched:
                self._note_draws(before, is_early=self._count > due)
            yield from found
        if self._error and self._count <= due:
            failure, self._error = self._error, None
            raise failure
        self._settings = (
            self._settings_checksum() if self._may_change and self._count > due else None
        )

    def _limit(self, due: int, wanted: int) -> int:
        """How many items may have been read by now."""
        return max(due, wanted) if self._history.may_read_ahead and not self._put_off else due

    def _note_draws(self, before: list[Any], is_early: bool) -> None:
        """Puts off an early read's draws, or stops reading ahead if reads use global generators.

        `before` has the generators' states before the read. A pass's first read may draw from the
        global ones, since that is where a sampler usually shuffles.
        """
        after = randomness.save_all(self._own)
        earlier = list(map(_as_bytes, before))
        changed = [old != _as_bytes(new) for old, new in zip(earlier, after)]
        if is_early and any(changed):
            randomness.restore_all(before, self._own)
            kept = [state if has_changed else None for state, has_changed in zip(after, changed)]
            self._put_off = _PutOffDraws(self._count, earlier, kept)
        elif self._count > 1 and any(changed[:_GLOBALS]):
            self._history.may_read_ahead = False
            log.warning(
                "This sampler draws from the global generators as it goes, so it is read no "
                "further ahead than torch would. Raise num_workers to keep the service busy."
            )

    def _apply_draws(self, draws: _PutOffDraws) -> None:
        """Applies draws that were put off, unless their generators have been used since."""
        self._put_off, now = None, randomness.save_all(self._own)
        states = zip(draws.before, draws.after, now)
        if all(after is None or before == _as_bytes(state) for before, after, state in states):
            randomness.restore_all(draws.after, self._own)
        else:
            self._give_up("shares a generator with the training loop")

    def _give_up(self, why: str) -> None:
        """Ends the reading ahead for this loader, and warns that it may have changed batches."""
        self._history.may_read_ahead = False
        log.warning(
            "This sampler %s, and was read further ahead than torch would, so some batches may "
            "differ from a local run's. That stops now. To avoid it, raise num_workers to the "
            "number of the service's workers.",
            why,
        )

    def _settings_checksum(self) -> int:
        """A quick checksum of the samplers' settings and weights.

        It leaves out the epoch, which Lightning sets just after iter(), when a sampler has already
        chosen its order.
        """
        held = [pair for sampler in self._samplers for pair in sampling.attributes(sampler).items()]
        return checksums.add(0, [v for name, v in held if name != "epoch" and _is_setting(v)])


def _is_setting(value: Any) -> bool:
    """Whether a sampler's attribute is a number, a text or an array that is quick to compare."""
    if type(value) is list:
        # Only the first item is looked at, to tell whether the list holds numbers.
        return len(value) <= _MOST_WEIGHTS and all(type(item) in (int, float) for item in value[:1])
    return isinstance(value, (int, float, str, np.ndarray)) or (
        isinstance(value, torch.Tensor) and value.is_cpu
    )


def _as_bytes(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)
