"""A trainer's connections to workers, for tf.data streams and Python loaders alike.

A *channel* is an authenticated connection. A worker hands it to a *runner*, the process that runs
the user's code.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from dsrun.bounded import BoundedDict
from dsrun.errors import ServiceUnavailableError
from dsrun.net import channel as channels
from dsrun.net.calls import Service
from dsrun.net.channel import Channel
from dsrun.net.messages import Message
from dsrun.net.messages.data import Failure, NoRunner
from dsrun.net.messages.status import WorkerInfo

log = logging.getLogger("dsrun")

_M = TypeVar("_M", bound=Message)
_K = TypeVar("_K", bound=Hashable)
_W = TypeVar("_W")
_C = TypeVar("_C")

# The ids of the workers that could not start a runner, and have been warned of.
_warned: BoundedDict[str, bool] = BoundedDict(10_000)


class NoRunnerError(ServiceUnavailableError):
    """A worker can't start a runner for now, so a reader goes on with the others."""


class WorkerConnection:
    """A channel to one worker, which one thread opens and reads, and any thread may close."""

    def __init__(self, worker: WorkerInfo, rebuild: Callable[[Failure], Exception]) -> None:
        """`rebuild` makes the exception that the trainer raises for a runner's failure."""
        self.worker = worker
        self.is_closed = False
        self._rebuild = rebuild
        self._channel: Channel | None = None
        self._on_close: Callable[[], object] | None = None

    def open(self, service: Service, opening: Message) -> Channel:
        """Connect, and send the message that says what for.

        Raises OSError or ServiceUnavailableError.
        """
        self.adopt(channel := channels.connect(self.worker, service))
        channel.send(opening)
        return channel

    def adopt(self, channel: Channel, on_close: Callable[[], object] | None = None) -> None:
        """Use a channel that is already open, and call `on_close` when it is closed.

        Raises ConnectionAbortedError if another thread has closed this connection meanwhile.
        """
        self._channel, self._on_close = channel, on_close
        if self.is_closed:
            self.close()
            raise ConnectionAbortedError("the trainer has closed the connection")

    def expect(self, channel: Channel, *kinds: type[_M]) -> _M:
        """Receive the next message, which must be of one of these kinds.

        A runner's Failure is raised as the exception that `rebuild` makes of it. A worker's
        NoRunner is raised as NoRunnerError, with one warning for each worker.
        """
        message = channel.receive(*kinds, Failure, NoRunner)
        if isinstance(message, NoRunner):
            error = NoRunnerError(
                f"No runner can start for {self.worker.label}. {message.reason} Free memory on "
                "that host, or raise its limits on processes and open files."
            )
            if self.worker.incarnation not in _warned:
                _warned[self.worker.incarnation] = True
                log.warning("%s Until then that worker is left out.", error)
            raise error
        if isinstance(message, Failure):
            raise self._rebuild(message)
        assert isinstance(message, kinds)
        return message

    def close(self) -> None:
        """Close the channel, which also ends the reading thread's wait."""
        self.is_closed = True
        channel, self._channel = self._channel, None
        if channel:
            channel.close()
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close()


class WorkerList(Generic[_K, _C]):
    """The workers that a reader is connected to, kept equal to those that it should be using.

    `by_key` has whatever object the reader keeps for each worker.
    """

    def __init__(self) -> None:
        self.by_key: dict[_K, _C] = {}

    def __len__(self) -> int:
        return len(self.by_key)

    def connections(self) -> Iterable[_C]:
        """The present connections, as a copy that any thread may go through."""
        return self.by_key.copy().values()

    def follow(
        self,
        wanted: Mapping[_K, _W],
        connect: Callable[[_K, _W], _C],
        disconnect: Callable[[_C], object],
    ) -> None:
        """Disconnect from the workers that are not `wanted`, and connect to those that are new."""
        for key in [key for key in self.by_key if key not in wanted]:
            disconnect(self.by_key.pop(key))
        for key, worker in wanted.items():
            if key not in self.by_key:
                self.by_key[key] = connect(key, worker)
