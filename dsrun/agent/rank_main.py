"""One rank of a service, whoever started it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dsrun import logs
from dsrun.agent import agent
from dsrun.agent.bootstrap import FileWorld, MpiWorld, find_world
from dsrun.agent.events import EventQueue
from dsrun.agent.launcher_link import LauncherLink
from dsrun.config import moves, ownership
from dsrun.config.configfile import as_path
from dsrun.config.discovery import resolve_config, running_id
from dsrun.config.service_config import OWN_FOLDER_VARIABLE, TfDataServiceConfig
from dsrun.config.service_options import GetOptions, ServiceOptions
from dsrun.coordinator.term import Term
from dsrun.errors import DsrunError
from dsrun.net import calls
from dsrun.net.messages.agents import Outcome
from dsrun.net.messages.launch import Follow, Joined, Lead, Leading

if TYPE_CHECKING:
    from dsrun.coordinator.hosting import Hosted


_SUCCESSOR_S = 2.0  # Less than a watchdog waits, once its launcher is gone.
_POLL_S = 0.05


@calls.as_part_of_a_service()
def run_rank(
    config_path: str | os.PathLike[str],
    options: ServiceOptions,
    *,
    verbose: bool = False,
    added_as: int | None = None,
) -> int:
    """Serve until the service ends, and return the exit status. A failure is a DsrunError.

    The rank with the coordinator speaks for the whole service. The others return 0 once it knows
    why the service ends: mpiexec answers any other status by killing it, before it could report
    the cause. `added_as` is the rank of one that the launcher adds to a running service.
    """
    path = as_path(config_path)
    if folder := os.environ.get(OWN_FOLDER_VARIABLE):  # The launcher writes the user's file.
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
    return agent.run_agent(config, agent.RankContext(None, options, verbose=verbose, is_extra=True))


class _Rank:
    """Has one agent for each coordinator in turn. Only dsrun's launcher can name a second one."""

    def __init__(self, rank: int, path: Path, options: ServiceOptions, verbose: bool) -> None:
        logs.set_rank(rank)
        self._rank, self._path, self._options = rank, path, options
        self._context = agent.RankContext(rank, options, verbose=verbose)
        self._between = EventQueue()
        self._link = link = LauncherLink.find(self._between)
        if link:
            self._context = dataclasses.replace(
                self._context, on_loaded=lambda: link.tell(Joined())
            )
        self._has_parent = True

    def run(self, world: MpiWorld | FileWorld | None, config: TfDataServiceConfig | None) -> int:
        self._has_parent = not world or world.launched
        with self._between:
            if world and not config:
                return self._lead_first(world)
            goes_on = not config or self._follow(config, is_extra=False)
            # The launcher ends this wait: by an order, by a signal, or through its watchdog.
            while goes_on and isinstance(order := self._between.get(), (Lead, Follow)):
                config = TfDataServiceConfig.from_dict(order.config)
                if isinstance(order, Lead):
                    return self._succeed(config)
                goes_on = self._follow(config, is_extra=True)
        return 0

    @contextlib.contextmanager
    def _events(self) -> Iterator[EventQueue]:
        """Each agent has its own, so that none sees what an earlier one's threads left."""
        with EventQueue(follow_parent=self._has_parent) as events:
            if self._link:
                self._link.events = events
            try:
                yield events
            finally:
                if self._link:
                    self._link.events = self._between
                events.pass_on_requests(self._between)

    def _follow(self, config: TfDataServiceConfig, *, is_extra: bool) -> bool:
        """Returns whether to wait for another coordinator."""
        context = dataclasses.replace(self._context, is_extra=is_extra)
        try:
            with self._events() as events:
                self._between.pass_on_requests(events)
                outcome = agent.serve(config, context, events)
            if outcome.status == 1 and is_extra:
                raise DsrunError(outcome.reason)
        except DsrunError:
            if context.seat.is_leaving and config.may_move:
                return False
            if not (self._link and config.may_move) or (
                self._between.is_empty and running_id(config) == config.service_id
            ):
                raise
            return True
        return False

    def _lead_first(self, world: MpiWorld | FileWorld) -> int:
        from dsrun.coordinator.hosting import host_service  # The other ranks need no asyncio.

        term = Term(tell=self._link.tell if self._link else None)
        with self._events() as events, contextlib.ExitStack() as stack:
            try:
                hosted = stack.enter_context(
                    host_service(self._path, self._options, world.size, term)
                )
            except DsrunError:
                world.call_off()
                raise
            stack.enter_context(world.sharing(hosted.config))
            self._lead(hosted, events)
        return hosted.outcome.result().exit_status()

    def _succeed(self, former: TfDataServiceConfig) -> int:
        from dsrun.coordinator.hosting import host_successor

        assert self._link
        term = Term(self._rank, True, self._link.tell)
        with (
            self._events() as events,
            host_successor(self._path, self._options, former, term) as hosted,
        ):
            self._lead(hosted, events)
        return hosted.outcome.result().exit_status()

    def _lead(self, hosted: Hosted, events: EventQueue) -> None:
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
    if not link.ask_for_successor():
        return False
    hosted.step_down(Outcome(128 + signal.SIGTERM, "it has handed the service on"))
    if hosted.claim:
        hosted.claim.is_handed_on = not link.is_closed.is_set() or _is_taken(hosted.claim)
    return True


def _is_taken(claim: ownership.Claim) -> bool:
    """A broken line means a lost connection or a dead launcher. The first brings a successor."""
    deadline = time.monotonic() + _SUCCESSOR_S
    while claim.is_held() and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return not claim.is_held()
