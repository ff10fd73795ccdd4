"""Ray Data's side: `python -m benchmarks.ray_side photos FOLDER`, or `feeding WORKERS`."""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray

from benchmarks.python_workloads import (
    BATCH,
    FED_BATCH,
    FED_STEPS,
    Photos,
    Waiting,
    idle_share,
    samples_per_s,
)

_BLOCK = 4 * BATCH  # Ray was slower with blocks of one or two batches.
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _rate(photos: Photos) -> float:
    def load(batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "image": np.stack([photos[index][1] for index in batch["id"]])}

    indices = ray.data.range(len(photos), override_num_blocks=len(photos) // _BLOCK)
    batches = indices.map_batches(load, batch_size=None).iter_batches(batch_size=BATCH)
    return samples_per_s(((batch["id"], batch["image"]) for batch in batches), photos)


def _idle_share(workers: int) -> float:
    dataset = Waiting(FED_BATCH * (FED_STEPS + 4 * workers))

    def load(batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "values": np.stack([dataset[index][1] for index in batch["id"]])}

    indices = ray.data.range(len(dataset), override_num_blocks=len(dataset) // FED_BATCH)
    batches = indices.map_batches(load, batch_size=None).iter_batches(batch_size=FED_BATCH)
    return idle_share(((batch["id"], batch["values"]) for batch in batches), dataset)


def main(workload: str, argument: str) -> None:
    cpus = int(argument) if workload == "feeding" else 2
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints.
    with socket.socket() as sock:  # A new network namespace starts with its loopback down.
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with tempfile.TemporaryDirectory() as scratch:
        ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=scratch)
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            while sys.stdin.readline() == "\n":
                figure = (
                    _rate(Photos(Path(argument))) if workload == "photos" else _idle_share(cpus)
                )
                print(figure, file=answers, flush=True)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
