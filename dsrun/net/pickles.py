"""Signed pickles, in which the user's code and objects go from a trainer to the workers.

    MAGIC, signature (32 bytes), Python's major and minor version (a byte each), a pickle

Unpickling runs code, so nothing is unpickled unless it is signed with the service's key.
"""

from __future__ import annotations

import hmac
import io
import pickle
import socket
import sys
from collections.abc import Sequence
from typing import Any

from dsrun.errors import ConfigError, PipelineError
from dsrun.net.authentication import KEY_VARIABLE, NO_KEY

_MAGIC = b"dsrun pickle 1\n"
_SIGNED_FROM = len(_MAGIC) + 32
_PYTHON = bytes(sys.version_info[:2])


class _Unpickler(pickle.Unpickler):
    """Loads a persistent id as the object itself.

    The pickler replaces some objects, such as sets, by a "persistent id" that is really a call
    which rebuilds them. That call has been made by the time `persistent_load` sees its result.
    """

    def persistent_load(self, made: Any) -> Any:
        return made


def new_file() -> io.BytesIO:
    """A file with the header written, to pickle into and then to pass to `signed`."""
    file = io.BytesIO()
    file.write(_MAGIC.ljust(_SIGNED_FROM) + _PYTHON)
    return file


def signed(file: io.BytesIO, key: bytes) -> bytes:
    """Signs what was pickled into a `new_file`, and returns its bytes.

    The signature leaves out any buffers that travel apart.
    """
    with file.getbuffer() as view:
        view[len(_MAGIC) : _SIGNED_FROM] = _signature(view, key)
    return file.getvalue()


def loads(
    data: bytes | bytearray | memoryview, key: bytes, apart: Sequence[memoryview] = ()
) -> Any:
    """Checks a pickle's signature and Python version, and unpickles it with the buffers `apart`.

    Raises ConfigError if the service has no key. Any other failure is a PipelineError that says
    what is wrong on this host.
    """
    check_key(key)
    view, host = memoryview(data), socket.gethostname()
    if not hmac.compare_digest(bytes(view[:_SIGNED_FROM]), _MAGIC + _signature(view, key)):
        raise PipelineError(
            f"Host {host} refuses Python objects that are not signed with the service's key. Use "
            "this service's config, and the same version of dsrun on every host."
        )
    major, minor = view[_SIGNED_FROM : _SIGNED_FROM + 2]
    if bytes([major, minor]) != _PYTHON:
        raise PipelineError(
            f"Host {host} runs Python {_PYTHON[0]}.{_PYTHON[1]} ({sys.executable}), and can't load "
            f"objects from Python {major}.{minor}. Run the service and the trainers with the same "
            "version of Python."
        )
    try:
        return load_own(data, _SIGNED_FROM + 2, apart)
    except PipelineError:
        raise
    except ModuleNotFoundError as error:
        raise PipelineError(
            f"Host {host} has no module {error.name!r}, which the Python code that was sent to it "
            f"needs. Install it for {sys.executable} there, or put it on that process's PYTHONPATH."
        ) from error
    except Exception as error:
        raise PipelineError(
            f"Host {host} can't load the Python objects that were sent to it: "
            f"{type(error).__name__}: {error}. Check that {sys.executable} there has the same "
            "versions of your packages, and can read the files that the objects open."
        ) from error


def load_own(
    data: bytes | bytearray | memoryview, start: int = 0, apart: Sequence[memoryview] = ()
) -> Any:
    """Unpickles from the offset `start` on, with no check.

    Use it only for what this process has made, or found in a signed pickle.
    """
    file = io.BytesIO(data)
    file.seek(start)
    return _Unpickler(file, buffers=apart).load()


def check_key(key: bytes) -> None:
    """Raises ConfigError unless the service has a real key, without which it runs no pickle."""
    if not key or key == NO_KEY:
        raise ConfigError(
            "A service runs Python code only if it has a key to sign that code with. Set "
            f"{KEY_VARIABLE} to the same long random text for the service and its trainers."
        )


def _signature(message: memoryview, key: bytes) -> bytes:
    """Signs under a derived key, so that no other signed message passes for a pickle."""
    return hmac.digest(hmac.digest(key, _MAGIC, "sha256"), message[_SIGNED_FROM:], "sha256")
