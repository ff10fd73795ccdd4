"""TLS 1.3 between the holders of one key.

Each end derives the same Ed25519 identity from the key, presents it, and trusts no other. So both
ends are authenticated, and there are no certificates to manage.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import mmap
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from dsrun.net import network
from dsrun.net.refusals import ChangedError
from dsrun.net.shared_memory import MemoryFile

_PIECE_BYTES = 1 << 20  # With a quarter of this, the system calls cost a fifth of the rate.


@functools.lru_cache(16)
def context(key: bytes, *, is_server: bool) -> ssl.SSLContext:
    """The TLS settings for one end, which present the key's certificate and trust only that."""
    certificate, private_key = _identity(key)
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname, made.verify_mode = False, ssl.CERT_REQUIRED
    made.load_verify_locations(cadata=certificate.decode())
    if is_server:
        made.num_tickets = 0
    file = MemoryFile(0)  # The ssl module takes a private key only by its path.
    os.write(file.descriptor, certificate + private_key)
    made.load_cert_chain(f"/proc/self/fd/{file.descriptor}")
    return made


def _identity(key: bytes) -> tuple[bytes, bytes]:
    """The self-signed certificate and the private key that the service's key gives, as PEM."""
    seed = HKDF(hashes.SHA256(), 32, None, b"dsrun TLS identity 1").derive(key)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "dsrun")])
    always = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, *always)
    pem = serialization.Encoding.PEM
    key_format = serialization.PrivateFormat.PKCS8
    certificate = builder.sign(private, None).public_bytes(pem)
    return certificate, private.private_bytes(pem, key_format, serialization.NoEncryption())


class TlsStream:
    """A TLS connection over a socket, which does its handshake when it is made.

    It takes the place of ssl.SSLSocket, which does not let one thread send while another receives,
    does not take MSG_NOSIGNAL, and makes a system call for every 16 KiB. Every failure is an
    OSError.
    """

    def __init__(
        self, sock: socket.socket, key: bytes, deadline: float, *, is_server: bool
    ) -> None:
        self.socket, self.settimeout = sock, sock.settimeout
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context(key, is_server=is_server).wrap_bio(
            self._incoming, self._outgoing, is_server
        )
        self._lock = threading.Lock()
        while not self._shake_hands():
            sock.settimeout(max(deadline - time.monotonic(), 0.001))
            if not self._receive_more():
                raise network.ClosedError("it closed the connection")

    def _shake_hands(self) -> bool:
        """Takes the handshake as far as the bytes so far allow, and says whether it is done."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self.socket.sendall(self._outgoing.read(), socket.MSG_NOSIGNAL)
        return True

    def sendall(self, data: bytes | memoryview, flags: int = socket.MSG_NOSIGNAL) -> None:
        view, write = memoryview(data), self._tls.write
        for start in range(0, len(view), _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            with self._lock:
                while piece:
                    piece = piece[write(piece) :]
                sealed = self._outgoing.read()
            self.socket.sendall(sealed, flags)

    def recv(self, size: int) -> bytes:
        buffer = memoryview(bytearray(min(size, _PIECE_BYTES)))
        return bytes(buffer[: self.recv_into(buffer)])

    def recv_into(self, buffer: memoryview) -> int:
        """Waits for data, and decrypts what has arrived into `buffer`.

        Returns the number of bytes, which is 0 at the connection's end.
        """
        read: Callable[..., Any] = self._tls.read  # Given a buffer, it returns a count.
        while True:
            count = 0
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                while rest := buffer[count:]:
                    if not (more := read(len(rest), rest)):
                        return count
                    count += more
            if count or not self._receive_more():
                return count

    def _receive_more(self) -> bool:
        """Waits for more encrypted bytes from the socket. False if the connection has ended."""
        data = self.socket.recv(_PIECE_BYTES)
        with self._lock:
            self._incoming.write(data)
        return bool(data)


def pump(stream: TlsStream, plain: socket.socket) -> None:
    """Relays between TLS and a plain socket until either side ends, and then ends both.

    Raises ChangedError if encrypted data was tampered with.
    """

    def copy(source: TlsStream | socket.socket, target: TlsStream | socket.socket) -> None:
        """Copies one way until the source ends, and then ends both connections."""
        # Unlike a bytearray, this mapping takes memory only as far as it is used.
        buffer = memoryview(mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE))
        try:
            while count := source.recv_into(buffer):
                target.sendall(buffer[:count], socket.MSG_NOSIGNAL)
        except OSError as error:
            if source is stream and isinstance(error, ssl.SSLError):
                raise ChangedError from None
        finally:
            network.shut_down(stream.socket)
            network.shut_down(plain)

    for side in stream.socket, plain:
        side.settimeout(None)
        side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    outward = threading.Thread(target=copy, args=(plain, stream), daemon=True)
    outward.start()
    try:
        copy(stream, plain)
    finally:
        outward.join()
