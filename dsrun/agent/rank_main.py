"""The main program of one rank, which is one of a service's numbered processes.

A rank runs an *agent*, which supervises its servers. The rank that *leads* also runs the
coordinator, which holds the service's state, and the others *follow* it. A *config* holds a
coordinator's address and the service's secret key.

Any launcher, such as mpirun or srun, may start the ranks. Under dsrun's own launcher, a rank
reports its progress there, and can be told to lead or to follow when the coordinator moves to
another rank. Those messages pass through the *host supervisor*, the launcher's process on each
host. A *watchdog* ends the host's processes when the launcher is gone.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dsrun import logs
from dsrun.agent import agent
from dsrun.agent.bootstrap import FileWorld, MpiWorld, find_world
from dsrun.agent.events import EventQueue
from dsrun.config import moves, ownership
from dsrun.config.configfile import as_path
from dsrun.config.discovery import resolve_config, running_id
from dsrun.config.service_config import OWN_FOLDER_VARIABLE, TfDataServiceConfig
from dsrun.config.service_options import GetOptions, ServiceOptions
from dsrun.coordinator.appointment import Appointment
from dsrun.errors import DsrunError
from dsrun.net import calls, network, sealing
from dsrun.net.local import LocalChannel
from dsrun.net.messages import Message, ProtocolError, launch
from dsrun.net.messages.agents import Outcome
from dsrun.net.messages.launch import (
    Answered,
    Follow,
    Lead,
    Leading,
    Leave,
    Resigning,
    Room,
    SealFor,
)
from dsrun.process import threads

if TYPE_CHECKING:
    from dsrun.coordinator.hosting import Hosted


# How long a leader that resigns looks for its successor. This must be less than the time for which
# the watchdog lets a rank live on once the launcher is gone.
_SUCCESSOR_S = 2.0
_POLL_S = 0.05
_ANSWER_S = 1.0  # How long a leader that resigns waits for the launcher's answer.


@calls.as_part_of_a_service()
def run_rank(
    config_path: str | os.PathLike[str],
    options: ServiceOptions,
    *,
    verbose: bool = False,
    added_as: int | None = None,
) -> int:
    """Serve until the service ends, and return the exit status. A failure is a DsrunError.

    The leader's status speaks for the whole service. The other ranks return 0 once the leader knows
    why the service ends: on any other status mpiexec would kill the leader before it could report
    the cause. `added_as` is the number of a rank that the launcher adds to a running service.
    """
    path = as_path(config_path)
    # Under --sync this host may not see the user's folder. The config then goes into a private
    # folder, and the launcher writes the user's file.
    if folder := os.environ.get(OWN_FOLDER_VARIABLE):
        path = Path(folder, path.name)
    if added_as is not None:
        return _Rank(added_as, path, options, verbose).run(None, None)
    try:
        # Signals keep their default action until the ranks have met. There is nothing to clear
        # up yet, and a Python handler would never run while MPI waits for a missing rank.
        world = find_world(path, options.interfaces)
        logs.set_rank(world.rank)
        config = world.receive(options.timeout_s) if world.rank else None
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    # Rank 0 could not start, and reports that itself.
    if world.rank and not config:
        return 0
    return _Rank(world.rank, path, options, verbose).run(world, config)


@calls.as_part_of_a_service()
def run_joiner(
    config: TfDataServiceConfig | str | os.PathLike[str],
    interfaces: Sequence[str] = (),
    *,
    verbose: bool = False,
) -> int:
    """Add one worker to a running service, with that service's options. See `run_rank`."""
    config = resolve_config(config)
    with moves.connect(config, waits=False) as connection:
        options = connection.call(GetOptions())
    options = dataclasses.replace(options, interfaces=tuple(interfaces) or options.interfaces)
    context = agent.RankContext(None, options, verbose=verbose, is_extra=True)
    if channel := _channel_to_launcher():
        context = dataclasses.replace(context, report=functools.partial(_send_report, channel))
    return agent.run_agent(config, context)


def _channel_to_launcher() -> LocalChannel | None:
    """This rank's channel to its host supervisor. None where another launcher has started it."""
    descriptor = os.environ.pop(launch.LINK_VARIABLE, None)
    return LocalChannel(int(descriptor)) if descriptor else None


def _send_report(channel: LocalChannel, report: Message) -> None:
    with contextlib.suppress(network.ClosedError):
        channel.send(report)


