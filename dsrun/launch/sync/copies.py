"""The copies on all hosts of a launch. Each host becomes ready in its own time."""

from __future__ import annotations

import concurrent.futures
import functools
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from dsrun import logs
from dsrun.errors import DsrunError
from dsrun.launch.hosts import remote_shell
from dsrun.launch.spec import LaunchSpec
from dsrun.launch.sync import contents
from dsrun.launch.sync.host_copy import HostCopy, TreeSizes
from dsrun.logs import LOGGER
from dsrun.process import threads

_CHECKED_AT_ONCE = 64
_COPIED_AT_ONCE = 4  # They share this host's link, and the first should be ready soon.
_PROGRESS_S = 5.0


class Copies:
    """Puts the login of each host that is ready into `spec.logins`."""

    def __init__(self, spec: LaunchSpec) -> None:
        if not shutil.which("rsync"):
            raise DsrunError("--sync needs rsync on this host too. Install it.")
        self._spec, self._contents = spec, contents.gather(spec.sync_paths)
        self._sizes = TreeSizes(self._contents)
        self._checked: dict[str, HostCopy | None] = {}  # None for this host.
        self._updates: dict[str, Future[None]] = {}
        self._copying: set[HostCopy] = set()
        self._turns, self._closed = threading.Semaphore(_COPIED_AT_ONCE), threading.Event()
        threads.start("sync-progress", self._tell_progress)

    def check(self, names: Sequence[str]) -> dict[str, str]:
        """What is wrong with each of those that can't have a copy. Nothing is copied."""
        with concurrent.futures.ThreadPoolExecutor(_CHECKED_AT_ONCE) as pool:
            problems = dict(zip(names, pool.map(self._problem_of, names)))
        return {name: problem for name, problem in problems.items() if problem}

    def update(self, name: str) -> Future[None]:
        """Begins to copy, unless that is under way or done. A failure is a DsrunError."""
        earlier = self._updates.get(name)
        if not earlier or (earlier.done() and earlier.exception()):
            self._updates[name] = update = Future[None]()
            work = functools.partial(self._update, name)
            threads.start("sync", lambda: update.set_result(work()), update.set_exception)
        return self._updates[name]

    def as_ready(self, names: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Each host once it has its copy, or with the reason why it has none."""
        updates = {self.update(name): name for name in names}
        for update in concurrent.futures.as_completed(updates):
            yield updates[update], str(update.exception() or "")

    def close(self) -> None:
        self._closed.set()
        for copy in self._copying.copy():
            copy.stop()

    def _problem_of(self, name: str) -> str:
        copy = None
        if not remote_shell.is_this_host(name):
            try:
                (copy := HostCopy(self._spec, name, self._contents, self._sizes)).check()
            except DsrunError as error:
                return str(error)
        self._checked[name] = copy
        return ""

    def _update(self, name: str) -> None:
        if name not in self._checked and (problem := self._problem_of(name)):
            raise DsrunError(problem)
        if not (copy := self._checked.pop(name)):
            return
        with self._turns:
            start = time.monotonic()
            self._copying.add(copy)
            try:
                if self._closed.is_set():
                    copy.stop()
                copy.update()
            finally:
                self._copying.remove(copy)
        self._spec.logins[name] = copy.login
        LOGGER.info(
            "%s has its copy: %s MB in %.1f s",
            name,
            f"{copy.sent_bytes / 1e6:,.1f}",
            time.monotonic() - start,
            extra=logs.event("synced", synced=name, bytes=copy.sent_bytes),
        )

    def _tell_progress(self) -> None:
        while not self._closed.wait(_PROGRESS_S):
            if copying := sorted(self._copying.copy(), key=lambda copy: copy.name):
                LOGGER.info("copying to %s", "; ".join(map(_progress_of, copying)))


def _progress_of(copy: HostCopy) -> str:
    whole = f" of {copy.expected_bytes / 1e6:,.0f}" * (copy.expected_bytes > copy.sent_bytes)
    return f"{copy.name}: {copy.sent_bytes / 1e6:,.0f}{whole} MB"
