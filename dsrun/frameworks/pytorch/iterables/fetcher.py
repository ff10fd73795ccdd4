"""One pass over an IterableDataset in a runner, batched as torch's worker batches it."""

from __future__ import annotations

import types
from typing import Any, NamedTuple

from dsrun.frameworks.python import checksums
from dsrun.frameworks.python.cursor import At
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
    """The source of a stream's batches. One that fails takes a place among the others."""

    def __init__(
        self, dataset: Any, collate: Any, batching: Batching, state: StreamState | None = None
    ) -> None:
        self._dataset, self._collate, self._batching = dataset, collate, batching
        if state and state.dataset is not None and has_state(dataset):
            dataset.load_state_dict(state.dataset)
        self._iterator = iter(dataset)
        if state and state.iterator is not None and has_state(self._iterator):
            self._iterator.load_state_dict(state.iterator)
        self._skipped = 0
        self.has_ended = self._is_exhausted = False

    @property
    def is_stateful(self) -> bool:
        return has_state(self._dataset) or has_state(self._iterator)

    def state(self) -> StreamState:
        dataset: Any = None if self._iterator is self._dataset else self._dataset
        states = (one.state_dict() if has_state(one) else None for one in (dataset, self._iterator))
        return StreamState(next(states), next(states), self._is_exhausted)

    def read(self, offset: int, at: At) -> Item:
        skipped: list[tuple[Failure, bool]] = []
        size = self._batching.size
        try:
            samples = self._samples(size or 1, offset, at, skipped)
            if not samples or (self._batching.drop_last and len(samples) < (size or 1)):
                self.has_ended = True
                return Item(skipped=tuple(skipped), is_end=True)
            batch = collation.apply(self._collate, samples if size else samples[0], bool(size))
            return Item(batch, skipped=tuple(skipped))
        except Exception as error:
            return Item(failure=failures.describe(error, offset), skipped=tuple(skipped))

    def add_to_checksum(self, checksum: int, item: Item) -> int:
        return checksums.add(checksum, item.batch)

    def _samples(
        self, count: int, offset: int, at: At, skipped: list[tuple[Failure, bool]]
    ) -> list[Any]:
        samples: list[Any] = []
        while len(samples) < count and not self._is_exhausted:
            at(offset)
            try:
                samples.append(next(self._iterator))
            except StopIteration:
                self._is_exhausted = True
            except Exception as error:
                if self._skipped >= self._batching.skips:
                    raise
                self._skipped += 1
                is_fatal = isinstance(self._iterator, types.GeneratorType)
                skipped.append((failures.describe(error, offset), is_fatal))
        return samples


def has_state(obj: Any) -> bool:
    return hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")
