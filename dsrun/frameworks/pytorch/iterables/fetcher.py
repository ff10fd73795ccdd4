"""One pass over an IterableDataset in a runner, batched as torch's worker batches it."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from dsrun.frameworks.python import checksums
from dsrun.frameworks.pytorch import collation
from dsrun.frameworks.pytorch.iterables.requests import Item, StreamState
from dsrun.net import failures
from dsrun.net.messages.data import Failure


class Batching(NamedTuple):
    """A `size` of None gives each sample on its own. Up to `skips` failing ones are left out."""

    size: int | None
    drop_last: bool
    skips: int = 0


class Fetcher:
    """`offset` counts the batches so far, failed ones too, and `checksum` is theirs."""

    def __init__(
        self, dataset: Any, collate: Any, batching: Batching, state: StreamState | None = None
    ) -> None:
        self._dataset, self._collate, self._batching = dataset, collate, batching
        if state and state.dataset is not None and has_state(dataset):
            dataset.load_state_dict(state.dataset)
        self._iterator = iter(dataset)
        if state and state.iterator is not None and has_state(self._iterator):
            self._iterator.load_state_dict(state.iterator)
        self.offset = self.checksum = self._skipped = 0
        self.has_ended = self._is_exhausted = False

    @property
    def is_stateful(self) -> bool:
        return has_state(self._dataset) or has_state(self._iterator)

    def state(self) -> StreamState:
        dataset: Any = None if self._iterator is self._dataset else self._dataset
        states = (one.state_dict() if has_state(one) else None for one in (dataset, self._iterator))
        return StreamState(next(states), next(states), self._is_exhausted)

    def next(self, at: Callable[[int], None]) -> Item:
        skipped: list[tuple[Failure, bool]] = []
        size = self._batching.size
        try:
            samples = self._samples(size or 1, at, skipped)
            if not samples or (self._batching.drop_last and len(samples) < (size or 1)):
                self.has_ended = True
                return Item(skipped=tuple(skipped), is_end=True)
            batch = collation.apply(self._collate, samples if size else samples[0], bool(size))
            item = Item(batch, skipped=tuple(skipped))
        except Exception as error:
            item = Item(failure=failures.describe(error, self.offset), skipped=tuple(skipped))
        self.offset, self.checksum = self.offset + 1, checksums.add(self.checksum, item.batch)
        return item

    def _samples(
        self, count: int, at: Callable[[int], None], skipped: list[tuple[Failure, bool]]
    ) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < count and not self._is_exhausted:
            at(self.offset)
            try:
                samples.append(next(self._iterator))
            except StopIteration:
                self._is_exhausted = True
            except Exception as error:
                if self._skipped >= self._batching.skips:
                    raise
                self._skipped += 1
                is_fatal = isinstance(self._iterator, types.GeneratorType)
                skipped.append((failures.describe(error, self.offset), is_fatal))
        return samples


def has_state(obj: Any) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")
