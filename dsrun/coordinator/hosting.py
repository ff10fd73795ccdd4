"""One rank's second job: it owns the config path, and runs the coordinator in a thread."""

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
from dsrun.config import failed_start, ownership, workdir
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator.service_state import Coordinator
from dsrun.coordinator.term import FIRST, Term
from dsrun.errors import ConfigError, DsrunError
from dsrun.net import network
from dsrun.net.messages.agents import Outcome
from dsrun.net.messages.launch import Room
from dsrun.process.templates import has_tensorflow

_T = TypeVar("_T")


@dataclass(frozen=True)
class Hosted:
    """A running coordinator. `config` lacks the dispatchers' addresses."""

    config: TfDataServiceConfig
    outcome: Future[Outcome]  # Set when the service has ended.
    adopt: Callable[[socket.socket], None]  # Gives the coordinator a client of another port.
    step_down: Callable[[Outcome], None]
    set_room: Callable[[Room], None]
    claim: ownership.Claim | None  # On the config's path.


@contextlib.contextmanager
def host_service(
    path: Path, options: ServiceOptions, ranks: int, term: Term = FIRST
) -> Iterator[Hosted]:
    """Run a new service's coordinator. Leaving stops the service, if nothing else has."""
    workers_per_dispatcher = options.workers_per_dispatcher(ranks)
    service_id, timeout_s = secrets.token_hex(6), options.timeout_s
    with contextlib.ExitStack() as stack:
        claim = stack.enter_context(ownership.claim(path, service_id))
        stack.enter_context(_recording_failure(path, started := threading.Event()))
        record = stack.enter_context(workdir.claim(options.work_dir))
        record.note_use()
        scraped = _listen_for_metrics(options, stack)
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
            may_move=bool(term.tell and (ranks > 1 or options.most_workers)),
            encrypt=options.encrypt,
        )
        with _coordinating(config, options, path, listener, record, scraped, claim, term) as hosted:
            started.set()
            yield hosted


@contextlib.contextmanager
def host_successor(
    path: Path, options: ServiceOptions, former: TfDataServiceConfig, term: Term
) -> Iterator[Hosted]:
    """Run a coordinator in place of a lost one. It does without what this host can't give it."""
    service_id, claim, scraped, record = secrets.token_hex(6), None, None, workdir.Record()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ConfigError):  # It says so when it can't publish.
            claim = stack.enter_context(ownership.take_over(path, service_id))
        with _as_warning():
            record = stack.enter_context(workdir.claim(options.work_dir, by_force=True))
        with _as_warning():
            scraped = _listen_for_metrics(options, stack)
        record.key, record.is_secret = former.key, record.is_secret is not False
        listener, addresses = _listen(options, record, stack)
        with _as_warning():
            record.store()
        config = replace(
            former, addresses=addresses, service_id=service_id, dispatcher_addresses=()
        )
        with _coordinating(config, options, path, listener, record, scraped, claim, term) as hosted:
            yield hosted


@contextlib.contextmanager
def _as_warning() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        logs.LOGGER.warning("%s The service goes on without it.", error)


def _listen(
    options: ServiceOptions, record: workdir.Record, stack: contextlib.ExitStack
) -> tuple[socket.socket, dict[str, list[tuple[str, int]]]]:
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
def _recording_failure(path: Path, started: threading.Event) -> Iterator[None]:
    """Note a failed start for waiting readers. Once `started`, the coordinator does that."""
    try:
        yield
    except DsrunError as error:
        if not started.is_set():
            failed_start.record(path, str(error))
        raise


@contextlib.contextmanager
def host_role(config: TfDataServiceConfig, options: ServiceOptions) -> Iterator[Hosted]:
    """The coordinator of a service that the environment describes. It writes no config file."""
    with contextlib.ExitStack() as stack:
        scraped = _listen_for_metrics(options, stack)
        folder = None if "://" in (options.work_dir or "") else options.work_dir
        record = stack.enter_context(workdir.claim(folder))
        listener = stack.enter_context(network.listen([network.LOOPBACK], None))
        addresses = {"lo": [listener.getsockname()]}
        config = replace(config, addresses=addresses, service_id=secrets.token_hex(6))
        with _coordinating(config, options, None, listener, record, scraped) as hosted:
            yield hosted


def _listen_for_metrics(
    options: ServiceOptions, stack: contextlib.ExitStack
) -> socket.socket | None:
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
    path: Path | None,
    listener: socket.socket,
    record: workdir.Record,
    scraped: socket.socket | None,
    claim: ownership.Claim | None = None,
    term: Term = FIRST,
) -> Iterator[Hosted]:
    event = logs.event("starting", service_id=config.service_id)
    if with_tensorflow := has_tensorflow():
        how = ": loading TensorFlow"
    elif options.dispatcher_side == "training":
        raise ConfigError(
            "--dispatcher-side training needs TensorFlow. Install it, or leave it out."
        )
    else:
        how = " without TensorFlow, which is not installed: it serves the Python loaders only"
    level = logging.DEBUG if term.is_successor else logging.INFO
    logs.LOGGER.log(level, "starting service %s%s", config.service_id, how, extra=event)
    outcome: Future[Outcome] = Future()
    running: Future[tuple[asyncio.AbstractEventLoop, Coordinator]] = Future()

    async def coordinate() -> Outcome:
        coordinator = Coordinator(
            config, options, path, record, has_tensorflow=with_tensorflow, term=term
        )
        running.set_result((asyncio.get_running_loop(), coordinator))
        return await coordinator.run(listener, scraped)

    def run() -> None:
        try:
            outcome.set_result(asyncio.run(coordinate()))
        except BaseException as error:
            listener.close()  # Agents then fail at once, instead of waiting for an answer.
            (outcome if running.done() else running).set_exception(error)

    def soon(function: Callable[[_T], object], argument: _T) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has already ended.
            loop.call_soon_threadsafe(function, argument)

    thread = threading.Thread(target=run, name="dsrun-coordinator", daemon=True)
    thread.start()
    loop, coordinator = running.result()
    try:
        yield Hosted(
            config,
            outcome,
            adopt=functools.partial(soon, coordinator.sessions.acceptor.adopt),
            step_down=functools.partial(soon, coordinator.step_down),
            set_room=functools.partial(soon, coordinator.scaler.set_room),
            claim=claim,
        )
    finally:
        soon(coordinator.stop, Outcome(1, f"Rank {term.rank} failed."))
        thread.join()
