"""One rank of a service, whoever started it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from dsrun import logs
from dsrun.agent import agent
from dsrun.agent.bootstrap import FileWorld, MpiWorld, find_world
from dsrun.agent.events import EventQueue
from dsrun.config.configfile import as_path
from dsrun.config.discovery import resolve_config
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.config.service_options import GetOptions, ServiceOptions
from dsrun.errors import DsrunError
from dsrun.net.calls import Connection


def run_rank(
    config_path: str | os.PathLike[str], options: ServiceOptions, *, verbose: bool = False
) -> int:
    """Serve until the service ends, and return the exit status. A failure is a DsrunError.

    Rank 0 speaks for the whole service. The other ranks return 0 once it knows why the service
    ends: mpiexec answers any other status by killing rank 0, before it could report the cause.
    """
    path = as_path(config_path)
    try:
        # Signals keep their default action until the ranks have met. There is nothing to clear
        # up yet, and a Python handler would never run while MPI waits for a missing rank.
        world = find_world(path, options.interfaces)
        logs.set_rank(world.rank)
        if world.rank == 0:
            return _lead(world, path, options, verbose)
        config = world.receive(options.timeout_s)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if config:
        with EventQueue(follow_parent=True) as events:
            agent.serve(config, agent.RankContext(world.rank, options, verbose=verbose), events)
    return 0


def run_joiner(
    config: TfDataServiceConfig | str | os.PathLike[str],
    interfaces: Sequence[str] = (),
    *,
    verbose: bool = False,
) -> int:
    """Add one worker to a running service, with that service's options. See `run_rank`."""
    config = resolve_config(config)
    with Connection(config) as connection:
        options = connection.call(GetOptions())
    options = dataclasses.replace(options, interfaces=tuple(interfaces) or options.interfaces)
    return agent.run_agent(config, agent.RankContext(None, options, verbose=verbose))


def _lead(world: MpiWorld | FileWorld, path: Path, options: ServiceOptions, verbose: bool) -> int:
    from dsrun.coordinator.hosting import host_service  # The other ranks need no asyncio.

    with EventQueue(follow_parent=world.launched) as events, contextlib.ExitStack() as stack:
        try:
            hosted = stack.enter_context(host_service(path, options, world.size))
        except DsrunError:
            world.call_off()
            raise
        stack.enter_context(world.sharing(hosted.config))
        try:
            agent.serve(hosted.config, agent.RankContext(0, options, verbose=verbose), events)
        except DsrunError:
            # Where the coordinator ended first, its reason is the cause of this error.
            if not concurrent.futures.wait([hosted.outcome], timeout=1.0).done:
                raise
    return hosted.outcome.result().exit_status()
