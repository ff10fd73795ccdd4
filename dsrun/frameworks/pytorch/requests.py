"""What the trainer asks of the runners that stand in for torch's workers, and what they answer.

The *trainer* is the user's training process. A *runner* makes batches for it, on another host or in
a fork of it. A *stream* is the series of batches that one of torch's workers would make. One runner
makes it in order, and sends it in *chunks* of one or more batches. An *offset* counts a stream's
batches in one *pass* over the dataset, and a running checksum of those batches shows whether a
second reading gives the same ones. Persistent workers keep their copy of the dataset from pass to
pass, and a *snapshot* is a pickle of that copy between two passes.

A *path* says where an object was found in the user's code, for example in which attribute of the
dataset.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from dsrun.client.loaders.batch_requests import BatchRequest
from dsrun.net.messages.data import Failure


class StreamState(NamedTuple):
    """What `state_dict()` of the dataset and of its iterator give, where they have one."""

    dataset: Any
    iterator: Any
    has_ended: bool


class Pass(NamedTuple):
    """One pass of a set of workers, numbered from 0.

    `shared` is what the trainer's shared memory held at its start. `length` is the number of
    batches that were asked of the stream in it, and is known once it is over.
    """

    number: int
    shared: list[bytes]
    length: int = 0


class ChunkRequest(NamedTuple):
    """Asks a stream for so many `batches`, from the offset `start` in the last of `passes`.

    The earlier `passes` are those since the latest snapshot, which a new runner must read again. A
    request for no batches only brings a runner to `start`, so that it can take the stream over.
    """

    passes: list[Pass]
    start: int
    batches: int
    # For a map-style dataset, the indices of the one batch that is asked for.
    indices: Any = None


class Item(NamedTuple):
    """One step of a stream: a batch, the failure in its place, or the stream's end.

    `skipped` has the failures of the samples that were left out.
    """

    batch: Any = None
    failure: Failure | None = None
    skipped: tuple[tuple[Failure, bool], ...] = ()  # Each with whether it ended the stream.
    state: StreamState | None = None
    is_end: bool = False


class Checkpoint(NamedTuple):
    """The pickled state of a stream and of its random generators after `offset` batches."""

    offset: int
    checksum: int
    data: bytes


class Chunk(NamedTuple):
    """A runner's answer to a ChunkRequest: the next items, and where the stream stands after them.

    `making_s` is the time that the items took, and `size_bytes` the size of their batches. The
    first chunk of a later pass of persistent workers may have a `snapshot`.
    """

    items: list[Item]
    pass_number: int
    offset: int
    checksum: int
    making_s: float
    size_bytes: int
    checkpoint: Checkpoint | None
    snapshot: bytes | None


@dataclasses.dataclass
class Bookmark:
    """All that a new runner needs to take a stream over. The trainer keeps it up to date.

    `base_seed` is torch's seed for the set of workers. `entropy` seeds what stands in for the
    system's source of randomness, so that a second reading draws the same numbers.
    """

    worker_id: int
    base_seed: int
    entropy: int
    restored: StreamState | None = None  # From the user's checkpoint, for the first pass.
    snapshot: bytes | None = None  # The dataset, as persistent workers had it before a pass.
    snapshot_pass: int = 0
    pass_number: int = 0
    offset: int = 0
    checksum: int = 0
    checkpoints: list[Checkpoint] = dataclasses.field(default_factory=list)
    # For a map-style dataset, the indices of each batch since the snapshot, by pass and by offset.
    indices: dict[int, dict[int, Any]] = dataclasses.field(default_factory=dict)
    is_strict: bool = True  # Whether a second reading must arrive at the same checksum.

    def advance(self, chunk: Chunk) -> None:
        """Moves the bookmark to the end of this chunk."""
        if chunk.snapshot:
            self.snapshot, self.snapshot_pass = chunk.snapshot, chunk.pass_number
        kept = self.checkpoints if chunk.pass_number == self.pass_number else []
        # The last two checkpoints of the pass are kept. A new runner checks a checkpoint by the
        # batches that follow it, and the latest may have none yet.
        self.checkpoints = [*kept[-1:], chunk.checkpoint] if chunk.checkpoint else kept
        self.pass_number, self.offset, self.checksum = (
            chunk.pass_number,
            chunk.offset,
            chunk.checksum,
        )


class TorchWorker(NamedTuple):
    """The identity and seeds of one of torch's workers. The fields are as in a Bookmark."""

    id: int
    base_seed: int
    entropy: int


class AnyRunnerBatch(NamedTuple):
    """Asks for a map-style dataset's batch, which any runner can make.

    A runner sets itself up as the `worker` of its first request, and ignores the id in later ones.
    `shared` is as in a Pass. `unseeded` has the paths of the generators that torch's seed does not
    reach. No sample has been seen to draw from them, and the runner checks that none does.
    """

    batch: BatchRequest
    worker: TorchWorker
    shared: list[bytes]
    unseeded: list[str]


class NeedsItsStream(NamedTuple):
    """The answer in place of a batch that has drawn from the unseeded generator at `path`.

    Those draws depend on all earlier ones, so only the batch's own stream can make it rightly.
    """

    path: str


class Trial(NamedTuple):
    """Asks a runner to make the `earlier` batches and then the `shown`, and to report Findings.

    Comparing the `shown` batches of two trials tells whether they depend on what came before them,
    or on the worker. The runner is thrown away afterwards. `entropy` seeds the generators that
    samples make without a seed, and `worker.entropy` those that worker_init_fn makes.
    """

    worker: TorchWorker
    earlier: list[BatchRequest]
    shown: list[BatchRequest]
    entropy: int


class Findings(NamedTuple):
    """What a Trial has shown about a dataset.

    `generators` has the checksums of the random generators, and `values` the plain values in the
    user's code. Both are by path, as they were after worker_init_fn.
    """

    batches: list[Any]
    generators: dict[str, str]
    values: dict[str, str]
    growing: list[str]  # The paths of counters and lists that have grown with each batch.
    asks_for_worker: bool  # Whether a sample has read its worker's id or seed.
    drawn: set[str]  # The paths of the generators that the samples have drawn from.