class _Rank:
    """One rank, which runs an agent for each coordinator in turn.

    Only dsrun's launcher can name a second coordinator. Between two agents, the rank waits for
    orders and signals on a queue of its own.
    """

    def __init__(self, rank: int, path: Path, options: ServiceOptions, verbose: bool) -> None:
        logs.set_rank(rank)
        self._rank, self._path, self._options = rank, path, options
        self._context = agent.RankContext(rank, options, verbose=verbose)
        self._idle_events = EventQueue()
        channel = _channel_to_launcher()
        self._link = LauncherLink(channel, self._idle_events) if channel else None
        if self._link:
            self._context = dataclasses.replace(self._context, report=self._link.tell)
        # Whether a launcher has started this process, which must then end when its parent does.
        self._has_parent = True

    def run(self, world: MpiWorld | FileWorld | None, config: TfDataServiceConfig | None) -> int:
        """Lead or follow until the service ends, and return the exit status.

        `world` is None for a rank that was added to a running service, and `config` is None for
        that one and for rank 0.
        """
        self._has_parent = not world or world.launched
        with self._idle_events:
            if world and not config:
                return self._lead_first(world)
            # An added rank has no config yet, and waits for its first order straight away.
            goes_on = not config or self._follow(config, is_extra=False)
            # The launcher ends this wait: by an order, by a signal, or through its watchdog.
            while goes_on and isinstance(order := self._idle_events.get(), (Lead, Follow)):
                config = TfDataServiceConfig.from_dict(order.config)
                if isinstance(order, Lead):
                    return self._succeed(config)
                goes_on = self._follow(config, is_extra=True)
        return 0

    @contextlib.contextmanager
    def _events(self) -> Iterator[EventQueue]:
        """Give a new agent its own queue, so that it sees nothing that an earlier agent has left.

        Signals and orders to leave that it has not acted on are kept for the rank.
        """
        with EventQueue(follow_parent=self._has_parent) as events:
            if self._link:
                self._link.events = events
            try:
                yield events
            finally:
                if self._link:
                    self._link.events = self._idle_events
                events.pass_on_requests(self._idle_events)

    def _follow(self, config: TfDataServiceConfig, *, is_extra: bool) -> bool:
        """Serve under another rank's coordinator, and return whether to wait for the next one.

        `is_extra` says that this coordinator did not count on the rank in order to become ready.
        """
        context = dataclasses.replace(self._context, is_extra=is_extra)
        try:
            with self._events() as events:
                self._idle_events.pass_on_requests(events)
                outcome = agent.serve(config, context, events)
            # An extra agent returns its failure (status 1) without telling the coordinator.
            if outcome.status == 1 and is_extra:
                raise DsrunError(outcome.reason)
        except DsrunError:
            if context.lasting.is_leaving and config.may_move:
                return False
            # The error stands if no other coordinator can come. It also stands if no order is
            # waiting and this coordinator still answers, since the failure was then this rank's
            # own.
            if not (self._link and config.may_move) or (
                self._idle_events.is_empty and running_id(config) == config.service_id
            ):
                raise
            return True
        return False

    def _lead_first(self, world: MpiWorld | FileWorld) -> int:
        """Start the service's first coordinator, share its config with the other ranks, and
        serve.
        """
        from dsrun.coordinator.hosting import host_service  # The other ranks need no asyncio.

        appointment = Appointment(tell=self._link.tell if self._link else None)
        with self._events() as events, contextlib.ExitStack() as stack:
            try:
                hosted = stack.enter_context(
                    host_service(self._path, self._options, world.size, appointment)
                )
            except DsrunError:
                world.call_off()
                raise
            stack.enter_context(world.sharing(hosted.config))
            self._lead(hosted, events)
        return hosted.outcome.result().exit_status()

    def _succeed(self, former: TfDataServiceConfig) -> int:
        """Start a coordinator in place of the one that has the config `former`, and serve."""
        from dsrun.coordinator.hosting import host_successor

        assert self._link
        appointment = Appointment(self._rank, True, self._link.tell)
        with (
            self._events() as events,
            host_successor(self._path, self._options, former, appointment) as hosted,
        ):
            self._lead(hosted, events)
        return hosted.outcome.result().exit_status()

    def _lead(self, hosted: Hosted, events: EventQueue) -> None:
        """Run this rank's agent beside the coordinator that this process hosts.

        If the coordinator may move, this also gives the launcher its config, lets clients find it
        at the agent's ports, and lets the agent resign.
        """
        context = dataclasses.replace(self._context, leads=True)
        if (link := self._link) and hosted.config.may_move:
            context = dataclasses.replace(
                context, to_coordinator=hosted.adopt, resign=lambda: _resign(hosted, link)
            )
            link.on_room = hosted.set_room
            link.tell(Leading(hosted.config.to_dict()))
        try:
            agent.serve(hosted.config, context, events)
        except DsrunError:
            # Where the coordinator ended first, its reason is the cause of this error.
            if not concurrent.futures.wait([hosted.outcome], timeout=1.0).done:
                raise


