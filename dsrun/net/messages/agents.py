"""The calls that agents make to the coordinator, and the replies.

An *agent* is the process that runs one rank's servers: a worker, and on some ranks TensorFlow's
dispatcher. The *coordinator* manages the whole service. A *group* is the workers of one dispatcher,
and an *incarnation* is the id of one run of a server.
"""

from typing import Optional

from msgspec import Struct

from dsrun.errors import DsrunError
from dsrun.net.messages import Call
from dsrun.net.messages.access import Caller, User
from dsrun.net.messages.status import DispatcherInfo, Route, WorkerInfo

DISPATCHER, WORKER = "dispatcher", "worker"  # The roles of an agent's servers.


def dispatcher_only(group: int) -> int:
    """The rank of an agent that runs a group's dispatcher and no worker. It is negative."""
    return -1 - group


class Outcome(Struct, frozen=True):
    """An exit status (0 on request, 1 on failure, 128 + N on signal N) and its reason in words."""

    status: int
    reason: str

    def exit_status(self) -> int:
        """Return the status, or raise DsrunError with the reason if it is a failure."""
        if self.status == 1:
            raise DsrunError(self.reason)
        return self.status


class Registration(Struct):
    """An agent's place in the service. `ports` are those to try first, by role."""

    rank: int
    group: int
    has_tensorflow: bool
    runs_dispatcher: bool
    ports: dict[str, Optional[int]]
    service_id: str
    plain_batches: bool = False  # The service has --no-encrypt.


class Register(Call[Registration]):
    """Joins the service, for as long as the session lasts. With no rank, the agent is given one."""

    rank: Optional[int]
    host: str
    pid: int
    hosts: list[str]  # The addresses that it may advertise, likeliest to be reachable first.
    machine: str  # Equal for agents that share their cores.
    network: str = ""  # Equal for agents that share a loopback interface.
    addresses: list[str] = []  # All the addresses of its host.


class Locality(Struct):
    """The address that an agent is to advertise, and its share of its machine.

    `share`, if set, is the agent's index among those on its machine, and their number.
    """

    advertise: str
    share: Optional[tuple[int, int]]


class Orders(Struct):
    """All that an agent must act on. `locality` is None until all ranks have registered."""

    locality: Optional[Locality] = None
    dispatcher: Optional[DispatcherInfo] = None
    stop: Optional[Outcome] = None
    # Connections from the agent's host whose users it is to look up, by the inquiry's number.
    questions: dict[int, list[Caller]] = {}


class ServerUsage(Struct):
    """What a server and its runners use of their host."""

    cpu_cores: Optional[float] = None
    memory_bytes: Optional[int] = None
    cpu_s: Optional[float] = None


class HostUsage(Struct, frozen=True):
    """What an agent's servers use, by role, and what their host has left."""

    idle_cores: Optional[float] = None
    servers: dict[str, ServerUsage] = {}


class AgentHeartbeat(Struct):
    """An agent's latest measurements."""

    relayed: bool = False  # One of TensorFlow's own readers has taken data from its worker.
    # A warning about the files in which TensorFlow's dispatcher records its state.
    journal_trouble: Optional[str] = None
    usage: HostUsage = HostUsage()
    refused: int = 0  # The connections that it has turned away since it registered.


class PollOrders(Call[Orders]):
    """A long poll, which is answered as soon as the orders differ from those `known`."""

    rank: int
    known: Orders
    heartbeat: AgentHeartbeat
    wait_s: float
    answers: dict[int, list[Optional[User]]] = {}  # The users for `Orders.questions`.


class Loaded(Call[None]):
    """Reports that the agent's framework, such as TensorFlow, has been imported."""

    rank: int


class WorkerStarting(Call[None]):
    """A new incarnation of the rank's worker is about to take this address."""

    rank: int
    address: str


class ServerUp(Call[None]):
    """One of the rank's servers has begun to serve."""

    rank: int
    role: str
    address: str
    pid: int
    route: Route
    restarts: int
    incarnation: str


class ServerDown(Call[None]):
    """One of the rank's servers has ended. If `final`, it is not started again."""

    rank: int
    role: str
    failure: str
    restarts: int
    final: bool


class FindWorker(Call[Optional[WorkerInfo]]):
    """Asks for the worker that runs at an address, if there is one."""

    address: str


class AskToLeave(Call[bool]):
    """Asks whether the service can do without the rank. If so, its worker gets no new work."""

    rank: int
    is_patient: bool = False  # The worker stays for as long as trainers take to read what it holds.


class AgentStopping(Call[bool]):
    """The agent is about to end. The reply says whether the service ends with it."""

    rank: Optional[int]
    outcome: Outcome
