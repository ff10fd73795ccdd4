"""The messages between an agent and its servers, and between a worker and its runners.

An agent starts and supervises one rank's *servers*: its worker, and perhaps a dispatcher. A worker
in turn supervises *runners*, the processes that run the user's code.
"""

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.config.service_options import ServiceOptions
from dsrun.net.authentication import Signer
from dsrun.net.messages import Message
from dsrun.net.messages.forks import ForkContext


class Setup(Message):
    """The first message to every server and runner, so that the key is in no command line."""

    config: TfDataServiceConfig
    options: ServiceOptions
    context: ForkContext
    # Peers know the server by this address, which is that of the gateway in front of it.
    address: str
    journal: str = ""  # The folder in which a dispatcher records its state.
    proxy_address: str = ""  # A dispatcher calls its workers through this proxy.
    incarnation: str = ""  # The id of this run of a worker, which is new after each restart.
    dispatcher_address: str = ""  # Empty where the worker has no TensorFlow server.
    # An image is a process that holds a loader's dataset, and forks that loader's runners. It takes
    # requests for forks at this address.
    image: str = ""


class Up(Message):
    """A server is serving. `port` is that of TensorFlow's server, or 0 if there is none."""

    port: int
    is_guarded: bool = False  # Other users are kept off that port. See `net.inner_port`.


class Refused(Message):
    """A server or a runner has turned `count` connections away, the last of them `who`'s."""

    who: str
    why: str
    count: int = 1


class Runners(Message):
    """A worker's runners, and the CPU time of those that have ended, for its agent to measure."""

    pids: list[int]
    ended_cpu_s: float


class Handoff(Message):
    """Passes on the socket of a trainer that has proved the key, with the signer of its channel."""

    signer: Signer


class Finish(Message):
    """A worker is to pass on what its runners have printed, and end."""


class CloseTasks(Message):
    """Tells a runner to free these parts of epochs, which nobody reads any more."""

    tasks: list[str]
