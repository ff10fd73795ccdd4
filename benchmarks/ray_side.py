"""`python -m benchmarks.ray_side FOLDER`: prints Ray Data's rate for each line that it reads."""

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

from benchmarks.python_workloads import BATCH, Photos, samples_per_s

_BLOCK = 4 * BATCH  # Ray was slower with blocks of one or two batches.
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _rate(photos: Photos) -> float:
    def load(batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "image": np.stack([photos[index][1] for index in batch["id"]])}

    indices = ray.data.range(len(photos), override_num_blocks=len(photos) // _BLOCK)
    batches = indices.map_batches(load, batch_size=None).iter_batches(batch_size=BATCH)
    return samples_per_s(((batch["id"], batch["image"]) for batch in batches), photos)


def main(folder: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints.
    with socket.socket() as sock:  # A new network namespace starts with its loopback down.
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    with tempfile.TemporaryDirectory() as scratch:
        ray.init("local", num_cpus=2, include_dashboard=False, _temp_dir=scratch)
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            while sys.stdin.readline() == "\n":
                print(_rate(Photos(Path(folder))), file=answers, flush=True)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
