"""An offloaded loader where the service is of no help, against torch's on the same cores.

It needs root for the thin link. Rates are those of whole epochs, with their start.
"""

from __future__ import annotations

import contextlib
import functools
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import photos
from benchmarks.results import Result, in_turns
from tests.cluster.hosts import ROOT, Host
from tests.cluster.network import running_cluster
from tests.support.faults import kill_everything

_THIN_BITS_PER_S = 1e8


@contextlib.contextmanager
def _trainer(host: Host, folder: Path) -> Iterator[Callable[..., float]]:
    def measure(
        figure: str, name: str, config: Path | None = None, midway: Callable[[], object] = tuple
    ) -> float:
        print(json.dumps([figure, name, config and str(config)]), file=process.stdin, flush=True)
        while not (value := float(process.stdout.readline())):
            midway()
        return value

    argv = host.argv(sys.executable, "-m", "benchmarks.fallback_side", folder, cwd=ROOT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environ = host.environ({"PYTHONPATH": str(ROOT)})
    with subprocess.Popen(argv, env=environ, text=True, **pipes) as process:
        measure("first", "torch")
        yield measure


def measure(rounds: int) -> Iterator[Result]:
    with running_cluster() as cluster, contextlib.ExitStack() as stack:
        a, c, folder = cluster.a, cluster.c, cluster.folder()
        photos.write(folder)
        near, far = (stack.enter_context(_trainer(host, folder)) for host in (a, c))

        @contextlib.contextmanager
        def new_service() -> Iterator[tuple[Path, Callable[[], object]]]:
            path = cluster.folder() / "compute.json"
            with a.start_dsrun("-np", 2, "compute", path, config=path) as service:
                service.wait_ready()
                yield path, functools.partial(kill_everything, service)

        def first_batch(name: str) -> float:
            """A service has just started on these cores for torch too, which does not use it."""
            with new_service() as (path, _):
                return near("first", name, path if name == "ours" else None)

        def through_a_kill() -> float:
            with new_service() as (path, kill):
                near("rate", str(path), path)
                return near("through a kill", str(path), path, kill)

        torchs = functools.partial(near, name="torch")
        s = in_turns(
            {name: functools.partial(first_batch, name) for name in ("ours", "torch")}, 3 * rounds
        )
        yield Result(
            "offload, a new service's first batch", "s", s["ours"], "torch", s["torch"], None, 1.2
        )

        row = functools.partial(Result, unit="images/s", peer_name="torch", at_least=0.95)
        rates = in_turns(
            {"ours": through_a_kill, "torch": lambda: torchs("through a kill")}, rounds
        )
        yield row("offload, from the service's death on", ours=rates["ours"], peer=rates["torch"])

        with new_service() as (path, _):
            names = "checked", "unchecked"
            sides = {name: functools.partial(near, "rate", name, path) for name in names}
            rates = in_turns(sides, 1 + rounds)
            checked, unchecked = (rates[name][1:] for name in names)
            yield Result(
                "offload, with its checks", "images/s", checked, "without", unchecked, 0.97
            )

            with c.shaped(_THIN_BITS_PER_S):
                sides = {
                    "ours": lambda: far("rate", "ours", path),
                    "torch": lambda: far("rate", "torch"),
                }
                rates = in_turns(sides, rounds)
            yield row("offload, behind 100 Mbit/s", ours=rates["ours"], peer=rates["torch"])
