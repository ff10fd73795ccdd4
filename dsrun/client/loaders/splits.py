"""The records that the scheduler keeps: splits, chains of splits, and runners.

A split is a piece of a loader's work, such as a batch or the next records of a shard. A runner is a
process that makes splits, on one of the service's workers or in a fork of the trainer.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import secrets
import socket
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from dsrun.client.loaders.probes import Probe
from dsrun.errors import PipelineError
from dsrun.net.buffers import Allocate
from dsrun.net.codec import Encoded
from dsrun.net.messages.data import Failure, Headroom
from dsrun.net.messages.status import Route, WorkerInfo
from dsrun.process.signals import describe_exit

# Deaths at one position, after the first loss that made the split a suspect. A worker can be lost
# for many reasons, so it takes more of those losses than of runners' crashes to blame a sample.
_CRASHES = 3
_LOST_WORKERS = 4
_CRASHES_ANYWHERE = 6  # A batch that is too large for the memory dies at no fixed sample.
_TIMES_KEPT = 3


class DeadlyError(PipelineError):
    """The sample at `position` in a split kills each runner that tries it."""

    position: int


class Side(enum.Enum):
    """Where a runner is: in a fork of the trainer, or on the service."""

    LOCAL, REMOTE = "local", "remote"


@dataclasses.dataclass
class Sides:
    """Whether a pass may use forks of the trainer and the service's workers.

    Its provider of runners keeps this up to date, and its schedulers read it.
    """

    has_local: bool = False  # Forks of the trainer can make splits.
    outlasts_service: bool = False  # They also stand in for workers that are gone.
    # Told of a failure on a worker, once a fork has made the same split.
    on_cured: Callable[[WorkerInfo, Failure], object] = lambda worker, failure: None
    is_refused: bool = False  # No worker may be used.
    has_local_worked: bool = False


class LocalShare(NamedTuple):
    """How many forks help a service that is slow, and how many stand in where there is none."""

    helpers: int = 0
    stand_ins: int = 0
    former_pass_s: float = 0.0  # How long the loader's last pass took, where that is known.


class Answer(NamedTuple):
    """A runner's value or error for a split. `failure` is that error, or one inside the value."""

    value: Any = None
    error: Exception | None = None
    failure: Failure | None = None
    took_s: float | None = None
    size_bytes: int = 0
    elements: int = 1
    room: Headroom | None = None  # Where the runner has mostly waited.


@dataclasses.dataclass(eq=False)
class Chain:
    """A series of splits that one runner makes in order, each from where the last one ended.

    An open shard is one. If its runner is lost, the next must first catch up.
    """

    number: int
    runner: Runner | None = None
    is_released: bool = False  # No further split will be asked for.
    stream: int = 0  # Which of a pool's schedulers it belongs to, where each stream has one.
    # Says where the series stands, to each runner that has missed some of it.
    opening: Callable[[], Any] | None = None
    last_asked: str = ""  # The name of the runner that has last had its opening.
    on_recall: Callable[[], object] = tuple  # Told that its untaken splits are made again.
    side: Side | None = None  # To which a failure on the other one has sent it.
    # Makes a split that only brings a runner to where the series stands, or else None. With it, the
    # series can be handed to a `successor`.
    warm_up: Callable[[], Split | None] | None = None
    successor: Runner | None = None
    splits_in_a_pass: int = 0  # Where that is known.
    is_held: bool = False  # Its next splits wait for the successor.


@dataclasses.dataclass(eq=False)
class Death:
    """A runner's end at a known position in a split. It has a `returncode` if its worker lives."""

    position: int
    where: str
    returncode: int | None = None
    last_words: str = ""


