"""The figures that `dsrun status` adds to the coordinator's list of servers."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from dsrun.coordinator.agents import Agents
from dsrun.coordinator.registry import Roster
from dsrun.coordinator.status import bottleneck
from dsrun.coordinator.streams.epochs import Epochs
from dsrun.coordinator.streams.runner_calls import Gates
from dsrun.coordinator.trainers import Trainers
from dsrun.process.spawning import DISPATCHER, WORKER

_NO_USAGE = {"cpu_cores": None, "memory_bytes": None}
_RATES = {
    "elements_per_s": "elements",
    "bytes_per_s": "bytes",
    "making": "making_s",
    "sending": "sending_s",
}


class Figures:
    def __init__(
        self, roster: Roster, agents: Agents, gates: Gates, trainers: Trainers, epochs: Epochs
    ) -> None:
        self._roster = roster
        self._agents = agents
        self._gates = gates
        self._trainers = trainers
        self._epochs = epochs

    def added_to(self, status: Mapping[str, Any]) -> dict[str, Any]:
        """A figure that is not known is None."""
        now, beats = time.monotonic(), self._agents.beats()
        runners = filter(self._roster.runs_dispatcher, self._agents.members())
        of_group = {member.group: beats[member.rank] for member in runners}
        dispatchers = [
            {**entry, **_usage(of_group.get(entry["index"]), DISPATCHER)}
            for entry in status["dispatchers"]
        ]
        workers = [
            self._worker(entry, beats.get(entry["rank"]), now) for entry in status["workers"]
        ]
        trainers = self._trainers.figures(now)
        stock = self._read_by_tensorflow(workers, trainers)
        for worker in workers:
            is_stock = worker["dispatcher"] in stock or beats.get(worker["rank"], {}).get("relayed")
            worker["counted"] = bool(worker["elements_per_s"]) or not is_stock
            if not worker["counted"]:
                worker.update(dict.fromkeys(_RATES))
        document = {**status, "dispatchers": dispatchers, "workers": workers, "trainers": trainers}
        document["verdict"] = bottleneck.judge(document).to_dict()
        return {**document, "time": round(time.time(), 3)}

    def _worker(
        self, entry: Mapping[str, Any], beat: Mapping[str, Any] | None, now: float
    ) -> dict[str, Any]:
        window = self._gates.windows.get(entry["life"])
        rates = window.rates(now) if window else None
        figures = {name: rates and round(rates[total], 3) for name, total in _RATES.items()}
        if rates:  # These are sums over its connections.
            figures.update(
                {name: min(1.0, round(rates[f"{name}_s"], 3)) for name in ("making", "sending")}
            )
        idle_cores = (beat or {}).get("usage", {}).get("idle_cores")
        age_s = round(now - window.since, 1) if window and window.since is not None else None
        return {**entry, **_usage(beat, WORKER), **figures, "idle_cores": idle_cores, "up_s": age_s}

    def _read_by_tensorflow(
        self, workers: list[dict[str, Any]], trainers: list[dict[str, Any]]
    ) -> set[int]:
        """The groups whose data goes through TensorFlow's own server, which counts nothing."""
        known = {e.first.dispatcher for e in self._epochs.open.values() if e.first.by_tensorflow}
        receiving = {trainer["dispatcher"] for trainer in trainers if trainer["bytes_per_s"]}
        sending = {worker["dispatcher"] for worker in workers if worker["elements_per_s"] != 0}
        return known | (receiving - sending)


def _usage(beat: Mapping[str, Any] | None, role: str) -> dict[str, Any]:
    return (beat or {}).get("usage", {}).get(role, _NO_USAGE)
