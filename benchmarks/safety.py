"""What encryption costs. Needs root.

The hosts are network namespaces. The services run on a, and the trainers on c.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from benchmarks import links, photos, workloads
from benchmarks.results import Result, in_turns
from tests.cluster.network import Cluster, running_cluster


@contextlib.contextmanager
def _service(cluster: Cluster, *flags: str) -> Iterator[Callable[..., float]]:
    path = cluster.folder() / "compute.json"
    photos.write(path.parent)
    with (
        cluster.a.start_dsrun("-np", 2, "compute", path, *flags, config=path) as service,
        links.trainer(cluster.c, service.wait_ready().path) as measure,
    ):
        yield measure


def measure(rounds: int) -> Iterator[Result]:
    with (
        running_cluster() as cluster,
        _service(cluster) as default,
        _service(cluster, "--no-encrypt") as plain,
    ):
        for name, unit, target, *workload in [
            ("JPEG as uint8", "images/s", 0.85, "photos as bytes", photos.BATCH),
            ("JPEG as floats", "images/s", 0.85, "photos", photos.BATCH),
            ("19 MB batches", "MB/s", None, "large", workloads.BATCH_BYTES / 1e6),
        ]:
            sides = {"default": default, "plain": plain}
            sides = {key: functools.partial(side, *workload) for key, side in sides.items()}
            ours, theirs = in_turns(sides, 2 * rounds).values()
            yield Result(f"encrypted, {name}", unit, ours, "--no-encrypt", theirs, target)
