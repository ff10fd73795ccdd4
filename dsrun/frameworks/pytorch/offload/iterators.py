"""The iterators of offloaded loaders. torch's base class draws the seed and starts the sampler."""

from __future__ import annotations

import collections
import copy
import functools
import operator
import secrets
from typing import Any

from dsrun import randomness
from dsrun.client.loaders import batches
from dsrun.client.loaders.batches import BatchRequest, PassOptions
from dsrun.client.loaders.split_stream import SplitStream
from dsrun.client.loaders.splits import Split
from dsrun.frameworks.pytorch import pinning, private
from dsrun.frameworks.pytorch.iterables.requests import Bookmark, StreamState
from dsrun.frameworks.pytorch.iterables.stream_reader import StreamReader
from dsrun.frameworks.pytorch.offload.read_ahead import ReadAhead
from dsrun.frameworks.pytorch.offload.runners import LoaderRunners
from dsrun.net.payload import TaskPayload

_DEPTH = 2  # Batches under way for each of the service's workers.


class OffloadedIterator(private.LoaderIterator):
    """Stands in for torch's iterator with workers. A persistent loader resets it for each pass."""

    def __init__(self, loader: Any, runners: LoaderRunners, stream: SplitStream) -> None:
        self._runners, self._stream, self._passes = runners, stream, 0
        super().__init__(loader)
        self._options = PassOptions(
            loader.prefetch_factor, self._timeout, prepare=pinning.pinner(self._pin_memory)
        )
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._passes += not first_iter
        self._begin(loader, first_iter)
        self._stream.meter.epoch = self._runners.count_pass()

    def _next_data(self) -> Any:
        with self._stream.in_next():
            return self._take()

    def _begin(self, loader: Any, is_first: bool) -> None:
        raise NotImplementedError

    def _take(self) -> Any:
        raise NotImplementedError

    def _shutdown_workers(self) -> None:
        raise NotImplementedError

    def __del__(self) -> None:
        self._shutdown_workers()


class MapIterator(OffloadedIterator):
    """Any worker makes any batch. `_asked` counts the pass's batches from its very start."""

    def __init__(self, loader: Any, runners: LoaderRunners, stream: SplitStream) -> None:
        self._window: collections.deque[Split] = collections.deque()
        super().__init__(loader, runners, stream)

    def _begin(self, loader: Any, is_first: bool) -> None:
        self._shutdown_workers()
        if not is_first:
            self._stream = self._runners.reopen_persistent(loader, self._stream)
        self._payload: TaskPayload | None = self._stream.payload
        self._reader = ReadAhead(loader, self._runners.sampler_verdict)
        self._asked, self._taken = self._num_yielded, 0
        self._fill()

    def _take(self) -> Any:
        if not self._window:
            raise StopIteration
        self._stream.insist(self._window[0], self._timeout)
        split = self._window.popleft()
        self._taken += 1
        self._fill()
        if not self._window:  # Lightning keeps an iterator that is done until the next has begun.
            self._payload = None
        return split.take()

    def _fill(self) -> None:
        due = self._taken + self._options.depth * self._num_workers
        wanted = self._taken + _DEPTH * self._stream.workers
        for index in self._reader.items(self._next_index, due, wanted):
            self._ask(_listed(index) if self._auto_collation else [index])

    def _ask(self, indices: Any) -> None:
        # With the indices in it, ranks that have the same seed still draw other numbers.
        seed = randomness.derive(self._base_seed, self._passes, self._asked, _numbers(indices))
        request = BatchRequest(seed, indices, (self._asked % self._num_workers, self._base_seed))
        name = functools.partial(batches.name, indices)
        assert self._payload
        split = self._stream.ask(self._payload, request, name, prepare=self._options.prepare)
        self._window.append(split)
        self._asked += 1

    def _shutdown_workers(self) -> None:
        while self._window:
            self._window.pop().cancel()


class StreamIterator(OffloadedIterator):
    """Each of torch's workers is a stream, with a runner of its own."""

    _reader: StreamReader | None = None

    def _begin(self, loader: Any, is_first: bool) -> None:
        self._begin_streams([None] * self._num_workers, 0)

    def _begin_streams(self, states: list[StreamState | None], first: int) -> None:
        if not self._reader:
            bookmarks = [
                Bookmark(number, self._base_seed, secrets.randbits(128), state)
                for number, state in enumerate(states)
            ]
            self._reader = StreamReader(self._stream, bookmarks, self._options)
        self._reader.begin(first)

    def _take(self) -> Any:
        assert self._reader
        try:
            return self._reader.next()
        except StopIteration:
            if not self._persistent_workers:
                self._shutdown_workers()
            raise

    def _shutdown_workers(self) -> None:
        if self._reader:
            self._reader.close()


def _listed(batch: Any) -> Any:
    """Some batch samplers yield one list again and again. __getitems__ may expect an array."""
    return copy.copy(batch) if hasattr(batch, "__getitem__") else list(batch)


def _numbers(indices: Any) -> list[int]:
    try:
        return list(map(operator.index, indices))
    except TypeError:
        return []
