"""What the launcher and a service's ranks tell each other, by way of the host supervisors.

A config travels as its JSON values. These messages hold the key, and so pass through no log.
The service's key is sealed for its receiver, since srun's line is open to the network.
"""

from typing import Any, Union

from msgspec import Struct

from dsrun.net.messages import Message

LINK_VARIABLE = "DSRUN_LAUNCHER_LINK"  # A rank's descriptor for them.


class Lead(Message):
    """Run the coordinator, in place of the one of this config."""

    config: dict[str, Any]


class Follow(Message):
    """Serve under the coordinator of this config, and no longer under any other."""

    config: dict[str, Any]


class Leave(Message):
    """As SIGTERM. If it `is_patient`, the worker stays for as long as trainers need it."""

    is_patient: bool = False


class Answered(Message):
    """The answer to Resigning: whether another rank will run the coordinator."""

    has_successor: bool


class Room(Message):
    """How many ranks the launcher is aiming at, and how many its hosts have slots for."""

    wanted: int
    most: int
    has_unused_hosts: bool


class SealFor(Message):
    """The sender's public key. A rank begins with it, and the launcher answers with its own."""

    public_key: str


class Leading(Message):
    """This rank's coordinator takes calls. It says so again for each config that it publishes."""

    config: dict[str, Any]
    is_published: bool = False


class Joined(Message):
    """This rank has registered, and has its framework."""


class Resigning(Message):
    """The rank that runs the coordinator has been told to end."""


class Stopping(Message):
    """The service ends, so no rank is to be replaced."""


class Wanted(Message):
    """How many ranks the launcher should run."""

    ranks: int


RankOrder = Union[Lead, Follow, Leave, Answered, Room, SealFor]
ORDERS = Lead, Follow, Leave, Answered, Room, SealFor
REPORTS = Leading, Joined, Resigning, Stopping, Wanted, SealFor


class StartRank(Message):
    """For a host supervisor, as are the next two. `command` is a JSON list."""

    rank: int
    command: str


class KillRank(Message):
    """End a rank that may be frozen."""

    rank: int


class TellRanks(Message):
    """Pass an order on."""

    ranks: list[int]
    order: RankOrder


class LoaderSummary(Struct):
    """One of a trainer's torch loaders, so far. See Meter."""

    name: str
    batches: int
    by_service: int
    waiting_s: float
    note: str
