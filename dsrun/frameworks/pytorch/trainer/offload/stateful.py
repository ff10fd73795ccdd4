"""Offloads torchdata's StatefulDataLoader. It is imported only once the program has such a loader.

To offload a loader is to have a dsrun service do the work of its workers. Saved states have
torchdata's format, so a loader can resume them whether it is offloaded or not. Such a state is a
*snapshot* and the number of steps since. A snapshot holds the *main* state, which is the sampler's,
and the dataset's state in each worker. A *stream* is the series of batches that one worker makes.
The offloaded iterators call `_begin` at the start of each pass, `_ask` for each batch of indices
that they read ahead, and `_take` for each batch that the program consumes.
"""

from __future__ import annotations

import collections
import importlib.metadata
from typing import Any

from dsrun.errors import ConfigError
from dsrun.frameworks.imports import needing_private_names
from dsrun.frameworks.pytorch.private import is_iterable
from dsrun.frameworks.pytorch.requests import StreamState
from dsrun.frameworks.pytorch.trainer.offload.iterators import MapIterator, StreamIterator
from dsrun.frameworks.pytorch.trainer.offload.runners import OffloadedLoader

with needing_private_names("torchdata", importlib.metadata.version("torchdata")):
    from torchdata.stateful_dataloader import incremental_state as keys
    from torchdata.stateful_dataloader import stateful_dataloader as theirs

    _Base: Any = theirs._StatefulBaseDataLoaderIter
    _Theirs: Any = theirs._StatefulMultiProcessingDataLoaderIter
    _MAIN, _WORKERS, _STEP = (
        _Theirs._MAIN_SNAPSHOT,
        _Theirs._WORKER_SNAPSHOTS,
        _Theirs._SNAPSHOT_STEP,
    )
    _LAST, _FINISHED = _Theirs._LAST_YIELDED_WORKER_ID, theirs._ITERATOR_FINISHED
    _WORKER_KEYS = keys._WORKER_ID, keys._FETCHER_STATE, keys._DATASET_STATE
    _FETCHER_KEYS = keys._DATASET_ITER_STATE, keys._FETCHER_ENDED
    _main_state, _restore_main_state = _Theirs._get_main_state, _Theirs._restore_main_state

# An extra key in a state, for the number of passes that persistent workers have finished. Their
# base seed stays the same, so the batches' seeds depend on this count.
_PASSES = "_dsrun_passes"


