"""The trainer's record of one stream, from which any runner can take that stream over."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from dsrun.client.loaders.checked import CheckedRunners
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.runner_pool import RunnerPool
from dsrun.client.loaders.splits import Split
from dsrun.client.loaders.window import Window
from dsrun.frameworks.pytorch.iterables.requests import Bookmark, Chunk, ChunkRequest, Pass
from dsrun.net.payload import WHOLE


class Lane:
    """One of torch's workers. `prepare` is applied to each batch as it arrives."""

    def __init__(
        self, stream: RunnerPool, bookmark: Bookmark, prepare: Callable[[Any], Any] | None
    ) -> None:
        self.number, self.bookmark = bookmark.worker_id, bookmark
        self.name = functools.partial(_name, self.number)
        self._taken = taken = dataclasses.replace(bookmark)  # As of the latest chunk consumed.
        self._chain = stream.new_chain(self.number, lambda: bookmark)
        self._chain.on_recall = lambda: vars(bookmark).update(vars(taken), is_strict=False)
        self.window = Window(stream, self._chain)
        self._prepare = prepare and functools.partial(_prepared, prepare)
        self._allocate = getattr(prepare, "allocate", None)
        self._passes: list[Pass] = []
        self._asked = 0

    def begin(self, begun: Pass, batches: int = 0) -> None:
        """The pass has so many `batches`, if that is known."""
        self.window.cancel()
        self._chain.splits_in_a_pass = batches
        self._chain.warm_up, self._chain.last_asked, self._chain.side = None, "", None
        if self._passes:
            self._passes[-1] = self._passes[-1]._replace(length=self._asked)
        since = self._taken.snapshot_number
        self._passes = [*(one for one in self._passes if one.number >= since), begun]
        self._asked, self._may_move = 0, False
        with self.window.pool.provider.changed:  # Under which the bookmark is pickled.
            for number in [number for number in self.bookmark.indices if number < since]:
                del self.bookmark.indices[number]

    def ask(
        self,
        count: int,
        probe: Callable[[], Probe | None],
        indices: Any = None,
        name: Callable[[int], str] | None = None,
    ) -> Split:
        """The next so many batches, or the one batch of a map-style dataset that has `indices`."""
        request = ChunkRequest(self._passes, self._asked, count, indices)
        with self.window.pool.provider.changed:
            if indices is not None:
                self.bookmark.indices.setdefault(self._passes[-1].number, {})[self._asked] = indices
        self._asked += count
        return self.window.ask(
            request,
            name or self.name,
            prepare=self._prepare,
            allocate=self._allocate,
            on_made=self.bookmark.note,
            probe=probe,
        )

    def take(self, split: Split) -> Chunk:
        """After its error, the stream can't go on."""
        chunk: Chunk = self.window.take(split)
        self._taken.note(chunk)
        provider = self.window.pool.provider
        assert isinstance(provider, CheckedRunners)
        # Between workers, only a state shows that a second reading takes nothing from a queue.
        if not self._may_move and (chunk.checkpoint or split.worker < 0):
            self._may_move = True
            seek = functools.partial(_seek, provider, self._passes, self.bookmark)
            self.window.let_move(self.name, seek)
        return chunk


def _seek(provider: CheckedRunners, passes: list[Pass], bookmark: Bookmark) -> ChunkRequest | None:
    can_move = bookmark.number == passes[-1].number and provider.is_repeatable
    return ChunkRequest(passes, bookmark.offset, 0) if can_move else None


def _name(stream: int, position: int) -> str:
    return f"Stream {stream}" if position == WHOLE else f"Batch {position} of stream {stream}"


def _prepared(prepare: Callable[[Any], Any], chunk: Chunk) -> Chunk:
    return chunk._replace(items=[item._replace(batch=prepare(item.batch)) for item in chunk.items])
