"""Decides about a gateway's connections that prove no key, by who has made them."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import threading
from collections.abc import Callable

from dsrun.errors import DsrunError
from dsrun.net import callers
from dsrun.net.messages.access import Caller
from dsrun.net.refusals import Refusals
from dsrun.process import threads

_MOST_EACH = 128  # Connections of one host that wait.
_MOST_HOSTS = 256

# Says why each caller must be refused, or "". They all come from one address.
Judge = Callable[[list[Caller]], list[str]]


@dataclasses.dataclass
class _Waiting:
    sock: socket.socket
    caller: Caller
    let_in: Callable[[socket.socket], None]


class _Queue:
    """Gives `settle` all of one host's connections at once, so that a flood costs few questions."""

    def __init__(
        self,
        settle: Callable[[list[_Waiting]], None],
        refusals: Refusals,
        on_error: Callable[[Exception], object],
    ) -> None:
        self._settle, self._refusals = settle, refusals
        self._by_host: dict[str, list[_Waiting]] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        threads.start("screening", self._run, on_error)

    def put(self, waiting: _Waiting) -> None:
        host = waiting.caller.host
        with self._changed:
            has_room = host in self._by_host or len(self._by_host) < _MOST_HOSTS
            if has_room and len(own := self._by_host.setdefault(host, [])) < _MOST_EACH:
                own.append(waiting)
                return self._changed.notify()
        waiting.sock.close()
        self._refusals.note(host, "it opens too many connections")

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._by_host or self._is_closed)
                if not self._by_host:
                    return
                batch = self._by_host.pop(next(iter(self._by_host)))
            self._settle(batch)


class Screening:
    """This user's own connections on this host never wait for `judge`, which may be slow."""

    def __init__(
        self, judge: Judge, refusals: Refusals, on_error: Callable[[Exception], object]
    ) -> None:
        self._judge, self._refusals = judge, refusals
        self._local = _Queue(self._identify, refusals, on_error)
        self._others = _Queue(self._ask, refusals, on_error)

    def screen(
        self, sock: socket.socket, caller: Caller, let_in: Callable[[socket.socket], None]
    ) -> None:
        """Takes `sock` over. `let_in` must not wait."""
        queue = self._local if callers.may_be_local(caller) else self._others
        queue.put(_Waiting(sock, caller, let_in))

    def close(self) -> None:
        self._local.close()
        self._others.close()

    def _identify(self, batch: list[_Waiting]) -> None:
        callers.identify([waiting.caller for waiting in batch])
        owner = callers.this_user()
        for waiting in batch:
            if waiting.caller.user == owner:
                _admit(waiting)
            else:
                self._others.put(waiting)

    def _ask(self, batch: list[_Waiting]) -> None:
        with contextlib.suppress(DsrunError):  # The agent notices a lost coordinator by itself.
            for waiting, reason in zip(batch, self._judge([each.caller for each in batch])):
                if reason:
                    self._refusals.note(waiting.caller.label, reason)
                else:
                    _admit(waiting)
        for waiting in batch:
            waiting.sock.close()


def _admit(waiting: _Waiting) -> None:
    with waiting.sock, contextlib.suppress(OSError):
        if not callers.has_left(waiting.sock):
            waiting.let_in(waiting.sock.dup())
