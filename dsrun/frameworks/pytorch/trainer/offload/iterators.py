"""The iterators that an offloaded DataLoader gives in place of torch's iterator with workers.

They derive from torch's base iterator, which still draws the seed, starts the sampler and counts
the batches. It calls `_reset` for each pass and `_next_data` for each batch. The batches come from
*runners*: processes on the service, or forks of the trainer (the user's training process).

A *pass* is one iteration over the loader. A *stream* is the series of batches that one of torch's
workers would make, and its *bookmark* holds its seeds and its place. For a map-style dataset,
*trials* in forks show whether any runner may make any batch, or whether it needs streams too.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import secrets
from typing import Any

from dsrun.client import ranks
from dsrun.client.loaders.batch_requests import PassOptions
from dsrun.errors import ConfigError
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.requests import Bookmark, StreamState
from dsrun.frameworks.pytorch.runner.map_tasks import TorchBatchTask
from dsrun.frameworks.pytorch.trainer import pinning, sampling
from dsrun.frameworks.pytorch.trainer.offload import libraries, summary
from dsrun.frameworks.pytorch.trainer.offload.map_pass import MapBatches
from dsrun.frameworks.pytorch.trainer.offload.read_ahead import ReadAhead
from dsrun.frameworks.pytorch.trainer.offload.runners import LoaderRunners, OffloadedLoader
from dsrun.frameworks.pytorch.trainer.streams import StreamReader

# How many requests are under way for each runner.
_DEPTH = 2


class OffloadedIterator(private.LoaderIterator):
    """Stands in for torch's iterator with workers. A persistent loader resets it for each pass.

    `offloaded` is what the loader keeps between passes. With `state_every`, each so many batches of
    a stream come with the dataset's state, for StatefulDataLoader.
    """

    def __init__(self, loader: Any, offloaded: OffloadedLoader, state_every: int = 0) -> None:
        self._offloaded, self._passes = offloaded, 0
        super().__init__(loader)
        prepare, is_in_order = pinning.pinner(self._pin_memory), getattr(loader, "in_order", True)
        # The 0 is the number of failing samples that may be skipped: as in torch, none.
        self._options = PassOptions(loader.prefetch_factor, self._timeout, 0, prepare, is_in_order)
        self.runners = LoaderRunners(loader, offloaded, state_every)
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        if not first_iter:
            self._passes += 1
        self._offloaded.service.meter.epoch = self._offloaded.count_pass()
        self._begin(loader, first_iter)

    def _next_data(self) -> Any:
        """Returns the next batch, and counts it for `dsrun status` and the final summary."""
        meter = self._offloaded.service.meter
        try:
            with self.runners.stream_pool.in_next():
                batch, was_remote = self._take()
                self.runners.check_offload()
        except StopIteration:
            if not self._persistent_workers:
                self._shutdown_workers()
            summary.write()
            raise
        meter.by_service = (meter.by_service or 0) + (1 if was_remote else 0)
        return batch

    def _begin(self, loader: Any, is_first: bool) -> None:
        """Starts a pass. `is_first` is False for the later passes of persistent workers."""
        raise NotImplementedError

    def _take(self) -> tuple[Any, bool]:
        """The next batch, and whether the service has made it."""
        raise NotImplementedError

    def _shutdown_workers(self) -> None:
        if hasattr(self, "runners"):  # Its __init__ may have failed.
            self.runners.close()

    def __del__(self) -> None:
        self._shutdown_workers()


class MapIterator(OffloadedIterator):
    """The iterator for a map-style dataset. It reads the sampler, and runners load the samples."""

    def _begin(self, loader: Any, is_first: bool) -> None:
        """Starts a pass: asks for its first batches, and starts the trials on them."""
        if is_first:
            task = TorchBatchTask(
                loader.dataset, loader.collate_fn, self._auto_collation, skips=False
            )
            options = dataclasses.replace(
                self._options,
                depth=_DEPTH,
                least=self._options.depth * self._num_workers,
                can_divide=task.can_be_divided(),
                has_fixed_order=sampling.has_fixed_order(loader),
            )
            # torch's iterator has no state_dict. A subclass adds it, as StatefulDataLoader's does.
            is_resumable = hasattr(self, "state_dict")
            self._batches = MapBatches(self.runners, self._base_seed, options, is_resumable)
        self._batches.begin(self._passes, _rough_length(loader))
        self._read_ahead = ReadAhead(loader, self._offloaded.history)
        self._asked = self._num_yielded  # Counts from the pass's very start, before any resume.
        self._taken = 0
        self._fill()
        self._batches.start_trials()
        if len(self._batches):
            self.runners.await_offload()

    def _take(self) -> tuple[Any, bool]:
        batches = self._batches
        if not len(batches):
            raise StopIteration
        made = batches.wait()
        self._taken += 1
        try:
            self._fill()
            return made.result(), made.slot.was_remote
        finally:
            batches.end_unused_streams()
            # The runners end with the last batch. Lightning keeps a finished iterator until the
            # next one has begun, so they would otherwise last into that pass.
            if not (len(batches) or self._persistent_workers):
                self._shutdown_workers()

    def _fill(self) -> None:
        """Asks for batches as far ahead as torch would have, or further if that is safe.

        `due` is how many batches torch would have asked for by now, and `wanted` how many would
        keep all runners busy.
        """
        due = self._taken + self._options.depth * self._num_workers
        wanted = self._taken + self._batches.read_ahead
        for index in self._read_ahead.items(self._next_index, due, wanted):
            self._ask(_listed(index) if self._auto_collation else [index])
        self._batches.send()

    def _ask(self, indices: Any) -> None:
        self._batches.add(self._asked, indices)
        self._asked += 1


class StreamIterator(OffloadedIterator):
    """The iterator for an IterableDataset. One runner makes each worker's stream of batches."""

    _reader: StreamReader | None = None

    def _begin(self, loader: Any, is_first: bool) -> None:
        self._begin_streams([None] * self._num_workers, libraries.first_stream(loader))

    def turn_to(self, stream: int) -> None:
        """Makes the next batch come from this worker's stream."""
        assert self._reader
        self._reader.turn_to(stream)

    def _begin_streams(self, states: list[StreamState | None], first: int) -> None:
        """Starts a pass with the stream `first`. New streams begin at these saved `states`."""
        if not self._reader:
            bookmarks = [
                Bookmark(number, self._base_seed, secrets.randbits(128), state)
                for number, state in enumerate(states)
            ]
            self._reader = StreamReader(self.runners.stream_pool, bookmarks, self._options)
        self._reader.begin(first)
        self.runners.await_offload()

    def _take(self) -> tuple[Any, bool]:
        assert self._reader
        return self._reader.next(), self._reader.was_remote


