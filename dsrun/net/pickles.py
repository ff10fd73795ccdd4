"""Python objects on their way between trainers and workers.

    MAGIC, signature (32 bytes), Python's major and minor version (a byte each), a cloudpickle

Unpickling runs code, so nothing is unpickled unless it is signed with the service's key.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import io
import marshal
import pickle
import socket
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from dsrun.errors import ConfigError, PipelineError
from dsrun.net.authentication import KEY_VARIABLE, NO_KEY
from dsrun.net.blobs import APART_BYTES
from dsrun.net.own_modules import is_own

_MAGIC = b"dsrun pickle 1\n"
_SIGNED_FROM = len(_MAGIC) + 32
_PYTHON = bytes(sys.version_info[:2])
_IMPORT_STATE = ("__builtins__", "__loader__", "__spec__")
_CACHED: Any = type(functools.cache(len))

_registry_turn = threading.RLock()  # cloudpickle has one list of by-value modules for all threads.


def dumps(
    obj: Any,
    key: bytes,
    substitute: Callable[[Any], Any] | None = None,
    what: str = "",
    apart: list[memoryview] | None = None,
) -> bytes:
    """The user's own classes and functions travel by value, and installed ones by name.

    `substitute` is asked first, as a pickler's `reducer_override`. Errors call the object `what`.
    Large buffers are not copied where they can be added to `apart`. The signature leaves those out.
    """
    check_key(key)
    file = io.BytesIO()
    file.write(_MAGIC.ljust(_SIGNED_FROM) + _PYTHON)

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if apart is None or buffer.raw().nbytes < APART_BYTES:
            return True
        apart.append(buffer.raw())
        return False

    pickler = _CodePickler(file, substitute, stays_inside)
    with _registry_turn:
        try:
            pickler.dump(obj)
        except Exception as error:
            raise PipelineError(_cannot_pickle(obj, what, pickler.seen, error)) from error
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    with file.getbuffer() as view:
        view[len(_MAGIC) : _SIGNED_FROM] = _signature(view, key)
    return file.getvalue()


def loads(
    data: bytes | bytearray | memoryview, key: bytes, apart: Sequence[memoryview] = ()
) -> Any:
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
    file = io.BytesIO(data)
    file.seek(_SIGNED_FROM + 2)
    try:
        return _CodeUnpickler(file, buffers=apart).load()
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


def check_key(key: bytes) -> None:
    if not key or key == NO_KEY:
        raise ConfigError(
            "A service runs Python code only if it has a key to sign that code with. Set "
            f"{KEY_VARIABLE} to the same long random text for the service and its trainers."
        )


def _signature(message: memoryview, key: bytes) -> bytes:
    """Under a key of its own, so that no other signed message passes for a pickle."""
    return hmac.digest(hmac.digest(key, _MAGIC, "sha256"), message[_SIGNED_FROM:], "sha256")


class _CodePickler(cloudpickle.Pickler):
    """Pickles the user's own modules by value, and keeps what it met for error messages."""

    def __init__(
        self,
        file: io.BytesIO,
        substitute: Callable[[Any], Any] | None,
        stays_inside: Callable[[pickle.PickleBuffer], bool],
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=stays_inside)
        self._substitute = substitute
        self.registered: list[types.ModuleType] = []
        self.seen: list[Any] = []
        self._is_own: dict[str, bool] = {}

    def reducer_override(self, obj: Any) -> Any:
        self.seen.append(obj)
        if self._substitute and (reduced := self._substitute(obj)) is not NotImplemented:
            return reduced
        if isinstance(obj, types.CodeType):  # cloudpickle drops the file's name from tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, types.ModuleType):
            if self._travels(obj.__name__):
                # Filled after it is made, because modules may import each other.
                content = {k: v for k, v in vars(obj).items() if k not in _IMPORT_STATE}
                return types.ModuleType, (obj.__name__,), content, None, None, _fill_module
        elif isinstance(obj, (type, types.FunctionType)):
            self._travels(obj.__module__)
        elif type(obj) is _CACHED and (
            obj.__module__ == "__main__" or self._travels(obj.__module__)
        ):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        return super().reducer_override(obj)

    def _travels(self, name: str) -> bool:
        if name not in self._is_own:
            self._is_own[name] = is_own(name)
            if self._is_own[name] and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
        return self._is_own[name]


def _fill_module(module: types.ModuleType, content: dict[str, Any]) -> None:
    vars(module).update(content)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    """pickle would look for a function under functools.cache by name."""
    return functools.lru_cache(**parameters)(function)


class _CodeUnpickler(pickle.Unpickler):
    """Leaves a class as it is when its pickle returns to the process that defined it."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if (module.partition(".")[0], name) != ("cloudpickle", "_class_setstate"):
            return found
        # A class that comes home is the original again. cloudpickle would replace its methods
        # with copies, which no longer see their module's globals.
        return lambda cls, state: cls if _is_defined_here(cls) else found(cls, state)


def _is_defined_here(cls: type) -> bool:
    found: Any = sys.modules.get(cls.__module__)
    for part in cls.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is cls


def _variables(obj: Any) -> dict[str, Any]:
    if not isinstance(obj, types.FunctionType):
        return dict(getattr(obj, "__dict__", {}))
    found = dict(obj.__globals__)
    for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or ()):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def _cannot_pickle(whole: Any, what: str, seen: list[Any], error: Exception) -> str:
    part = seen[-1] if seen else whole
    names = (k for holder in reversed(seen) for k, v in _variables(holder).items() if v is part)
    name = next(names, None)
    what = what or getattr(whole, "__qualname__", f"a {type(whole).__qualname__}")
    return (
        f"Can't send {what} to another process: pickling stopped at a "
        f"{type(part).__module__}.{type(part).__qualname__}"
        f"{f' named {name!r}' if name else ''} ({type(error).__name__}: {error}). Create "
        "locks, connections, files to write and the like on first use, inside the code that needs "
        "them, or leave them out in __getstate__."
    )
