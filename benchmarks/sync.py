"""--sync: the time to an offloaded program's first batch from a bare host. Needs root."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.results import Result, in_turns
from tests.cluster.hosts import UID
from tests.cluster.network import running_cluster

_PROGRAM = """
import os, socket, time, torch
class Samples:
    def __len__(self): return 10**6
    def __getitem__(self, index):
        time.sleep(0.02)
        return f"{socket.gethostname()} {os.urandom(8).hex()}"
for maker in torch.utils.data.DataLoader(Samples(), None, num_workers=1):
    if not maker.startswith("c "):
        print(time.time())
        break
"""


def measure(rounds: int) -> Iterator[Result]:
    with running_cluster() as cluster:
        (project := cluster.folder() / "project").mkdir()
        os.chown(project, UID, UID)

        def first_batch_s(*launch: Any) -> float:
            (project / "train.py").write_text(f"{_PROGRAM}# {(start := time.time())}")
            command = "compute", "c.json", "--offload", "--", sys.executable, "train.py"
            done = cluster.c.dsrun(*launch, *command, cwd=project, timeout_s=1800)
            done.check_returncode()
            return float(done.stdout) - start

        def emptied(measured: Callable[[], float]) -> float:
            for folder in ".cache/dsrun/sync", "copy":
                shutil.rmtree(cluster.home / folder, ignore_errors=True)
            os.sync()
            return measured()

        def rsync_s() -> float:
            start, folders = time.time(), {sys.prefix, sys.base_prefix}
            cluster.c.run("rsync", "-aR", *folders, "d:copy", timeout_s=1800).check_returncode()
            return time.time() - start

        def synced_s() -> float:
            return first_batch_s("-H", "d:2", "--sync")

        cluster.c.run("ssh", "-o", "StrictHostKeyChecking=accept-new", "d", "true")
        with cluster.d.bare(project):
            first = {"rsync": lambda: emptied(rsync_s), "sync": lambda: emptied(synced_s)}
            times = in_turns(first, rounds)
            yield Result(
                "--sync, a first launch", "s", times["sync"], "rsync", times["rsync"], None, 1.5
            )
            synced_s()
            again = {"sync": synced_s, "shared": lambda: first_batch_s("-H", "b:2")}
            times = in_turns(again, max(rounds, 3))
        more = [ours - shared for ours, shared in zip(times["sync"], times["shared"])]
        yield Result("--sync after an edit, beyond a shared folder", "s", more, "1 s", [1], None, 2)
