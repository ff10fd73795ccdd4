"""The gateway before a server. Addresses of the loopback range stand in for other hosts."""

import contextlib
import os
import queue
import socket
import threading

import msgspec
import pytest

from dsrun import ServiceUnavailableError
from dsrun.agent.gateway import Gateway
from dsrun.coordinator.admission import Admissions
from dsrun.net import network, routes
from tests.support import reports

FRIEND, STRANGER = "127.0.0.1", "127.0.0.9"


@pytest.fixture
def server():
    with socket.create_server((FRIEND, 0)) as listener:
        listener.settimeout(10)
        yield listener


@pytest.fixture
def gateway(server):
    with contextlib.closing(
        Gateway(network.listen([FRIEND], None), FRIEND.__eq__, print)
    ) as opened:
        opened.inner_port = server.getsockname()[1]
        yield opened


def knock(gateway, first_bytes, source=FRIEND):
    client = socket.create_connection((FRIEND, gateway.port), 10, source_address=(source, 0))
    client.sendall(first_bytes)
    return client


def is_closed(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.mark.parametrize("has_splice", [True, False])
def test_grpc_is_relayed_both_ways_until_one_side_ends(gateway, server, monkeypatch, has_splice):
    if not has_splice:
        monkeypatch.delattr(os, "splice", raising=False)
    payload = os.urandom(100_000)
    with knock(gateway, b"PRI" + payload) as client:
        with server.accept()[0] as inner:
            assert inner.recv(len(payload) + 3, socket.MSG_WAITALL) == b"PRI" + payload
            inner.sendall(b"answer")
        assert client.makefile("rb").read() == b"answer"


def test_the_programs_default_timeout_does_not_end_a_relay(gateway, server):
    socket.setdefaulttimeout(0.01)
    try:
        with knock(gateway, b"PRI") as client, server.accept()[0] as inner:
            inner.settimeout(0.3)
            assert inner.recv(3) == b"PRI"
            with pytest.raises(socket.timeout):
                inner.recv(1)
            inner.sendall(b"!")
            assert client.recv(1) == b"!"
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.parametrize("request_byte", [routes.GRPC, routes.CHANNEL, routes.PROBE])
def test_a_stranger_gets_nothing(gateway, server, caplog, request_byte):
    with knock(gateway, request_byte, STRANGER) as client:
        assert is_closed(client)
    assert f"Refused {STRANGER}" in caplog.text
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()


def entry(gateway, /, **changes):
    route = msgspec.structs.replace(gateway.route([FRIEND]), **{"network": "elsewhere", **changes})
    return reports.worker(3, host="far", address=f"127.0.0.2:{gateway.port}", route=route)


def test_silent_and_garbled_clients_keep_nobody_out(gateway):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(knock(gateway, b"", STRANGER)) for _ in range(300)]
        assert is_closed(stack.enter_context(knock(gateway, b"\xff" * 100)))
        assert routes.find(entry(gateway), 10).gateway == (FRIEND, gateway.port)
        assert is_closed(silent[0])


def test_a_question_about_a_stranger_holds_up_no_admitted_host():
    asked, answer = [], threading.Event()

    def admits(host):
        asked.append(host)
        return host == FRIEND or not answer.wait(30)

    with contextlib.ExitStack() as stack:
        gateway = Gateway(network.listen([FRIEND], None), admits, print)
        stack.callback(gateway.close)
        stack.callback(answer.set)

        def probe():
            with knock(gateway, routes.PROBE) as client:
                return client.recv(100).decode()

        assert probe() == gateway.name
        strangers = [stack.enter_context(knock(gateway, routes.PROBE, STRANGER)) for _ in range(20)]
        assert probe() == gateway.name
        answer.set()
        assert all(map(is_closed, strangers))
        assert 1 <= asked.count(STRANGER) <= 3


def test_a_thread_that_fails_is_reported():
    errors = queue.SimpleQueue()
    gateway = Gateway(network.listen([FRIEND], None), lambda host: 1 / 0, errors.put)
    with contextlib.closing(gateway), knock(gateway, routes.PROBE):
        assert isinstance(errors.get(timeout=10), ZeroDivisionError)


def test_a_server_on_this_host_is_reached_without_the_relay(gateway):
    route = routes.find(entry(gateway, network=network.identity()), 10)
    assert route.grpc == f"{FRIEND}:{gateway.inner_port}"


def test_a_server_that_cannot_be_reached_is_named(gateway):
    with pytest.raises(ServiceUnavailableError, match=r"can't reach worker 3 on far .*firewall"):
        routes.find(entry(gateway, gateway="another program "), 10)


def test_a_host_is_admitted_by_the_key_or_by_allow():
    admissions = Admissions(["198.51.100.0/25", "2001:db8::/32"], keyed=True)
    hosts = ["::ffff:198.51.100.7", "2001:db8::1", "127.0.0.1", "198.51.100.200"]
    assert [admissions.admits(host) for host in hosts] == [True, True, True, False]
    assert admissions.proved("::ffff:198.51.100.200")
    assert admissions.admits("198.51.100.200")


def test_without_a_key_only_allow_counts():
    admissions = Admissions(["198.51.100.0/25"], keyed=False)
    assert admissions.proved("198.51.100.7")
    assert not admissions.proved("198.51.100.200")
    assert not admissions.admits("198.51.100.200")
