"""Gets a process from a fork server, and waits for it or kills it.

A fork server has imported the modules of one template, such as "torch", and the host's pool knows
its address.
"""

from __future__ import annotations

import contextlib
import signal
import socket
from collections.abc import Sequence
from typing import cast

from dsrun.errors import DsrunError
from dsrun.net import local, network
from dsrun.net.local import LocalChannel
from dsrun.net.messages.forks import (
    Exited,
    FindForkServer,
    Fork,
    ForkContext,
    Forked,
    ForkFailed,
    ForkServerReady,
)
from dsrun.process import threads, vitals
from dsrun.process.lifeline import Lifeline

_CHECK_S = 0.5
_TIDYING_S = 3.0
_TRIES = 3


class ForkError(DsrunError):
    """No process could be started. The text says why."""


class TemporaryForkError(ForkError):
    """The host may manage later: it is short of processes, memory or descriptors."""


def start_failure(error: Exception) -> ForkFailed:
    """The answer for an error that kept a process from starting. An OSError may pass."""
    reason = f"Can't start a process on {socket.gethostname()}: {error}."
    return ForkFailed(reason, is_temporary=isinstance(error, OSError))


def _as_exception(failure: ForkFailed) -> ForkError:
    return (TemporaryForkError if failure.is_temporary else ForkError)(failure.reason)


def await_import(template: str, context: ForkContext, lost: str = "") -> str:
    """The address of the template's fork server, once that is ready. It is not the `lost` one."""
    try:
        with local.connect(context.pool) as pool:
            pool.send(FindForkServer(template, context, lost))
            answer = pool.receive(ForkServerReady, ForkFailed)
    except OSError as error:
        answer = start_failure(error)
    if isinstance(answer, ForkFailed):
        raise _as_exception(answer)
    assert isinstance(answer, ForkServerReady)
    return answer.address


class Child:
    """A forked process. It and its process group die when this object or its process does."""

    def __init__(
        self, template: str, request: Fork, output: int | None, channels: int = 1, image: str = ""
    ) -> None:
        """Has the process forked, once the template's fork server has done its imports.

        The process writes to the descriptor `output`, and its entry function gets the other ends of
        so many `channels`. An `image` is the address of a fork server to use in place of the
        pool's. Nobody replaces that one, so if it has gone, this raises ConnectionError.
        """

        def find(lost: str = "") -> str:
            return image or await_import(template, cast(ForkContext, request.context), lost)

        lost, outputs = "", [] if output is None else [output]
        for _ in range(_TRIES):  # A fork server can die at any time, and the pool starts another.
            address = find(lost)
            try:
                pairs = [LocalChannel.pair() for _ in range(channels)]
                self.channels: Sequence[LocalChannel] = [near for near, _ in pairs]
                self._lifeline = Lifeline()
                self._server = local.connect(address)
                far_ends = [far.fileno() for _, far in pairs]
                self._server.send(request, [self._lifeline.far_end, *outputs, *far_ends])
                while not self._server.readable(_CHECK_S):
                    find()  # Which ends one that is frozen.
                answer = self._server.receive(Forked, ForkFailed)
            except OSError as error:
                if image and isinstance(error, ConnectionError):
                    raise
                answer = start_failure(error)
                # A killed process hangs up before it has ended, and on a busy core long before.
                # Until then the pool would take it for a running one.
                lost = address if isinstance(error, ConnectionError) else ""
            if isinstance(answer, Forked):
                self.pid = answer.pid
                return
        assert isinstance(answer, ForkFailed)
        raise _as_exception(answer)

    def kill(self) -> None:
        self._lifeline.cut()

    def kill_soon(self) -> None:
        """Gives it a moment to close its generators and files and end, and then kills it."""

        def kill_unless_ended() -> None:
            vitals.await_end(self.pid, _TIDYING_S)
            self.kill()

        threads.start("ending", kill_unless_ended)

    def wait(self) -> Exited:
        """Wait for its end, and end what it has left running. Only one thread may call this."""
        has_server = True
        try:
            while True:
                has_ended = not vitals.is_running(self.pid)
                if has_server and self._server.readable(_CHECK_S):
                    with contextlib.suppress(network.ClosedError):
                        return self._server.receive(Exited)
                    has_server = False
                elif has_ended:  # Its fork server is dead or frozen, and can't say how.
                    return Exited(-signal.SIGKILL)
                elif not has_server:
                    vitals.await_end(self.pid, _CHECK_S)
        finally:
            self.kill()
            self._server.close()
