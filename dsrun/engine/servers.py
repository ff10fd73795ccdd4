"""Starts TensorFlow's dispatcher or worker in this process."""

from __future__ import annotations

import tensorflow as tf

# Only the raw messages reach the settings that free abandoned jobs.
from tensorflow.core.protobuf import service_config_pb2

from dsrun.engine import callbacks
from dsrun.protocol.spawning import DISPATCHER, Request


def start(request: Request) -> tuple[object, int]:
    """The running server, which stops when it is dropped, and its port."""
    server = _dispatcher(request) if request.role == DISPATCHER else _worker(request)
    return server, int(server._address.rpartition(":")[2])


def _dispatcher(request: Request) -> tf.data.experimental.service.DispatchServer:
    config = service_config_pb2.DispatcherConfig(
        port=request.port,
        protocol="grpc",
        # By default an abandoned epoch keeps its threads and buffers on every worker for good.
        gc_dynamic_sharding_jobs=True,
        job_gc_check_interval_ms=1000,
        job_gc_timeout_ms=30_000,
        # A trainer that pauses for a checkpoint or an evaluation must keep its place.
        client_timeout_ms=3_600_000,
    )
    return tf.data.experimental.service.DispatchServer(config)


def _worker(request: Request) -> tf.data.experimental.service.WorkerServer:
    callbacks.install(request.config, request.rank, request.dispatcher_address)
    config = service_config_pb2.WorkerConfig(
        port=request.port,
        protocol="grpc",
        dispatcher_address=request.dispatcher_address.removeprefix("grpc://"),
        worker_address=f"{request.host}:%port%",
        heartbeat_interval_ms=1000,
        dispatcher_timeout_ms=int(request.config.timeout * 1000),
    )
    return tf.data.experimental.service.WorkerServer(config)
