"""A loader's connection to the service, and what its passes have found out so far.

A *pass* is one iterator's reading of the data. *Runners* are the processes that make the batches,
on the service's workers or in forks of the trainer. The *payload* is the loader's dataset and code
as a pickle. A *session* is the connection to the service's coordinator, which lists the workers.
"""

from __future__ import annotations

import collections
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable

from dsrun.client.loaders.pace import BatchPlanner
from dsrun.client.loaders.runner_count import RunnerCount
from dsrun.client.session import TrainerSession
from dsrun.client.target import ALONE, Target
from dsrun.config import offload_options
from dsrun.config.placement import Placement
from dsrun.errors import DsrunError, ServiceUnavailableError
from dsrun.net.buffers import BufferPool
from dsrun.net.channel import Channel
from dsrun.net.messages.status import WorkerInfo
from dsrun.net.messages.trainers import Meter
from dsrun.process import threads

log = logging.getLogger("dsrun")

BATCHES_PER_CHECK = 100  # One in so many of the service's batches is compared with a fork's.
_LOOK_S = 0.5  # The time between two checks of the session.
_FIRST_ANSWER_S = 5.0  # Without a session after this long, the service counts as having no workers.
_UNKNOWN_TIMEOUT_S = 60.0  # Stands for the service's timeout until its config is known.


class Images:
    """The record of one payload's images, which last as long as it holds their `channels`.

    An image is a process on one of the service's hosts that has loaded the payload, and forks
    runners.
    """

    def __init__(self, content: str) -> None:
        """`content` is the payload's hash. The workers know the images by a random `name`."""
        self.content, self.name = content, secrets.token_hex(16)
        self.channels: dict[str, list[Channel]] = collections.defaultdict(list)  # By host.
        # For each host that has had an image, a text that lists its packages of other versions.
        self.other_versions: dict[str, str] = {}
        # For each host, a lock that is held while an image is built there.
        self.turns: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)


class LoaderService:
    """Keeps a loader's session with the coordinator, and all that lasts from pass to pass.

    A loader that `outlasts` the service can go on in forks of the trainer. It never waits for the
    service or raises without it, and a thread looks for its return.
    """

    def __init__(
        self,
        find: Callable[[], Target],
        name: str | None,
        *,
        outlasts: bool = False,
        session: TrainerSession | None = None,
    ) -> None:
        """`find` looks up the service and this rank. `name` is the loader's, for messages.

        Without a `session` to use, it opens its own: in a thread if it `outlasts` the service, and
        otherwise in `begin_pass`.
        """
        self.name, self.outlasts, self.session = name, outlasts, session
        self.meter = session.meter if session else Meter()
        self.buffers = session.buffers if session else BufferPool()
        self.absence = ""  # Why the service can't be used at the moment.
        self.images: Images | None = None  # The images of the latest payload.
        self.packing = threading.Lock()  # Held while a pass's payload is pickled.
        # The user's modules of which a runner has lacked a global. Later payloads hold all of
        # theirs.
        self.whole: set[str] = set()
        self.distrusted: dict[str, str] = {}  # Why, for each host that has given a wrong batch.
        self.can_fork = True  # Cleared once a fork of the trainer has hung.
        self.cannot_travel = False  # The latest pass's dataset or code could not be pickled.
        self.batches_to_a_check: float = BATCHES_PER_CHECK  # Counts down to the next check.
        self.planner, self.runner_count = BatchPlanner(), RunnerCount()
        self.pid = os.getpid()
        self._find, self._target = find, find() if session else None
        self._warned: set[str] = set()
        self._wake, self._is_closed = threading.Event(), False
        # `_wanted_at` is when `workers` was last called, which shows whether a pass is under way.
        self._made_at = self._wanted_at = time.monotonic()
        self._has_told_of_absence = False
        # The launcher has started this program before its service, so an absence at first is
        # normal.
        self._is_early = offload_options.from_environment().is_early
        if outlasts:
            threads.start("service", self._keep_connected, self._note_absence)

    @property
    def place(self) -> Placement:
        """This rank's place among the ranks that divide the same workers.

        A service with several dispatchers has already divided its workers into groups. A rank then
        uses all of its group's workers, as if it were alone.
        """
        target = self._target
        return target.place if target and target.config.dispatchers == 1 else ALONE

    @property
    def timeout_s(self) -> float:
        return self._target.config.timeout if self._target else _UNKNOWN_TIMEOUT_S

    def begin_pass(self) -> None:
        """Looks up the service and the rank again, since either may have changed."""
        if self.outlasts:
            self._wake.set()
        else:
            self._connect()

    def workers(self) -> list[WorkerInfo] | None:
        """The service's workers. There are none while the service is absent.

        The result is None during the first few seconds, until the service has answered or failed
        to. It warns once each time that the service goes away.
        """
        self._wanted_at, absence = time.monotonic(), self.absence
        if absence and not (self._has_told_of_absence or (self._is_early and not self.session)):
            self.meter.note = f"The service was not there. {absence}"
            log.warning(
                "The loader of %s goes on here until the service is back. %s", self.name, absence
            )
        self._has_told_of_absence = bool(absence)
        if self.session and not absence:
            return self.session.workers()
        return [] if absence or self._wanted_at > self._made_at + _FIRST_ANSWER_S else None

    def check(self) -> None:
        """Raises if waiting for the service has become pointless."""
        if self.absence:
            raise ServiceUnavailableError(self.absence)
        if self.session:
            self.session.check()

    def hurry(self) -> None:
        """Asks the coordinator for the workers now, since one of them seems lost."""
        if self.session:
            self.session.hurry()

    def warn(self, text: str) -> None:
        """Logs a warning, unless this loader has logged the same before."""
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)

    def close(self) -> None:
        """Ends the session. Takes no lock, since the garbage collector may call it anywhere."""
        self._is_closed, self.images, self.buffers = True, None, BufferPool()
        if self.session:
            self.session.close()

    def _connect(self) -> None:
        """Opens a new session, unless the present one is sound and leads to the same service."""
        target, old = self._find(), self.session
        if not (old and target == self._target and old.is_sound):
            name = self.name or target.place.job_id
            self.session = TrainerSession(target, name, meter=self.meter, waits=not self.outlasts)
            self._target = target
            if old:
                old.close()

    def _keep_connected(self) -> None:
        """Checks the session twice a second, until the loader is closed.

        It connects at the start of each pass, and keeps trying while a pass is without the service.
        """
        is_due = True
        while not self._is_closed:
            try:
                if is_due or (self.absence and time.monotonic() - self._wanted_at < 2 * _LOOK_S):
                    self._connect()
                if self.session:
                    self.session.check()
                    self.absence = ""
            except DsrunError as error:
                self._note_absence(error)
            is_due = self._wake.wait(_LOOK_S)
            self._wake.clear()
        self.close()

    def _note_absence(self, error: Exception) -> None:
        self.absence = str(error)
