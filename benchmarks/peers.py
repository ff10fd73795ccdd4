"""Two services of two workers each: dsrun's, and TensorFlow's with its default settings."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf

import dsrun

Send = Callable[[tf.data.Dataset], tf.data.Dataset]

WORKERS = 2

# As Horovod's helper starts them. TensorFlow's servers listen on every interface unless confined.
_STOCK_SERVER = """
import sys
import tensorflow as tf
from dsrun.frameworks.tensorflow import stock_servers
from dsrun.frameworks.tensorflow import private

service = tf.data.experimental.service
host, *dispatcher = sys.argv[1:]
if dispatcher:
    options = {"worker_address": f"{host}:%port%", "heartbeat_interval_ms": 1000}
    server = service.WorkerServer(service.WorkerConfig(dispatcher[0], **options))
else:
    server = service.DispatchServer()
if host == "localhost":
    stock_servers.confine(private.port_of(server))
print(f"{host}:{private.port_of(server)}", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def _process(*arguments: Any, host: Any = None) -> Iterator[subprocess.Popen[str]]:
    argv, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    argv, environ = (host.argv(*argv), host.environ()) if host else (argv, None)
    with subprocess.Popen(
        argv, env=environ, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def worker_processes(workers: Sequence[Mapping[str, Any]]) -> list[psutil.Process]:
    """The processes of these entries of the status, and the runners that are named after them."""
    pids, found = {str(worker["pid"]) for worker in workers}, []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            owner = Path(f"/proc/{pid}/comm").read_text().strip().partition(":")[2]
            if pids & {str(pid), owner}:
                found.append(psutil.Process(pid))
    return found


def _first_line(process: subprocess.Popen[str]) -> str:
    line = process.stdout.readline() if process.stdout else ""
    if not line:
        raise RuntimeError("A stock TensorFlow server did not start.")
    return line.strip()


@contextlib.contextmanager
def stock_servers(host: Any = None) -> Iterator[str]:
    """The dispatcher's address. `host` is one of tests.cluster, or None for this machine."""
    server = "-c", _STOCK_SERVER, host.address if host else "localhost"
    with contextlib.ExitStack() as stack:
        address = _first_line(stack.enter_context(_process(*server, host=host)))
        workers = [_process(*server, address, host=host) for _ in range(WORKERS)]
        for worker in list(map(stack.enter_context, workers)):
            _first_line(worker)
        yield f"grpc://{address}"


@contextlib.contextmanager
def stock() -> Iterator[Send]:
    with stock_servers() as target:
        yield tf.data.experimental.service.distribute("distributed_epoch", target)


@contextlib.contextmanager
def service(
    workers: int = WORKERS, *options: Any, launch: Sequence[Any] = ()
) -> Iterator[dsrun.TfDataServiceConfig]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "compute.json"
        launch = "-m", "dsrun", "-np", workers, "--network-interface", "lo", *launch
        with _process(*launch, "compute", path, "--timeout", 180, *options):
            yield dsrun.TfDataServiceConfig.read(path, wait_for_file_creation=True, timeout=240)


@contextlib.contextmanager
def ours() -> Iterator[Send]:
    with service() as config:
        yield lambda dataset: dsrun.send_to_data_service(dataset, config)
