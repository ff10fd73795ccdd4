"""What it costs to read from another host: `make bench-cluster`, as root.

One service decodes JPEGs on a host made of namespaces. Two trainers take turns: one on that host,
which reads over loopback, and one on another, which reads through the access check.
"""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
from pathlib import Path

import click

import dsrun
from benchmarks import photos, timing

_MOST_COST = 0.15


def _train(config: str) -> None:
    """For each line of input, measure once and print images a second."""
    dataset = dsrun.send_to_data_service(photos.batches(Path(config).parent), config)
    for _ in sys.stdin:
        print(photos.BATCH * timing.elements_per_s(dataset, photos.check), flush=True)


@click.command()
@click.option("--rounds", default=5, show_default=True, help="Measurements of each side.")
@click.option("--trainer", "config", hidden=True)
def main(rounds: int, config: str | None) -> None:
    """Compare a trainer on another host with one on the service's own. Exits 1 above 15%."""
    if config:
        return _train(config)
    from tests.cluster.hosts import ROOT
    from tests.cluster.network import running_cluster

    with running_cluster() as cluster, contextlib.ExitStack() as stack:
        path = cluster.folder() / "compute.json"
        photos.write(path.parent)
        service = cluster.a.start_dsrun("-np", 2, "compute", path, config=path)
        stack.enter_context(service).wait_ready()
        trainers = []
        for host in (cluster.a, cluster.c):
            argv = host.argv(
                sys.executable, "-m", "benchmarks.cluster", "--trainer", path, cwd=ROOT
            )
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(argv, env=host.environ(), bufsize=0, **pipes)
            trainers.append(stack.enter_context(process))

        def measure(trainer: subprocess.Popen[bytes]) -> float:
            trainer.stdin.write(b"\n")
            return float(trainer.stdout.readline())

        # The first round is dropped: in it, one trainer may still be loading TensorFlow.
        figures = [[measure(trainer) for trainer in trainers] for _ in range(rounds + 1)][1:]

    near, far = zip(*figures)
    for name, rates in (("same host", near), ("another host", far)):
        spread = f"{min(rates):,.0f} to {max(rates):,.0f}"
        click.echo(f"{name}: {statistics.median(rates):,.0f} images/s ({spread})")
    cost = 1 - statistics.median(far) / statistics.median(near)
    click.echo(f"cost: {cost:.1%}; at most 15%: {'met' if cost <= _MOST_COST else 'MISSED'}")
    raise SystemExit(cost > _MOST_COST)


if __name__ == "__main__":
    main()
