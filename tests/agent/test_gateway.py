"""The gateway before a server. Addresses of the loopback range stand in for other hosts."""

import contextlib
import os
import queue
import socket
import struct
import threading

import msgspec
import pytest

from dsrun import ServiceUnavailableError, TfDataServiceConfig
from dsrun.agent.gateway import Access, Gateway
from dsrun.net import callers, network, routes
from dsrun.net.authentication import NO_KEY
from dsrun.net.refusals import Refusals
from dsrun.net.routes import Proxy, Tunnel
from dsrun.worker.orders import Up
from tests.support import reports, wait_until

FRIEND, STRANGER = "127.0.0.1", "127.0.0.9"
KEY = b"the key of this service"


def refuse_all(waiting):
    return ["it is a stranger"] * len(waiting)


@pytest.fixture
def server():
    with socket.create_server((FRIEND, 0)) as listener:
        listener.settimeout(10)
        yield listener


@contextlib.contextmanager
def gateway_to(server, judge=refuse_all, key=KEY, on_error=print):
    access = Access(key, judge, Refusals())
    with contextlib.closing(Gateway(network.listen([FRIEND], None), access, on_error)) as opened:
        opened.server, opened.refusals = Up(server.getsockname()[1]), access.refusals
        yield opened


@pytest.fixture
def gateway(server):
    with gateway_to(server) as opened:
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


def assert_nobody_came(server):
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()


@pytest.mark.parametrize("key", [KEY, NO_KEY])
@pytest.mark.parametrize("request_byte", [b"P", b"L", b"G", b"T", b"?", b"x"])
def test_a_stranger_gets_nothing_but_a_challenge(server, caplog, key, request_byte):
    with gateway_to(server, key=key) as gateway:
        client = knock(gateway, request_byte + bytes(100), STRANGER)
        with client, contextlib.suppress(ConnectionResetError):
            assert len(client.makefile("rb").read()) <= 40
        wait_until(lambda: f"Refused {STRANGER}" in caplog.text)
    assert gateway.refusals.total == 1
    assert_nobody_came(server)


def test_a_connection_that_was_reset_while_it_waited_is_not_relayed(server):
    asked, answer = threading.Event(), threading.Event()

    def judge(waiting):
        asked.set()
        answer.wait(30)
        return [""] * len(waiting)

    with gateway_to(server, judge) as gateway:
        with knock(gateway, b"PRI early", STRANGER) as client:
            assert asked.wait(10)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        answer.set()
        with knock(gateway, b"PRI later", STRANGER), server.accept()[0] as inner:
            assert inner.recv(9) == b"PRI later"


@pytest.mark.parametrize("resets", [True, False])
@pytest.mark.parametrize("through_tunnel", [False, True])
def test_a_caller_that_leaves_while_it_is_looked_up_is_not_relayed(
    server, monkeypatch, through_tunnel, resets
):
    asked, answer = threading.Event(), threading.Event()

    def users_of(waiting):  # As if its port had gone to a connection of the owner's.
        asked.set()
        answer.wait(30)
        return [callers.this_user()] * len(waiting)

    monkeypatch.setattr(callers, "users_of", users_of)
    with (
        gateway_to(server) as gateway,
        contextlib.closing(Tunnel(entry(gateway), service())) as tunnel,
    ):
        address = (
            network.parse_address(tunnel.address) if through_tunnel else (FRIEND, gateway.port)
        )
        with socket.create_connection(address, 10) as early:
            early.sendall(b"PRI early")
            assert asked.wait(10)
            early.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
        answer.set()
        with socket.create_connection(address, 10) as later:
            later.sendall(b"PRI later")
            with server.accept()[0] as inner:
                assert inner.recv(9) == b"PRI later"
        assert_nobody_came(server)


def entry(gateway, /, **changes):
    route = msgspec.structs.replace(gateway.route([FRIEND]), **{"network": "elsewhere", **changes})
    return reports.worker(3, host="far", address=f"127.0.0.2:{gateway.port}", route=route)


def test_silent_and_garbled_clients_keep_nobody_out(gateway):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(knock(gateway, b"", STRANGER)) for _ in range(300)]
        assert is_closed(stack.enter_context(knock(gateway, b"\xff" * 100)))
        assert routes.find(entry(gateway), 10) == (FRIEND, gateway.port)
        assert is_closed(silent[0])


