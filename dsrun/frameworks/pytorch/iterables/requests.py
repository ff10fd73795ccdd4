"""What a trainer and a runner tell each other about one stream of an IterableDataset."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from dsrun.net.messages.data import Failure


class StreamState(NamedTuple):
    """What `state_dict()` of the dataset and of its iterator give, where they have one."""

    dataset: Any
    iterator: Any
    has_ended: bool


class Pass(NamedTuple):
    """`shared` is what shared memory held at its start. Its `length` is known once it is over."""

    number: int
    shared: list[bytes]
    length: int = 0


class ChunkRequest(NamedTuple):
    """Asks for `batches` from `start` on, in the last of the `passes` since the latest snapshot."""

    passes: list[Pass]
    start: int
    batches: int
    indices: Any = None  # Of the one batch, where the dataset is map-style.


class Item(NamedTuple):
    """A batch or the failure in its place. At a stream's end it has neither."""

    batch: Any = None
    failure: Failure | None = None
    skipped: tuple[tuple[Failure, bool], ...] = ()  # Each with whether it ended the stream.
    state: StreamState | None = None
    is_end: bool = False


class Checkpoint(NamedTuple):
    """A stream's state and its random generators' after `offset` batches, pickled."""

    offset: int
    checksum: int
    data: bytes


class Chunk(NamedTuple):
    """The stream stands at `offset` after these. A persistent one's first has a `snapshot`."""

    items: list[Item]
    number: int
    offset: int
    checksum: int
    making_s: float
    size_bytes: int
    checkpoint: Checkpoint | None
    snapshot: bytes | None


@dataclasses.dataclass
class Bookmark:
    """All that a new runner needs to take a stream over. The trainer keeps it up to date."""

    worker_id: int
    base_seed: int
    entropy: int
    restored: StreamState | None = None  # The user's, for the start of the first pass.
    snapshot: bytes | None = None  # The dataset, as persistent workers had it before a pass.
    snapshot_number: int = 0
    number: int = 0
    offset: int = 0
    checksum: int = 0
    checkpoints: list[Checkpoint] = dataclasses.field(default_factory=list)
    # Of a map-style dataset's batches since the snapshot, by their pass and their offset.
    indices: dict[int, dict[int, Any]] = dataclasses.field(default_factory=dict)
    is_strict: bool = True  # A second reading must have the checksum.

    def note(self, chunk: Chunk) -> None:
        if chunk.snapshot:
            self.snapshot, self.snapshot_number = chunk.snapshot, chunk.number
        kept = self.checkpoints if chunk.number == self.number else []
        # The latest may have no batch after it, by which a runner could check it.
        self.checkpoints = [*kept[-1:], chunk.checkpoint] if chunk.checkpoint else kept
        self.number, self.offset, self.checksum = chunk.number, chunk.offset, chunk.checksum
