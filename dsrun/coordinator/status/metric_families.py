"""The report of `dsrun status --json`, as Prometheus' metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dsrun.coordinator.status.bottleneck import KINDS
from dsrun.net.messages.status import Report

# The document's field, the metric's name and its meaning.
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
