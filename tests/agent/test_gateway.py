"""The door before a server. Addresses of the loopback range stand in for other hosts."""

import contextlib
import os
import socket

import pytest

from dsrun import ServiceUnavailableError
from dsrun.agent.gateway import Door
from dsrun.coordinator.admission import Admissions
from dsrun.net import network, routes

FRIEND, STRANGER = "127.0.0.1", "127.0.0.9"


@pytest.fixture
def server():
    with socket.create_server((FRIEND, 0)) as listener:
        listener.settimeout(10)
        yield listener


@pytest.fixture
def door(server):
    with contextlib.closing(Door(network.listen([FRIEND], None), FRIEND.__eq__)) as opened:
        opened.inner_port = server.getsockname()[1]
        yield opened


def knock(door, first_bytes, source=FRIEND):
    client = socket.create_connection((FRIEND, door.port), 10, source_address=(source, 0))
    client.sendall(first_bytes)
    return client


def is_closed(client):
    with contextlib.suppress(ConnectionResetError):
        return client.recv(1) == b""
    return True


@pytest.mark.parametrize("has_splice", [True, False])
def test_grpc_is_relayed_both_ways_until_one_side_ends(door, server, monkeypatch, has_splice):
    if not has_splice:
        monkeypatch.delattr(os, "splice", raising=False)
    payload = os.urandom(100_000)
    with knock(door, b"PRI" + payload) as client:
        with server.accept()[0] as inner:
            assert inner.recv(len(payload) + 3, socket.MSG_WAITALL) == b"PRI" + payload
            inner.sendall(b"answer")
        assert client.makefile("rb").read() == b"answer"


@pytest.mark.parametrize("wish", [routes.GRPC, routes.LANE, routes.PROBE])
def test_a_stranger_gets_nothing(door, server, caplog, wish):
    with knock(door, wish, STRANGER) as client:
        assert is_closed(client)
    assert f"Refused {STRANGER}" in caplog.text
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()


def entry(door, /, **changes):
    route = {**door.route([FRIEND]), "network": "elsewhere", **changes}
    return {"rank": 3, "host": "far", "address": f"127.0.0.2:{door.port}", "route": route}


def test_silent_and_garbled_clients_keep_nobody_out(door):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(knock(door, b"", STRANGER)) for _ in range(300)]
        assert is_closed(stack.enter_context(knock(door, b"\xff" * 100)))
        assert routes.find(entry(door), 10).door == (FRIEND, door.port)
        assert is_closed(silent[0])


def test_a_server_on_this_host_is_reached_without_the_relay(door):
    route = routes.find(entry(door, network=network.identity()), 10)
    assert route.server == f"{FRIEND}:{door.inner_port}"


def test_a_server_that_cannot_be_reached_is_named(door):
    with pytest.raises(ServiceUnavailableError, match=r"can't reach worker 3 on far .*firewall"):
        routes.find(entry(door, door="another program "), 10)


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
