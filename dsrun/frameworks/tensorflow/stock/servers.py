"""Runs TensorFlow's own dispatcher or worker in this process."""

from __future__ import annotations

import contextlib
import time

import tensorflow as tf

from dsrun.frameworks.tensorflow.private import port_of, service_config_pb2
from dsrun.frameworks.tensorflow.runner import callbacks
from dsrun.frameworks.tensorflow.runner.python_calls import PythonCalls
from dsrun.frameworks.tensorflow.stock import loopback
from dsrun.net.local import LocalChannel
from dsrun.process import threads
from dsrun.worker.orders import CloseTasks, Setup, Up
from dsrun.worker.runner import WorkerLink, import_modules

# A handshake that began before the port was confined can complete up to a minute later.
_SWEEP_PAUSES_S = (0.1, 1, 2, 4, 8, 16, 32, 8)


def run_dispatcher(agent: LocalChannel) -> None:
    setup = agent.receive(Setup)
    import_modules(setup)  # A dispatcher builds graphs too, to divide them.
    config = service_config_pb2.DispatcherConfig(
        protocol="grpc",
        port=setup.port,
        work_dir=setup.journal,
        fault_tolerant_mode=bool(setup.journal),
        # By default an abandoned epoch keeps its threads and buffers on every worker for good.
        gc_dynamic_sharding_jobs=True,
        job_gc_check_interval_ms=1000,
        job_gc_timeout_ms=30_000,
        # A trainer that pauses for a checkpoint or an evaluation must keep its place.
        client_timeout_ms=3_600_000,
    )
    server = tf.data.experimental.service.DispatchServer(config)
    agent.send(Up(_confined_port(server)))
    server.join()


def run_worker(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    worker = WorkerLink(control, to_coordinator)
    setup, answering = worker.setup, callbacks.Callbacks(worker)
    PythonCalls(setup.config.key)
    config = service_config_pb2.WorkerConfig(
        protocol="grpc",
        dispatcher_address=setup.dispatcher_address,
        worker_address=setup.address,
        heartbeat_interval_ms=1000,
        cross_trainer_cache_size_bytes=setup.options.cache_bytes,
        dispatcher_timeout_ms=int(setup.config.timeout * 1000),
    )
    server = tf.data.experimental.service.WorkerServer(config)
    control.send(Up(_confined_port(server)))
    for order in worker.orders():
        for task in order.tasks if isinstance(order, CloseTasks) else ():
            answering.forget(task)


def _confined_port(server: object) -> int:
    port = port_of(server)
    loopback.confine(port)
    loopback.drop_outsiders(port)

    def sweep() -> None:
        for pause_s in _SWEEP_PAUSES_S:
            time.sleep(pause_s)
            with contextlib.suppress(OSError):  # Out of descriptors, perhaps.
                loopback.drop_outsiders(port)

    threads.start("confine", sweep)
    return port
