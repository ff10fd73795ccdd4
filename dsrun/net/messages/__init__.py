"""The base classes of the messages between dsrun's processes, and their encoding as JSON.

Every message is a msgspec struct, so mypy checks both ends.

msgspec reads the annotations at run time, and Python 3.9 has no `X | None`, hence `Optional`.
"""

import json
import os
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, Optional, TypeVar, Union, get_args

import msgspec

if TYPE_CHECKING:
    from typing_extensions import Self

Reply = TypeVar("Reply")
_T = TypeVar("_T")
_M = TypeVar("_M", bound="Message")
_Caller = TypeVar("_Caller")

_prepared: set[Any] = set()  # The types that `convert` has met.
_preparing = threading.RLock()
os.register_at_fork(
    before=_preparing.acquire, after_in_parent=_preparing.release, after_in_child=_preparing.release
)


class ProtocolError(ConnectionError):
    """The other side does not follow this protocol."""


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    """A struct that travels with its class's name, so that a receiver can expect several."""


class Call(Message, Generic[Reply]):
    """A request that the coordinator answers with a `Reply`."""

    @classmethod
    def reply_type(cls) -> Any:
        """The type that the subclass has given for `Reply`, as `Status` in `Call[Status]`."""
        return get_args(vars(cls)["__orig_bases__"][0])[0]

    @classmethod
    def handled_by(
        cls, handler: "Callable[[_Caller, Self], Union[Reply, Awaitable[Reply]]]"
    ) -> "Handler":
        """Pairs this call with its handler, so that mypy checks the handler's types."""
        return cls, handler


Handler = tuple[type[Call[Any]], Callable[..., Any]]


class Answer(Message):
    """The reply to a call, or else the class and the text of the DsrunError that it raised."""

    reply: Any = None
    error: Optional[tuple[str, str]] = None


def encode(value: object) -> bytes:
    """A message, or any value with structs in it, as JSON."""
    # msgspec's own encoders refuse the surrogates by which Python holds names that are not UTF-8.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def parse(data: bytes) -> Any:
    """Decodes JSON into plain values. Raises ProtocolError."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise ProtocolError("a message is not JSON") from None


def convert(document: Any, kind: type[_T]) -> _T:
    """Checks parsed JSON against a type, and returns it as that. Raises ProtocolError."""
    if kind not in _prepared:
        # msgspec 0.20, the last for Python 3.9, crashes in a thread that uses a type while another
        # thread prepares it.
        with _preparing:
            msgspec.msgpack.Decoder(kind)
            _prepared.add(kind)
    try:
        return msgspec.convert(document, kind, str_keys=True)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProtocolError(f"a message is malformed: {error}") from None


def tag_of(document: Any) -> str:
    """The name of the class that a parsed message claims to be of."""
    return str(document.get("type")) if isinstance(document, dict) else ""


def one_of(document: Any, *kinds: type[_M]) -> _M:
    """Converts a parsed message to whichever of these kinds it names. Raises ProtocolError."""
    tag = tag_of(document)
    for kind in kinds:
        if kind.__name__ == tag:
            return convert(document, kind)
    raise ProtocolError(f"a message of type {tag!r:.100} was not expected")


def extend(base: msgspec.Struct, kind: type[_T], **fields: object) -> _T:
    """`base` as its subclass `kind`, with these fields added or replaced."""
    return kind(**msgspec.structs.asdict(base) | fields)
