"""The document of `dsrun status --json`, as Prometheus' metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dsrun.coordinator.status.bottleneck import KINDS

# The document's field, the metric's name and its meaning.
_SERVER = [
    ("restarts", "restarts_total", "How often it was started again."),
    ("cpu_cores", "cpu_cores", "Cores in use, with its child processes."),
    ("memory_bytes", "memory_bytes", "Proportional set size, with its child processes."),
]
_RATES = [
    ("elements_per_s", "elements_per_second", "Elements, over the last few seconds."),
    ("bytes_per_s", "bytes_per_second", "Bytes of data, over the last few seconds."),
]
_WORKER = [
    ("making", "making_ratio", "Share of time in which a trainer waits for its pipeline."),
    ("sending", "sending_ratio", "Share of time in which it compresses and sends."),
    ("idle_cores", "host_idle_cores", "Cores that it may use and that nothing uses."),
]
_TRAINER = [
    ("epoch", "epoch", "The epoch that it reads, from 0."),
    ("elements", "elements_total", "Elements that it has taken."),
    ("waiting", "waiting_ratio", "Share of time in which it waits for data."),
    ("waiting_is_exact", "waiting_is_exact", "0 where the share is only an upper bound."),
]
# Each label and its field. Prometheus keeps the label "job" for itself.
_TRAINER_LABELS = {"trainer": "id", "job_name": "job", "rank": "rank", "host": "host"}


class Snapshot:
    """A collector. A figure that is not known has no sample."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self._document = document

    def collect(self) -> Iterator[Metric]:
        document, verdict = self._document, self._document["verdict"]
        yield GaugeMetricFamily("dsrun_ready", "1 once it is ready.", document["state"] == "ready")
        yield GaugeMetricFamily("dsrun_open_epochs", "Epochs being read.", document["epochs"])
        yield GaugeMetricFamily("dsrun_warnings", "Standing warnings.", len(document["warnings"]))
        yield CounterMetricFamily("dsrun_losses", "Losses of data.", document["losses_total"])
        kinds = GaugeMetricFamily("dsrun_verdict", "1 for the present verdict.", labels=["kind"])
        for kind in KINDS:
            kinds.add_metric([kind], kind == verdict["kind"])
        yield kinds
        if (more := verdict["more_workers"]) is not None:
            yield GaugeMetricFamily("dsrun_more_workers", "About how many more would do.", more)
        for role, key, figures in [
            ("dispatcher", "index", _SERVER),
            ("worker", "rank", _SERVER + _RATES + _WORKER),
        ]:
            entries = [{**e, "is": 1, "up": e["state"] == "up"} for e in document[f"{role}s"]]
            labels = {key: key, "host": "host"}
            yield from _families(role, labels, [("up", "up", "1 if it is up."), *figures], entries)
            state = [("is", "state", "1 for its present state.")]
            yield from _families(role, {**labels, "state": "state"}, state, entries)
        yield from _families("trainer", _TRAINER_LABELS, _RATES + _TRAINER, document["trainers"])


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
