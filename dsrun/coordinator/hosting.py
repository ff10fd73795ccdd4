"""Starts a coordinator in a thread of this process, with the ports and the files that it needs.

The coordinator is the part of a service that keeps track of its workers and trainers. There are
three ways in: `host_service` for a new service, `host_successor` to take over from a coordinator
that was lost, and `host_role` where a platform such as Kubernetes starts each server.

Trainers find the service through the config file at `path`. A *claim* is the lock that keeps two
services from using one path, or one work directory. The `record` is what the work directory keeps
from one start to the next, such as the key and the ports.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from dsrun import logs
from dsrun.config import configfile, ownership, workdir
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator.appointment import FIRST, Appointment
from dsrun.coordinator.service_state import Coordinator
from dsrun.errors import ConfigError, DsrunError
from dsrun.net import network
from dsrun.net.messages.agents import Outcome
from dsrun.net.messages.launch import Room
from dsrun.process.templates import has_tensorflow

_T = TypeVar("_T")


@dataclass(frozen=True)
class Hosted:
    """A handle on a running coordinator, which any thread may use.

    `config` lacks the dispatchers' addresses, which are not known yet.
    """

    config: TfDataServiceConfig
    outcome: Future[Outcome]  # Set when the service has ended.
    # Has it serve a connection that another port has accepted.
    adopt: Callable[[socket.socket], None]
    step_down: Callable[[Outcome], None]  # Ends the coordinator, but not the service.
    set_room: Callable[[Room], None]  # Tells it how many workers the launcher could start.
    claim: ownership.Claim | None  # The lock on the config's path, if it holds one.


@contextlib.contextmanager
def host_service(
    path: Path, options: ServiceOptions, ranks: int, appointment: Appointment = FIRST
) -> Iterator[Hosted]:
    """Run a new service's coordinator. Leaving stops the service, if nothing else has."""
    workers_per_dispatcher = options.workers_per_dispatcher(ranks)
    service_id, timeout_s = secrets.token_hex(6), options.timeout_s
    with contextlib.ExitStack() as stack:
        claim = stack.enter_context(ownership.claim(path, service_id))
        try:
            record = stack.enter_context(workdir.claim(options.work_dir))
            record.note_use()
            metrics = _listen_for_metrics(options, stack)
            listener, addresses = _listen(options, record, stack)
            record.store()
            config = TfDataServiceConfig(
                dispatchers=options.dispatchers,
                workers_per_dispatcher=workers_per_dispatcher,
                dispatcher_side=options.dispatcher_side,
                addresses=addresses,
                key=record.key,
                timeout=int(timeout_s) if timeout_s == int(timeout_s) else timeout_s,
                service_id=service_id,
                # Only dsrun's launcher can name a successor, and only if there is another rank.
                may_move=bool(appointment.tell and (ranks > 1 or options.most_workers)),
                encrypt=options.encrypt,
            )
            running = _coordinating(
                config, options, record, listener, metrics, path, claim, appointment
            )
            hosted = stack.enter_context(running)
        except DsrunError as error:
            # This tells trainers that wait for the config why it will not come. Once the
            # coordinator runs, it does so itself.
            configfile.record_failed_start(path, str(error))
            raise
        yield hosted


@contextlib.contextmanager
def host_successor(
    path: Path, options: ServiceOptions, former: TfDataServiceConfig, appointment: Appointment
) -> Iterator[Hosted]:
    """Run a coordinator in place of a lost one, with the `former` one's key and a new id.

    It goes on without the config's path, the work directory or the metrics port if this host can't
    have them.
    """
    service_id, record = secrets.token_hex(6), workdir.Record()
    claim = metrics = None
    with contextlib.ExitStack() as stack:
        # The coordinator warns of this later, when it can't write the config file.
        with contextlib.suppress(ConfigError):
            claim = stack.enter_context(ownership.take_over(path, service_id))
        with _as_warning():
            record = stack.enter_context(workdir.claim(options.work_dir, by_force=True))
        with _as_warning():
            metrics = _listen_for_metrics(options, stack)
        record.key, record.is_secret = former.key, record.is_secret is not False
        listener, addresses = _listen(options, record, stack)
        with _as_warning():
            record.store()
        config = replace(
            former, addresses=addresses, service_id=service_id, dispatcher_addresses=()
        )
        running = _coordinating(
            config, options, record, listener, metrics, path, claim, appointment
        )
        yield stack.enter_context(running)


@contextlib.contextmanager
def _as_warning() -> Iterator[None]:
    """Log a ConfigError from the block as a warning, and go on."""
    try:
        yield
    except ConfigError as error:
        logs.LOGGER.warning("%s The service goes on without it.", error)


