"""How two of dsrun's processes prove to each other that they hold the service's key.

Every TCP connection between them begins with this handshake:

    both: GREETING      server: nonce      client: nonce, proof      server: proof

Each message after that is a 4-byte length, a signature and JSON. Proofs and signatures are HMACs
under a key made from the service's key and both nonces, so the key never travels and nothing
recorded can be played again.

Between hosts this happens inside TLS. A client of the coordinator (the server that manages the
service) follows its first GREETING with a token that is derived from the key (`tls_token`), and a
hash of its host's identity (`host_token`). If the coordinator is on another host and the token is
right, it answers START_TLS in place of GREETING, and the handshake begins again inside TLS.
Otherwise there is no TLS, and each side makes its own host's hash a part of the key. The proofs
then match only within one host, so nobody can pass the connection on to another host.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import socket
import struct
from typing import Any

import msgspec

from dsrun.errors import DsrunError
from dsrun.net import messages, network
from dsrun.net.messages import ProtocolError

KEY_VARIABLE = "DSRUN_KEY"
# This takes the key's place in a service that has none. It proves nothing, so the coordinator then
# admits other hosts only by the addresses that --allow lists.
NO_KEY = b"dsrun without a key"

GREETING = b"dsrun 9\n"  # With the protocol's version.
START_TLS = b"dsrunT9\n"
# --encrypt demands a key this long, since whoever records a handshake can test guesses at it.
LEAST_KEY_BYTES = 16
TOKEN_BYTES = 16
_NONCE_BYTES = 32
_PROOF_BYTES = 32
HEADER = struct.Struct(f"!I{_PROOF_BYTES}s")
# One message must be able to hold every trainer rank's record of the examples that it has received.
MAX_MESSAGE_BYTES = 64 << 20

OTHER_KEY = "it holds another key, or does not allow this host"


class RefusedError(ProtocolError):
    """The other side does not hold the key, or does not admit this host."""


class Signer(msgspec.Struct):
    """Signs the messages that one side of a connection sends, and checks those that it receives.

    A signature covers the sender's side and the message's number, so a message can't be repeated,
    reordered or sent back. This is a struct so that it can move to another process with its socket.
    """

    session_key: bytes
    is_server: bool
    # The messages are encrypted too, as on a trainer's channel to another host.
    encrypts: bool = False
    # The raw buffers that follow the server's messages stay unencrypted, as with --no-encrypt.
    has_plain_batches: bool = False
    sent: int = 0
    received: int = 0

    @staticmethod
    def derive(key: bytes, server_nonce: bytes, client_nonce: bytes, *, is_server: bool) -> Signer:
        """The signer for a new connection, with a session key made from the key and both nonces."""
        return Signer(hmac.digest(key, GREETING + server_nonce + client_nonce, "sha256"), is_server)

    def proof(self) -> bytes:
        """What this side sends in the handshake, to show that it holds the key."""
        return self._sign(self.is_server, 0, b"")

    def check_proof(self, proof: bytes) -> None:
        """Raises RefusedError unless the other side's proof shows that it holds the key."""
        if not hmac.compare_digest(proof, self._sign(not self.is_server, 0, b"")):
            raise RefusedError(OTHER_KEY)

    def pack(self, message: object) -> bytes:
        """Encodes and signs the next message, and returns its header and body as they are sent."""
        body = messages.encode(message)
        if len(body) > MAX_MESSAGE_BYTES:
            raise DsrunError(
                f"A message of {len(body):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}."
            )
        self.sent += 1
        return HEADER.pack(len(body), self._sign(self.is_server, self.sent, body)) + body

    def unpack(self, header: bytes, body: bytes) -> Any:
        """Checks the next received message's signature, and returns the message as JSON values."""
        self.received += 1
        expected = self._sign(not self.is_server, self.received, body)
        if not hmac.compare_digest(HEADER.unpack(header)[1], expected):
            raise ProtocolError("a message has a wrong signature")
        return messages.parse(body)

    def _sign(self, by_server: bool, number: int, body: bytes) -> bytes:
        """The signature of one side's message with this `number`. The number 0 is for the proof."""
        signed = (b"S" if by_server else b"C") + number.to_bytes(8, "big") + body
        # hmac.digest() would give up the interpreter lock, and getting it back costs far more.
        return hmac.new(self.session_key, signed, "sha256").digest()

    def __repr__(self) -> str:
        return "Signer()"  # Without the key.


def body_length(header: bytes) -> int:
    """The length of the body that follows a header. Raises ProtocolError if that is too large."""
    length: int = HEADER.unpack(header)[0]
    if length > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {length:,} bytes is over the limit")
    return length


class ServerHandshake:
    """The server's half of the handshake, without the I/O.

    The server sends `challenge`, reads RESPONSE_BYTES, passes them to `check`, and then sends the
    resulting signer's proof, or else REFUSAL.
    """

    RESPONSE_BYTES = len(GREETING) + _NONCE_BYTES + _PROOF_BYTES
    # A stranger gets a wrong proof, from which it learns only that the keys differ.
    REFUSAL = bytes(_PROOF_BYTES)

    def __init__(self, key: bytes) -> None:
        self._key, self._nonce = key, os.urandom(_NONCE_BYTES)
        self.challenge = GREETING + self._nonce

    def check(self, response: bytes) -> Signer:
        """Returns the connection's signer if the client has proved the key, and raises if not."""
        if not response.startswith(GREETING):
            raise ProtocolError("it is not dsrun")
        nonce, proof = response[len(GREETING) : -_PROOF_BYTES], response[-_PROOF_BYTES:]
        signer = Signer.derive(self._key, self._nonce, nonce, is_server=True)
        signer.check_proof(proof)
        return signer


def tls_token(key: bytes) -> bytes:
    """The token that a client must show before a server starts TLS with it.

    Without it a stranger would get the certificate, with which it could test guesses at the key.
    """
    return hmac.digest(key, START_TLS, "sha256")[:TOKEN_BYTES]


def host_token() -> bytes:
    """A hash of this host's identity, by which a server tells whether a client is on its host."""
    return hashlib.sha256(network.identity().encode()).digest()[:TOKEN_BYTES]


def greet_coordinator(stream: network.Stream, key: bytes, deadline: float) -> bytes:
    """Opens the handshake with the coordinator, and returns its answer: GREETING or START_TLS."""
    stream.sendall(GREETING + tls_token(key) + host_token(), socket.MSG_NOSIGNAL)
    return network.receive(stream, len(GREETING), deadline)


def greet(stream: network.Stream, deadline: float) -> bytes:
    """Sends the client's greeting, and returns the server's."""
    stream.sendall(GREETING, socket.MSG_NOSIGNAL)
    return network.receive(stream, len(GREETING), deadline)


def prove(stream: network.Stream, greeting: bytes, key: bytes, deadline: float) -> Signer:
    """Checks the server's `greeting`, reads its nonce, and sends the client's nonce and proof.

    The server has proved nothing yet, so `await_proof` must follow.
    """
    if greeting != GREETING:
        raise ProtocolError("another program, or another version of dsrun, has its port")
    theirs, nonce = network.receive(stream, _NONCE_BYTES, deadline), os.urandom(_NONCE_BYTES)
    signer = Signer.derive(key, theirs, nonce, is_server=False)
    stream.sendall(nonce + signer.proof(), socket.MSG_NOSIGNAL)
    return signer


def await_proof(stream: network.Stream, signer: Signer, deadline: float) -> None:
    """Reads the server's proof, and raises RefusedError unless it holds the key."""
    signer.check_proof(network.receive(stream, _PROOF_BYTES, deadline))