class _WithoutWorkers(private.WorkersIterator):
    """A stand-in for torch's iterator with workers, in the bases of a library's subclass of that.

    It passes calls of super() on to torch's base iterator, so that none of torch's workers is
    started.
    """

    def __new__(cls, *_: Any) -> Any:
        return object.__new__(cls)

    def __init__(self, loader: Any) -> None:
        private.LoaderIterator.__init__(self, loader)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        private.LoaderIterator._reset(self, loader, first_iter)


def make(kind: type, loader: Any, offloaded: OffloadedLoader) -> Any:
    """Makes the offloaded iterator that replaces `kind(loader)`.

    `kind` is torch's iterator with workers, or a library's subclass of it, whose methods are kept.
    """
    ours = StreamIterator if private.is_iterable(loader) else MapIterator
    if kind is private.WorkersIterator:
        return ours(loader, offloaded)
    iterator = _subclass(kind, ours)()
    iterator._offloaded = offloaded
    # The new class's own __init__ does nothing, so the library's is called here.
    super(type(iterator), iterator).__init__(loader)
    return iterator


def _subclass(theirs: type, ours: Any) -> Any:
    """Makes a class in which a library's subclass of torch's iterator has ours as its base.

    Methods are looked up in `theirs`, then in `ours`, and then in `_WithoutWorkers`. So the
    library's calls of super() reach the offloaded iterator.

    These classes are not cached, since a cache would keep the program's globals from being
    finalized at its exit.
    """

    def start(iterator: Any, loader: Any) -> None:
        ours.__init__(iterator, loader, iterator._offloaded)

    base = type(ours.__name__, (ours, _WithoutWorkers), {"__init__": start})
    # Python calls __init__ once more on what __new__ has returned.
    return type(theirs.__name__, (theirs, base), {"__init__": lambda *_: None})


def _rough_length(loader: Any) -> int:
    """About how many batches this rank has in a pass, or 0 if that is unknown.

    A sampler is not asked, since it may draw its batches to count them.
    """
    with contextlib.suppress(TypeError, NotImplementedError, ConfigError):
        return len(loader.dataset) // (loader.batch_size or 1) // ranks.resolve(None, None).size
    return 0


def _listed(batch: Any) -> Any:
    """Copies a batch's indices, since some batch samplers yield one list again and again.

    The copy keeps its type where it can: `__getitems__` may expect an array.
    """
    return copy.copy(batch) if hasattr(batch, "__getitem__") else list(batch)
