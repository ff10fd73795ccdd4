"""The calls that workers make to the coordinator, for themselves and for their runner processes.

A *runner* runs a user's pipeline, and a *job* is one such pipeline over all its epochs. A *task* is
one worker's share of an epoch, which the coordinator calls a *part*. Every task runs the same input
up to a *gate*, which lets only its own positions through, in ranges called *splits*. A *pass* is
one round of a repeated input. At a *join*, tasks pool their last few examples, so that only one
batch is short.

A *label* gives the ids of an element's examples, and a *receipt* is a set of ids that have been
delivered. An *incarnation* is the id of one run of a worker, between two restarts.
"""

from typing import Optional

from msgspec import Struct

from dsrun.net.messages import Call, Message, Reply
from dsrun.net.messages.status import CacheUse
from dsrun.net.messages.trainers import Marks, Receipt

STOCK_JOB = "stock"  # Stands for all jobs that TensorFlow's own worker runs.
PIECE_BYTES = 1 << 20  # A join's list of examples travels in pieces of this size.


class Totals(Message):
    """A worker's running totals.

    `making_s` is the time in which a trainer had asked for data and none was ready.
    """

    elements: float = 0
    bytes: float = 0
    making_s: float = 0
    sending_s: float = 0


class CacheReport(Message):
    """A runner's word to its worker on how its caches are used."""

    caches: list[CacheUse]


class Ended(Struct):
    """The jobs and the tasks that nobody reads any more."""

    jobs: list[str]
    tasks: list[str]


class WorkerHeartbeat(Call[Ended]):
    """Reports a worker's totals, and asks which of the jobs and tasks that it holds have ended."""

    incarnation: str
    jobs: list[str]
    tasks: list[str]
    totals: Totals
    caches: list[CacheUse] = []
    loaders: int = 0  # How many loaders' runners it has.


class RunnerEnded(Call[None]):
    """Reports that a job's runner is gone with what it held. If `is_fatal`, the job fails."""

    incarnation: str
    job: str
    cause: str  # Such as "was killed by SIGSEGV".
    is_fatal: bool
    is_crash: bool = False  # Nobody killed it.
    last_words: str = ""  # The end of its output, for the error message.


class TaskCall(Call[Reply], kw_only=True):
    """A runner's call about a task. Its worker fills in the `incarnation`, and passes it on.

    A task is "epoch/part", or the epoch alone where TensorFlow's own worker runs it.
    """

    task: str
    incarnation: str = ""


class Begun(Struct):
    """Where a part starts.

    The positions that the coordinator hands out are numbered as if those in `base` did not exist.
    """

    base: list[Receipt] = []  # What was delivered before the epoch was resumed or started over.
    received: list[Receipt] = []  # A part that replaces a lost one leaves these examples out too.
    # For each gate, the part will be given nothing before this pass and position.
    firsts: Marks = {}
    pools: dict[int, int] = {}  # The oldest pass of which each join holds examples.
    is_watched: bool = False  # It is to announce each example with NoteSuspect.


class BeginTask(TaskCall[Optional[Begun]]):
    """Asks where a task starts.

    From now on the part can't move. The reply is None if it is no longer this worker's.
    """


class Deal(Struct):
    """A part's share of a pass.

    The first `dealt` positions are dealt out in turn, like cards, to `slots` places, of which each
    part has one. Later positions are claimed with ClaimSplit.
    """

    own: list[int]  # Its slots. A part that replaces lost ones may have several.
    slots: int
    dealt: int
    seed: int
    splits: list[tuple[int, int]] = []  # Further splits, which it has taken over or has cached.
    free: int = 0  # The first position that nobody has been given.


class GateSizes(Struct):
    """How to cut a gate's input. All sizes are numbers of positions."""

    unit: int  # A split is a multiple of this, so that it holds whole batches.
    dealt: int  # How many are dealt to each part before it has to claim any.
    total: int  # How many the input has, or a negative number if that is unknown.
    largest: int  # The most in one split, or 0 if that is unknown.


class EnterGate(TaskCall[Optional[Deal]]):
    """Starts a pass through a gate. The reply is None once the task has ended."""

    gate: int
    number: int  # Of the pass.
    sizes: GateSizes
    left_out: int = 0  # How many positions of this pass are in `Begun.base`.
    is_cached: bool = False  # A cache follows the gate.


class ClaimSplit(TaskCall[Optional[tuple[int, int]]]):
    """Asks for the next free split. The reply is its start and stop, or None if there is none."""

    gate: int
    keeps: bool = False  # The task has room to cache what comes of the split.


class HasWork(TaskCall[bool]):
    """Whether the task should start another pass."""


class GiveToJoin(TaskCall[None]):
    """Sends a piece of the encoded list of examples that the task has left for a last batch."""

    join: int
    piece: bytes


class LeaveJoin(TaskCall[None]):
    """Says that the task has given all its leftover examples, and may now take some back.

    The last task to leave gets all that remain. Any other gets a multiple of `unit`, which is the
    size of a batch, or none if `unit` is 0.
    """

    join: int
    number: int  # Of the pass.
    unit: int
    is_endless: bool


class TakeFromJoin(TaskCall[bytes]):
    """Asks for the next piece of the list of examples that the task is to batch.

    The reply is empty at the list's end.
    """

    join: int


class NoteLoss(TaskCall[None]):
    """Reports that a partly delivered source, such as a file, has changed. Its rest is left out."""

    cause: str


class NoteSuspect(TaskCall[None]):
    """Announces the example that a task is about to work on, so that a crash can be traced to it.

    Without a `label`, the task has survived the last one.
    """

    label: bytes
    text: str
    has_delivered: bool


class FailTask(TaskCall[None]):
    """The task can't go on, so its epoch fails for every rank."""

    reason: str


TASK_CALLS = (
    BeginTask,
    EnterGate,
    ClaimSplit,
    HasWork,
    GiveToJoin,
    LeaveJoin,
    TakeFromJoin,
    NoteLoss,
    NoteSuspect,
    FailTask,
)
