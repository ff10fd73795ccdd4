"""Providers start the runners that a loader's schedulers ask for, and say which workers to use.

A *runner* is a process that makes *splits*, which are pieces of a loader's work. It runs on one of
the service's workers, or in a fork of the trainer. A *pool* is the runners of one pass over the
data, and the *payload* is the serialized task that each of them needs.

This module has the base class, and the provider for TensorFlow. The provider for the user's Python,
in `checked`, also uses forks, and compares each host's answers with theirs. The hooks that do
nothing here are for that one.
"""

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
    """The base of all providers. Several pools may share one, and all wait on its `changed`."""

    def __init__(self, service: LoaderService, codec: Codec) -> None:
        self.service, self.codec = service, codec
        self.changed = threading.Condition()
        self.sides = Sides()  # Whether forks and workers may be used. By default, only workers are.
        self.is_closed = False

    @property
    def may_share_memory(self) -> bool:
        """Whether the dataset may hold shared memory, which the trainer can write during a pass."""
        return False

    def workers(self) -> list[WorkerInfo] | None:
        """The workers that may be used, or None while that is not known."""
        return self.service.workers()

    def open(self, runner: Runner, connection: WorkerConnection) -> tuple[Channel, RunnerStarted]:
        """Starts a runner. Returns its channel, and how the one before it ended if that died."""
        raise NotImplementedError

    def load(self, runner: Runner, channel: Channel) -> None:
        """Sends a new runner its task. This default is for runners that start with it loaded."""

    def check(self) -> None:
        """Raises if waiting for the service has become pointless."""
        self.service.check()

    def check_with(self, first: Sequence[Probe]) -> None:
        """Sets the trial requests that a host must answer as a fork does, before it is used."""

    def on_made(self, runner: Runner, split: Split, value: Any) -> None:
        """Looks at a split's value, in the thread that received it, before the program has it."""

    def is_recalled(self) -> bool:
        """Whether what the service has made, and the program has not taken, must be made again."""
        return False

    def close(self) -> None:
        """Marks it as closed. Takes no lock, since the garbage collector may call it anywhere."""
        self.is_closed = True


class SelfLoadingRunners(RunnerProvider):
    """Provides runners that each load the payload themselves.

    That is for TensorFlow, whose threads would not survive a fork from a loaded process.
    """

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
    """The exception that the trainer raises where a runner could not load its task."""
    return failures.rebuild(failure, "Setting up the loader", where)
