"""Keeping an accelerator busy: short epochs, memory, small batches, and samples that wait.

Where a row is about more cores than this machine has, waits stand in for the work, and each
worker is kept to one runner.
"""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchmarks.results import Result, in_turns
from tests.cluster.hosts import ROOT, Host
from tests.support.services import RunningService, hiding, running_service

Sides = Mapping[str, Mapping[str, Any]]

_ONE_RUNNER = "--max-runners", 1
_OURS = "offload", "DataLoader"


def run(workload: str, host: Host | None = None, **options: Any) -> dict[str, float]:
    """In a new trainer. See `feed_side`."""
    argv = [
        sys.executable,
        "-m",
        "benchmarks.feed_side",
        workload,
        json.dumps(options, default=str),
    ]
    argv, environ = (host.argv(*argv, cwd=ROOT), host.environ()) if host else (argv, None)
    return json.loads(subprocess.check_output(argv, cwd=ROOT, env=environ))


def figures(workload: str, sides: Sides, rounds: int) -> Callable[[str, str], list[float]]:
    """Measures the sides in turns. The result gives one side's figures of one name."""
    runs = {name: functools.partial(run, workload, **options) for name, options in sides.items()}
    measured = in_turns(runs, rounds)
    return lambda side, name: [each[name] for each in measured[side]]


@contextlib.contextmanager
def _service(workers: int, *options: Any) -> Iterator[tuple[RunningService, dict[str, Any]]]:
    """With the options of dsrun's two sides. Its workers have imported torch."""
    launch = "--network-interface", "lo"
    with (
        tempfile.TemporaryDirectory() as folder,
        running_service(
            folder, workers, *options, launch_args=launch, env=hiding("tensorflow")
        ) as service,
    ):
        run("short_epochs", side="DataLoader", config=service.path, epochs=1)
        yield (
            service,
            {side: {"side": side, "config": service.path, "num_workers": 4} for side in _OURS},
        )


def epochs_and_memory(rounds: int) -> Iterator[Result]:
    with _service(16, *_ONE_RUNNER) as (_, ours):
        sides = {**ours, "persistent": ours["offload"] | {"persistent_workers": True}}
        torchs = {"torch": {"side": "torch", "num_workers": 4}}
        of = figures("short_epochs", sides | {"torch": torchs["torch"] | {"epochs": 2}}, rounds)
        for side in sides:
            name = f"epochs of 20 steps, 16 waiting workers, {side}"
            yield Result(
                name, "busy %", of(side, "busy %"), "never waiting", [100], 0.9, None, 0.97
            )
            firsts = of(side, "first s"), "torch", of("torch", "first s")
            yield Result(f"{name}, the first batch", "s", *firsts, at_most=0.3, moonshot=0.1)
        of = figures("added_memory", ours | torchs, rounds)
        for side in ours:
            name = f"memory added to the trainer, 16 waiting workers, {side}"
            yield Result(name, "MB", of(side, "MB"), "torch's 4", of("torch", "MB"), None, 1, 0.5)


def strings(rounds: int) -> Iterator[Result]:
    with _service(8, *_ONE_RUNNER) as (service, ours):
        offload = ours["offload"] | {"num_workers": 8, "service_pid": service.process.pid}
        sides = {"offload": offload, "torch": {"side": "torch", "num_workers": 8}}
        of = figures("strings", sides, rounds)
    name = "memory for 200 MB of strings, 8 waiting workers"
    yield Result(name, "MB", of("offload", "MB"), "torch's 8", of("torch", "MB"), None, 0.5, 0.3)


def small_batches(rounds: int) -> Iterator[Result]:
    torchs = {f"torch's {n}": {"side": "torch", "num_workers": n} for n in (1, 2, 4)}
    with _service(2) as (_, ours):
        of = figures("tokens", ours | torchs, rounds)
    best = max(torchs, key=lambda side: statistics.median(of(side, "batches/s")))
    for side in ours:
        name, rates = (
            f"8 rows of 1,024 tokens, {side}",
            (of(side, "batches/s"), best, of(best, "batches/s")),
        )
        yield Result(name, "batches/s", *rates, at_least=4, moonshot=6)
        yield Result(f"{name}, trainer CPU", "ms", of(side, "cpu ms"), "1 ms", [1], None, 0.2, 0.1)


def waiting(rounds: int) -> Iterator[Result]:
    with _service(workers := 2) as (_, ours):
        of = figures("waiting", ours, rounds)
    for side in ours:
        each = [rate / workers for rate in of(side, "samples/s")]
        name = f"samples that wait 50 ms, {side}"
        yield Result(name, "a second for each worker", each, "one runner", [20], 37.5, None, 75)


def measure(rounds: int) -> Iterator[Result]:
    for rows in epochs_and_memory, strings, small_batches, waiting:
        yield from rows(rounds)
