"""The records that a loader's scheduler keeps: splits, chains of splits, and runners.

A *split* is a piece of a loader's work, such as a batch or the next records of a shard. A *runner*
is a process that makes splits. There are two *sides*: remote runners are on the service's workers,
and local ones are forks of the trainer. A split that fails on one side is tried on the other.

A split whose runner is lost becomes a *suspect*. Its next runners announce the *position* of each
sample before they load it, so that a sample which kills them can be named.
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

# A sample is blamed after so many runners have crashed at its position, or so many have been lost
# there in any way. A whole worker can be lost for many reasons, so that takes more. The first loss,
# which only made the split a suspect, is not counted.
_CRASHES = 3
_LOST_WORKERS = 4
# After so many crashes the split fails wherever they were. A batch that is too large for the memory
# dies at no fixed sample.
_CRASHES_ANYWHERE = 6
_TIMES_KEPT = 3  # How many of a runner's latest times are used to judge its speed.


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
    outlasts_service: bool = False  # Forks also do all the work while the service is gone.
    # Called with a worker and its failure, once a fork has made the same split without one.
    on_cured: Callable[[WorkerInfo, Failure], object] = lambda worker, failure: None
    is_refused: bool = False  # No worker may be used.
    has_local_worked: bool = False  # A fork has made a split without a failure.


class LocalShare(NamedTuple):
    """How many forks of the trainer a pass may use.

    So many `helpers` work beside the workers while those are too slow, and so many `stand_ins` work
    where the service can't be used. Without `stand_ins`, a worker's failure is not tried again in a
    fork.
    """

    helpers: int = 0
    stand_ins: int = 0
    former_pass_s: float = 0.0  # How long the loader's last pass took, where that is known.


class Answer(NamedTuple):
    """A runner's answer for a split, with its measures.

    It has a `value` or an `error`. `failure` describes that error, or else an error that the value
    holds in a sample's place.
    """

    value: Any = None
    error: Exception | None = None
    failure: Failure | None = None
    took_s: float | None = None
    size_bytes: int = 0
    elements: int = 1
    # How many more runners would be of use, if this one mostly waited.
    room: Headroom | None = None


@dataclasses.dataclass(eq=False)
class Chain:
    """A series of splits that one runner makes in order, each from where the last one ended.

    An open shard is one. If its runner is lost, the next must first catch up.
    """

    number: int
    runner: Runner | None = None
    is_released: bool = False  # No further split will be asked for.
    stream: int = 0  # Which of a pool's schedulers it belongs to, where each stream has one.
    # Gives the chain's present place, which a runner is sent before its first split of the chain.
    opening: Callable[[], Any] | None = None
    last_asked: str = ""  # The name of the runner that was last sent the opening.
    # Called when the service is distrusted, and forks make the untaken splits again. The default
    # does nothing.
    on_recall: Callable[[], object] = tuple
    side: Side | None = None  # Where it must be made, after a failure on the other side.
    # Makes a split that asks for no data, and only has a runner read up to the chain's place. It
    # returns None if the chain must stay. Only a chain with this can move to another runner.
    warm_up: Callable[[], Split | None] | None = None
    successor: Runner | None = None  # The runner that is catching up in order to take it over.
    splits_in_a_pass: int = 0  # 0 if that is unknown.
    is_held: bool = False  # Its next splits wait for the successor.


@dataclasses.dataclass(eq=False)
class Death:
    """A runner's end at a known position in a split.

    If the runner's worker has survived, that tells its `returncode`, and its last output as
    `last_words`.
    """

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
    on_made: Callable[[Any], None] | None = None  # Gets the value, under the scheduler's lock.
    is_typical: bool = True  # Its time can be compared with that of others, to judge a runner.
    cached_at: int | None = None  # The rank of a worker that has cached it.
    probe: Callable[[], Probe | None] | None = None  # Makes a request to check its host with.
    side: Side | None = None  # Where it must be made, after a failure on the other side.
    allocate: Allocate | None = None  # Gives the memory that its answer arrives in.
    batches: float = 1.0  # How many batches it holds, so that splits' times can be compared.
    units: int = 1  # How many elements it is expected to hold, which bounds a window's bytes.
    scheduler: Any = None  # The Scheduler that is to get it made.
    first_try: tuple[Runner, Answer] | None = None  # The failure that has set its `side`.
    is_taken: bool = False
    worker: int = -1  # The rank of the worker that has answered. A fork's is negative.
    where: str = ""  # The runner that has answered, in words.
    took_s: float = 0.0
    size_bytes: int = 0
    has_failed_sample: bool = False  # Its error is of one position, and not of the whole.
    is_done: bool = False
    is_suspect: bool = False  # A runner was lost on it, so the next announces each sample.
    is_warm_up: bool = False  # It only brings one runner to a chain's place.
    # After a death it is not tried again before this time, so that the exit status can come first.
    rests_until: float = 0.0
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
        """The error to raise if this split's deaths are too many to be chance, or else None.

        It must have at least one death. The error always blames the sample at which the latest one
        happened. It does so even after _CRASHES_ANYWHERE crashes at differing positions, although
        that sample may then be no worse than the others.
        """
        last = self.deaths[-1]
        here = [death for death in self.deaths if death.position == last.position]
        crashes = [death for death in self.deaths if death.returncode is not None]
        is_one_sample = len(set(here) & set(crashes)) >= _CRASHES or len(here) >= _LOST_WORKERS
        if not is_one_sample and len(crashes) < _CRASHES_ANYWHERE:
            return None
        # The message prefers a crash, since that has an exit status to show.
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
        # How many runners in a row have died on this worker since one was last ready.
        self.setup_crashes: int = previous.setup_crashes if previous else 0
        # Why the worker could not be reached or gave no runner, until it has given one.
        self.unreached: str | None = previous.unreached if previous else None
        # It is started once its process exists, has loaded once it has confirmed a task that was
        # sent to it, and is ready while it can take splits.
        self.is_started = self.has_loaded = self.is_ready = self.is_closed = False
        self.is_leaving = False  # Its chains should move to another runner.
        # It has grown too large, so it gets no more work and is replaced.
        self.needs_replacing = False
        self.is_awaited = False  # It is one of the loader's first, and chains wait for it.
        # The splits that it was asked for and has not answered. It is making the first.
        self.owed: collections.deque[Split] = collections.deque()
        self.chains: set[Chain] = set()
        self.has_had_chains = False
        self.position: int | None = None  # The sample that it has last announced, for a suspect.
        self.death: tuple[Split, Death] | None = None  # Set if it was lost at such a sample.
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
