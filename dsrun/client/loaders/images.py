"""Gets runners from the images on the service's hosts, and makes an image where there is none.

A loader's *task* is its dataset and the code that loads a batch, and the *payload* is that task as
a pickle, signed with the service's key. A *packer* is a fork of the trainer that makes the payload
and sends it. An *image* is a process on one of the service's hosts that has loaded the payload.
*Runners*, the processes that make batches, are forks of an image, so a host holds the dataset only
once. A *pass* is one iterator's reading of the dataset.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from dsrun.client.connection import WorkerConnection
from dsrun.client.loaders.providers import setup_error
from dsrun.client.loaders.service import Images, LoaderService
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import PipelineError
from dsrun.net import blobs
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
from dsrun.net.payload import Region

_TRIES = 3  # To get a runner from an image that keeps ending.
# A region of shared memory up to this size is sent again to runners that outlast a pass.
_RESENT_BYTES = 1 << 16
# A packer with a larger payload than the first is ended early, to free its memory. A payload larger
# than the second gets a warning.
_KEPT_BYTES, _LARGE_BYTES = 16 << 20, 100 << 20


class Packer(Protocol):
    """The process that pickles a pass's task and sends it. Its methods raise PipelineError."""

    def await_code(self) -> None:
        """Waits until the task and its code are known to be picklable."""

    def await_payload(self) -> Packed: ...
    def deliver(self, channel: Channel) -> Ready | LoadFailed: ...
    def close(self) -> None: ...


class MakesPackers(Protocol):
    """The trainer as it was when a pass began.

    Its `packer` signs with `key`, and sends the user's modules that are named in `whole` with all
    of their globals, and not only with those that the task seems to need.
    """

    def packer(self, key: bytes, whole: list[str]) -> Packer: ...


class CannotTravelError(PipelineError):
    """This task can't be pickled, so no host can get it."""


class SetupDiedError(ConnectionError):
    """An image has ended while it was loading the payload."""


def host_of(worker: WorkerInfo) -> str:
    """Names a worker's host. Workers with the same name share an image."""
    return f"{worker.host}/{worker.route.network}"


class HostImages:
    """Builds and uses the hosts' images for one pass.

    A build that has begun goes on after the pass has ended. Otherwise a loader whose passes are
    shorter than a build would never get an image.
    """

    def __init__(self, service: LoaderService, trainer: MakesPackers) -> None:
        self.packed: Packed | None = None  # The payload's description, once it is pickled.
        self._service, self._trainer = service, trainer
        self._starting = threading.Lock()  # Held while the packer is started or retired.
        self._packer: tuple[bytes, Packer] | None = None  # With the key that it signs with.
        self._images: Images | None = None
        self._key = b""  # The key that the present payload was signed with.
        self._users: set[object] = set()  # A token for each open `_in_use` block.
        self._is_closed = self._may_retire = False

    def await_code(self, config: TfDataServiceConfig) -> None:
        """Waits until the task is known to be picklable, or raises CannotTravelError."""
        with self._in_use():
            if self._key != config.key:  # Otherwise the payload has been pickled already.
                self._packer_for(config).await_code()

    def other_versions(self, worker: WorkerInfo) -> str:
        """Lists, for a message, the packages of which that host has another version."""
        return self._images.other_versions.get(host_of(worker), "") if self._images else ""

    def open_runner(
        self, config: TfDataServiceConfig, connection: WorkerConnection, name: str, previous: str
    ) -> tuple[Channel, RunnerStarted]:
        """Has a worker fork a runner from its host's image, which is built if it is missing.

        `name` is the new runner's, and `previous` that of the one which it replaces.
        """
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
                    # Unless another thread has built an image there since this one asked.
                    if built >= len(images.channels[host]):
                        self._build(config, connection.worker, packer, packed, images)
            raise SetupDiedError("its image keeps ending")

    def prepare(self, config: TfDataServiceConfig, worker: WorkerInfo) -> None:
        """Builds the host's first image of this payload, whether or not the pass is still on."""
        with self._in_use():
            packer, packed, images = self._payload(config)
            with images.turns[host_of(worker)]:
                # `_build` gives every host an entry there, so this host has had no image yet.
                if host_of(worker) not in images.other_versions:
                    self._build(config, worker, packer, packed, images)

    def retire_packer(self) -> None:
        """Lets a packer that holds a large pickle end, now that every known host has its image."""
        with self._in_use():
            self._may_retire = bool(self.packed and self.packed.size_bytes > _KEPT_BYTES)

    def close(self) -> None:
        """Ends the packer, as soon as no thread is using it."""
        self._is_closed = True
        if not self._users:
            packer, self._packer, self._images = self._packer, None, None
            if packer:
                packer[1].close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """Keeps the packer alive for this block. The last user ends it, if it is due to end."""
        self._users.add(user := object())
        try:
            yield
        finally:
            self._users.remove(user)
            if self._is_closed:
                self.close()
            elif self._may_retire:
                with self._starting:
                    if (packer := self._packer) and not self._users:
                        self._packer = None
                        packer[1].close()

    def _packer_for(self, config: TfDataServiceConfig) -> Packer:
        """The packer that signs with this service's key. It is started if there is none."""
        with self._starting:
            if not self._packer or self._packer[0] != config.key:
                # This waits for an earlier pass that is still pickling.
                with self._service.packing:
                    if self._is_closed:
                        raise ConnectionAbortedError("the pass has ended")
                self._packer = config.key, self._trainer.packer(config.key, [*self._service.whole])
            return self._packer[1]

    def _payload(self, config: TfDataServiceConfig) -> tuple[Packer, Packed, Images]:
        """Waits for the payload, and returns its packer, its description and its images.

        If the payload's hash is the same as in the last pass, that pass's images are reused.
        """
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
        """Starts an image on a worker's host, and has the packer send it the payload.

        It notes the packages of which the host has other versions, and warns of files that had to
        be copied there.
        """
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


class SharedRegions:
    """Watches a dataset's shared memory for writes, which the images' copies would miss.

    Each region is given as its address, its size and its name, which is a hash of the content that
    the hosts have.
    """

    def __init__(self, regions: Sequence[tuple[int, int, str]] = ()) -> None:
        self._regions = [Region(*region) for region in regions]

    def have_changed(self) -> bool:
        return any(map(_has_changed, self._regions))

    def are_too_large_to_update(self) -> bool:
        """Whether a region has changed that is too large to be sent again."""
        return any(one.size > _RESENT_BYTES and _has_changed(one) for one in self._regions)

    def updates(self) -> list[bytes]:
        """Returns the regions' contents to be sent again, and counts them as what the hosts have.

        An entry is empty where its region is too large to be sent.
        """
        contents = [one.read() if one.size <= _RESENT_BYTES else b"" for one in self._regions]
        self._regions = [
            region._replace(name=blobs.name_of([content])) if content else region
            for region, content in zip(self._regions, contents)
        ]
        return contents


def _has_changed(region: Region) -> bool:
    """Whether a region's content differs from its hash. One that was unmapped has not changed."""
    return bool(content := region.read()) and blobs.name_of([content]) != region.name
