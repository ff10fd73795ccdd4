"""How much a trainer idles, by the number of workers. Its step and its samples are both waits."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

import dsrun.torch
from benchmarks import loaders, peers
from benchmarks.python_workloads import FED_BATCH, FED_STEPS, Waiting, idle_share
from benchmarks.results import Result, in_turns

NAME = "idle trainer, {} workers"
WORKERS = 2, 4, 8, 10


def measure(rounds: int) -> Iterator[Result]:
    for workers in WORKERS:
        dataset = Waiting(FED_BATCH * (FED_STEPS + 4 * workers))
        with (
            peers.service(workers, "--max-runners", 1) as config,
            loaders.on_ray("feeding", workers) as ray,
        ):
            made = {"dsrun": dsrun.torch.DataLoader(dataset, FED_BATCH, compute_config=config)}
            if workers == WORKERS[0]:
                made["torch"] = torch.utils.data.DataLoader(dataset, FED_BATCH, num_workers=workers)
            sides = {
                name: functools.partial(idle_share, each, dataset) for name, each in made.items()
            }
            sides["dsrun"]()
            shares = in_turns({**sides, "Ray Data": ray}, rounds)
        ours = shares.pop("dsrun")
        for peer, theirs in shares.items():
            yield Result(NAME.format(workers), "% of its time", ours, peer, theirs)
