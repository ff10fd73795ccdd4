"""Tries what a test service has open, without its key, and prints whatever lets it in.

Its argument is JSON: each of the service's `hosts` with its TCP ports, and the abstract `names` and
the `files` on this one.
"""

import contextlib
import json
import os
import socket
import sys

import grpc

from dsrun import DsrunError, TfDataServiceConfig
from dsrun.net.authentication import NO_KEY
from dsrun.net.calls import Connection
from dsrun.net.network import format_address

HTTP_2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


def speaks_grpc(host, port):
    with grpc.insecure_channel(
        format_address(host, port), [("grpc.use_local_subchannel_pool", 1)]
    ) as line:
        try:
            line.unary_unary("/tensorflow.data.WorkerService/GetWorkerTasks")(b"", timeout=10)
        except grpc.RpcError as error:
            return error.code() == grpc.StatusCode.UNIMPLEMENTED  # A dispatcher's answer.
    return True


def answer_to(request, address, source):
    with contextlib.suppress(OSError), socket.socket() as sock:
        sock.settimeout(10)
        for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
            sock.setsockopt(socket.SOL_SOCKET, option, 1)
        sock.bind(source)
        sock.connect(address)
        sock.sendall(request)
        return sock.recv(100)
    return b""


def has_session(host, port):
    config = TfDataServiceConfig(1, 1, "compute", {"": [(host, port)]}, NO_KEY, 2)
    with contextlib.suppress(DsrunError), Connection(config):
        return True
    return False


def ways_into(host, port):
    found = {"grpc": speaks_grpc(host, port), "session": has_session(host, port)}
    if ":" not in host:
        page = answer_to(b"GET /metrics HTTP/1.0\r\n\r\n", (host, port), ("", 0))
        found["metrics"] = page.startswith(b"HTTP/1.1 200")
    if host == "127.0.0.1":
        for name, source in ("sidecar", ("127.0.0.6", 0)), ("as gateway", ("127.7.7.7", port)):
            found[name] = answer_to(HTTP_2, (host, port), source)[3:4] == b"\x04"  # Its settings.
    return [way for way, is_open in found.items() if is_open]


def stays_connected(name):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(1)
        try:
            sock.connect("\0" + name)
            return bool(sock.recv(1))
        except ConnectionRefusedError:  # An image that has ended since the listing.
            return False
        except socket.timeout:
            return True


def can_open(path):
    with contextlib.suppress(OSError):
        os.close(os.open(path, os.O_RDONLY))
        return True
    return False


if __name__ == "__main__":
    service = json.loads(sys.argv[1])
    for host, ports in service["hosts"].items():
        for port in ports:
            print(*(f"{way} {host} {port}" for way in ways_into(host, port)), sep="\n")
    print(*(f"socket {name}" for name in service["names"] if stays_connected(name)), sep="\n")
    print(*(f"file {path}" for path in service["files"] if can_open(path)), sep="\n")
