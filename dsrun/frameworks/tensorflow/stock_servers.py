"""Runs TensorFlow's own dispatcher or worker in this process, and shuts strangers out of it.

Those servers let in anyone who can reach their port. So only the server's *gateway*, a port of
dsrun's that checks who is calling, may get through to it. A *decoy* socket shares the server's port
and gets all other connections (see net.inner_port). On kernels that can't do that, the server's
sockets are *confined* once they exist: they are tied to the loopback device, which needs no root.

The *agent* is the process that starts and supervises the servers of one rank of the service.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import time
from collections.abc import Callable
from typing import Any

import psutil
import tensorflow as tf

from dsrun.errors import DsrunError
from dsrun.frameworks.tensorflow.private import port_of, service_config_pb2
from dsrun.frameworks.tensorflow.runner.common.python_calls import PythonCalls
from dsrun.frameworks.tensorflow.runner.unordered import callbacks
from dsrun.net import inner_port, network, routes
from dsrun.net.local import LocalChannel
from dsrun.net.network import is_loopback
from dsrun.net.refusals import INNER_PORT
from dsrun.process import threads
from dsrun.worker.orders import CloseTasks, Refused, Setup, Up
from dsrun.worker.runner import WorkerLink, import_modules

_SERVICE = tf.data.experimental.service

# The pauses between the searches for connections from other hosts. A handshake that began before
# the port was confined can complete up to a minute later.
_SWEEP_PAUSES_S = (0.1, 1, 2, 4, 8, 16, 32, 8)
_REPORT_S = 0.2  # The pause after each report of refused connections.
_MOST_AT_ONCE = 256  # Connections closed between two pauses, so that a flood takes little time.


def run_dispatcher(agent: LocalChannel) -> None:
    """Run TensorFlow's dispatcher until the process is ended."""
    setup = agent.receive(Setup)
    import_modules(setup)  # A dispatcher builds graphs too, to divide them.
    routes.use_proxy(setup.proxy_address)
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
    """Run TensorFlow's worker, with the callbacks that planned graphs need, until told to stop."""
    worker = WorkerLink(control, to_coordinator)
    # Making these two objects registers the Python functions that dsrun's graphs call.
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
    # The server stops when its last reference is dropped, so this variable holds it.
    _server = start_guarded(lambda port: _SERVICE.WorkerServer(config(port=port)), control)
    for order in worker.orders():
        for task in order.tasks if isinstance(order, CloseTasks) else ():
            answering.forget(task)


def start_guarded(start: Callable[[int], Any], parent: LocalChannel) -> Any:
    """Start a server on a port that is closed to strangers, and return it.

    `start` makes the server on a given port, or on any free one for 0. The `parent` process is told
    the port once the server is up, and later of the connections that were refused.
    """
    if not inner_port.can_guard():  # The agent has warned of it.
        server = start(0)
        parent.send(Up(_confine_for_good(port_of(server))))
        return server
    decoy = inner_port.open_decoy()
    server = start(port := decoy.getsockname()[1])
    if not inner_port.catches_others(decoy):
        raise DsrunError(
            "This build of TensorFlow listens in a way that dsrun can't close to other users. "
            "Install TensorFlow from PyPI or conda-forge."
        )
    parent.send(Up(port, is_guarded=True))
    threads.start("decoy", lambda: _turn_away(decoy, parent))
    return server


def _turn_away(decoy: socket.socket, parent: LocalChannel) -> None:
    """Keep closing the connections that reach the decoy, and report them to the parent."""
    while True:
        hosts: list[str] = []
        # Wait for one connection, and then take only those that are already queued.
        decoy.settimeout(None)
        with contextlib.suppress(OSError):
            while len(hosts) < _MOST_AT_ONCE:
                client, address = decoy.accept()
                client.close()
                hosts.append(network.plain_host(address[0]))
                decoy.setblocking(False)
        with contextlib.suppress(OSError):
            if hosts:
                parent.send(Refused(hosts[-1], INNER_PORT, len(hosts)))
        time.sleep(_REPORT_S)


def _confine_for_good(port: int) -> int:
    """Keep other hosts out of a port, also those that were connecting already. Returns the port."""
    confine(port)
    drop_outsiders(port)

    def sweep() -> None:
        for pause_s in _SWEEP_PAUSES_S:
            time.sleep(pause_s)
            with contextlib.suppress(OSError):  # Out of descriptors, perhaps.
                drop_outsiders(port)

    threads.start("confine", sweep)
    return port


def confine(port: int) -> None:
    """Let this process's listeners on `port` take connections from the loopback device alone."""
    listeners = [
        found.fd
        for found in psutil.Process().net_connections("tcp")
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port
    ]
    if not listeners:
        raise DsrunError(f"Can't find the socket of port {port} to close it to other hosts.")
    for descriptor in listeners:
        try:
            with _copy_of(descriptor) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
        except OSError as error:
            raise DsrunError(
                f"Can't close port {port} to other hosts: {error.strerror}. dsrun needs Linux 5.7 "
                "or later for that, or else the CAP_NET_RAW capability."
            ) from None


def drop_outsiders(port: int, is_inside: Callable[[str], bool] = is_loopback) -> None:
    """End the connections that other hosts made to `port` before it was confined."""
    for found in psutil.Process().net_connections("tcp"):
        if found.raddr and found.laddr.port == port and not is_inside(found.raddr.ip):
            with contextlib.suppress(OSError), _copy_of(found.fd) as connection:
                # gRPC may have closed the descriptor since, and reused its number.
                if connection.getpeername()[1] == found.raddr.port:
                    connection.shutdown(socket.SHUT_RDWR)


def _copy_of(descriptor: int) -> socket.socket:
    """A socket object on a duplicate of the descriptor, so closing it leaves gRPC's own open."""
    return socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM)
