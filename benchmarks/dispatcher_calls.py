"""How many calls TensorFlow's dispatcher answers, with 1,000 workers registered."""

from __future__ import annotations

import collections
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import empty_pb2, unknown_fields

from dsrun.process.vitals import cpu_ns

_WORKERS = 1000
_IN_FLIGHT = 16
_PHASE_S = 2.0
_DYNAMIC_SHARDING = 1

_DISPATCHER = """
import sys
import tensorflow as tf
from dsrun.frameworks.tensorflow import stock_servers
from dsrun.frameworks.tensorflow import private

service = tf.data.experimental.service
config = service.DispatcherConfig(work_dir=sys.argv[1], fault_tolerant_mode=bool(sys.argv[1]))
server = service.DispatchServer(config)
stock_servers.confine(private.port_of(server))
dataset_id = service.register_dataset(server.target, tf.data.Dataset.range(1 << 40))
print(private.port_of(server), dataset_id.numpy().decode(), flush=True)
sys.stdin.read()
"""


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _field(number: int, value: int | bytes) -> bytes:
    """The wheel has no Python classes for these messages."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _values(message: bytes, number: int) -> list[Any]:
    fields = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
    return [field.data for field in fields if field.field_number == number]


def _rate(method: Any, requests: Iterable[bytes], pid: int) -> dict[str, float]:
    flying: collections.deque[Any] = collections.deque()
    start, start_ns, count = time.monotonic(), cpu_ns(pid), 0
    for request in itertools.cycle(requests):
        flying.append(method.future(request, timeout=60))
        count += 1
        if len(flying) >= _IN_FLIGHT:
            flying.popleft().result()
        if time.monotonic() - start > _PHASE_S:
            break
    for call in flying:
        call.result()
    cpu_us = (cpu_ns(pid) - start_ns) / 1e3 / count
    return {"per_s": count / (time.monotonic() - start), "cpu_us": cpu_us}


def _measure(channel: grpc.Channel, dataset_id: bytes, folder: str, pid: int) -> dict[str, Any]:
    def method(name: str) -> Any:
        return channel.unary_unary(f"/tensorflow.data.DispatcherService/{name}")

    job = _field(1, dataset_id) + _field(2, _field(1, _DYNAMIC_SHARDING))
    (job_id,) = _values(method("GetOrCreateJob")(job), 1)
    (client,) = _values(method("GetOrCreateIteration")(_field(1, job_id)), 1)
    beats = []
    # They register after the job has begun, so the dispatcher never calls them.
    for number in range(_WORKERS):
        address = _field(1, f"unix:{folder}/{number}".encode())
        (task,) = _values(method("WorkerHeartbeat")(address), 1)
        beats.append(address + _field(2, _values(task, 4)[0]))
    split, reader = _field(1, _values(task, 5)[0]), _field(1, client)
    if len(_values(method("ClientHeartbeat")(reader), 1)) != _WORKERS:
        raise AssertionError("The job does not have a task on each worker.")
    first = method("GetSplit")(split)
    requests = {"GetSplit": [split], "WorkerHeartbeat": beats, "ClientHeartbeat": [reader]}
    figures = {name: _rate(method(name), each, pid) for name, each in requests.items()}
    last = method("GetSplit")(split)
    if last == first or not _values(last, 1):
        raise AssertionError("The dispatcher has not handed out new splits.")
    return figures


def measure(journal: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        argv, pipe = [sys.executable, "-c", _DISPATCHER, folder * journal], subprocess.PIPE
        with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
            try:
                port, dataset_id = process.stdout.readline().split()
                options = [("grpc.enable_http_proxy", 0)]
                with grpc.insecure_channel(f"127.0.0.1:{int(port)}", options) as channel:
                    return _measure(channel, dataset_id, folder, process.pid)
            finally:
                process.kill()
