"""What the access checks and --encrypt cost. Needs root, and the project's git history.

The hosts are network namespaces. The services run on a, and the trainers on c.
"""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import links, photos, workloads
from benchmarks.results import Result, in_turns
from tests.cluster.hosts import ROOT, Host
from tests.cluster.network import Cluster, running_cluster

_WITHOUT_CHECKS = "99a411a"  # A commit that tells no users apart, and signs no graphs.
_MORE_ROUNDS = 3  # For a difference of 2%.

_Measure = Callable[..., float]


@contextlib.contextmanager
def _service(cluster: Cluster, *flags: str, code: Path = ROOT) -> Iterator[_Measure]:
    path = cluster.folder() / "compute.json"
    photos.write(path.parent)
    where = {"config": path, "env": {"PYTHONPATH": str(code)}}
    with (
        cluster.a.start_dsrun("-np", 2, "compute", path, *flags, **where) as service,
        links.trainer(cluster.c, service.wait_ready().path, code) as measure,
    ):
        yield measure


def _cpu_s(host: Host, program: str) -> float:
    total = 0.0
    for process in host.processes():
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2]) * (process.cmdline()[2:3] == [program])
    return total


def _for_each_core(cluster: Cluster, measure: _Measure) -> tuple[float, float, float]:
    """MB a second, and MB for each second of CPU time in the processes that do TLS at each end."""
    ends = (cluster.a, "dsrun.compute_worker"), (cluster.c, "dsrun.net.decryption")
    counter = cluster.c.path("/sys/class/net/bond0/statistics/rx_bytes")
    before, received = [_cpu_s(*end) for end in ends], int(counter.read_text())
    rate = measure("large", workloads.BATCH_BYTES / 1e6, compression=None)
    size_mb = (int(counter.read_text()) - received) / 1e6
    sending, receiving = (size_mb / (_cpu_s(*end) - at) for end, at in zip(ends, before))
    return rate, sending, receiving


def _peers(cluster: Cluster, plain: _Measure) -> tuple[float, float, float]:
    """For `_for_each_core`: a plain service's rate, and those of a bare TLS socket's two ends."""
    program = sys.executable, "-m", "benchmarks.bare_tls"
    argv = cluster.a.argv(*program, cwd=ROOT)
    with subprocess.Popen(argv, env=cluster.a.environ({}), stdout=subprocess.PIPE) as sender:
        port = int(sender.stdout.readline())
        receiving = float(cluster.c.run(*program, cluster.a.address, port, cwd=ROOT).stdout)
        sending = float(sender.stdout.readline())
    return plain("large", workloads.BATCH_BYTES / 1e6, compression=None), sending, receiving


def _default(cluster: Cluster, plain: _Measure, rounds: int) -> Iterator[Result]:
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", _WITHOUT_CHECKS])
    subprocess.run(["tar", "-x", "-C", code := cluster.folder()], input=archive, check=True)
    with _service(cluster, code=code) as former:
        for name, unit, *workload in [
            ("JPEG", "images/s", "photos", photos.BATCH),
            ("100 KB elements", "MB/s", "medium", workloads.MEDIUM_BYTES / 1e6),
        ]:
            # Each side goes first as often as the other.
            sides = {"a": plain, "b": former, "c": former, "d": plain}
            sides = {key: functools.partial(side, *workload) for key, side in sides.items()}
            a, b, c, d = in_turns(sides, _MORE_ROUNDS * rounds).values()
            yield Result(f"default, {name}", unit, a + d, "no checks", b + c, 0.98)


def measure(rounds: int) -> Iterator[Result]:
    with running_cluster() as cluster, _service(cluster) as plain:
        yield from _default(cluster, plain, rounds)
        with _service(cluster, "--encrypt") as encrypted:
            for name, workload in ("floats", "photos"), ("uint8", "photos as bytes"):
                sides = {"encrypted": encrypted, "plain": plain}
                sides = {k: functools.partial(s, workload, photos.BATCH) for k, s in sides.items()}
                ours, theirs = in_turns(sides, 2 * rounds).values()
                yield Result(f"encrypted, JPEG as {name}", "images/s", ours, "plain", theirs, 0.85)
            figures = in_turns(
                {
                    "encrypted": lambda: _for_each_core(cluster, encrypted),
                    "peers": lambda: _peers(cluster, plain),
                },
                rounds,
            )
        names = "19 MB batches", "for each core that encrypts", "for each core that decrypts"
        peers = "plain", "a bare TLS socket", "a bare TLS socket"
        rows = zip(names, zip(*figures["encrypted"]), peers, zip(*figures["peers"]))
        for name, ours, peer, theirs in rows:
            yield Result(f"encrypted, {name}", "MB/s", ours, peer, theirs)
