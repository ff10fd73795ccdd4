"""What the launcher and a service's ranks tell each other, by way of the host supervisors.

The *launcher* is the `dsrun` command. It starts a *host supervisor* on each host, which runs that
host's *ranks*. Each rank has a worker, and one of them also runs the service's *coordinator*.

*Orders* go from the launcher to a rank, and *reports* come back. A config travels as its JSON
values, which hold the service's key. So these messages pass through no log, and the key is *sealed*
(encrypted for its receiver), since srun carries them over the network in plain text.
"""

from typing import Any, Union

from msgspec import Struct

from dsrun.net.messages import Message

# It names the descriptor on which a rank gets its orders and sends its reports.
LINK_VARIABLE = "DSRUN_LAUNCHER_LINK"


class Lead(Message):
    """Orders a rank to run the coordinator, in place of the one that this config describes."""

    config: dict[str, Any]


class Follow(Message):
    """Serve under the coordinator of this config, and no longer under any other."""

    config: dict[str, Any]


class Leave(Message):
    """Orders a rank to leave the service, as on SIGTERM.

    If it `is_patient`, the worker stays for as long as trainers need it.
    """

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
    """This rank's coordinator takes calls.

    It says so again for each config that it publishes, and the first of those means that the
    service is ready.
    """

    config: dict[str, Any]
    is_published: bool = False


class Registered(Message):
    """This rank has registered with the coordinator, and begins to import its framework."""


class FrameworkLoaded(Message):
    """This rank has imported its framework."""


class Joined(Message):
    """This rank's worker is up, in a service that was ready without it."""


class Resigning(Message):
    """The rank that runs the coordinator has been told to end."""


class Stopping(Message):
    """The service ends, so no rank is to be replaced."""


class Wanted(Message):
    """How many ranks the launcher should run."""

    ranks: int


RankOrder = Union[Lead, Follow, Leave, Answered, Room, SealFor]
ORDERS = Lead, Follow, Leave, Answered, Room, SealFor
REPORTS = Leading, Registered, FrameworkLoaded, Joined, Resigning, Stopping, Wanted, SealFor


class StartRank(Message):
    """Has a host supervisor start one more rank. `command` is a JSON list."""

    rank: int
    command: str


class KillRank(Message):
    """Has a host supervisor kill a rank, which may be frozen."""

    rank: int


class TellRanks(Message):
    """Has a host supervisor pass an order on to some of its ranks."""

    ranks: list[int]
    order: RankOrder


class LoaderSummary(Struct):
    """What one of a trainer's torch loaders has done so far.

    `by_service` counts the batches that the service made. `note` says why others were made locally.
    """

    name: str
    batches: int
    by_service: int
    waiting_s: float
    note: str
