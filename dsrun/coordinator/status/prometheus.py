"""Serves the figures of `dsrun status` to Prometheus. Imported only for --metrics-port."""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dsrun.coordinator.sessions import Acceptor, Check
from dsrun.coordinator.status.bottleneck import KINDS
from dsrun.net import callers, network
from dsrun.net.messages.status import Report
from dsrun.net.refusals import Refusals

_EXCHANGE_S = 10.0  # For a scraper's request and the answer together.
_MOST_OPEN = 64  # Connections. One more ends the oldest.
_FRESH_S = 1.0  # The figures change no faster, so eager scrapers share one report.

# Each row has a field of `dsrun status --json`, the end of its metric's name, and its meaning.
_SERVER = [
    ("restarts", "restarts_total", "How often it was started again."),
    ("cpu_cores", "cpu_cores", "Cores in use, with its runners."),
    ("cpu_s", "cpu_seconds_total", "CPU time, with its runners'."),
    ("memory_bytes", "memory_bytes", "Proportional set size, with its runners."),
]
_RATES = [
    ("elements_per_s", "elements_per_second", "Elements, over the last few seconds."),
    ("bytes_per_s", "bytes_per_second", "Bytes of data, over the last few seconds."),
    ("elements", "elements_total", "Elements so far."),
    ("bytes", "bytes_total", "Bytes of data so far."),
]
_WORKER = [
    ("making", "making_ratio", "Share of time in which a trainer waits for its pipeline."),
    ("sending", "sending_ratio", "Share of time in which it compresses and sends."),
    ("making_s", "making_seconds_total", "Time in which a trainer has waited for its pipeline."),
    ("sending_s", "sending_seconds_total", "Time in which it has compressed and sent."),
    ("idle_cores", "host_idle_cores", "Cores that it may use and that nothing uses."),
]
_TRAINER = [
    ("epoch", "epoch", "The epoch that it reads, from 0."),
    ("waiting_s", "waiting_seconds_total", "Time in which it has waited for data."),
    ("waiting", "waiting_ratio", "Share of time in which it waits for data."),
    ("waiting_is_exact", "waiting_is_exact", "0 where the share is only an upper bound."),
]
_CACHE = [
    ("size_bytes", "size_bytes", "What all workers keep of it."),
    ("hits", "hits_total", "Elements that came from it."),
    ("misses", "misses_total", "Elements that had to be made."),
]
# Each label and its field. Prometheus keeps the label "job" for itself.
_TRAINER_LABELS = {"trainer": "id", "job_name": "job", "rank": "rank", "host": "host"}


class Metrics:
    """Admits scrapers, and has prometheus_client answer each of them in a thread.

    That library's `start_http_server` would let anyone in, and keep a thread for every silent
    connection without limit. So the coordinator's event loop accepts the connections, and times
    them.
    """

    def __init__(
        self, report: Callable[[], Report], allow: Sequence[str], check: Check, refusals: Refusals
    ) -> None:
        """It serves the networks of `allow`, and any other caller that `check` lets in.

        `check` returns the reason to refuse a caller, or "". `refusals` logs and counts those.
        """
        self._report = report
        self._allow, self._check, self._refusals = allow, check, refusals
        self._open: list[socket.socket] = []  # Oldest first.
        self._threads = ThreadPoolExecutor(_MOST_OPEN, "dsrun-metrics")
        self._handler: type = _Handler  # For the latest report, once there is one.
        self._reported_at = -math.inf

    async def serve(self, listener: socket.socket, until: Awaitable[object]) -> None:
        """Answer scrapers on `listener`, and at the end close it and every connection."""
        try:
            async with Acceptor(self._serve_scraper).accepting(listener):
                await until
        finally:
            for client in self._open:
                _hang_up(client)
            self._threads.shutdown(wait=False)

    async def _serve_scraper(self, client: socket.socket) -> None:
        """Serve one connection, within the limits on their number and their time."""
        self._open.append(client)
        for oldest in self._open[:-_MOST_OPEN]:
            _hang_up(oldest)
        with client, contextlib.suppress(asyncio.TimeoutError):
            try:
                await asyncio.wait_for(self._answer_if_admitted(client), _EXCHANGE_S)
            finally:
                self._open.remove(client)
                _hang_up(client)

    async def _answer_if_admitted(self, client: socket.socket) -> None:
        """Refuse a scraper, or answer it in a thread from a report at most _FRESH_S old."""
        caller = callers.of(client)
        if not network.covers(self._allow, caller.host) and await self._check(caller):
            who = f"{caller.label} at --metrics-port"
            return self._refusals.note(who, "--metrics-allow does not cover it")
        if (now := time.monotonic()) - self._reported_at >= _FRESH_S:
            registry = CollectorRegistry()
            registry.register(Snapshot(self._report()))
            self._handler, self._reported_at = _Handler.factory(registry), now
        client.setblocking(True)
        # http.server's handlers answer the request in their constructor. This one needs no server.
        no_server: Any = None
        answering = self._threads.submit(self._handler, client, caller.source, no_server)
        await asyncio.wrap_future(answering)


