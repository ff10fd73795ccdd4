"""`python -m benchmarks.loaders`: dsrun's DataLoader against torch's and Ray Data, in turns.

Each side is a context manager, which yields a function that measures one rate in samples a second.
"""

from __future__ import annotations

import contextlib
import os
import statistics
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

Measure = Callable[[], float]
Side = Callable[[], contextlib.AbstractContextManager[Measure]]

_ROOT = Path(__file__).parents[1]
_RAY = _ROOT / ".venv-ray"


@contextlib.contextmanager
def _photo_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        photos.write(Path(folder))
        yield Path(folder)


def _warmed(loader: Any) -> Measure:
    samples_per_s(loader, loader.dataset)
    return lambda: samples_per_s(loader, loader.dataset)


@contextlib.contextmanager
def pillow_on_dsrun() -> Iterator[Measure]:
    with _photo_folder() as folder, peers.service() as config:
        yield _warmed(dsrun.torch.DataLoader(Photos(folder), BATCH, compute_config=config))


@contextlib.contextmanager
def pillow_on_torch() -> Iterator[Measure]:
    with _photo_folder() as folder:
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
        raise click.ClickException("`make bench-loaders` installs Ray.")
    environ = {
        **os.environ,
        "PYTHONPATH": f"{_RAY}:{_ROOT}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means loopback.
    }
    alone = ["unshare", "--user", "--map-root-user", "--net"]
    with _photo_folder() as folder, tempfile.TemporaryFile("w+") as log:
        argv, pipe = [*alone, sys.executable, "-m", "benchmarks.ray_side", folder], subprocess.PIPE
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=log, env=environ) as ray:

            def measure() -> float:
                with contextlib.suppress(BrokenPipeError):
                    os.write(ray.stdin.fileno(), b"\n")
                if not (line := ray.stdout.readline()):
                    log.seek(0)
                    raise click.ClickException(f"Ray did not run:\n{log.read()[-3000:]}")
                return float(line)

            try:
                measure()
                yield measure
            finally:
                with contextlib.suppress(BrokenPipeError):  # Forks may hold the pipe open.
                    os.write(ray.stdin.fileno(), b"end\n")


@contextlib.contextmanager
def waiting_on_dsrun(workers: int) -> Iterator[Measure]:
    with peers.service(workers) as config:
        loader = dsrun.torch.DataLoader(Waiting(120 * workers), 4, compute_config=config)
        yield _warmed(loader)


def _medians(sides: Mapping[str, Side], rounds: int) -> list[float]:
    with contextlib.ExitStack() as stack:
        measures = [stack.enter_context(side()) for side in sides.values()]
        rates = list(zip(*([measure() for measure in measures] for _ in range(rounds))))
    for name, own in zip(sides, rates):
        click.echo(f"{name}: {statistics.median(own):.0f}/s ({min(own):.0f} to {max(own):.0f})")
    return [statistics.median(own) for own in rates]


def _is_met(name: str, ratio: float, target: float) -> bool:
    click.echo(f"{name}: {ratio:.2f}x; target {target}x {'met' if ratio >= target else 'MISSED'}")
    return ratio >= target


@click.command()
@click.option("--rounds", default=5, show_default=True, type=click.IntRange(1))
@click.option("--only", type=click.Choice(["pillow", "waiting"]))
def main(rounds: int, only: str | None) -> None:
    met = []
    if only != "waiting":
        sides = {"dsrun": pillow_on_dsrun, "torch": pillow_on_torch, "Ray Data": pillow_on_ray}
        ours, torchs, rays = _medians(sides, rounds)
        met += _is_met("to torch", ours / torchs, 0.95), _is_met("to Ray Data", ours / rays, 1.3)
    if only != "pillow":
        sides = {"1 worker": lambda: waiting_on_dsrun(1), "8 workers": lambda: waiting_on_dsrun(8)}
        one, eight = _medians(sides, rounds)
        met.append(_is_met("8 workers to 1", eight / one, 7))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
