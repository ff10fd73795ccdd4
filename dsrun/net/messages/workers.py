"""What workers ask of the coordinator, for themselves and for their runners."""

from typing import Optional

from msgspec import Struct

from dsrun.net.messages import Call, Message, Reply

STOCK_JOB = "stock"  # Stands for all jobs that TensorFlow's own worker runs.
PIECE_BYTES = 1 << 20


class Totals(Message):
    """Work done. `making_s` is time in which a trainer had asked and nothing was ready."""

    elements: float = 0
    bytes: float = 0
    making_s: float = 0
    sending_s: float = 0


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


class RunnerEnded(Call[None]):
    """A job's runner is gone with what it held. If `is_fatal`, the job's open epochs fail."""

    incarnation: str
    job: str
    cause: str  # Such as "was killed by SIGSEGV".
    is_fatal: bool


class TaskCall(Call[Reply], kw_only=True):
    """A runner's call about a task. Its worker fills in the `incarnation`, and passes it on.

    A task is "epoch/part", or the epoch alone where TensorFlow's own worker runs it.
    """

    task: str
    incarnation: str = ""


class BeginTask(TaskCall[bool]):
    """Whether the part is still this worker's. From now on it can't move to another."""


class Deal(Struct):
    """The first `dealt` positions of a pass, which are dealt to `slots` parts in turn."""

    number: int  # Of the pass.
    slot: int  # -1 for a part that gets none of them.
    slots: int
    dealt: int
    seed: int


class GateSizes(Struct):
    """Counts of positions. `total` is negative and `largest` is 0 where unknown."""

    unit: int  # A split is a multiple of this, so that it holds whole batches.
    dealt: int  # For each part.
    total: int
    largest: int  # In one split.


class EnterGate(TaskCall[Optional[Deal]]):
    """Starts the task's next pass through a gate. The reply is None once the task has ended."""

    gate: int
    sizes: GateSizes


class ClaimSplit(TaskCall[Optional[tuple[int, int]]]):
    """Asks for the next free range of positions."""

    gate: int


class HasWork(TaskCall[bool]):
    """Whether the task should start another pass."""


class GiveToJoin(TaskCall[None]):
    """A piece of the list of examples that the task has left for a last batch."""

    join: int
    piece: bytes


class LeaveJoin(TaskCall[None]):
    """The task has given all, and may now take. With a `unit` of 0, only the last task gets any."""

    join: int
    unit: int
    is_endless: bool


class TakeFromJoin(TaskCall[bytes]):
    """Asks for the next piece of the list of examples that the task is to batch."""

    join: int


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
    FailTask,
)