def _hang_up(client: socket.socket) -> None:
    """End a connection, and with it the wait of a thread that reads or writes there."""
    with contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


class _Handler(MetricsHandler):
    """prometheus_client's handler, for one request to / or /metrics."""

    protocol_version = "HTTP/1.1"

    def handle(self) -> None:
        """Answer only one request: a page has no Content-Length, so it ends with the connection."""
        self.handle_one_request()

    def parse_request(self) -> bool:
        """Whether the request is one for the metrics. Any other has been answered with an error."""
        if not super().parse_request():
            return False
        if self.command not in ("GET", "HEAD"):
            self.send_error(HTTPStatus.METHOD_NOT_ALLOWED, explain="Use GET")
        elif self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(HTTPStatus.NOT_FOUND, explain="See /metrics")
        else:
            return True
        return False

    def do_HEAD(self) -> None:
        self.send_response(HTTPStatus.OK)
        self.end_headers()


class Snapshot:
    """A Prometheus collector for one report. A figure that is not known has no sample."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        report, verdict = self._report, self._report.verdict
        yield GaugeMetricFamily("dsrun_ready", "1 once it is ready.", report.state == "ready")
        yield GaugeMetricFamily("dsrun_open_epochs", "Epochs being read.", report.epochs)
        yield GaugeMetricFamily("dsrun_warnings", "Standing warnings.", len(report.warnings))
        yield CounterMetricFamily("dsrun_losses", "Losses of data.", report.losses_total)
        yield CounterMetricFamily("dsrun_refused", "Connections turned away.", report.refused_total)
        kinds = GaugeMetricFamily("dsrun_verdict", "1 for the present verdict.", labels=["kind"])
        for kind in KINDS:
            kinds.add_metric([kind], kind == verdict.kind)
        yield kinds
        if (more := verdict.more_workers) is not None:
            yield GaugeMetricFamily("dsrun_more_workers", "About how many more would do.", more)
        if (wanted := report.wanted_workers) is not None:
            yield GaugeMetricFamily("dsrun_wanted_workers", "How many there should be.", wanted)
        for role, key, figures, servers in [
            ("dispatcher", "index", _SERVER, report.dispatchers),
            ("worker", "rank", _SERVER + _RATES + _WORKER, report.workers),
        ]:
            # "is" gives the constant value of the state metric, whose label names the state.
            entries = [asdict(server) | {"is": 1, "up": server.state == "up"} for server in servers]
            labels = {key: key, "host": "host"}
            yield from _families(role, labels, [("up", "up", "1 if it is up."), *figures], entries)
            state = [("is", "state", "1 for its present state.")]
            yield from _families(role, {**labels, "state": "state"}, state, entries)
        trainers = list(map(asdict, report.trainers))
        yield from _families("trainer", _TRAINER_LABELS, _RATES + _TRAINER, trainers)
        yield from _families("cache", {"cache": "name"}, _CACHE, list(map(asdict, report.caches)))


def _families(
    role: str,
    labels: Mapping[str, str],
    figures: Sequence[tuple[str, str, str]],
    entries: Sequence[Mapping[str, Any]],
) -> Iterator[Metric]:
    """Yield a metric for each of `figures`, with a sample for each entry that has that figure.

    `labels` maps each label's name to the field of an entry that gives its value.
    """
    # A name from a command line may hold bytes that are not UTF-8.
    values = [
        [str(entry[field]).encode(errors="replace").decode() for field in labels.values()]
        for entry in entries
    ]
    for field, name, meaning in figures:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"dsrun_{role}_{name}", meaning, labels=list(labels))
        for entry, labelled in zip(entries, values):
            if entry.get(field) is not None:
                family.add_metric(labelled, entry[field])
        yield family
