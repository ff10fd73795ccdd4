"""Vouches for the connections of TensorFlow's own readers, which can't prove the key.

Only a host's kernel knows who has made a connection. A witness is a thread that holds the key, and
looks that up whenever the coordinator asks. It lasts as long as its process and the service do.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from dsrun.errors import DsrunError
from dsrun.net.messages import Call, Reply
from dsrun.net.messages.access import AwaitInquiries, Caller, User

_INQUIRY_WAIT_S = 5.0  # After this long it tells its hosts' addresses again.
_RECONNECT_S = 0.25


class _Session(Protocol):
    """A connection to the coordinator."""

    source: tuple[str, int]

    def call(self, request: Call[Reply]) -> Reply: ...
    def close(self) -> None: ...


class Host(Protocol):
    """A host whose connections a witness can look up. It `is_here` if this process runs on it."""

    is_here: bool

    def addresses(self) -> list[str]: ...
    def users_of(self, asked: Sequence[Caller]) -> list[User | None]: ...


_running: dict[object, object] = {}  # By name, a token for each witness in this process.
os.register_at_fork(after_in_child=_running.clear)


def begin(name: object, host: Host, connect: Callable[[], _Session], timeout_s: float) -> None:
    """Starts a witness for `host`, and returns once the coordinator knows of it.

    It does nothing if one of this `name` is running. A witness that loses its session tries to
    `connect` again for `timeout_s`.
    """
    if _running.setdefault(name, token := object()) is not token:
        return
    try:
        session = connect()
        source = session.source if host.is_here else None
        asked = session.call(AwaitInquiries(host.addresses(), source, {}, 0))
    except BaseException:
        del _running[name]
        raise

    def answer(asked: dict[int, list[Caller]]) -> None:
        """Answers the coordinator's inquiries until the session ends, and then starts over."""
        with contextlib.closing(session), contextlib.suppress(DsrunError, OSError):
            while True:
                users = iter(host.users_of([*itertools.chain(*asked.values())]) if asked else ())
                answers = {number: [next(users) for _ in some] for number, some in asked.items()}
                asked = session.call(
                    AwaitInquiries(host.addresses(), source, answers, _INQUIRY_WAIT_S)
                )
        _running.pop(name, None)
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline:  # The service may be started again.
            time.sleep(_RECONNECT_S)
            with contextlib.suppress(DsrunError, OSError):
                return begin(name, host, connect, timeout_s)

    threading.Thread(target=answer, args=[asked], name="dsrun-witness", daemon=True).start()
