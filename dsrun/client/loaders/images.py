"""Gets runners from the images on the service's hosts, and makes an image where there is none."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Protocol

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders.providers import setup_error
from dsrun.client.loaders.service import Images, LoaderService
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import PipelineError
from dsrun.net.channel import Channel
from dsrun.net.messages.data import (
    LoadFailed,
    NoImage,
    OpenImage,
    OpenLoader,
    Packed,
    Ready,
    RunnerStarted,
)
from dsrun.net.messages.status import WorkerInfo

_TRIES = 3
_KEPT_BYTES, _LARGE_BYTES = 16 << 20, 100 << 20


class Packer(Protocol):
    """The process that pickles a pass's task and sends it. Its methods raise PipelineError."""

    def await_code(self) -> None:
        """Until the task and its code are known to travel."""

    def await_payload(self) -> Packed: ...
    def deliver(self, channel: Channel) -> Ready | LoadFailed: ...
    def close(self) -> None: ...


class MakesPackers(Protocol):
    """The trainer as it was when a pass began."""

    def packer(self, key: bytes, whole: list[str]) -> Packer: ...


class CannotTravelError(PipelineError):
    """No host can get this task."""


class SetupDiedError(ConnectionError):
    """An image has ended while it was loading the payload."""


def host_of(worker: WorkerInfo) -> str:
    """Workers with the same one share an image."""
    return f"{worker.host}/{worker.route.network}"


class HostImages:
    """For one pass. Work that has begun outlasts that, or short passes would never get an image."""

    def __init__(self, service: LoaderService, trainer: MakesPackers) -> None:
        self.packed: Packed | None = None
        self._service, self._trainer = service, trainer
        self._starting = threading.Lock()
        self._packer: tuple[bytes, Packer] | None = None  # With the key that it signs with.
        self._images: Images | None = None
        self._key = b""  # That the payload was signed with.
        self._users: set[object] = set()
        self._is_closed = self._may_rest = False

    def await_code(self, config: TfDataServiceConfig) -> None:
        with self._in_use():
            if self._key != config.key:
                self._packer_for(config).await_code()

    def other_versions(self, worker: WorkerInfo) -> str:
        return self._images.other_versions.get(host_of(worker), "") if self._images else ""

    def open_runner(
        self, config: TfDataServiceConfig, connection: WorkerConnection, name: str, previous: str
    ) -> tuple[Channel, RunnerStarted]:
        with self._in_use():
            images, host = self._images, host_of(connection.worker)
            if not images or self._key != config.key:
                _, _, images = self._payload(config)
            for _ in range(_TRIES):
                built = len(images.channels[host])
                channel = connection.open(config, OpenLoader(name, previous, images.name))
                started = connection.expect(channel, RunnerStarted, NoImage)
                if isinstance(started, RunnerStarted):
                    return channel, started
                packer, packed, images = self._payload(config)
                with images.turns[host]:
                    if built >= len(images.channels[host]):  # Or it has just been built.
                        self._build(config, connection.worker, packer, packed, images)
            raise SetupDiedError("its image keeps ending")

    def prepare(self, config: TfDataServiceConfig, worker: WorkerInfo) -> None:
        """Build the host's first image of this payload, whether or not the pass is still on."""
        with self._in_use():
            packer, packed, images = self._payload(config)
            with images.turns[host_of(worker)]:
                if host_of(worker) not in images.other_versions:
                    self._build(config, worker, packer, packed, images)

    def rest(self) -> None:
        """Every known host has its image. A packer that holds a large pickle is then ended."""
        with self._in_use():
            self._may_rest = bool(self.packed and self.packed.size_bytes > _KEPT_BYTES)

    def close(self) -> None:
        self._is_closed = True
        if not self._users:
            packer, self._packer, self._images = self._packer, None, None
            if packer:
                packer[1].close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._users.add(user := object())
        try:
            yield
        finally:
            self._users.remove(user)
            if self._is_closed:
                self.close()
            elif self._may_rest:
                with self._starting:
                    if (packer := self._packer) and not self._users:
                        self._packer = None
                        packer[1].close()

    def _packer_for(self, config: TfDataServiceConfig) -> Packer:
        with self._starting:
            if not self._packer or self._packer[0] != config.key:
                with self._service.packing:  # An earlier pass may still be at it.
                    if self._is_closed:
                        raise ConnectionAbortedError("the pass has ended")
                self._packer = config.key, self._trainer.packer(config.key, [*self._service.whole])
            return self._packer[1]

    def _payload(self, config: TfDataServiceConfig) -> tuple[Packer, Packed, Images]:
        service, packer = self._service, self._packer_for(config)
        with service.packing:
            packed = packer.await_payload()
            if packed is not self.packed or not self._images:
                is_same = service.images and service.images.content == packed.name
                self._images = service.images = service.images if is_same else Images(packed.name)
                self.packed, self._key = packed, config.key
            assert self._images
        if packed.size_bytes > _LARGE_BYTES:
            service.warn(
                f"The dataset takes {packed.size_bytes >> 20} MB as a pickle, which is made for "
                "each pass. Keep the data in NumPy arrays or tensors, or load it in the workers."
            )
        return packer, packed, self._images

    def _build(
        self,
        config: TfDataServiceConfig,
        worker: WorkerInfo,
        packer: Packer,
        packed: Packed,
        images: Images,
    ) -> None:
        where = f"host {worker.host}"
        connection = WorkerConnection(worker, functools.partial(setup_error, where=where))
        channel = connection.open(config, OpenImage(images.name, packed.template, packed.preload))
        connection.expect(channel, RunnerStarted)
        try:
            if isinstance(answer := packer.deliver(channel), LoadFailed):
                raise setup_error(answer.failure, where)
        except BaseException:
            connection.close()
            raise
        images.channels[host_of(worker)].append(channel)
        images.other_versions[host_of(worker)] = ", ".join(
            f"{name} {theirs} in place of {packed.versions[name]}"
            for name, theirs in answer.versions.items()
            if theirs != packed.versions[name]
        )
        for path in answer.copied:
            self._service.warn(
                f"{path} is missing or differs on {where}, so each loader there gets a copy in "
                "memory. Put the file on that host, or on a file system that it shares."
            )
