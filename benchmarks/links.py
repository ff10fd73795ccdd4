"""Reading from another host, over a fast link, a slow one, and one with latency. Needs root.

The hosts are network namespaces. The services run on a, and the trainers on a and c.
"""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

import dsrun
from benchmarks import delay, peers, photos, timing, workloads
from benchmarks.results import Result, in_turns
from tests.cluster.hosts import ROOT, Host
from tests.cluster.network import running_cluster

_SLOW_BITS_PER_S = 1e9
_ROUND_TRIP_S = 0.005


def _train(config: str) -> None:
    """For each line of input, measure once and print the figure."""
    folder = Path(config).parent
    known = {
        "photos": (lambda: photos.batches(folder), photos.check),
        "photos as bytes": (lambda: photos.as_bytes(folder), photos.check_bytes),
        "large": (workloads.large_batches, workloads.check_noise),
        "zeros": (workloads.mostly_zeros, workloads.check_zeros),
        "medium": (lambda: workloads.noise(workloads.MEDIUM_BYTES // 4), workloads.check_noise),
    }
    for line in sys.stdin:
        name, options = json.loads(line)
        make, check = known[name]
        figure = options.pop("figure", "per_s")
        if options.get("local"):
            sent = make()
        elif "stock" in options:
            distribute = tf.data.experimental.service.distribute
            sent = make().apply(distribute("distributed_epoch", options["stock"]))
        else:
            sent = dsrun.send_to_data_service(make(), config, **options)
        print(getattr(timing.rate(sent, check), figure), flush=True)


@contextlib.contextmanager
def trainer(host: Host, config: Path) -> Iterator[Callable[..., float]]:
    def measure(name: str, each: float, **options: Any) -> float:
        print(json.dumps([name, options]), file=process.stdin, flush=True)
        return each * float(process.stdout.readline())

    argv = host.argv(sys.executable, "-m", "benchmarks.links", config, cwd=ROOT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    environ = host.environ()
    with subprocess.Popen(argv, env=environ, text=True, **pipes) as process:
        measure("zeros", 1)  # It has loaded TensorFlow, and is out of the next one's way.
        yield measure


def _compression(name: str, far: Callable[..., float], rounds: int) -> Result:
    each = functools.partial(far, "zeros", workloads.SPARSE_BYTES / 1e6)
    settings = {"auto": "auto", "snappy": "snappy", "no compression": None}
    sides = {key: functools.partial(each, compression=value) for key, value in settings.items()}
    rates = in_turns(sides, rounds)
    ours = rates.pop("auto")
    better = max(rates, key=lambda key: statistics.median(rates[key]))
    return Result(
        f"compressible batches, {name}", "MB/s", ours, better, rates[better], at_least=0.9
    )


def measure(rounds: int) -> Iterator[Result]:
    with running_cluster() as cluster, contextlib.ExitStack() as stack:
        a, c, path = cluster.a, cluster.c, cluster.folder() / "compute.json"
        photos.write(path.parent)
        stack.enter_context(a.start_dsrun("-np", 2, "compute", path, config=path)).wait_ready()
        near, far = (stack.enter_context(trainer(host, path)) for host in (a, c))

        sides = {"far": far, "near": near}
        sides = {
            key: functools.partial(side, "photos", photos.BATCH) for key, side in sides.items()
        }
        rates = in_turns(sides, rounds)
        name = "JPEG from another host"
        yield Result(name, "images/s", rates["far"], "same host", rates["near"], at_least=0.85)

        cpu = functools.partial(far, "photos", 1e3 / photos.BATCH, figure="cpu_s_each")
        ms = in_turns({"dsrun": cpu, "local": lambda: cpu(local=True)}, rounds)
        name = "JPEG from another host, trainer CPU"
        yield Result(name, "ms an image", ms["dsrun"], "local", ms["local"], None, 0.1, 0.05)

        yield _compression("unlimited link", far, rounds)
        with c.shaped(_SLOW_BITS_PER_S):
            yield _compression("1 Gbit/s", far, rounds)

        with peers.stock_servers(a) as target, delay.round_trip(a, c, _ROUND_TRIP_S):
            each = functools.partial(far, "medium", workloads.MEDIUM_BYTES / 1e6)
            rates = in_turns({"dsrun": each, "stock": lambda: each(stock=target)}, rounds)
        name = "100 KB elements, 5 ms round trip"
        yield Result(name, "MB/s", rates["dsrun"], "stock", rates["stock"], at_least=2)


if __name__ == "__main__":
    _train(sys.argv[1])
