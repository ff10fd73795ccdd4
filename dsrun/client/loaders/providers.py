"""Where a stream's runners come from. The plain kind loads its payload in each one."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders.probes import Probe
from dsrun.client.loaders.service import LoaderService
from dsrun.client.loaders.splits import Runner, Sides, Split
from dsrun.errors import PipelineError
from dsrun.net import failures
from dsrun.net.channel import Channel
from dsrun.net.codec import Codec
from dsrun.net.messages.data import Failure, LoadFailed, OpenLoader, RunnerStarted
from dsrun.net.messages.status import WorkerInfo
from dsrun.net.payload import TaskPayload


class RunnerProvider:
    """Several streams may share one. All of their schedulers wait on `changed`."""

    def __init__(self, service: LoaderService, codec: Codec) -> None:
        self.service, self.codec = service, codec
        self.changed = threading.Condition()
        self.sides = Sides()
        self.is_closed = False

    @property
    def may_share_memory(self) -> bool:
        return False

    def workers(self) -> list[WorkerInfo] | None:
        """Those that may be used, or None while that is not known."""
        return self.service.workers()

    def open(self, runner: Runner, connection: WorkerConnection) -> tuple[Channel, RunnerStarted]:
        """The channel to a new runner, and the end of the one before if that died."""
        raise NotImplementedError

    def load(self, runner: Runner, channel: Channel) -> None:
        """Set a new runner up, unless it does that by itself and then says Ready."""

    def check(self) -> None:
        """Raise where waiting has become pointless."""
        self.service.check()

    def check_with(self, first: Sequence[Probe]) -> None:
        """Gives the probes that a host has to answer as a fork of the trainer does."""

    def on_made(self, runner: Runner, split: Split, value: Any) -> None:
        """Called in the link's thread, before the program can change the value."""

    def is_recalled(self) -> bool:
        """Whether what the service has made, and the program has not taken, must be made again."""
        return False

    def close(self) -> None:
        """Takes no lock, because the garbage collector may call it in any thread."""
        self.is_closed = True


class SelfLoadingRunners(RunnerProvider):
    """For TensorFlow, whose threads would not survive a fork from an image."""

    def __init__(self, service: LoaderService, payload: TaskPayload) -> None:
        super().__init__(service, payload.codec)
        self._payload = payload

    def open(self, runner: Runner, connection: WorkerConnection) -> tuple[Channel, RunnerStarted]:
        assert self.service.session
        previous = runner.previous.name if runner.previous else ""
        channel = connection.open(self.service.session.config, OpenLoader(runner.name, previous))
        return channel, connection.expect(channel, RunnerStarted)

    def load(self, runner: Runner, channel: Channel) -> None:
        if isinstance(answer := self._payload.send(channel), LoadFailed):
            raise setup_error(answer.failure, runner.where)
        runner.has_loaded = True


def setup_error(failure: Failure, where: str) -> PipelineError:
    return failures.rebuild(failure, "Setting up the loader", where)
