"""What it costs to read from another host: `make bench-cluster`, as root.

One service decodes JPEGs on a host made of namespaces. Two trainers take turns: one on that host,
which reads over loopback, and one on another, which reads through the access check.
"""

from __future__ import annotations

import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click

_BATCH = 32
_PHOTOS = 256
_WARM_UP_S = 2.0
_MEASURE_S = 5.0
_MOST_COST = 0.15


def _write_photos(folder: Path) -> None:
    """Different 500x375 parts of scikit-learn's two sample photos."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    for number, photo in zip(range(_PHOTOS), itertools.cycle(load_sample_images().images)):
        top, left = number % 50, number // 2
        Image.fromarray(photo[top : top + 375, left : left + 500]).save(
            folder / f"{number}.jpg", quality=90
        )


def _train(config: str) -> None:
    """For each line of input, measure once and print images a second."""
    import numpy as np
    import tensorflow as tf

    import dsrun

    def decode(number: tf.Tensor, path: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return number, tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (224, 224))

    paths = [str(Path(config).with_name(f"{number}.jpg")) for number in range(_PHOTOS)]
    photos = tf.data.Dataset.from_tensor_slices((list(range(_PHOTOS)), paths))
    batches = photos.repeat().map(decode, tf.data.AUTOTUNE).batch(_BATCH)
    dataset = dsrun.send_to_data_service(batches, config)
    for _ in sys.stdin:
        iterator = iter(dataset)
        for span_s in (_WARM_UP_S, _MEASURE_S):
            numbers, images = next(iterator)
            steps, start = 0, time.perf_counter()
            while (elapsed_s := time.perf_counter() - start) < span_s:
                numbers, images = next(iterator)
                steps += 1
        del iterator
        np.testing.assert_allclose(images[0], decode(0, paths[numbers[0]])[1], atol=0.01)
        print(steps * _BATCH / elapsed_s, flush=True)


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
        _write_photos(path.parent)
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
