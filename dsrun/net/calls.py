"""A client's session with the coordinator."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ServiceUnavailableError
from dsrun.net import authentication, network

_answered: dict[bytes, tuple[str, int]] = {}  # For each service, the address to try first.


class Connection:
    """Connects at once. Threads may share it, and take turns.

    The coordinator ties state to the session, so one that breaks is never reopened in silence:
    every later call raises.
    """

    def __init__(self, config: TfDataServiceConfig, connect_timeout_s: float | None = None) -> None:
        self._config = config
        self._turn = threading.Lock()
        self._pid = os.getpid()
        self._ended: str | None = None
        addresses = [address for pairs in config.addresses.values() for address in pairs]
        self._where = ", ".join(network.joined(*address) for address in addresses) or "no address"
        if not addresses:
            raise self.unavailable("the config lists none")
        addresses.sort(key=lambda address: address != _answered.get(config.key))
        timeout_s = connect_timeout_s or config.timeout
        try:
            address, opened = network.first_that_works(
                addresses, lambda address: _open(address, config.key, timeout_s), _close
            )
        except (OSError, UnicodeError, authentication.ProtocolError) as error:
            raise self.unavailable(network.describe(error, timeout_s)) from error
        self._socket, self._signer = opened
        _answered[config.key], self._where = address, network.joined(*address)
        if not network.is_loopback(self._socket.getpeername()[0]):
            # This host may reach the workers over other networks than this one.
            self.call("addresses", hosts=[host for _, host in network.all_addresses()])

    def call(self, method: str, /, *, wait_s: float = 0.0, **params: Any) -> dict[str, Any]:
        """Run one of the coordinator's handlers, which may hold the call for `wait_s`."""
        if wait_s:
            params["wait_s"] = wait_s
        timeout_s = self._config.timeout + wait_s
        with self._turn:
            if self._ended:
                raise self.unavailable(self._ended)
            request = self._signer.pack({"method": method, "params": params})
            deadline = time.monotonic() + timeout_s
            try:
                self._socket.settimeout(timeout_s)
                self._socket.sendall(request, socket.MSG_NOSIGNAL)
                header = network.receive(self._socket, authentication.HEADER.size, deadline)
                body = network.receive(self._socket, authentication.body_length(header), deadline)
                reply = self._signer.unpack(header, body)
            except (OSError, authentication.ProtocolError) as error:
                raise self.unavailable(self._end(network.describe(error, timeout_s))) from None
            except BaseException:
                # The reply still to come would be taken for the next call's.
                self._end("an earlier call was interrupted")
                raise
            finally:
                if self._ended:
                    self._socket.close()
        return authentication.result_of(reply)

    def wait_closed(self, timeout_s: float) -> bool:
        """Wait for the coordinator to end the session, and say whether it did."""
        with self._turn:
            try:
                network.receive(self._socket, 1, time.monotonic() + timeout_s)
            except OSError as error:
                return not isinstance(error, socket.timeout)
            return False

    def close(self) -> None:
        """End the session. A call that another thread is waiting in raises."""
        self._end("this connection was closed")
        # Under a running call the descriptor must stay, or its number could be reused.
        if self._turn.acquire(blocking=False):
            self._socket.close()
            self._turn.release()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _end(self, cause: str) -> str:
        self._ended = self._ended or cause
        if os.getpid() == self._pid:  # A forked child must not end its parent's session.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        return self._ended

    def unavailable(self, cause: str) -> ServiceUnavailableError:
        name = f"The dsrun service {self._config.service_id}".strip()
        return ServiceUnavailableError(
            f"{name} at {self._where} does not answer: {cause}. "
            "See its log, and start it again with `dsrun compute` if it has ended."
        )


def is_alive(config: TfDataServiceConfig, timeout_s: float) -> bool:
    """Whether this very service answers. Another one that took over its port has another key."""
    try:
        Connection(config, timeout_s).close()
    except ServiceUnavailableError:
        return False
    return True


def _close(unneeded: tuple[socket.socket, authentication.Signer]) -> None:
    unneeded[0].close()


def _open(
    address: tuple[str, int], key: bytes, timeout_s: float
) -> tuple[socket.socket, authentication.Signer]:
    deadline = time.monotonic() + timeout_s
    sock = socket.create_connection(address, timeout_s)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock, introduce(sock, key, deadline)
    except BaseException:
        sock.close()
        raise


def introduce(sock: socket.socket, key: bytes, deadline: float) -> authentication.Signer:
    """The client's half of the handshake."""
    sock.sendall(authentication.GREETING, socket.MSG_NOSIGNAL)
    if network.receive(sock, len(authentication.GREETING), deadline) != authentication.GREETING:
        raise authentication.ProtocolError(
            "another program, or another version of dsrun, has its port"
        )
    theirs, nonce = (
        network.receive(sock, authentication.NONCE_BYTES, deadline),
        os.urandom(authentication.NONCE_BYTES),
    )
    signer = authentication.Signer(key, theirs, nonce, server=False)
    sock.sendall(nonce + signer.proof(), socket.MSG_NOSIGNAL)
    signer.check_proof(network.receive(sock, authentication.PROOF_BYTES, deadline))
    return signer
