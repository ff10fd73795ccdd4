"""The messages by which a process gets another one forked.

It asks the host's *pool* for the address of a *fork server*, and then asks that for the fork. A
fork server has imported the modules of one *template*, such as "torch", so that its children start
at once.
"""

from typing import Optional

from msgspec import Struct

from dsrun.net.messages import Message


class Preload(Struct, frozen=True):
    """Large packages that a loader needs, and the trainer's variables to import them under."""

    modules: list[str]
    environ: dict[str, str]


class ForkContext(Struct, frozen=True):
    """Where one rank's processes are forked, and what they start with."""

    pool: str  # The name of the pool's socket.
    environ: dict[str, str]
    folder: str
    cores: list[int]
    # The cores are this rank's own share, and thread pools are sized to it.
    is_confined: bool = False
    preload: Optional[Preload] = None


class FindForkServer(Message):
    """Asks the pool for a fork server. The answer comes when that has done its imports."""

    template: str
    context: ForkContext
    lost: str = ""  # The address of one that has hung up on the caller, and is to be replaced.


class ForkServerReady(Message):
    """The name of the fork server's socket."""

    address: str


class ForkFailed(Message):
    """There is no such fork server, or it can't fork."""

    reason: str
    # It is False where another try would fail too, as after a faulty import.
    is_temporary: bool = True


class Fork(Message):
    """Asks for a process that calls `entry`, a "module:function", and shows as `name` in top.

    It comes with the descriptors of a lifeline (a pipe by which the requester can kill the
    process), of the output, and of the function's channels.
    """

    entry: str
    name: str
    context: Optional[ForkContext] = None  # A fork of the trainer has none.


class Forked(Message):
    """The answer to Fork. Exited follows on the same connection."""

    pid: int


class Exited(Message):
    """How the process ended, and the CPU time that it and its children used."""

    returncode: int
    cpu_s: float = 0.0
