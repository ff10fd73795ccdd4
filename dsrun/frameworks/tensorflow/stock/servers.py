"""Runs TensorFlow's own dispatcher or worker in this process."""

from __future__ import annotations

import functools

import tensorflow as tf

from dsrun.frameworks.tensorflow.private import service_config_pb2
from dsrun.frameworks.tensorflow.runner import callbacks
from dsrun.frameworks.tensorflow.runner.python_calls import PythonCalls
from dsrun.frameworks.tensorflow.stock.guarding import start_guarded
from dsrun.net import tunnel
from dsrun.net.local import LocalChannel
from dsrun.worker.orders import CloseTasks, Setup
from dsrun.worker.runner import WorkerLink, import_modules

_SERVICE = tf.data.experimental.service


def run_dispatcher(agent: LocalChannel) -> None:
    setup = agent.receive(Setup)
    import_modules(setup)  # A dispatcher builds graphs too, to divide them.
    tunnel.use_proxy(setup.proxy_address)
    config = functools.partial(
        service_config_pb2.DispatcherConfig,
        protocol="grpc",
        work_dir=setup.journal,
        fault_tolerant_mode=bool(setup.journal),
        # By default an abandoned epoch keeps its threads and buffers on every worker for good.
        gc_dynamic_sharding_jobs=True,
        job_gc_check_interval_ms=1000,
        job_gc_timeout_ms=30_000,
        # A trainer that pauses for a checkpoint or an evaluation must keep its place.
        client_timeout_ms=3_600_000,
    )
    start_guarded(lambda port: _SERVICE.DispatchServer(config(port=port)), agent).join()


def run_worker(control: LocalChannel, to_coordinator: LocalChannel) -> None:
    worker = WorkerLink(control, to_coordinator)
    setup, answering = worker.setup, callbacks.Callbacks(worker)
    PythonCalls(setup.config.key)
    config = functools.partial(
        service_config_pb2.WorkerConfig,
        protocol="grpc",
        dispatcher_address=setup.dispatcher_address,
        worker_address=setup.address,
        heartbeat_interval_ms=1000,
        cross_trainer_cache_size_bytes=setup.options.cache_bytes,
        dispatcher_timeout_ms=int(setup.config.timeout * 1000),
    )
    # It ends with its last reference.
    _server = start_guarded(lambda port: _SERVICE.WorkerServer(config(port=port)), control)
    for order in worker.orders():
        for task in order.tasks if isinstance(order, CloseTasks) else ():
            answering.forget(task)
