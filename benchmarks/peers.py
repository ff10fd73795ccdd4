"""Two services of two workers each: dsrun's, and TensorFlow's with its default settings."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

import dsrun

Send = Callable[[tf.data.Dataset], tf.data.Dataset]

WORKERS = 2

# As Horovod's helper starts them. TensorFlow's servers listen on every interface unless confined.
_STOCK_SERVER = """
import sys
import tensorflow as tf
from dsrun.engine import loopback, private

service = tf.data.experimental.service
if len(sys.argv) == 1:
    server = service.DispatchServer()
else:
    server = service.WorkerServer(service.WorkerConfig(sys.argv[1], heartbeat_interval_ms=1000))
loopback.confine(private.port_of(server))
print(getattr(server, "target", ""), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def _process(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [sys.executable, *arguments], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def _first_line(process: subprocess.Popen[str]) -> str:
    line = process.stdout.readline() if process.stdout else ""
    if not line:
        raise RuntimeError("A stock TensorFlow server did not start.")
    return line.strip()


@contextlib.contextmanager
def stock() -> Iterator[Send]:
    with contextlib.ExitStack() as stack:
        target = _first_line(stack.enter_context(_process("-c", _STOCK_SERVER)))
        arguments = "-c", _STOCK_SERVER, target.removeprefix("grpc://")
        for worker in [stack.enter_context(_process(*arguments)) for _ in range(WORKERS)]:
            _first_line(worker)
        yield lambda d: d.apply(
            tf.data.experimental.service.distribute("distributed_epoch", target)
        )


@contextlib.contextmanager
def service(workers: int = WORKERS) -> Iterator[dsrun.TfDataServiceConfig]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "compute.json")
        with _process(
            "-m", "dsrun", "-np", str(workers), "--network-interface", "lo", "compute", path
        ):
            yield dsrun.TfDataServiceConfig.read(path, wait_for_file_creation=True, timeout=120)


@contextlib.contextmanager
def ours() -> Iterator[Send]:
    with service() as config:
        yield lambda dataset: dsrun.send_to_data_service(dataset, config)
