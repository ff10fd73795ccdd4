"""The calls that trainers make to the coordinator, which manages the service, and the replies.

A *stream* is the data of one call of send_to_data_service. A *run* is the trainer ranks that share
one stream, and a *reader* is a rank that has an epoch open. A *part* is one worker's share of an
epoch. A *gate* is where a pipeline's input is divided among the parts, and a *pass* is one round of
a repeated input. A *group* is one of TensorFlow's dispatchers with its workers.

A stream is *exact* if its examples are tracked by id, and those are *settled* once every state that
their rank can still save counts them as consumed. An *ordered* stream keeps the pipeline's local
order. A *sweep* is an endless stream that any number of trainers read by name.

In a call, `wait_s` is how long the coordinator may hold the reply back.
"""

from collections.abc import Sequence
from typing import Annotated, Optional

from msgspec import Meta, Struct

from dsrun.net.messages import Call
from dsrun.net.messages.status import DispatcherInfo, Loss, TrainerInfo, WorkerInfo

Seeds = Sequence[tuple[int, int, int, int]]  # One for each shuffle; see plan.common.seeds.
Marks = dict[int, tuple[int, int]]  # For each gate: a pass, and a position in that pass.


MOST_RANKS = 100_000
NO_TENSORFLOW = (
    "This service runs without TensorFlow, so it can't serve tf.data pipelines. Install TensorFlow "
    "where the service runs, and start it again."
)


class Welcome(Struct):
    """The reply to a new session.

    If `lasting`, the service can be restarted, so trainers wait for it when it has gone.
    """

    service_id: str
    lasting: bool


class OpenSession(Call[Welcome]):
    """Makes the session a trainer's, which `dsrun status` lists."""

    trainer: TrainerInfo


class Meter(Struct):
    """A trainer's totals. One thread writes each field."""

    epoch: int = 0
    elements: int = 0
    bytes: int = 0
    waited_s: float = 0.0  # The time spent waiting for an element that had not arrived.
    # The time spent in next(), where the training loop calls that on dsrun's own iterator.
    blocked_s: float = 0.0
    receiving_s: float = 0.0  # Between the first and the last byte of messages, over all workers.
    # How many of the elements the service has made, where the trainer's forks may make some.
    by_service: Optional[int] = None
    note: str = ""  # Why forks have made elements, or why the service was not checked.


class WorkerUpdate(Struct):
    """The workers that a trainer may use, and those that are being restarted or are leaving."""

    version: Optional[int] = None
    workers: list[WorkerInfo] = []
    summary: str = ""
    is_loading: bool = False  # A rank imports its framework, which --timeout does not count.


class TrainerHeartbeat(Call[Optional[WorkerUpdate]]):
    """Reports a trainer's totals, and asks for news of the workers.

    The reply is None while the workers are as they were at `version`.
    """

    meter: Meter
    version: Optional[int]
    # The ids of its clients of TensorFlow's dispatcher, to be released if the trainer dies.
    stock_clients: list[int]


class Comparison(Struct):
    """What the other ranks have said of the same loader."""

    has_company: bool = False  # One of them has begun to read.
    # A rank that is in another epoch, and the number of that epoch.
    other_epoch: Optional[tuple[int, int]] = None
    # Whether one of them has the caller's checksum. It is None until that can be told.
    is_same: Optional[bool] = None


class CompareRanks(Call[Comparison]):
    """Says where a rank's loader stands. It waits for up to `wait_s` until `is_same` is known."""

    loader: str
    rank: int
    epoch: Optional[int]
    checksum: Optional[int]
    wait_s: float = 0.0


class GroupState(Struct):
    """The state of a group, which is `complete` once its dispatcher and all its workers are up."""

    complete: bool
    dispatcher: Optional[DispatcherInfo]
    is_loading: bool = False  # The trainer that runs the dispatcher is importing TensorFlow.


class UseGroup(Call[GroupState]):
    """Waits for a dispatcher and its workers. A guest uses one that another process runs."""

    index: int
    guest: bool
    wait_s: float


class AwaitGuests(Call[int]):
    """Waits for a dispatcher's guests to leave. The reply is how many are still there."""

    index: int
    wait_s: float


class Receipt(Struct):
    """Examples of an exact epoch that need not be made again, as an encoded net.ids.IdSet.

    `stamps` has a checksum for each source, such as a file, that was only partly delivered. By it,
    the worker that reads the rest notices if the source has changed.
    """

    ids: bytes = b""
    stamps: dict[str, int] = {}


