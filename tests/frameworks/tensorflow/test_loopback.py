"""Closing a server's port to other hosts, on kernels that can't guard it."""

import socket

import pytest

from dsrun import DsrunError
from dsrun.frameworks.tensorflow import stock_servers


@pytest.mark.parametrize("host", ["127.0.0.1", "127.1.2.3", "::1", "::ffff:127.0.0.1"])
def test_loopback_addresses(host):
    assert stock_servers.is_loopback(host)


@pytest.mark.parametrize("host", ["10.0.0.1", "::ffff:10.0.0.1", "fd00::1"])
def test_other_addresses(host):
    assert not stock_servers.is_loopback(host)


def test_early_connections_from_outside_are_dropped_and_the_others_kept():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        inside = socket.create_connection(address, 10)
        outside = socket.create_connection(address, 10, source_address=("127.0.0.2", 0))
        with inside, outside, listener.accept()[0] as kept, listener.accept()[0]:
            stock_servers.confine(address[1])
            stock_servers.drop_outsiders(address[1], lambda host: host != "127.0.0.2")
            assert listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\0"
            assert outside.recv(1) == b""
            kept.sendall(b"x")
            assert inside.recv(1) == b"x"


def test_a_port_that_cannot_be_confined_is_an_error():
    with pytest.raises(DsrunError, match="Can't find the socket"):
        stock_servers.confine(0)
