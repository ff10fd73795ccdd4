"""`tf_data_service`: gives a trainer the address of its TensorFlow dispatcher.

Under `--dispatcher-side training` the service has no dispatchers of its own. A trainer rank then
runs one through an *agent*, which here is a thread that starts and supervises it. A *group* is a
dispatcher with its workers. A *guest* is a trainer rank that uses a dispatcher which another
process runs. The service's coordinator keeps track of both. If `config.may_move`, it can be
replaced by a new one, which knows nothing of them.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator

from dsrun.agent import agent
from dsrun.agent.events import EventQueue
from dsrun.config import moves
from dsrun.config.discovery import resolve_config, running_id
from dsrun.config.service_config import TfDataServiceConfig, dispatcher_index, reread
from dsrun.config.service_options import GetOptions
from dsrun.errors import ServiceUnavailableError
from dsrun.net import network, routes
from dsrun.net.calls import Connection
from dsrun.net.messages import Message
from dsrun.net.messages.agents import Outcome, dispatcher_only
from dsrun.net.messages.launch import FrameworkLoaded
from dsrun.net.messages.status import DispatcherInfo
from dsrun.net.messages.trainers import AwaitGuests, UseGroup
from dsrun.process import threads

_log = logging.getLogger(__name__)

_POLL_S = 0.5


@contextlib.contextmanager
def tf_data_service(
    compute_config: TfDataServiceConfig | str | os.PathLike[str] | None, rank: int
) -> Iterator[str]:
    """Give the address of this rank's dispatcher, once all of its workers are up.

    With `--dispatcher-side training` the dispatcher runs on this host as long as the block does.
    Where there is only one, rank 0 runs it, and waits at the block's end for the other ranks.
    """
    config = resolve_config(compute_config)
    index = dispatcher_index(config, rank)
    runs_dispatcher = config.dispatcher_side == "training" and rank == index
    with contextlib.ExitStack() as stack:
        session = stack.enter_context(moves.connect(config))
        running = (
            stack.enter_context(_dispatching(config, index, session)) if runs_dispatcher else None
        )
        dispatcher = _await_group(config, index, session, running)
        if config.may_move and config.dispatcher_side == "training" and not runs_dispatcher:
            stack.enter_context(_staying_a_guest(config, index))
        found = f"grpc://{network.format_address(*routes.find(dispatcher, config.timeout))}"
        # On the dispatcher's own host `found` is a loopback address, which would be useless to any
        # other host that the program passes it to.
        yield dispatcher.address if routes.is_here(dispatcher) else found
        with contextlib.suppress(ServiceUnavailableError):  # The service may have been shut down.
            if runs_dispatcher:
                _await_guests(config, index)


def _await_guests(config: TfDataServiceConfig, index: int) -> None:
    """Wait until no other rank uses this rank's dispatcher."""
    with moves.connect(config, waits=False) as session:
        while session.call(AwaitGuests(index, config.timeout)):
            _log.warning("Rank 0 waits for other ranks to leave their tf_data_service block.")


@contextlib.contextmanager
def _staying_a_guest(config: TfDataServiceConfig, index: int) -> Iterator[None]:
    """Keep telling the coordinator, and each new one, that this rank uses the dispatcher, so that
    rank 0 keeps it running.
    """
    has_left = threading.Event()

    def stay() -> None:
        while not has_left.is_set():
            with moves.connect(config) as session, contextlib.suppress(ServiceUnavailableError):
                while not has_left.is_set():
                    session.call(UseGroup(index, True, 0))
                    has_left.wait(_POLL_S)

    # Errors are dropped here: if the service is gone, reading from it will say so.
    threads.start("guest", stay, lambda error: None)
    try:
        yield
    finally:
        has_left.set()


@contextlib.contextmanager
def _dispatching(
    config: TfDataServiceConfig, index: int, session: Connection
) -> Iterator[concurrent.futures.Future[Outcome]]:
    """Run an agent for dispatcher `index` in a thread, for the length of the block. Gives a future
    of its outcome.
    """
    options, settled = session.call(GetOptions()), threading.Event()

    def take_report(report: Message) -> None:
        if isinstance(report, FrameworkLoaded):
            settled.set()

    context = agent.RankContext(dispatcher_only(index), options, report=take_report)
    # Each agent gets a new queue. None is entered as a context manager, since that would take the
    # trainer's signals.
    queues = [EventQueue()]
    has_left = threading.Event()

    def dispatch() -> Outcome:
        """Serve, and serve again under each coordinator that takes the service over."""
        current = config
        while True:
            joined = running_id(current)
            outcome = agent.serve(current, context, queues[-1])
            # Go on only after a failure (status 1) in which the coordinator was lost or replaced.
            if not (outcome.status == 1 and config.may_move) or joined == running_id(current):
                return outcome
            queues.append(EventQueue())
            if has_left.is_set():
                return outcome
            # This waits until a new coordinator answers.
            moves.connect(config).close()
            current = reread(current)

    with concurrent.futures.ThreadPoolExecutor(1, "dsrun-dispatcher") as thread:
        try:
            running = thread.submit(dispatch)
            running.add_done_callback(lambda _: settled.set())
            # Wait until the agent has imported TensorFlow, or has ended. Otherwise another run's
            # dispatcher could be taken for this one, and the import would count against the
            # timeout.
            settled.wait()
            yield running
        finally:
            has_left.set()
            # The agent takes this item as it would the signal, and ends.
            queues[-1].put(signal.SIGTERM)


def _await_group(
    config: TfDataServiceConfig,
    index: int,
    session: Connection,
    running: concurrent.futures.Future[Outcome] | None,
) -> DispatcherInfo:
    """Wait until dispatcher `index` and all of its workers are up, and return the dispatcher.

    `running` is the future of the dispatcher's agent if this rank runs it, and None for a guest.
    The timeout does not run while the dispatcher's rank is importing TensorFlow.
    """
    deadline = time.monotonic() + config.timeout
    while True:
        group = session.call(UseGroup(index, not running, _POLL_S))
        if running and running.done():
            raise ServiceUnavailableError(running.result().reason)
        if group.complete and group.dispatcher:
            return group.dispatcher
        if group.is_loading:
            deadline = time.monotonic() + config.timeout
        if time.monotonic() > deadline:
            missing = "not all of its workers are up" if group.dispatcher else "it is not running"
            raise ServiceUnavailableError(
                f"Dispatcher {index} was not ready in {config.timeout:g} s: {missing}. "
                f"Trainer rank {index} must enter tf_data_service(), and the workers must be able "
                "to reach its host."
            )
