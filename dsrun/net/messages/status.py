"""The status of a service. The fields are those of `dsrun status --json`, and so are public.

docs/status.md describes them for users. A service's *servers* are its workers and TensorFlow's
dispatchers. An *agent* supervises one rank's servers, and a *gateway* is the port in front of each.
A worker's *runners* are its processes that run the user's code.
"""

from collections.abc import Sequence
from typing import Optional

from msgspec import Struct, field

from dsrun.net.messages import Call


class Route(Struct):
    """The way to a server's gateway, which relays to TensorFlow's `inner_port`."""

    hosts: list[str]
    gateway: str = field(name="door")  # A random name, by which a probe knows the gateway.
    network: str  # The identity of the server's host, equal for all that share its loopback.
    inner_port: int
    plain_batches: bool = False  # Batches travel unencrypted, as with --no-encrypt.


class ServerInfo(Struct, kw_only=True):
    """A dispatcher or a worker.

    `incarnation` is an id. A worker's changes with each start, and a dispatcher's when it starts
    without its journal, the files in which it records its state.
    """

    address: str
    host: str
    pid: int
    agent_pid: int
    state: str = "up"
    restarts: int = 0
    failure: Optional[str] = None
    route: Route
    incarnation: str = field(name="life")

    @property
    def label(self) -> str:
        """How messages name it."""
        return f"the dispatcher on {self.host} ({self.address})"


class DispatcherInfo(ServerInfo, kw_only=True):
    """TensorFlow's dispatcher for one group of workers."""

    index: int


class WorkerInfo(ServerInfo, kw_only=True):
    """A worker. `dispatcher` is the index of its group."""

    rank: int
    dispatcher: int

    @property
    def is_running(self) -> bool:
        """Whether it is up or leaving. A worker that is leaving still delivers what it holds."""
        return self.state in ("up", "leaving")

    @property
    def label(self) -> str:
        return f"worker {self.rank} on {self.host} ({self.address})"


class Loss(Struct):
    """Elements that an epoch will not deliver. With no `worker`, the whole service went away."""

    epoch: int
    time: float
    worker: Optional[int] = None
    host: Optional[str] = None
    address: Optional[str] = None
    elements: Optional[int] = None  # Never known: a stream that could count them loses none.
    part: Optional[int] = None  # The number of the worker's share of the epoch.
    # Why a stream that tracks each example could not read the lost ones again.
    cause: Optional[str] = None

    def describe(self) -> str:
        """A sentence that tells the user what was lost, and why."""
        start = f"Epoch {self.epoch} lost the elements that"
        if self.cause:
            return f"{start} were still to come of {self.cause}."
        if self.worker is None:
            return f"{start} workers held when the service went away."
        worker = f"worker {self.worker} on {self.host} ({self.address})"
        return f"{start} {worker} held when it went away."


class Status(Struct, kw_only=True):
    """Who is in the service, and what has gone wrong."""

    state: str
    service_id: str
    dispatchers: Sequence[DispatcherInfo]
    workers: Sequence[WorkerInfo]
    epochs: int  # The number that are open.
    losses: list[Loss]  # Only the latest.
    losses_total: int
    warnings: list[str]
    encrypted: bool = True
    refused_total: int = 0


class DispatcherStats(DispatcherInfo, kw_only=True):
    """A dispatcher with its figures. Here and below, None is a figure that is not known."""

    cpu_cores: Optional[float] = None
    cpu_s: Optional[float] = None
    memory_bytes: Optional[int] = None


class WorkerStats(WorkerInfo, kw_only=True):
    """A worker with its figures, which include its runners'."""

    cpu_cores: Optional[float] = None
    memory_bytes: Optional[int] = None
    elements_per_s: Optional[float] = None
    bytes_per_s: Optional[float] = None
    # The share of time in which it was asked for data, and had none ready.
    making: Optional[float] = None
    sending: Optional[float] = None  # The share of time in which it was sending.
    idle_cores: Optional[float] = None
    up_s: Optional[float] = None
    cpu_s: Optional[float] = None  # This and the next four are totals since it came up.
    elements: Optional[int] = None
    bytes: Optional[int] = None
    making_s: Optional[float] = None
    sending_s: Optional[float] = None
    # False where TensorFlow's own server sends the data, which is not counted.
    counted: bool = True


class TrainerInfo(Struct, kw_only=True):
    """One dataset or loader of one rank."""

    dispatcher: int
    job: str
    rank: int
    size: int
    host: str
    pid: int


class TrainerStats(TrainerInfo, kw_only=True):
    """A trainer with its figures."""

    id: int
    state: str
    epoch: int
    elements: int
    bytes: int = 0
    waiting_s: float = 0.0
    fed_per_s: Optional[float] = None  # The highest rate at which it has read without waiting.
    elements_per_s: Optional[float] = None
    bytes_per_s: Optional[float] = None
    waiting: Optional[float] = None  # The share of time in which it waits for data.
    starved: Optional[float] = None  # The part of `waiting` in which no data had arrived.
    receiving: Optional[float] = None  # The share of time spent receiving, summed over workers.
    waiting_is_exact: bool = False  # Otherwise `waiting` is only an upper bound.
    # The elements that the service has made, where the trainer's own forks may make some.
    by_service: Optional[int] = None
    note: str = ""  # Why those forks have made elements.


def describe_loader(name: str, batches: int, by_service: int, waiting_s: float, note: str) -> str:
    """One line on an offloaded loader, for the launcher and for `dsrun status`."""
    if batches and not (by_service or note):
        note = "Its passes were over before the service had caught up with the trainer's forks."
    share = f"{100 * by_service // batches if batches else 0}% made by the service"
    text = f"Loader {name}: {batches:,} batches, {share}, {waiting_s:.1f} s of waiting. {note}"
    return " ".join(text.split())


class CacheUse(Struct):
    """A pipeline's cache(). `hits` and `misses` count elements, since the job began."""

    name: str
    size_bytes: int = 0
    hits: int = 0
    misses: int = 0


class CacheStats(CacheUse, kw_only=True):
    """A cache's use, summed over all `workers` that have a share of it."""

    workers: int
    hit_rate: Optional[float]


OWN_STEP = "dsrun itself"  # The step under which a profile counts dsrun's own work.


class ProfileEntry(Struct):
    """The time that a runner's threads have spent in one place of one step."""

    step: str
    detail: str
    computing_s: float = 0.0
    waiting_s: float = 0.0


class StepProfile(Struct):
    """A step's `share` of the time, and the share of that in which it was `computing`."""

    step: str
    share: float
    computing: float
    mostly_in: str  # The `detail` that has taken most of that time.


class Profile(Struct):
    """What `status --profile` adds to the report."""

    seconds: float
    workers: int
    steps: list[StepProfile]


class Verdict(Struct, frozen=True):
    """What limits the trainers. `more_workers` is None where it can't be estimated."""

    kind: str
    text: str
    more_workers: Optional[int] = None
    is_guess: bool = False  # The number is a step to try, and not worked out from the wait.
    needs_other_hosts: bool = False


class Report(Status, kw_only=True):
    """The status with its figures and the verdict, which trainers and agents do not need."""

    dispatchers: Sequence[DispatcherStats]
    workers: Sequence[WorkerStats]
    trainers: Sequence[TrainerStats]
    verdict: Verdict
    time: float
    caches: Sequence[CacheStats] = ()
    wanted_workers: Optional[int] = None


class GetStatus(Call[Status]):
    """Asks for the status."""


class GetReport(Call[Report]):
    """Asks for the status with its figures."""


class Shutdown(Call[None]):
    """Stops the service."""
