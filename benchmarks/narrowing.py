"""Normalised photos from another host: over 1 Gbit/s, and encrypted on a free link. Needs root."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from benchmarks import feed, photos
from benchmarks.results import Result
from tests.cluster.network import running_cluster


def measure(rounds: int) -> Iterator[Result]:
    with running_cluster() as cluster, contextlib.ExitStack() as stack:
        photos.write(folder := cluster.folder())
        sides = {}
        for name, flags in {"default": [], "--no-encrypt": ["--no-encrypt"]}.items():
            path = cluster.folder() / "compute.json"
            start = cluster.a.start_dsrun("-np", 2, "compute", path, *flags, config=path)
            stack.enter_context(start).wait_ready()
            sides[name] = {
                "host": cluster.c,
                "side": "DataLoader",
                "config": path,
                "folder": folder,
            }
        of = feed.figures("normalised", sides, rounds)
        ours, plain = (of(name, "images/s") for name in sides)
        yield Result(
            "normalised photos, encrypted", "images/s", ours, "plain", plain, 0.85, None, 0.95
        )
        sides = {"default": sides["default"], "raw": sides["default"] | {"is_raw": True}}
        with cluster.c.shaped(1e9):
            of = feed.figures("normalised", sides, rounds)
        ours, raw = (of(name, "images/s") for name in sides)
        yield Result("normalised photos, 1 Gbit/s", "images/s", ours, "raw", raw, 3.5, None, 3.9)
