"""The prefetch window, through which every reader asks for its splits and takes them.

A *split* is a piece of work, such as a batch or the next records of a shard, for one *runner*,
which is a process that loads data. A `RunnerPool` has the runners of one pass, and a scheduler that
deals splits to them. A reader decides what to ask for and how much, and its window keeps what is
under way.
"""

from __future__ import annotations

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.splits import Chain, Split


class Window:
    """The splits that one reader has asked for and not yet taken, oldest first.

    With a `chain`, one runner makes all of them, in their order. Without, any runner may make any.
    """

    def __init__(self, pool: RunnerPool, chain: Chain | None = None) -> None:
        self.pool, self.chain = pool, chain
        self._splits: collections.deque[Split] = collections.deque()
        self._former_pools: dict[Split, RunnerPool] = {}  # See `switch_to`.

    def __len__(self) -> int:
        return len(self._splits)

    def __iter__(self) -> Iterator[Split]:
        return iter(self._splits)

    @property
    def first(self) -> Split:
        return self._splits[0]

    def has_room(
        self, most_splits: int, most_bytes: float = math.inf, unit_bytes: float = 0.0
    ) -> bool:
        """Whether it holds fewer than `most_splits`, and those are expected to fit in `most_bytes`.

        `unit_bytes` is the expected size of one element. Each split says how many it has, as its
        `units`.
        """
        if len(self._splits) >= most_splits:
            return False
        return sum(split.units for split in self._splits) * unit_bytes <= most_bytes

    def ask(self, request: Any, name: Callable[[int], str], **fields: Any) -> Split:
        """Asks for one more split. `name` and `fields` are those of a `Split`."""
        split = self.pool.new_split(request, name, self.chain, **fields)
        self.submit(split)
        return split

    def submit(self, *splits: Split) -> None:
        """Asks for new splits of one scheduler at once, so that they are dealt out together."""
        self._splits.extend(splits)
        splits[0].scheduler.submit(*splits)

    def wait(self, split: Split, timeout_s: float) -> bool:
        """Waits until the split can be taken, and says whether it can."""
        pool = self._former_pools.get(split, self.pool)
        return pool.wait_for_any([split], timeout_s) is not None

    def take(self, split: Split) -> Any:
        """Removes a finished split, and returns its value. One that failed stays, and raises."""
        value = split.take()
        self._remove(split)
        return value

    def drop(self, *splits: Split) -> None:
        """Removes splits that are no longer wanted, whether or not they are finished."""
        for split in splits:
            split.cancel()
            self._remove(split)

    def cancel(self) -> None:
        """Drops all. Takes no lock, because the garbage collector may call it in any thread."""
        self.drop(*self._splits)

    def release(self) -> None:
        """Says that no further split will be asked for, so that the chain's runner can tidy up."""
        if self.chain:
            self.chain.is_released = True

    def close(self) -> None:
        self.release()
        self.cancel()

    def switch_to(self, pool: RunnerPool) -> None:
        """Sends later splits to another pool's runners.

        The former pool is kept alive until its splits have been taken.
        """
        if pool is not self.pool:
            self._former_pools = dict.fromkeys(self._splits, self.pool) | self._former_pools
            self.pool = pool

    def let_move(self, name: Callable[[int], str], seek_request: Callable[[], Any]) -> None:
        """Allows the chain's work to move to another worker, which must first read up to its place.

        `seek_request` may be called in any thread. It returns a request that asks for no data, and
        only makes a runner read up to a place that is not past any split still to be made. It
        returns None if the work must stay where it is. `name` describes that request in errors.
        """
        assert self.chain
        # The scheduler keeps the chain, and so this closure. A strong reference from here to the
        # pool would keep that from being garbage-collected, and one to the chain would be a cycle.
        numbers, chain, encode = self.pool.numbers, weakref.ref(self.chain), self.pool.encode

        def warm_up() -> Split | None:
            if (request := seek_request()) is None:
                return None
            return Split(next(numbers), encode(request), name, chain(), is_typical=False)

        self.chain.warm_up = warm_up

    def _remove(self, split: Split) -> None:
        with contextlib.suppress(ValueError):  # It may have been dropped before.
            self._splits.remove(split)
        self._former_pools.pop(split, None)