def test_a_question_about_a_stranger_does_not_hold_up_the_owner(server):
    asked, answer = [], threading.Event()

    def judge(waiting):
        asked.append(waiting[0].host)
        answer.wait(30)
        return refuse_all(waiting)

    with gateway_to(server, judge) as gateway, contextlib.ExitStack() as stack:
        stack.callback(answer.set)
        strangers = [stack.enter_context(knock(gateway, b"PRI", STRANGER)) for _ in range(20)]
        with knock(gateway, b"PRI mine"), server.accept()[0] as inner:
            assert inner.recv(8) == b"PRI mine"
        answer.set()
        assert all(map(is_closed, strangers))
        assert set(asked) == {STRANGER}
        assert len(asked) <= 3


def test_unfinished_handshakes_cost_only_the_host_that_makes_them(gateway):
    with contextlib.ExitStack() as stack:
        slow = stack.enter_context(knock(gateway, routes.PROBE))
        flood = [stack.enter_context(knock(gateway, routes.PROBE, STRANGER)) for _ in range(300)]
        assert is_closed(flood[0])
        slow.sendall(gateway.name[:16].encode())
        assert slow.recv(16).decode() == gateway.name[16:]


def test_a_thread_that_fails_is_reported(server):
    errors = queue.SimpleQueue()
    with (
        gateway_to(server, lambda waiting: 1 / 0, on_error=errors.put) as gateway,
        knock(gateway, routes.GRPC, STRANGER),
    ):
        assert isinstance(errors.get(timeout=10), ZeroDivisionError)


def service(key=KEY):
    return TfDataServiceConfig(1, 1, "compute", {}, key, 10)


@pytest.mark.parametrize("host", ["elsewhere", network.identity()], ids=["TLS", "plain"])
def test_a_tunnel_carries_grpc_both_ways(server, host):
    payload = os.urandom(3_000_000)
    with (
        gateway_to(server) as gateway,
        contextlib.closing(Tunnel(entry(gateway, network=host), service())) as tunnel,
        socket.create_connection(network.parse_address(tunnel.address), 10) as client,
    ):
        client.sendall(b"PRI")
        with server.accept()[0] as inner:
            assert inner.recv(3) == b"PRI"
            sending = threading.Thread(target=inner.sendall, args=[payload])
            sending.start()
            assert client.makefile("rb").read(len(payload)) == payload
            sending.join()
        assert is_closed(client)


@contextlib.contextmanager
def through_proxy(known, address):
    """A connection as gRPC makes it, and the proxy's answer."""
    with (
        contextlib.closing(Proxy(known.get, service(), Refusals())) as proxy,
        socket.create_connection(network.parse_address(proxy.address), 10) as client,
    ):
        client.sendall(f"CONNECT {address} HTTP/1.0\r\nHost: {address}\r\n\r\n".encode())
        yield client, client.recv(100)


@pytest.mark.parametrize("host", ["elsewhere", network.identity()], ids=["TLS", "plain"])
def test_the_proxy_leads_to_the_server_that_is_asked_for(server, host):
    with (
        gateway_to(server) as gateway,
        through_proxy({"[fd00::1]:7": entry(gateway, network=host)}, "[fd00::1]:7") as (
            client,
            answer,
        ),
    ):
        assert answer.startswith(b"HTTP/1.0 200")
        client.sendall(b"PRI")
        with server.accept()[0] as inner:
            assert inner.recv(3) == b"PRI"


def test_the_proxy_leads_nowhere_else(server):
    with through_proxy({}, network.format_address(*server.getsockname())) as (_, answer):
        assert answer == b""
    assert_nobody_came(server)


def test_whoever_has_taken_a_workers_port_gets_no_graph(server):
    with (
        gateway_to(server, key=b"another key") as usurper,
        through_proxy({"far:7": entry(usurper)}, "far:7") as (client, _),
    ):
        client.sendall(b"PRI, and a graph")
        assert is_closed(client)
    assert_nobody_came(server)


@pytest.mark.parametrize("host", ["elsewhere", network.identity()], ids=["TLS", "plain"])
def test_another_key_opens_no_tunnel(server, host):
    with gateway_to(server) as gateway:
        with pytest.raises(ConnectionError):
            routes.carry(None, entry(gateway, network=host), service(b"another key"))
        wait_until(lambda: gateway.refusals.total == 1)
    assert_nobody_came(server)


def test_a_gateway_takes_no_plain_text_from_afar(server, caplog):
    with (
        gateway_to(server) as gateway,
        knock(gateway, routes.TUNNEL, STRANGER) as client,
    ):
        assert is_closed(client)
    assert "it does not encrypt" in caplog.text


def test_a_server_that_cannot_be_reached_is_named(gateway):
    with pytest.raises(ServiceUnavailableError, match=r"can't reach worker 3 on far .*firewall"):
        routes.find(entry(gateway, gateway="another program "), 10)
