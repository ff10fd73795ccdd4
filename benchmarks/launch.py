"""A service of four ranks against Horovod's helper, both in Horovod's environment. Needs root.

The helper listens on every interface, so both run in a network namespace that has only loopback.
The trainer has loaded TensorFlow beforehand, and waits for the config file.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.results import Result

_ENVIRONMENT = Path(__file__).parents[1] / ".venv-horovod" / "bin"
_RANKS = "4"
_IDLE_S = 3.0


def _once(module: Any, argv: list[str]) -> tuple[float, float]:
    """Seconds from the launch to the first element, and then the idle service's PSS in MB."""
    import tensorflow as tf

    with tempfile.TemporaryDirectory() as folder:
        path, start = f"{folder}/compute.json", time.perf_counter()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with psutil.Popen([*argv, path], stdin=subprocess.DEVNULL, **quiet) as launcher:
            try:
                config = module.TfDataServiceConfig.read(path, wait_for_file_creation=True)
                with module.tf_data_service(config, 0):
                    sent = module.send_to_data_service(tf.data.Dataset.range(10), config, 0, 1)
                    elements = iter(sent)
                    seen, took_s = [next(elements)], time.perf_counter() - start
                    if sorted(map(int, [*seen, *elements])) != list(range(10)):
                        raise AssertionError("The epoch was not whole.")
                    del elements, sent
                time.sleep(_IDLE_S)
                family = [launcher, *launcher.children(recursive=True)]
                return took_s, sum(process.memory_full_info().pss for process in family) / 1e6
            finally:
                for process in (family := [launcher, *launcher.children(recursive=True)]):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                psutil.wait_procs(family, 5)


def _inside(rounds: int) -> None:
    import horovod.tensorflow.data.compute_service as theirs

    import dsrun.compute_service as ours

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    helper = sys.executable, "-m", "horovod.tensorflow.data.compute_worker"
    sides = {
        "dsrun": (ours, [sys.executable, "-m", "dsrun", "-np", _RANKS, "compute"]),
        "horovod": (theirs, [str(_ENVIRONMENT / "horovodrun"), "-np", _RANKS, *helper]),
    }
    print(json.dumps([{k: _once(*side) for k, side in sides.items()} for _ in range(rounds)]))


def measure(rounds: int) -> Iterator[Result]:
    argv = ["unshare", "--net", _ENVIRONMENT / "python", "-m", "benchmarks.launch", str(rounds)]
    environ = {**os.environ, "PATH": f"{_ENVIRONMENT}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=120 * rounds)
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    measured = json.loads(done.stdout.splitlines()[-1])
    rows = [("launch to first element", "s", 0.7, 0.4), ("memory when idle", "MB of PSS", 1, 0.5)]
    for index, (name, unit, target, moonshot) in enumerate(rows):
        ours, theirs = ([each[side][index] for each in measured] for side in ("dsrun", "horovod"))
        yield Result(f"4 ranks, {name}", unit, ours, "Horovod", theirs, None, target, moonshot)


if __name__ == "__main__":
    _inside(int(sys.argv[1]))
