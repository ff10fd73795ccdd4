"""One pass of dsrun.torch.DataLoader over an IterableDataset."""

from __future__ import annotations

from typing import Any

from dsrun import randomness
from dsrun.client.loaders import state
from dsrun.client.loaders.batch_requests import PassOptions
from dsrun.client.loaders.batches import EpochPosition
from dsrun.client.loaders.other_ranks import OtherRanks
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.errors import ConfigError
from dsrun.frameworks.python import checksums
from dsrun.frameworks.pytorch.iterables.requests import Bookmark
from dsrun.frameworks.pytorch.iterables.stream_reader import StreamReader

_COMPARED = 4  # Ranks whose first batches are all the same are taken to read the same data.


class SeededPass:
    """A position counts this rank's batches. Those before it are read again, and dropped."""

    def __init__(
        self,
        stream: RunnerPool,
        streams: int,
        progress: EpochPosition,
        seed: tuple[int, int],
        options: PassOptions,
        others: OtherRanks | None,
    ) -> None:
        """`seed` is the user's and the rank. Ranks draw alike, to shuffle and then divide."""
        base_seed = randomness.derive(seed[0], progress.epoch) >> 1
        bookmarks = [
            Bookmark(number, base_seed, randomness.derive(*seed, progress.epoch, number))
            for number in range(streams)
        ]
        self._stream, self._reader = stream, StreamReader(stream, bookmarks, options)
        self._progress, self._epoch, self._others = progress, progress.epoch, others
        self._taken, self._resumed_at, self._checksum = 0, progress.position, 0
        self._reader.begin()

    def __iter__(self) -> SeededPass:
        return self

    def __next__(self) -> Any:
        with self._stream.in_next():
            try:
                while self._taken < self._resumed_at:
                    self._take()
                batch = self._take()
            except StopIteration:
                if self._taken < self._resumed_at:
                    raise state.past_the_end(self._resumed_at) from None
                self._reader.close()
                self._stream.close()
                self._compare()
                self._progress.epoch, self._progress.position = self._epoch + 1, 0
                raise
        self._progress.position = self._taken
        return batch

    def _take(self) -> Any:
        batch = self._reader.next()
        self._taken += 1
        if self._others:
            self._checksum = checksums.add(self._checksum, batch)
            if self._taken == _COMPARED:
                self._compare()
        return batch

    def _compare(self) -> None:
        others, self._others = self._others, None
        if others and self._taken and others.have_same(self._checksum):
            raise ConfigError(
                "The ranks get the same batches, because this IterableDataset does not divide "
                "itself by rank. Divide it in __iter__, or use torch's own DataLoader with "
                "dsrun.torch.offload(). If each rank is to get everything, pass rank=0, size=1."
            )
