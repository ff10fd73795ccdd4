"""Only the gateway's connections reach one of TensorFlow's servers."""

import contextlib
import socket

import psutil
import pytest
import tensorflow as tf

from dsrun.frameworks.tensorflow.stock_servers import start_guarded
from dsrun.net import inner_port, network
from dsrun.net.local import LocalChannel
from dsrun.worker.orders import Refused, Up
from tests.support import wait_until

SERVICE = tf.data.experimental.service
HTTP_2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def is_answered(sock):
    with sock, contextlib.suppress(ConnectionError):
        sock.sendall(HTTP_2)
        return bool(sock.recv(1))
    return False


@pytest.mark.parametrize("can_guard", [True, False])
def test_the_port_is_guarded_or_else_confined(monkeypatch, can_guard):
    assert inner_port.can_guard()
    monkeypatch.setattr(inner_port, "can_guard", lambda: can_guard)
    parent, child = LocalChannel.pair()
    server = start_guarded(
        lambda port: SERVICE.DispatchServer(SERVICE.DispatcherConfig(port)), child
    )
    up = parent.receive(Up)
    assert up.is_guarded == can_guard
    assert is_answered(inner_port.connect(up.port))
    for host in "127.0.0.1", "::1":
        assert is_answered(socket.create_connection((host, up.port), 10)) != can_guard
    if can_guard:
        assert parent.receive(Refused).who in ("127.0.0.1", "::1")
    del server


def test_a_dispatcher_calls_its_workers_through_its_agent(service):
    status = service.status()
    (dispatcher,) = status["dispatchers"]
    workers = {network.parse_address(worker["address"])[1] for worker in status["workers"]}
    stock = tf.data.experimental.service.distribute("distributed_epoch", dispatcher["address"])
    assert sorted(tf.data.Dataset.range(9).apply(stock).as_numpy_iterator()) == list(range(9))

    def called_by(pid):
        return {each.raddr.port for each in psutil.Process(pid).net_connections() if each.raddr}

    wait_until(lambda: workers <= called_by(dispatcher["agent_pid"]))
    assert not workers & called_by(dispatcher["pid"])