@dataclasses.dataclass(eq=False)
class Split:
    """One numbered part of a loader's data, from the request until the trainer takes it."""

    number: int
    request: Encoded
    name: Callable[[int], str]  # Says what is at a position, such as "Sample 7".
    chain: Chain | None = None
    prepare: Callable[[Any], Any] | None = None  # Applied on arrival, outside the trainer's thread.
    on_made: Callable[[Any], None] | None = None  # Called under the scheduler's lock.
    is_typical: bool = True  # Its time can be compared with that of others, to judge a runner.
    cached_at: int | None = None  # The rank of a worker that has cached it.
    probe: Callable[[], Probe | None] | None = None  # For a check of the host that has made it.
    side: Side | None = None  # To which a failure on the other one has sent it.
    allocate: Allocate | None = None  # Gives the memory that its answer arrives in.
    batches: float = 1.0  # What it holds of them, so that times of any splits can be compared.
    units: int = 1  # How many elements it is expected to hold, which bounds a window's bytes.
    scheduler: Any = None
    first_try: tuple[Runner, Answer] | None = None  # The failure that has set its `side`.
    is_taken: bool = False
    worker: int = -1  # The rank of the one that has answered. A fork's is negative.
    where: str = ""  # The runner that has answered, in words.
    took_s: float = 0.0
    size_bytes: int = 0
    has_failed_sample: bool = False  # Its error is of one position, and not of the whole.
    is_done: bool = False
    is_suspect: bool = False  # A runner was lost on it, so the next announces each sample.
    is_warm_up: bool = False  # It only brings one runner to a chain's place.
    rests_until: float = 0.0  # After a death, its cause is awaited before the next try.
    value: Any = None
    error: Exception | None = None
    deaths: list[Death] = dataclasses.field(default_factory=list)

    def finish(self, value: Any = None, error: Exception | None = None) -> None:
        """Sets its value or its error, unless another runner's answer has come first."""
        if not self.is_done:
            if self.on_made and not error:
                self.on_made(value)
            self.value, self.error, self.is_done = value, error, True

    def cancel(self) -> None:
        """Gives the split up. Takes no lock, since the garbage collector may call it anywhere."""
        self.value, self.allocate, self.is_done, self.is_taken = None, None, True, True

    def take(self) -> Any:
        """Returns its value and lets go of that, or raises its error."""
        self.allocate, self.is_taken = None, True
        if self.error:
            raise self.error
        value, self.value = self.value, None
        return value

    def deadly_error(self) -> DeadlyError | None:
        """The error to raise if this split's deaths are too many to be chance, or else None."""
        last = self.deaths[-1]
        here = [death for death in self.deaths if death.position == last.position]
        crashes = [death for death in self.deaths if death.returncode is not None]
        is_one_sample = len(set(here) & set(crashes)) >= _CRASHES or len(here) >= _LOST_WORKERS
        if not is_one_sample and len(crashes) < _CRASHES_ANYWHERE:
            return None
        last = next((death for death in reversed(here) if death in crashes), last)
        code = last.returncode
        how = (
            "the whole worker was lost" if code is None else f"it {describe_exit(code, hint=True)}"
        )
        error = DeadlyError(
            f"{self.name(last.position)} kills the process that loads it: it was tried "
            f"{len(self.deaths) + 1} times, last on {last.where}, where {how}. Load it in the "
            f"trainer to see why, then repair it or leave it out.{last.last_words}"
        )
        error.position = last.position
        return error


class Transport(Protocol):
    """Carries the scheduler's requests to one runner. None of these waits."""

    def ask(self, split: Split) -> None: ...
    def release(self, chain: Chain) -> None: ...
    def close(self) -> None: ...


def local_worker(number: int) -> WorkerInfo:
    """Makes the record that stands for a fork of the trainer among the workers."""
    place: dict[str, Any] = {
        "address": "",
        "host": socket.gethostname(),
        "route": Route([], "", "", 0),
    }
    identity: dict[str, Any] = {"rank": -1 - number, "incarnation": f"local {number}"}
    return WorkerInfo(pid=0, agent_pid=0, dispatcher=0, **place, **identity)


class Runner:
    """The scheduler's record of one runner. It changes only under the scheduler's lock."""

    transport: Transport

    def __init__(self, worker: WorkerInfo, previous: Runner | None, now: float) -> None:
        """`previous` is this loader's last runner on the worker, which may explain its end."""
        self.worker = worker
        self.is_local = worker.rank < 0
        self.side = Side.LOCAL if self.is_local else Side.REMOTE
        which = "a fork of the trainer" if self.is_local else f"worker {worker.rank}"
        self.where = f"host {worker.host} ({which})"
        self.name = secrets.token_hex(8)
        self.previous = previous
        self.setup_crashes: int = previous.setup_crashes if previous else 0
        # Why the worker could not be reached or gave no runner, until it has given one.
        self.unreached: str | None = previous.unreached if previous else None
        self.is_started = self.has_loaded = self.is_ready = self.is_closed = False
        self.is_leaving = False  # Its chains should move to another runner.
        self.needs_replacing = (
            False  # It has grown too large, so it gets no more work and is replaced.
        )
        self.is_awaited = False  # It is one of the loader's first, and chains wait for it.
        self.owed: collections.deque[Split] = collections.deque()  # The first is being made.
        self.chains: set[Chain] = set()
        self.has_had_chains = False
        self.position: int | None = None  # In the first split, if that is a suspect.
        self.death: tuple[Split, Death] | None = None
        self.times_s: collections.deque[float] = collections.deque(maxlen=_TIMES_KEPT)  # Per batch.
        self.since = now  # When it last began a split, fell idle, or closed.
        self.progress_at = now
        self.backup: Runner | None = None  # A second runner, while this one is stuck.

    @property
    def open_chains(self) -> int:
        return sum(not chain.is_released for chain in self.chains)

    def ask(self, split: Split, now: float) -> None:
        """Sends it a split, which it then owes."""
        if not self.owed:
            self.since = self.progress_at = now
        self.owed.append(split)
        self.transport.ask(split)

    def take(self, chain: Chain) -> None:
        """Becomes the runner of a chain."""
        chain.runner, self.has_had_chains = self, True
        self.chains.add(chain)

    def close(self, now: float) -> None:
        self.is_closed, self.since = True, now
        self.is_ready = self.is_awaited = False
        self.previous = None
        self.transport.close()
