"""Offloads torchdata's StatefulDataLoader. States have its format, so either side resumes them."""

from __future__ import annotations

import collections
import importlib.metadata
from typing import Any

from dsrun.errors import ConfigError
from dsrun.frameworks.moved import needing
from dsrun.frameworks.pytorch.iterables.requests import StreamState
from dsrun.frameworks.pytorch.offload.iterators import MapIterator, StreamIterator
from dsrun.frameworks.pytorch.offload.runners import OffloadedLoader
from dsrun.frameworks.pytorch.private import is_iterable

with needing("torchdata", importlib.metadata.version("torchdata")):
    from torchdata.stateful_dataloader import incremental_state as keys
    from torchdata.stateful_dataloader import stateful_dataloader as theirs

    _Base: Any = theirs._StatefulBaseDataLoaderIter
    _Local: Any = theirs._StatefulMultiProcessingDataLoaderIter
    _MAIN, _WORKERS, _STEP = _Local._MAIN_SNAPSHOT, _Local._WORKER_SNAPSHOTS, _Local._SNAPSHOT_STEP
    _LAST, _FINISHED = _Local._LAST_YIELDED_WORKER_ID, theirs._ITERATOR_FINISHED
    _WORKER_KEYS = keys._WORKER_ID, keys._FETCHER_STATE, keys._DATASET_STATE
    _FETCHER_KEYS = keys._DATASET_ITER_STATE, keys._FETCHER_ENDED
    _main_state, _restore_main_state = _Local._get_main_state, _Local._restore_main_state

_PASSES = "_dsrun_passes"  # Of persistent workers, whose base seed stays the same.


def iterator(loader: Any, offloaded: OffloadedLoader) -> Any:
    interval = loader.snapshot_every_n_steps or 0
    if is_iterable(loader):
        made = _StatefulStreams(
            loader, offloaded, interval and max(1, interval // loader.num_workers)
        )
    else:
        made = _StatefulMap(loader, offloaded)
    loader.next_iter_state = None
    return made


class _Snapshots(_Base):
    """A state is the latest snapshot, and the number of steps since."""

    _NUM_WORKERS, _BASE_SEED = _Local._NUM_WORKERS, _Local._BASE_SEED  # For _main_state.

    def _resume(self, loader: Any) -> dict[str, Any] | None:
        """Takes the sampler to the loaded state's snapshot, and returns that."""
        self._interval, saved = loader.snapshot_every_n_steps, loader.next_iter_state
        if saved is None:
            return None
        snapshot = saved.get(_Local._SNAPSHOT)
        if not snapshot or snapshot[_MAIN][self._NUM_WORKERS] != self._num_workers:
            raise ConfigError(
                "This state is from a StatefulDataLoader with another num_workers. Make the loader "
                "as it was."
            )
        _restore_main_state(self, snapshot[_MAIN])
        self._num_yielded, self._passes = snapshot[_STEP], saved.get(_PASSES, 0)
        return snapshot

    def _catch_up(self, loader: Any, steps: int = 0) -> None:
        saved = loader.next_iter_state
        for _ in range(steps + saved[_Local._STEPS_SINCE_SNAPSHOT]):
            next(self)
        self._finished = saved[_FINISHED]

    def _note(self, step: int, last: int, main: Any, workers: list[Any]) -> None:
        named = {f"worker_{number}": state for number, state in enumerate(workers)}
        self._snapshot = {_STEP: step, _LAST: last, _MAIN: main, _WORKERS: named}

    def state_dict(self) -> dict[str, Any]:
        since = self._num_yielded - self._snapshot[_STEP]
        state = {_Local._SNAPSHOT: self._snapshot, _Local._STEPS_SINCE_SNAPSHOT: since}
        return (
            state | {_FINISHED: self._finished} | ({_PASSES: self._passes} if self._passes else {})
        )


class _StatefulMap(MapIterator, _Snapshots):
    """The sampler's state is taken when a batch is asked for, and counts once that is consumed."""

    def _begin(self, loader: Any, is_first: bool) -> None:
        self._main_states: collections.deque[Any] = collections.deque()
        snapshot = self._resume(loader) if is_first else None
        self._note_step(self._num_yielded, snapshot[_MAIN] if snapshot else _main_state(self))
        super()._begin(loader, is_first)
        if snapshot:
            self._catch_up(loader)

    def _ask(self, indices: Any) -> None:
        super()._ask(indices)
        is_due = self._interval and self._asked % self._interval == 0
        self._main_states.append(_main_state(self) if is_due else None)

    def _take(self) -> Any:
        batch = super()._take()
        while len(self._main_states) > len(self._batches):  # Also those of batches that failed.
            main = self._main_states.popleft()
        if main:
            self._note_step(self._num_yielded + 1, main)
        return batch

    def _note_step(self, step: int, main: Any) -> None:
        workers = [dict(zip(_WORKER_KEYS, (n, None, None))) for n in range(self._num_workers)]
        self._note(step, (step - 1) % self._num_workers, main, workers)


class _StatefulStreams(StreamIterator, _Snapshots):
    """A snapshot is taken whenever each stream's latest batch has come with a state."""

    def _begin(self, loader: Any, is_first: bool) -> None:
        snapshot = self._resume(loader) if is_first else None
        saved = snapshot[_WORKERS] if snapshot else {}
        states = [_from_theirs(saved.get(f"worker_{n}")) for n in range(self._num_workers)]
        behind = 0
        if snapshot and any(one and (one.dataset, one.iterator) != (None, None) for one in states):
            self._begin_streams(states, (snapshot[_LAST] + 1) % self._num_workers)
        else:  # The dataset has no state, so it is read again from its start.
            behind, self._num_yielded = self._num_yielded, 0
            super()._begin(loader, is_first)
        self._note_step(self._num_yielded)
        if snapshot:
            self._catch_up(loader, behind)

    def _take(self) -> Any:
        batch = super()._take()
        if self._reader and all(self._reader.is_fresh):
            self._note_step(self._num_yielded + 1)
        return batch

    def _note_step(self, step: int) -> None:
        assert self._reader
        workers = [_to_theirs(n, state) for n, state in enumerate(self._reader.states)]
        self._note(step, self._reader.latest, _main_state(self), workers)


def _to_theirs(number: int, state: StreamState | None) -> Any:
    if state is None:
        return None
    fetcher = dict(zip(_FETCHER_KEYS, (state.iterator, state.has_ended)))
    return dict(zip(_WORKER_KEYS, (number, fetcher, state.dataset)))


def _from_theirs(saved: Any) -> StreamState | None:
    if saved is None:
        return None
    _, fetcher, dataset = (saved[key] for key in _WORKER_KEYS)
    return StreamState(dataset, *(fetcher[key] for key in _FETCHER_KEYS))
