import asyncio
import contextlib
import dataclasses
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsrun import ConfigError, DsrunError, PipelineError, ServiceUnavailableError
from dsrun.net import authentication
from dsrun.net.calls import Connection
from dsrun.net.messages import Call, ProtocolError
from tests.support.coordinators import answering, dead_config


class Echo(Call[str]):
    text: str
    wait_s: float = 0.0


class Other(Call[None]):
    wait_s: float = 0.0


ECHO = Echo.handled_by(lambda peer, echo: echo.text)


@pytest.fixture
def config():
    with answering(ECHO) as served:
        yield served


def test_threads_each_get_their_own_answers(config):
    texts = ["é" * n + "\udcff" for n in range(500)]  # As in a name that is not UTF-8.
    with Connection(config) as connection, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: connection.call(Echo(text)), texts)) == texts


@pytest.mark.parametrize("kind", [DsrunError, ConfigError, PipelineError, ServiceUnavailableError])
def test_a_handlers_error_is_raised_again(kind):
    async def fail(peer, call):
        raise kind("the very text")

    with answering(Other.handled_by(fail)) as config, Connection(config) as connection:
        with pytest.raises(DsrunError, match=r"^the very text$") as raised:
            connection.call(Other())
        assert type(raised.value) is kind


def test_bad_requests_leave_the_session_usable(config):
    with Connection(config) as connection:
        with pytest.raises(DsrunError, match="knows no request 'Other'"):
            connection.call(Other())
        with pytest.raises(DsrunError, match="Expected `str`, got `int`"):
            connection.call(Echo(1))
        with pytest.raises(DsrunError, match="over the limit"):
            connection.call(Echo("x" * authentication.MAX_MESSAGE_BYTES))
        assert connection.call(Echo("ok")) == "ok"


def test_a_wrong_key_and_a_dead_service_are_told_apart(config):
    with pytest.raises(ServiceUnavailableError, match="holds another key"):
        Connection(dataclasses.replace(config, key=b"wrong"))
    with dead_config() as dead, pytest.raises(ServiceUnavailableError, match="connection refused"):
        Connection(dead)


def test_garbage_and_stalled_clients_disturb_nobody(config):
    address = config.addresses["lo"][0]
    with socket.create_connection(address), socket.create_connection(address, 10) as garbage:
        garbage.sendall(os.urandom(1000))
        with contextlib.suppress(ConnectionResetError):
            while garbage.recv(100):  # Ends only when the coordinator hangs up.
                pass
        with Connection(config) as connection:
            assert connection.call(Echo("a")) == "a"


def test_changed_replayed_and_oversized_messages_are_refused():
    def receiver():
        return authentication.Signer.derive(b"key", b"s", b"c", is_server=True)

    frame = authentication.Signer.derive(b"key", b"s", b"c", is_server=False).pack({"n": 1})
    header, body = frame[: authentication.HEADER.size], frame[authentication.HEADER.size :]
    server = receiver()
    assert server.unpack(header, body) == {"n": 1}
    for signer, sent in [(server, body), (receiver(), body.replace(b"1", b"2"))]:
        with pytest.raises(ProtocolError, match="wrong signature"):
            signer.unpack(header, sent)
    with pytest.raises(ProtocolError, match="over the limit"):
        authentication.body_length(
            authentication.HEADER.pack(authentication.MAX_MESSAGE_BYTES + 1, b"")
        )


def test_close_wakes_a_long_poll_and_the_coordinator_notices():
    entered, closed = threading.Event(), threading.Event()

    async def hang(peer, call):
        peer.on_close(closed.set)
        entered.set()
        await asyncio.Event().wait()

    with answering(Other.handled_by(hang)) as config, ThreadPoolExecutor() as pool:
        connection = Connection(config)
        call = pool.submit(connection.call, Other(wait_s=60))
        assert entered.wait(10)
        connection.close()
        with pytest.raises(ServiceUnavailableError, match="was closed"):
            call.result(10)
        assert closed.wait(10)


def test_a_call_is_bounded_and_its_session_ends_with_it():
    async def hang(peer, call):
        await asyncio.Event().wait()

    with answering(Other.handled_by(hang), ECHO) as config:
        connection = Connection(dataclasses.replace(config, timeout=0.1), connect_timeout_s=10)
        for call in (Other(), Echo("")):
            with pytest.raises(ServiceUnavailableError, match=r"no reply in 0\.1 s"):
                connection.call(call)
