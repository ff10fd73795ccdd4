"""`dsrun advise` on ten programs: its verdict, and its rate against what following it then gives.

A program that is short of cores has one, and its service has another, as if on another host.
"""

from __future__ import annotations

import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.results import Result
from tests.advice.running import advised, command
from tests.support.services import running_service

_SECONDS, _RUN_S = 4, 8
_SHORT = {"is_confined": True, "step": "computes", "step_s": 0.05, "computing_s": 0.009}
_PROGRAMS: dict[str, tuple[str, dict[str, Any]]] = {
    "torch, fed": ("fed", {"waiting_s": 0.002, "step_s": 0.03}),
    "torch, fed, asynchronous": ("fed", {"waiting_s": 0.004, "step_s": 0.03, "step": "async"}),
    "Keras, fed": ("fed", {"kind": "keras", "waiting_s": 0.001, "step_s": 0.04}),
    "torch, reads wait": ("raise_num_workers", {"waiting_s": 0.025, "workers": 0}),
    "torch, asynchronous": ("raise_num_workers", {"waiting_s": 0.025, "step": "async"}),
    "torch, two ranks": ("raise_num_workers", {"waiting_s": 0.03, "step_s": 0.04, "ranks": 2}),
    "tf.data, reads wait": ("raise_num_workers", {"kind": "tf", "waiting_s": 0.02, "workers": 0}),
    "torch, short of cores": ("offload", _SHORT),
    "tf.data, short of cores": ("offload", _SHORT | {"kind": "tf", "is_native": True}),
    "torch, can't travel": ("cannot_offload", _SHORT | {"has_generator": True}),
}


def _rate(options: dict[str, Any], steps: float, before: list[Any]) -> float:
    argv = [*map(str, before), *command(**options | {"steps": round(steps)})]
    environ = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run(argv, capture_output=True, text=True, check=True, env=environ).stdout
    return statistics.mean(map(float, re.findall(r"rate ([\d.]+)", output)))


def _followed(options: dict[str, Any], loader: dict[str, Any], folder: str) -> float:
    steps, before = _RUN_S * loader["best_batches_per_s"], []
    with contextlib.ExitStack() as stack:
        if loader["verdict"] == "raise_num_workers":
            options = options | {"workers": loader["workers_needed"] // loader["ranks"]}
        elif loader["verdict"] == "offload":
            other = {max(os.sched_getaffinity(0))}
            service = running_service(
                folder, loader["cores_needed"], preexec_fn=lambda: os.sched_setaffinity(0, other)
            )
            before = [
                sys.executable,
                "-m",
                "dsrun",
                "offload",
                stack.enter_context(service).path,
                "--",
            ]
            options, steps = options | ({"sends": True} if "kind" in options else {}), 2 * steps
        return _rate(options, steps, before)


def measure(rounds: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for name, (verdict, options) in _PROGRAMS.items():
            advice, text = advised(folder, command(**options), _SECONDS)
            assert advice["verdict"] == verdict, f"{name}: {text}"
            if verdict != "cannot_offload":
                predicted = [(loader := advice["loaders"][0])["best_batches_per_s"]]
                given = [_followed(options, loader, folder)]
                limits = (0.9, None) if predicted < given else (None, 1.1)
                yield Result(f"advise, {name}", "batches/s", predicted, "followed", given, *limits)
        quick = {"step": "computes", "step_s": 0.002}
        watched = [advised(folder, command(**quick), _SECONDS)[0] for _ in range(rounds)]
        rates = [advice["loaders"][0]["batches_per_s"] for advice in watched]
        alone = [_rate(quick, _RUN_S * rates[0], []) for _ in range(rounds)]
        yield Result("steps of 2 ms under advise", "batches/s", rates, "alone", alone, 0.97)