def iterator(loader: Any, offloaded: OffloadedLoader) -> Any:
    """Makes a StatefulDataLoader's offloaded iterator, which uses up any state that was loaded."""
    if is_iterable(loader):
        interval = loader.snapshot_every_n_steps
        # The interval counts all workers' batches, and each stream counts only its own.
        state_every = max(1, interval // loader.num_workers) if interval else 0
        made = _StatefulStreams(loader, offloaded, state_every)
    else:
        made = _StatefulMap(loader, offloaded)
    loader.next_iter_state = None
    return made


class _Snapshots(_Base):
    """What the two stateful iterators share: saving and loading a state in torchdata's format."""

    _NUM_WORKERS, _BASE_SEED = _Theirs._NUM_WORKERS, _Theirs._BASE_SEED  # For _main_state.

    def _restore_snapshot(self, loader: Any) -> dict[str, Any] | None:
        """Restores the sampler from the loaded state's snapshot, and returns that snapshot.

        It returns None if no state was loaded.
        """
        self._interval, saved = loader.snapshot_every_n_steps, loader.next_iter_state
        if saved is None:
            return None
        snapshot = saved.get(_Theirs._SNAPSHOT)
        if not snapshot or snapshot[_MAIN][self._NUM_WORKERS] != self._num_workers:
            raise ConfigError(
                "This state is from a StatefulDataLoader with another num_workers. Make the loader "
                "as it was."
            )
        _restore_main_state(self, snapshot[_MAIN])
        self._num_yielded, self._passes = snapshot[_STEP], saved.get(_PASSES, 0)
        return snapshot

    def _replay_steps(self, loader: Any, steps: int = 0) -> None:
        """Reads and drops the batches since the loaded snapshot, and `steps` more before those."""
        saved = loader.next_iter_state
        for _ in range(steps + saved[_Theirs._STEPS_SINCE_SNAPSHOT]):
            next(self)
        self._finished = saved[_FINISHED]

    def _set_snapshot(self, step: int, last: int, main: Any, workers: list[Any]) -> None:
        """Records the snapshot after `step` batches, of which the worker `last` made the latest."""
        named = {f"worker_{number}": state for number, state in enumerate(workers)}
        self._snapshot = {_STEP: step, _LAST: last, _MAIN: main, _WORKERS: named}

    def state_dict(self) -> dict[str, Any]:
        since = self._num_yielded - self._snapshot[_STEP]
        state = {_Theirs._SNAPSHOT: self._snapshot, _Theirs._STEPS_SINCE_SNAPSHOT: since}
        state[_FINISHED] = self._finished
        return state | {_PASSES: self._passes} if self._passes else state


class _StatefulMap(MapIterator, _Snapshots):
    """The stateful iterator for a map-style dataset.

    The sampler's state is saved when a batch is asked for, and becomes the snapshot once that batch
    is consumed.
    """

    def _begin(self, loader: Any, is_first: bool) -> None:
        self._main_states: collections.deque[Any] = collections.deque()
        snapshot = self._restore_snapshot(loader) if is_first else None
        self._snapshot_at(self._num_yielded, snapshot[_MAIN] if snapshot else _main_state(self))
        super()._begin(loader, is_first)
        if snapshot:
            self._replay_steps(loader)

    def _ask(self, indices: Any) -> None:
        super()._ask(indices)
        is_due = self._interval and self._asked % self._interval == 0
        self._main_states.append(_main_state(self) if is_due else None)

    def _take(self) -> Any:
        batch = super()._take()
        # There is one entry for each batch under way. Those of batches that have raised are dropped
        # here too.
        while len(self._main_states) > len(self._batches):
            main = self._main_states.popleft()
        if main:
            self._snapshot_at(self._num_yielded + 1, main)
        return batch

    def _snapshot_at(self, step: int, main: Any) -> None:
        """Records the snapshot after `step` batches. The workers have no state to save."""
        workers = [dict(zip(_WORKER_KEYS, (n, None, None))) for n in range(self._num_workers)]
        self._set_snapshot(step, (step - 1) % self._num_workers, main, workers)


class _StatefulStreams(StreamIterator, _Snapshots):
    """The stateful iterator for an IterableDataset.

    A snapshot is taken whenever each worker's latest batch has come with the dataset's state.
    """

    def _begin(self, loader: Any, is_first: bool) -> None:
        """Starts a pass. With a loaded state, each stream resumes from its dataset's saved state.

        If the dataset has saved none, all batches before the saved place are read again and
        dropped.
        """
        snapshot = self._restore_snapshot(loader) if is_first else None
        saved = snapshot[_WORKERS] if snapshot else {}
        states = [_from_theirs(saved.get(f"worker_{n}")) for n in range(self._num_workers)]
        behind = 0
        if snapshot and any(one and (one.dataset, one.iterator) != (None, None) for one in states):
            self._begin_streams(states, (snapshot[_LAST] + 1) % self._num_workers)
        else:  # The dataset has no state, so it is read again from its start.
            behind, self._num_yielded = self._num_yielded, 0
            super()._begin(loader, is_first)
        self._snapshot_at(self._num_yielded)
        if snapshot:
            self._replay_steps(loader, behind)

    def _take(self) -> Any:
        batch = super()._take()
        if self._reader and all(self._reader.is_fresh):
            self._snapshot_at(self._num_yielded + 1)
        return batch

    def _snapshot_at(self, step: int) -> None:
        assert self._reader
        workers = [_to_theirs(n, state) for n, state in enumerate(self._reader.states)]
        self._set_snapshot(step, self._reader.latest, _main_state(self), workers)


def _to_theirs(number: int, state: StreamState | None) -> Any:
    """One worker's state in torchdata's format."""
    if state is None:
        return None
    fetcher = dict(zip(_FETCHER_KEYS, (state.iterator, state.has_ended)))
    return dict(zip(_WORKER_KEYS, (number, fetcher, state.dataset)))


def _from_theirs(saved: Any) -> StreamState | None:
    """The reverse of `_to_theirs`."""
    if saved is None:
        return None
    _, fetcher, dataset = (saved[key] for key in _WORKER_KEYS)
    return StreamState(dataset, *(fetcher[key] for key in _FETCHER_KEYS))
