"""The bytes between a client and the coordinator.

    both: GREETING      coordinator: nonce      client: nonce, proof      coordinator: proof

Then requests and replies alternate. Each is a 4-byte length, a signature and a JSON object.
Proofs and signatures are HMACs under a key made from the service's key and both nonces, so the
key never travels and nothing recorded can be played again. Nothing is encrypted.
"""

from __future__ import annotations

import hmac
import json
import struct
from typing import Any

from dsrun import errors

GREETING = b"dsrun 1\n"
NONCE_BYTES = 32
PROOF_BYTES = 32
HEADER = struct.Struct(f"!I{PROOF_BYTES}s")
MAX_MESSAGE_BYTES = 4 << 20

_ERRORS = (errors.ConfigError, errors.PipelineError, errors.ServiceUnavailableError)


class ProtocolError(Exception):
    """The other side does not follow this protocol."""


class RefusedError(ProtocolError):
    """The other side does not hold the key, or does not admit this host."""


class Signer:
    """One side of one session."""

    def __init__(self, key: bytes, server_nonce: bytes, client_nonce: bytes, *, server: bool):
        self._key = hmac.digest(key, GREETING + server_nonce + client_nonce, "sha256")
        self._own, self._other = (b"S", b"C") if server else (b"C", b"S")
        self._sent = self._received = 0

    def proof(self) -> bytes:
        return self._sign(self._own, 0, b"")

    def check_proof(self, proof: bytes) -> None:
        if not hmac.compare_digest(proof, self._sign(self._other, 0, b"")):
            raise RefusedError("it holds another key, or does not allow this host")

    def pack(self, message: dict[str, Any]) -> bytes:
        body = json.dumps(message, separators=(",", ":")).encode()
        if len(body) > MAX_MESSAGE_BYTES:
            raise errors.DsrunError(
                f"A message of {len(body):,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}."
            )
        self._sent += 1
        return HEADER.pack(len(body), self._sign(self._own, self._sent, body)) + body

    def unpack(self, header: bytes, body: bytes) -> dict[str, Any]:
        self._received += 1
        expected = self._sign(self._other, self._received, body)
        if not hmac.compare_digest(HEADER.unpack(header)[1], expected):
            raise ProtocolError("a message has a wrong signature")
        try:
            message = json.loads(body)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise ProtocolError("a message is not a JSON object")
        return message

    def _sign(self, side: bytes, number: int, body: bytes) -> bytes:
        # hmac.digest() would give up the interpreter lock, and getting it back costs far more.
        return hmac.new(self._key, side + number.to_bytes(8, "big") + body, "sha256").digest()


def body_length(header: bytes) -> int:
    length: int = HEADER.unpack(header)[0]
    if length > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message of {length:,} bytes is over the limit")
    return length


def error_reply(error: errors.DsrunError) -> dict[str, Any]:
    kind = next((kind for kind in _ERRORS if isinstance(error, kind)), errors.DsrunError)
    return {"error": kind.__name__, "message": str(error)}


def result_of(reply: dict[str, Any]) -> dict[str, Any]:
    """A reply's result, or else the handler's error, raised again."""
    if "error" in reply:
        kind = next((k for k in _ERRORS if k.__name__ == reply["error"]), errors.DsrunError)
        raise kind(reply["message"])
    result: dict[str, Any] = reply["result"]
    return result