def _listen(
    options: ServiceOptions, record: workdir.Record, stack: contextlib.ExitStack
) -> tuple[socket.socket, dict[str, list[tuple[str, int]]]]:
    """Open the coordinator's port. Returns its socket, and its addresses by network interface."""
    own = network.own_addresses(options.interfaces)
    hosts = [host for _, host in own]
    listener = network.listen(hosts, options.port, preferred=record.ports.get("coordinator"))
    record.ports["coordinator"] = port = stack.enter_context(listener).getsockname()[1]
    # Loopback comes first: on other hosts it fails at once, and here it needs no network.
    addresses: dict[str, list[tuple[str, int]]] = {}
    reachable = [(name, host) for name, host in own if not network.is_loopback(host)]
    for name, host in [("lo", network.LOOPBACK), *reachable]:
        addresses.setdefault(name, []).append((host, port))
    return listener, addresses


@contextlib.contextmanager
def host_role(config: TfDataServiceConfig, options: ServiceOptions) -> Iterator[Hosted]:
    """Run the coordinator of a service that the environment describes. It writes no config file.

    It listens only on loopback. Other hosts' connections reach it through `Hosted.adopt`.
    """
    with contextlib.ExitStack() as stack:
        metrics = _listen_for_metrics(options, stack)
        # A work directory that is a URL can't hold the record.
        folder = None if "://" in (options.work_dir or "") else options.work_dir
        record = stack.enter_context(workdir.claim(folder))
        listener = stack.enter_context(network.listen([network.LOOPBACK], None))
        addresses = {"lo": [listener.getsockname()]}
        config = replace(config, addresses=addresses, service_id=secrets.token_hex(6))
        yield stack.enter_context(_coordinating(config, options, record, listener, metrics))


def _listen_for_metrics(
    options: ServiceOptions, stack: contextlib.ExitStack
) -> socket.socket | None:
    """Open --metrics-port, if there is one, for as long as `stack` lasts."""
    if options.metrics_port is None:
        return None
    hosts = [host for _, host in network.own_addresses(options.interfaces)]
    try:
        return stack.enter_context(network.listen(hosts, options.metrics_port, exactly=True))
    except ConfigError as error:
        raise ConfigError(f"--metrics-port: {error}") from None


@contextlib.contextmanager
def _coordinating(
    config: TfDataServiceConfig,
    options: ServiceOptions,
    record: workdir.Record,
    listener: socket.socket,
    metrics: socket.socket | None,
    path: Path | None = None,
    claim: ownership.Claim | None = None,
    appointment: Appointment = FIRST,
) -> Iterator[Hosted]:
    """Run a coordinator in a thread while the block lasts. Leaving stops it, and waits for it.

    It serves its clients on `listener`, and Prometheus on `metrics`.
    """
    event = logs.event("starting", service_id=config.service_id)
    if with_tensorflow := has_tensorflow():
        how = ": loading TensorFlow"
    elif options.dispatcher_side == "training":
        raise ConfigError(
            "--dispatcher-side training needs TensorFlow. Install it, or leave it out."
        )
    else:
        how = " without TensorFlow, which is not installed: it serves the Python loaders only"
    level = logging.DEBUG if appointment.is_successor else logging.INFO
    logs.LOGGER.log(level, "starting service %s%s", config.service_id, how, extra=event)
    outcome: Future[Outcome] = Future()
    running: Future[tuple[asyncio.AbstractEventLoop, Coordinator]] = Future()

    async def coordinate() -> Outcome:
        coordinator = Coordinator(
            config, options, path, record, has_tensorflow=with_tensorflow, appointment=appointment
        )
        running.set_result((asyncio.get_running_loop(), coordinator))
        return await coordinator.run(listener, metrics)

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(coordinate()))
        except BaseException as error:
            listener.close()  # Agents then fail at once, instead of waiting for an answer.
            (outcome if running.done() else running).set_exception(error)

    def call_in_loop(function: Callable[[_T], object], argument: _T) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has already ended.
            loop.call_soon_threadsafe(function, argument)

    thread = threading.Thread(target=run, name="dsrun-coordinator", daemon=True)
    thread.start()
    loop, coordinator = running.result()
    try:
        yield Hosted(
            config,
            outcome,
            adopt=functools.partial(call_in_loop, coordinator.sessions.acceptor.adopt),
            step_down=functools.partial(call_in_loop, coordinator.step_down),
            set_room=functools.partial(call_in_loop, coordinator.scaler.set_room),
            claim=claim,
        )
    finally:
        # This reason counts only if the service has not been stopped for another.
        call_in_loop(coordinator.stop, Outcome(1, f"Rank {appointment.rank} failed."))
        thread.join()
