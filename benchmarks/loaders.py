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
def in_a_process(*argv: Any, **environ: str) -> Iterator[Measure]:
    """A side that prints a figure for each empty line that it reads. The first is for warm-up."""
    pipe, environ = subprocess.PIPE, {**os.environ, "PYTHONPATH": str(_ROOT), **environ}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            list(map(str, argv)), stdin=pipe, stdout=pipe, stderr=log, env=environ
        ) as side,
    ):

        def figure() -> float:
            with contextlib.suppress(BrokenPipeError):
                os.write(side.stdin.fileno(), b"\n")
            if not (line := side.stdout.readline()):
                log.seek(0)
                raise click.ClickException(f"{argv} did not run:\n{log.read()[-3000:]}")
            return float(line)

        try:
            figure()
            yield figure
        finally:
            with contextlib.suppress(BrokenPipeError):  # Forks may hold the pipe open.
                os.write(side.stdin.fileno(), b"end\n")


def on_ray(*arguments: Any) -> contextlib.AbstractContextManager[Measure]:
    """In a network of its own: Ray's ports are open to all, and it looks for clouds' servers."""
    if not (_RAY / "ray").is_dir():
        raise click.ClickException("`make bench` installs Ray.")
    alone = ["unshare", "--user", "--map-root-user", "--net"]
    return in_a_process(
        *(*alone, sys.executable, "-m", "benchmarks.ray_side", *arguments),
        PYTHONPATH=f"{_RAY}:{_ROOT}",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too, this means loopback.
    )


def with_frameworks(*arguments: Any) -> contextlib.AbstractContextManager[Measure]:
    """In the environment that has Grain and transformers."""
    python = _ROOT / ".venv-frameworks" / "bin" / "python"
    return in_a_process(python, "-m", "benchmarks.frameworks_side", *arguments)


@contextlib.contextmanager
def pillow_on(peer: Callable[..., contextlib.AbstractContextManager[Measure]]) -> Iterator[Measure]:
    with photo_folder() as folder, peer("photos", folder) as rate:
        yield rate


@contextlib.contextmanager
def waiting_on_dsrun(workers: int) -> Iterator[Measure]:
    with peers.service(workers, "--max-runners", 1) as config:
        loader = dsrun.torch.DataLoader(Waiting(120 * workers), 4, compute_config=config)
        yield _warmed(loader)


def rates_of(sides: Mapping[str, Side], rounds: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        return in_turns({name: stack.enter_context(side()) for name, side in sides.items()}, rounds)


def pillow(rounds: int) -> Iterator[Result]:
    sides: dict[str, Side] = {"dsrun": pillow_on_dsrun, "torch": pillow_on_torch}
    sides |= {"Ray Data": lambda: pillow_on(on_ray), "Grain": lambda: pillow_on(with_frameworks)}
    rates = rates_of(sides, rounds)
    row = functools.partial(Result, "DataLoader, Pillow", "images/s", rates["dsrun"])
    for peer, least, moonshot in ("torch", 1.2, 1.4), ("Ray Data", 1.7, 2), ("Grain", 1.1, 1.4):
        yield row(peer, rates[peer], least, moonshot=moonshot)


def waiting(rounds: int) -> Iterator[Result]:
    rates = rates_of({str(n): functools.partial(waiting_on_dsrun, n) for n in (8, 1)}, rounds)
    name = "DataLoader, 20 ms a sample, 8 workers"
    yield Result(name, "samples/s", rates["8"], "one", rates["1"], at_least=7)


def measure(rounds: int) -> Iterator[Result]:
    yield from pillow(rounds)
    yield from waiting(rounds)
