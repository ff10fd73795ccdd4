"""TLS to the coordinator and in tunnels, encrypted channels, and the sealed key."""

import contextlib
import dataclasses
import os
import socket
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dsrun import ServiceUnavailableError, TfDataServiceConfig
from dsrun.launch.sealed_orders import SealedOrders
from dsrun.net import authentication, channel, encryption, messages, sealing, tls
from dsrun.net.authentication import Signer
from dsrun.net.calls import Connection
from dsrun.net.channel import Channel
from dsrun.net.messages.data import CheckFiles
from dsrun.net.messages.launch import Follow, Leading, SealFor
from dsrun.net.messages.status import Shutdown
from dsrun.net.refusals import ChangedError, Refusals
from tests.support import wait_until
from tests.support.coordinators import answering

HANDLER = Shutdown.handled_by(lambda peer, _: None)
MARKER = b"a marker of some length"


@pytest.fixture
def apart(monkeypatch):
    """This thread is on another host than all others."""
    own, real = threading.get_ident(), authentication.host_token
    monkeypatch.setattr(
        authentication, "host_token", lambda: bytes(16) if threading.get_ident() == own else real()
    )


def test_a_client_on_the_same_host_needs_no_tls():
    with answering(HANDLER) as config, Connection(config) as connection:
        assert isinstance(connection._stream, socket.socket)


def test_a_client_on_another_host_gets_tls(apart):
    with answering(HANDLER) as config, Connection(config) as connection:
        connection.call(Shutdown())
        assert connection._stream._tls.version() == "TLSv1.3"


def test_a_relay_cannot_talk_a_client_on_another_host_down(apart, monkeypatch):
    def spoil_token(stream, key, deadline, greet=authentication.greet_coordinator):
        greeting = greet(stream, b"another key", deadline)
        assert greeting == authentication.GREETING
        return greeting

    monkeypatch.setattr(authentication, "greet_coordinator", spoil_token)
    with answering(HANDLER) as config, pytest.raises(ServiceUnavailableError, match="another key"):
        Connection(config)


def test_another_key_is_refused_by_both_ends(apart):
    with answering(refusals=(refusals := Refusals())) as config:
        with pytest.raises(ServiceUnavailableError, match="another key"):
            Connection(dataclasses.replace(config, key=os.urandom(32)))
        wait_until(lambda: refusals.total == 1)


@pytest.mark.parametrize("newest", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_client_without_the_certificate_gets_no_challenge(apart, newest):
    careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
    careless.maximum_version = newest
    with answering() as config, socket.create_connection(config.addresses["lo"][0]) as raw:
        greeting = authentication.greet_coordinator(raw, config.key, time.monotonic() + 10)
        assert greeting == authentication.START_TLS
        with contextlib.suppress(OSError), careless.wrap_socket(raw) as wrapped:
            assert wrapped.recv(1) == b""


def connected():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def test_a_changed_byte_ends_a_tunnel_and_is_never_delivered():
    (near, far), (own, inner), deadline = connected(), connected(), time.monotonic() + 10

    def serve():
        tls.pump(tls.TlsStream(far, b"key", deadline, is_server=True), own)

    with near, far, own, inner, ThreadPoolExecutor() as pool:
        serving = pool.submit(serve)
        stream = tls.TlsStream(near, b"key", deadline, is_server=False)
        stream.sendall(b"first")
        assert inner.recv(5) == b"first"
        stream._tls.write(b"second")
        record = bytearray(stream._outgoing.read())
        record[8] ^= 1
        near.sendall(record)
        assert inner.recv(1) == b""
        assert isinstance(serving.exception(10), ChangedError)


def end_of(sock, is_server, plain_batches):
    return Channel(sock, Signer(b"key", is_server, True, plain_batches))


def on_the_wire(buffers, from_server=True, plain_batches=False):
    """Two messages with these buffers."""
    near, far = connected()
    with far, far.makefile("rb") as wire, ThreadPoolExecutor() as pool:
        arriving, sender = pool.submit(wire.read), end_of(near, from_server, plain_batches)
        for _ in range(2):
            sender.send(CheckFiles(["a name in a message"]), buffers)
        sender.close()
        return arriving.result(10)


def arrived(wire, to_server=False, plain_batches=False):
    near, far = connected()
    with (
        near,
        ThreadPoolExecutor() as pool,
        contextlib.closing(receiver := end_of(far, to_server, plain_batches)),
    ):
        pool.submit(near.sendall, wire)
        for _ in range(2):
            assert receiver.receive(CheckFiles).paths == ["a name in a message"]
            found = [receiver.read(size) for size in receiver.sizes]
        return found


@pytest.mark.parametrize("plain_batches", [False, True])
@pytest.mark.parametrize("from_server", [False, True])
def test_a_channel_shows_nothing_but_the_batches_of_no_encrypt(from_server, plain_batches):
    wire = on_the_wire([MARKER], from_server, plain_batches)
    assert (b"a name" in wire, MARKER in wire) == (False, from_server and plain_batches)
    assert arrived(wire, not from_server, plain_batches) == [MARKER]


@pytest.mark.parametrize("seed", range(8))
def test_buffers_of_any_sizes_arrive_across_records(seed):
    dice, record = np.random.default_rng(seed), encryption._RECORD_BYTES
    sizes = dice.choice([0, 1, 999, record - 1, record, record + 1], (dice.integers(4), 2))
    buffers = [[dice.bytes(size) for size in parts] for parts in sizes]
    assert arrived(on_the_wire(buffers)) == list(map(b"".join, buffers))


def test_every_changed_byte_of_a_message_ends_the_channel(monkeypatch):
    wire, refusals = on_the_wire([MARKER]), Refusals()
    monkeypatch.setattr(channel, "on_refusal", refusals.note)
    for place in range(len(wire) // 2):
        changed = bytearray(wire)
        changed[place] ^= 1
        with pytest.raises(ChangedError):
            arrived(changed)
    assert refusals.total == len(wire) // 2


def test_a_message_that_is_played_again_ends_the_channel():
    wire = on_the_wire([MARKER])
    with pytest.raises(messages.ProtocolError, match="signature"):
        arrived(wire[: len(wire) // 2] * 2)


def test_the_launchers_orders_wait_for_a_ranks_public_key_and_hide_the_services():
    config = TfDataServiceConfig(1, 1, "compute", {}, os.urandom(32)).to_dict()
    sent = []
    orders = SealedOrders(lambda rank, order: sent.append(order))
    orders.take(0, report := Leading(sealing.sealed(config, sealing.public_key())))
    assert report.config == config
    orders.tell(3, Follow(config))
    assert sent == []
    orders.take(3, SealFor(sealing.public_key()))
    assert config["key"].encode() not in messages.encode(sent)
    assert sealing.opened(sent[-1].config) == config


def test_threads_that_first_ask_at_the_same_moment_get_one_key_pair():
    """A rank's main thread asks for MPI's sake while another thread asks for the launcher's."""
    program = """
import threading
from concurrent.futures import ThreadPoolExecutor

together = threading.Barrier(8)

def ask(_):
    together.wait()
    from dsrun.net import sealing
    return sealing.public_key()

print(len(set(ThreadPoolExecutor(8).map(ask, range(8)))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1\n"
