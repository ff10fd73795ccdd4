"""TLS to the coordinator and to a gateway, and the sealed key."""

import contextlib
import dataclasses
import os
import socket
import ssl
import subprocess
import sys
import threading
import time

import pytest

from dsrun import ServiceUnavailableError, TfDataServiceConfig
from dsrun.launch.sealed_orders import SealedOrders
from dsrun.net import authentication, messages, sealing, tls
from dsrun.net.calls import Connection
from dsrun.net.messages.launch import Follow, Leading, SealFor
from dsrun.net.messages.status import Shutdown
from dsrun.net.refusals import Refusals
from tests.support import wait_until
from tests.support.coordinators import answering

HANDLER = Shutdown.handled_by(lambda peer, _: None)


@pytest.mark.parametrize("knows", [True, False])
def test_a_client_gets_tls_whether_or_not_it_expects_it(knows):
    with (
        answering(HANDLER, encrypt=True) as config,
        Connection(dataclasses.replace(config, encrypt=knows)) as connection,
    ):
        connection.call(Shutdown())
        assert connection._stream._tls.version() == "TLSv1.3"


def test_a_client_that_expects_tls_says_nothing_in_plain_text():
    with answering(HANDLER) as config, pytest.raises(ServiceUnavailableError, match="plain text"):
        Connection(dataclasses.replace(config, encrypt=True))


def test_a_client_that_has_had_tls_is_not_talked_down():
    with answering(encrypt=True) as secure, answering() as plain:
        unaware = dataclasses.replace(secure, encrypt=False)
        Connection(unaware).close()
        with pytest.raises(ServiceUnavailableError, match="plain text"):
            Connection(dataclasses.replace(unaware, addresses=plain.addresses))


def test_another_key_is_refused_by_both_ends():
    with answering(encrypt=True, refusals=(refusals := Refusals())) as config:
        with pytest.raises(ServiceUnavailableError, match="another key"):
            Connection(dataclasses.replace(config, key=os.urandom(32)))
        wait_until(lambda: refusals.total == 1)


@pytest.mark.parametrize("newest", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_client_without_the_certificate_gets_no_challenge(newest):
    careless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    careless.check_hostname, careless.verify_mode = False, ssl.CERT_NONE
    careless.maximum_version = newest
    with (
        answering(encrypt=True) as config,
        socket.create_connection(config.addresses["lo"][0]) as raw,
    ):
        assert authentication.greet(raw, time.monotonic() + 10) == authentication.START_TLS
        with contextlib.suppress(OSError), careless.wrap_socket(raw) as wrapped:
            assert wrapped.recv(1) == b""


def test_a_changed_byte_ends_the_connection_and_is_never_delivered():
    near, far = socket.socketpair()
    own, inner = tls.plain_pair()
    found, deadline = [], time.monotonic() + 10

    def serve():
        found.append(tls.pump(tls.TlsStream(far, b"key", deadline, is_server=True), own))

    (server := threading.Thread(target=serve)).start()
    with near, inner:
        stream = tls.TlsStream(near, b"key", deadline, is_server=False)
        stream.sendall(b"first")
        assert inner.recv(5) == b"first"
        stream._tls.write(b"second")
        record = bytearray(stream._outgoing.read())
        record[8] ^= 1
        near.sendall(record)
        assert inner.recv(1) == b""
    server.join()
    assert isinstance(found[0], ssl.SSLError)


def test_the_launchers_orders_wait_for_a_ranks_public_key_and_hide_the_services():
    config = TfDataServiceConfig(1, 1, "compute", {}, os.urandom(32), encrypt=True).to_dict()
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
