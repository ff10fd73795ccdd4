"""Keeps one rank's servers running: restarts those that end, and ends those that freeze."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Protocol

import psutil

from dsrun import logs
from dsrun.agent.children import SPAWNER, Children
from dsrun.config.service_options import ServiceOptions
from dsrun.coordinator.outcome import Outcome, crashed
from dsrun.process.spawning import DISPATCHER, Report, Request
from dsrun.process.vitals import Pulse, Restarts

_log = logging.getLogger(__name__)

_LOOK_S = 0.5
_LEAST_LOOKS = 5

Step = Callable[[], "Outcome | None"]


class Owner(Protocol):
    """The agent."""

    name: str

    def request_for(self, role: str, after_failed_start: bool) -> Request: ...

    def loaded(self) -> None: ...

    def server_up(self, report: Report, restarts: int) -> None: ...

    def server_down(
        self, role: str, failure: str, restarts: int, final: bool
    ) -> Outcome | None: ...

    def stop(self, outcome: Outcome) -> Outcome: ...


@dataclasses.dataclass
class _Server:
    restarts: Restarts
    pulse: Pulse | None = None
    is_starting: bool = False
    has_been_up: bool = False
    up_at: float | None = None
    is_frozen: bool = False
    timer: threading.Timer | None = None


class Supervisor:
    """All runs in the agent's thread: other threads `post` the steps that it is to take."""

    def __init__(
        self, owner: Owner, options: ServiceOptions, post: Callable[[Step], None], verbose: bool
    ) -> None:
        self._owner = owner
        self._options = options
        self._post = post
        self._verbose = verbose
        self._servers: dict[str, _Server] = {}
        self._has_loaded = False
        self._closed = threading.Event()
        self._children: Children | None = self._spawner()
        threading.Thread(target=self._watch, name="dsrun-pulse", daemon=True).start()

    def _spawner(self) -> Children:
        def on_report(report: Report) -> None:
            self._post(functools.partial(self._on_report, report))

        return Children(on_report, verbose=self._verbose)

    def start(self, role: str) -> None:
        """Start a server, in the place of any that runs."""
        former = self._servers.get(role) or _Server(Restarts(self._options.max_restarts))
        self.forget(role)
        self._servers[role] = server = _Server(former.restarts, has_been_up=former.has_been_up)
        self._launch(role, server, False)

    def forget(self, role: str) -> None:
        """End a server, if there is one."""
        if server := self._servers.pop(role, None):
            if server.timer:
                server.timer.cancel()
            if self._children:
                self._children.end(role)

    def _launch(self, role: str, server: _Server, after_failed_start: bool) -> None:
        if self._servers.get(role) is server:
            server.is_starting = True
            self._children = self._children or self._spawner()
            self._children.start(self._owner.request_for(role, after_failed_start))

    def _on_report(self, report: Report) -> Outcome | None:
        server = self._servers.get(report.role)
        if report.event == "loaded":
            self._has_loaded = True
            self._owner.loaded()
        elif report.role == SPAWNER:
            return self._on_spawners_end(report)
        elif server and report.event == "forked":
            server.pulse = Pulse(report.pid)
        elif server and server.pulse and server.pulse.pid == report.pid:
            if report.event == "exit":
                assert self._children
                return self._on_failure(report.role, server, report, self._children.last_lines())
            server.is_starting, server.has_been_up, server.up_at = False, True, time.monotonic()
            self._owner.server_up(report, server.restarts.count)
        return None

    def _on_spawners_end(self, report: Report) -> Outcome | None:
        """Its servers have died with it."""
        assert self._children
        lines = self._children.last_lines()
        self._children.stop()
        self._children = None
        if not self._has_loaded:
            return self._owner.stop(crashed(report, self._owner.name, lines))
        for role, server in list(self._servers.items()):
            if (server.pulse or server.is_starting) and (
                outcome := self._on_failure(role, server, report, lines)
            ):
                return outcome
        return None

    def _on_failure(
        self, role: str, server: _Server, report: Report, lines: list[str]
    ) -> Outcome | None:
        frozen_s = self._options.timeout_s / 2 if server.is_frozen else None
        failure = crashed(report, self._owner.name, lines, frozen_s)
        # A journal that TensorFlow refuses ends a start with status 1. A signal is someone's doing.
        failed_start = server.is_starting and report.role == role and report.returncode > 0
        if not server.has_been_up and (server.restarts.count or not self._may_retry(role)):
            return self._owner.stop(failure)
        lived_s = 0.0 if server.up_at is None else time.monotonic() - server.up_at
        server.pulse = server.up_at = None
        server.is_starting = server.is_frozen = False
        delay_s = server.restarts.delay_s(lived_s)
        if delay_s is None:
            most = self._options.max_restarts
            then = f"It is not started again: it has reached --max-restarts {most}."
        else:
            then = f"Restarting the {role}{f' in {delay_s:g} s' if delay_s else ''}."
            step = functools.partial(self._launch, role, server, failed_start)
            server.timer = threading.Timer(delay_s, self._post, [step])
            server.timer.daemon = True
            server.timer.start()
        event = logs.event("failure", role=role, final=delay_s is None)
        _log.warning("%s\n%s", failure.reason, then, extra=event)
        if not server.has_been_up:
            return self._owner.stop(failure) if delay_s is None else None
        return self._owner.server_down(role, failure.reason, server.restarts.count, delay_s is None)

    def _may_retry(self, role: str) -> bool:
        """A first start fails for a reason that stays, unless an old journal is that reason."""
        return role == DISPATCHER and self._options.work_dir is not None

    def _watch(self) -> None:
        most_looks = max(_LEAST_LOOKS, self._options.timeout_s / 2 / _LOOK_S)
        while not self._closed.wait(_LOOK_S):
            for server in list(self._servers.values()):
                if (pulse := server.pulse) and pulse.still_for() >= most_looks:
                    self._post(functools.partial(self._end_frozen, server, pulse))
            if any(s.is_starting or s.is_frozen for s in self._servers.copy().values()):
                self._end_a_stopped_spawner()

    def _end_a_stopped_spawner(self) -> None:
        """It would neither fork a server nor report one's end."""
        children = self._children
        with contextlib.suppress(psutil.Error):
            spawner = psutil.Process(children.pid) if children and children.pid else None
            if spawner and spawner.status() == psutil.STATUS_STOPPED:
                spawner.kill()

    def _end_frozen(self, server: _Server, pulse: Pulse) -> None:
        if server.pulse is pulse:
            server.is_frozen = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(pulse.pid, signal.SIGKILL)

    def pid_of(self, role: str) -> int | None:
        server = self._servers.get(role)
        pulse = server.pulse if server else None
        return pulse.pid if pulse else None

    def close(self) -> None:
        self._closed.set()
        if self._children:
            self._children.stop()
