"""dsrun's DataLoader against torch's and Ray Data, in turns.

Each side is a context manager, which yields a function that measures one rate in samples a second.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import torch

import dsrun.torch
from benchmarks import peers, photos
from benchmarks.python_workloads import BATCH, Photos, Waiting, samples_per_s
from benchmarks.results import Result, in_turns

Measure = Callable[[], float]
Side = Callable[[], contextlib.AbstractContextManager[Measure]]

_ROOT = Path(__file__).parents[1]
_RAY = _ROOT / ".venv-ray"


@contextlib.contextmanager
def photo_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        photos.write(Path(folder))
        yield Path(folder)


def _warmed(loader: Any) -> Measure:
    samples_per_s(loader, loader.dataset)
    return lambda: samples_per_s(loader, loader.dataset)


@contextlib.contextmanager
def pillow_on_dsrun() -> Iterator[Measure]:
    with photo_folder() as folder, peers.service() as config:
        yield _warmed(dsrun.torch.DataLoader(Photos(folder), BATCH, compute_config=config))


@contextlib.contextmanager
def pillow_on_torch() -> Iterator[Measure]:
    with photo_folder() as folder:
        dataset, workers = Photos(folder), peers.WORKERS
        yield _warmed(
            torch.utils.data.DataLoader(
                dataset, BATCH, num_workers=workers, persistent_workers=True
            )
        )


@contextlib.contextmanager
def pillow_on_ray() -> Iterator[Measure]:
    """In a network of its own: Ray's ports are open to all, and it looks for clouds' servers."""
    if not (_RAY / "ray").is_dir():
        raise click.ClickException("`make bench` installs Ray.")
    environ = {
        **os.environ,
        "PYTHONPATH": f"{_RAY}:{_ROOT}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means loopback.
    }
    alone = ["unshare", "--user", "--map-root-user", "--net"]
    with photo_folder() as folder, tempfile.TemporaryFile("w+") as log:
        argv, pipe = [*alone, sys.executable, "-m", "benchmarks.ray_side", folder], subprocess.PIPE
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=log, env=environ) as ray:

            def rate() -> float:
                with contextlib.suppress(BrokenPipeError):
                    os.write(ray.stdin.fileno(), b"\n")
                if not (line := ray.stdout.readline()):
                    log.seek(0)
                    raise click.ClickException(f"Ray did not run:\n{log.read()[-3000:]}")
                return float(line)

            try:
                rate()
                yield rate
            finally:
                with contextlib.suppress(BrokenPipeError):  # Forks may hold the pipe open.
                    os.write(ray.stdin.fileno(), b"end\n")


@contextlib.contextmanager
def waiting_on_dsrun(workers: int) -> Iterator[Measure]:
    with peers.service(workers) as config:
        loader = dsrun.torch.DataLoader(Waiting(120 * workers), 4, compute_config=config)
        yield _warmed(loader)


def rates_of(sides: Mapping[str, Side], rounds: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        return in_turns({name: stack.enter_context(side()) for name, side in sides.items()}, rounds)


def pillow(rounds: int) -> Iterator[Result]:
    sides = {"dsrun": pillow_on_dsrun, "torch": pillow_on_torch, "Ray Data": pillow_on_ray}
    rates = rates_of(sides, rounds)
    for peer, least in ("torch", 0.95), ("Ray Data", 1.3):
        yield Result("DataLoader, Pillow", "images/s", rates["dsrun"], peer, rates[peer], least)


def waiting(rounds: int) -> Iterator[Result]:
    rates = rates_of({str(n): functools.partial(waiting_on_dsrun, n) for n in (8, 1)}, rounds)
    name = "DataLoader, 20 ms a sample, 8 workers"
    yield Result(name, "samples/s", rates["8"], "one", rates["1"], at_least=7)


def measure(rounds: int) -> Iterator[Result]:
    yield from pillow(rounds)
    yield from waiting(rounds)
