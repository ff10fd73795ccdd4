"""Takes an encrypted service's key over a line that others may read: MPI's, or srun's.

The receiver has a key pair for as long as it runs, and the key travels under RSA-OAEP.
"""

from __future__ import annotations

from typing import Any

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

_OAEP = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)

# Made on import, which runs once even if two threads race for it; functools.cache would make two.
# That takes a tenth of a second, so import this module only where a service is encrypted.
_PRIVATE_KEY = rsa.generate_private_key(65537, 2048)


def public_key() -> str:
    forms = serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    return _PRIVATE_KEY.public_key().public_bytes(*forms).decode()


def sealed(config: dict[str, Any], receiver: str) -> dict[str, Any]:
    """A config's JSON values, with a key that only the process of that public key can read."""
    public = serialization.load_pem_public_key(receiver.encode())
    assert isinstance(public, rsa.RSAPublicKey)
    return {**config, "key": public.encrypt(bytes.fromhex(config["key"]), _OAEP).hex()}


def opened(config: dict[str, Any]) -> dict[str, Any]:
    return {**config, "key": _PRIVATE_KEY.decrypt(bytes.fromhex(config["key"]), _OAEP).hex()}
