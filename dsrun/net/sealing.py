"""Encrypts a service's key for one process, so that it can cross MPI's or srun's open channels.

Each process has an X25519 key pair for as long as it runs. The key travels under AES-GCM, with the
secret that the sender's and the receiver's pairs have in common.
"""

from __future__ import annotations

import hashlib
import os
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# Made on import, which runs once even if two threads race for it; functools.cache would make two.
_PRIVATE_KEY = X25519PrivateKey.generate()


def public_key() -> str:
    """This process's public key, which a sender needs for `sealed`."""
    return _PRIVATE_KEY.public_key().public_bytes_raw().hex()


def sealed(config: dict[str, Any], receiver: str) -> dict[str, Any]:
    """A config's JSON values, with the service's key encrypted for the `receiver`'s public key."""
    nonce = os.urandom(12)
    secret = _cipher(receiver).encrypt(nonce, bytes.fromhex(config["key"]), None)
    return {**config, "key": [public_key(), nonce.hex(), secret.hex()]}


def opened(config: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `sealed`, in the process that it was sealed for."""
    sender, nonce, secret = config["key"]
    key = _cipher(sender).decrypt(bytes.fromhex(nonce), bytes.fromhex(secret), None)
    return {**config, "key": key.hex()}


def _cipher(other: str) -> AESGCM:
    """The cipher that this process shares with the owner of the `other` public key."""
    shared = _PRIVATE_KEY.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(other)))
    return AESGCM(hashlib.sha256(shared).digest())
