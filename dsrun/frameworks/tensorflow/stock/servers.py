"""Starts TensorFlow's dispatcher or worker in this process."""

from __future__ import annotations

import importlib
import os
import socket
from collections.abc import Callable

import tensorflow as tf

from dsrun.errors import ConfigError
from dsrun.frameworks.tensorflow.private import port_of, service_config_pb2
from dsrun.frameworks.tensorflow.runner import python_calls, tasks
from dsrun.process.spawning import DISPATCHER, Request
from dsrun.worker import lane, loader_gate


def start(request: Request) -> tuple[object, int]:
    """TensorFlow's server, which stops when it is dropped, and its port, which is 0 if none."""
    if request.cores:
        # TensorFlow sizes its pools by the cores that it may use, when it first needs them.
        os.sched_setaffinity(0, request.cores)
        for name in "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS":
            os.environ[name] = str(len(request.cores))
    for name in request.imports:  # A dispatcher builds graphs too, to divide them.
        try:
            importlib.import_module(name)
        except Exception as error:
            raise ConfigError(
                f"--import {name} failed on {socket.gethostname()}: {error!r}. Install it there, "
                "or put it in the folder that the service starts in."
            ) from None
    server = _dispatcher(request) if request.role == DISPATCHER else _worker(request)
    return server, port_of(server) if server else 0


def _dispatcher(request: Request) -> tf.data.experimental.service.DispatchServer:
    config = service_config_pb2.DispatcherConfig(
        protocol="grpc",
        port=request.port,
        work_dir=request.journal,
        fault_tolerant_mode=bool(request.journal),
        # By default an abandoned epoch keeps its threads and buffers on every worker for good.
        gc_dynamic_sharding_jobs=True,
        job_gc_check_interval_ms=1000,
        job_gc_timeout_ms=30_000,
        # A trainer that pauses for a checkpoint or an evaluation must keep its place.
        client_timeout_ms=3_600_000,
    )
    return tf.data.experimental.service.DispatchServer(config)


def _worker(request: Request) -> tf.data.experimental.service.WorkerServer | None:
    python_calls.install(request.config.key)
    work = tasks.Tasks(request)
    # Each gets a trainer's connection of its kind, in a thread.
    handlers: dict[bytes, Callable[[socket.socket], None]] = {
        tasks.TASK: work.serve,
        tasks.FILES: work.check_files,
        loader_gate.KIND: loader_gate.LoaderGate(request.config.key),
    }
    lane.serve(request.lane, handlers, request.config.timeout)
    if not request.dispatcher_address:
        return None
    config = service_config_pb2.WorkerConfig(
        protocol="grpc",
        dispatcher_address=request.dispatcher_address,
        worker_address=request.address,
        heartbeat_interval_ms=1000,
        cross_trainer_cache_size_bytes=request.cache_bytes,
        dispatcher_timeout_ms=int(request.config.timeout * 1000),
    )
    return tf.data.experimental.service.WorkerServer(config)