def _resign(hosted: Hosted, link: LauncherLink) -> bool:
    """Stop the coordinator if the launcher has a rank to take over, and return whether it has."""
    if not link.ask_for_successor():
        return False
    hosted.step_down(Outcome(128 + signal.SIGTERM, "it has handed the service on"))
    # The claim is the lock on the config file. If it is handed on, the file stays for the successor
    # instead of being removed. A launcher that is still connected will appoint one.
    if hosted.claim:
        hosted.claim.is_handed_on = not link.is_closed.is_set() or _is_taken(hosted.claim)
    return True


def _is_taken(claim: ownership.Claim) -> bool:
    """Wait briefly for a successor to take the config's lock, and return whether one did.

    This is for a rank whose line to the launcher has broken. If only the connection was lost, the
    launcher appoints a successor. If the launcher has died, none comes.
    """
    deadline = time.monotonic() + _SUCCESSOR_S
    while claim.is_held() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return not claim.is_held()


class LauncherLink:
    """A rank's line to dsrun's launcher: sends its reports, and passes on the orders that come.

    Lead and Follow go to `idle_events`, which the rank reads while it has no coordinator. Leave
    goes to `events`, which is the agent's queue while there is an agent. Room, which says how
    many ranks the hosts have room for, goes to `on_room`.

    Configs are *sealed* in both directions: the key in them is encrypted with the receiver's public
    key, which each side sends in a SealFor.
    """

    def __init__(self, channel: LocalChannel, idle_events: EventQueue) -> None:
        self.events = self._idle_events = idle_events
        self.on_room: Callable[[Room], None] = lambda room: None
        self.is_closed = threading.Event()
        self._channel = channel
        # The launcher's answers to Resigning. None says that the line has closed.
        self._answers: queue.SimpleQueue[Answered | None] = queue.SimpleQueue()
        self._launchers_key, self._sealing = "", threading.Lock()
        self._unsent: list[Leading] = []  # Until there is a key to seal them for.
        threads.start("launcher", self._listen)

    def tell(self, report: Message) -> None:
        """Send a report. One with a config waits until the launcher's public key has come."""
        if isinstance(report, Leading):
            self._unsent.append(report)
            return self._send_sealed()
        _send_report(self._channel, report)

    def _send_sealed(self) -> None:
        """Seal and send the waiting reports, if the launcher's public key has come."""
        with self._sealing, contextlib.suppress(network.ClosedError):
            while self._launchers_key and self._unsent:
                report = self._unsent.pop(0)
                report.config = sealing.sealed(report.config, self._launchers_key)
                self._channel.send(report)

    def ask_for_successor(self) -> bool:
        """Tell the launcher that this leader resigns, and return whether another rank will take
        over.

        A launcher that does not answer may only be cut off from here, and will then find one.
        """
        self.tell(Resigning())
        with contextlib.suppress(queue.Empty):
            if answer := self._answers.get(timeout=_ANSWER_S):
                return answer.has_successor
        return True

    def _listen(self) -> None:
        """Send this rank's public key, and then pass on the launcher's orders until the line
        closes.
        """
        self.tell(SealFor(sealing.public_key()))
        with contextlib.suppress(network.ClosedError, ProtocolError):
            while True:
                order = self._channel.receive(*launch.ORDERS)
                if isinstance(order, SealFor):
                    self._launchers_key = order.public_key
                    self._send_sealed()
                elif isinstance(order, (Lead, Follow)):
                    order.config = sealing.opened(order.config)
                    # Closing the connections to the former coordinator ends the agent that serves
                    # under it, so that the rank gets to this order.
                    calls.abandon(bytes.fromhex(order.config["key"]))
                    self._idle_events.put(order)
                elif isinstance(order, Leave):
                    self.events.put(order)
                elif isinstance(order, Room):
                    self.on_room(order)
                elif isinstance(order, Answered):
                    self._answers.put(order)
        self.is_closed.set()
        self._answers.put(None)