class EpochHistory(Struct):
    """What a rank knows of one epoch, and tells a restarted coordinator."""

    open: bool = True  # The rank is still reading it.
    marks: Marks = {}  # How far the input had been handed out, for a stream that is not exact.
    received: Optional[Receipt] = None
    last_step: Optional[int] = None  # The length that ranks in lockstep have agreed on.


class StreamSpec(Struct, kw_only=True):
    """Describes one rank's call of send_to_data_service, so that like ones can share a stream."""

    rank: int
    size: Annotated[int, Meta(le=MOST_RANKS)]
    dispatcher: int
    job: str  # Tells launches apart. Empty where the ranks were started by hand.
    pipeline: str  # A fingerprint that leaves out seeds and shard indices.
    origin: tuple[str, int, int, int]  # Host, parent, process, and its count of such calls.
    shards: list[int] = []  # The indices of the pipeline's shard() calls.
    seeds: Seeds = []
    name: Optional[str] = None  # The user's job_name.
    is_sweep: bool = False
    compress: bool = False
    lockstep: bool = False  # All ranks take the same number of elements, step by step.
    divided: bool = True  # The workers divide the input. Otherwise each runs all of it.
    endless: bool = False
    is_exact: bool = False
    resumes: str = ""  # What the ranks' loaded states must have in common.
    by_tensorflow: bool = False  # Its workers are read by TensorFlow's own reader.
    is_ordered: bool = False
    # The cycle length of each interleave in an ordered stream. All ranks must have the same.
    cycles: list[int] = []
    # Its launch has more processes than ranks, so several give the same rank, as under model
    # parallelism.
    has_partners: bool = False
    # Where the rank was before the service was restarted, or when its state was saved.
    run_id: str = ""
    next_epoch: int = 0
    history: dict[int, EpochHistory] = {}


class Announce(Call[str]):
    """Registers a stream for as long as the session lasts. The reply names it in later calls."""

    stream: StreamSpec


class OpenedEpoch(Struct):
    """An epoch that the caller may read. `reader` is its number there, and `run` its run's id."""

    key: str
    number: int
    reader: int
    run: str
    seeds: Seeds
    dispatcher: Optional[DispatcherInfo]


class OpenEpoch(Call[OpenedEpoch]):
    """Starts the stream's next epoch, once all the ranks of its run have been announced.

    With a `number`, it goes on with an epoch that was open before the service was restarted.
    """

    stream: str
    number: Optional[int]
    wait_s: float


class AgreeOnSeeds(Call[Seeds]):
    """Waits until all ranks of an ordered stream have been announced. They get rank 0's seeds."""

    stream: str
    wait_s: float


class OpenSweep(Call[OpenedEpoch]):
    """Starts to read a sweep's one epoch."""

    stream: str


class HoldStockJob(Call[None]):
    """Hands over a client of TensorFlow's dispatcher, to be released when the epoch closes."""

    epoch: str
    client: int


class FinishedPart(Struct):
    """A reader has seen a part's end, or else its connection broke."""

    part: int
    incarnation: str
    ended: bool


class Assignments(Struct):
    """The parts that a reader should be reading, each with its worker, and the epoch's losses.

    `parts` and `losses` are by number. `parts` is None if nothing has changed.
    """

    version: int
    complete: bool  # No further part will come.
    silent_s: list[float]  # For each unreachable worker, how long its agent has been silent.
    parts: Optional[dict[int, WorkerInfo]] = None
    losses: dict[int, Loss] = {}
    # This counts the coordinator's requests for receipts. When it grows, the reader is to say what
    # it has received.
    asked: int = 0
    settled: list[Receipt] = []  # The examples that other ranks have settled.


class PollAssignments(Call[Assignments]):
    """Reports the parts that a reader is done with, and asks which it should be reading."""

    epoch: str
    reader: int
    version: Optional[int] = None
    finished: list[FinishedPart] = []
    unreachable: list[int] = []  # The ranks of the workers that it can't reach.
    # This answers request number `asked` (see Assignments). The reader sends it once it has stopped
    # reading the parts that were lost by the time of that request.
    received: Optional[Receipt] = None
    asked: int = 0
    settled: Optional[Receipt] = None  # What no state that it saves from now on will lack.
    lows: Marks = {}  # All examples before these marks are settled.
    has_waited: bool = False  # It has had to wait for data since its last poll.


class AgreedSteps(Struct):
    """How many elements every rank has received, and whether that is the epoch's length."""

    steps: int
    final: bool


class AwaitStep(Call[AgreedSteps]):
    """Reports a lockstep rank's progress, and waits until all ranks are past step `seen`."""

    epoch: str
    rank: int
    received: int
    ended: bool
    seen: int
    wait_s: float
