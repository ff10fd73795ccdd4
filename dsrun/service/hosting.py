"""Rank 0's second job: it owns the config path, and runs the coordinator in a thread."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from dsrun import logs
from dsrun.protocol import handoff
from dsrun.protocol.config import TfDataServiceConfig
from dsrun.service.coordinator import Coordinator
from dsrun.service.options import ServiceOptions
from dsrun.service.outcome import Outcome

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Hosted:
    """`config` lacks the dispatchers' addresses. `outcome` is set when the service has ended."""

    config: TfDataServiceConfig
    outcome: Future[Outcome]


@contextlib.contextmanager
def host_service(path: Path, options: ServiceOptions, ranks: int) -> Iterator[Hosted]:
    """Run a new service's coordinator. Leaving stops the service, if nothing else has."""
    workers_per_dispatcher = options.workers_per_dispatcher(ranks)
    service_id, timeout_s = secrets.token_hex(6), options.timeout_s
    with handoff.claim(path, service_id), socket.create_server((LOOPBACK, 0)) as listener:
        config = TfDataServiceConfig(
            dispatchers=options.dispatchers,
            workers_per_dispatcher=workers_per_dispatcher,
            dispatcher_side="compute",
            addresses={"lo": [listener.getsockname()]},
            key=secrets.token_bytes(32),
            timeout=int(timeout_s) if timeout_s == int(timeout_s) else timeout_s,
            service_id=service_id,
        )
        event = logs.event("starting", service_id=service_id)
        logs.LOGGER.info("starting service %s: loading TensorFlow", service_id, extra=event)
        outcome: Future[Outcome] = Future()
        running: Future[tuple[asyncio.AbstractEventLoop, Coordinator]] = Future()

        async def coordinate() -> Outcome:
            coordinator = Coordinator(config, path)
            running.set_result((asyncio.get_running_loop(), coordinator))
            return await coordinator.run(listener)

        def run() -> None:
            try:
                outcome.set_result(asyncio.run(coordinate()))
            except BaseException as error:
                listener.close()  # Agents then fail at once, instead of waiting for an answer.
                (outcome if running.done() else running).set_exception(error)

        thread = threading.Thread(target=run, name="dsrun-coordinator", daemon=True)
        thread.start()
        loop, coordinator = running.result()
        try:
            yield Hosted(config, outcome)
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has already ended.
                loop.call_soon_threadsafe(coordinator.stop, Outcome(1, "Rank 0 failed."))
            thread.join()
