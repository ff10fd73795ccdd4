"""Python's TLS socket with nothing around it, as the peer of an encrypted channel.

With no argument it prints a port and sends there. With `HOST PORT` it receives. Either then prints
the MB that it has moved for each second of its CPU time.
"""

from __future__ import annotations

import os
import socket
import sys
import time

from dsrun.net import tls

_BATCH_BYTES, _BATCHES = 19_000_000, 100


def _connect(address: list[str]) -> socket.socket:
    if address:
        return socket.create_connection((address[0], int(address[1])), 60)
    with socket.create_server(("", 0)) as listener:
        listener.settimeout(60)
        print(listener.getsockname()[1], flush=True)
        return listener.accept()[0]


def _main(address: list[str]) -> None:
    batch, plain = memoryview(bytearray(os.urandom(_BATCH_BYTES))), _connect(address)
    plain.settimeout(None)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, not address)
    context = tls.context(b"a benchmark's key", is_server=not address)
    with context.wrap_socket(plain, server_side=not address) as sock:
        start_s = time.process_time()
        for _ in range(_BATCHES):
            rest = batch
            while rest:
                if not (count := sock.recv_into(rest) if address else sock.send(rest)):
                    raise ConnectionError("The other end has hung up.")
                rest = rest[count:]
        print(_BATCHES * _BATCH_BYTES / 1e6 / (time.process_time() - start_s))


if __name__ == "__main__":
    _main(sys.argv[1:])
