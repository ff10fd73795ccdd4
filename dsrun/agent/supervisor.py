"""Keeps one rank's servers running: restarts those that end, and ends those that freeze."""

from __future__ import annotations

import dataclasses
import functools
import logging
import socket
import threading
import time
from typing import Protocol

from dsrun import logs
from dsrun.agent.events import EventQueue
from dsrun.agent.server_process import ServerProcess
from dsrun.config.service_options import ServiceOptions
from dsrun.net.messages.agents import DISPATCHER, Outcome
from dsrun.net.messages.forks import Exited
from dsrun.net.refusals import Refusals
from dsrun.process import threads
from dsrun.process.forking import ForkError
from dsrun.process.signals import describe_exit
from dsrun.process.vitals import FREEZE_CHECK_S, Restarts
from dsrun.worker.orders import Setup, Up

_log = logging.getLogger(__name__)


class Owner(Protocol):
    """What the supervisor needs of its agent."""

    name: str
    refusals: Refusals

    def setup_for(self, role: str, after_failed_start: bool) -> Setup: ...
    def server_up(self, role: str, pid: int, up: Up, restarts: int, is_new: bool) -> None: ...
    def server_down(
        self, role: str, failure: str, restarts: int, final: bool
    ) -> Outcome | None: ...
    def stop(self, outcome: Outcome) -> Outcome: ...


@dataclasses.dataclass
class _Slot:
    """One role, through the restarts of its server."""

    restarts: Restarts
    has_been_up: bool = False
    process: ServerProcess | None = None
    up_at: float | None = None
    frozen_s: float | None = None
    timer: threading.Timer | None = None


class Supervisor:
    """Runs in the agent's thread. Other threads put the steps that it is to take on `events`."""

    def __init__(
        self, owner: Owner, options: ServiceOptions, events: EventQueue, verbose: bool
    ) -> None:
        self._owner = owner
        self._options = options
        self._events = events
        self._verbose = verbose
        self._slots: dict[str, _Slot] = {}
        self._closed = threading.Event()
        threads.start("freezes", self._end_frozen_servers, events.fail)

    def process_of(self, role: str) -> ServerProcess | None:
        slot = self._slots.get(role)
        return slot.process if slot else None

    def start(self, role: str) -> None:
        """Start a server, in the place of any that runs."""
        former = self._slots.get(role) or _Slot(Restarts(self._options.max_restarts))
        self.end(role)
        self._slots[role] = slot = _Slot(former.restarts, former.has_been_up)
        self._launch(role, slot, False)

    def end(self, role: str) -> None:
        """End a server, if there is one. That is not reported as a failure."""
        if slot := self._slots.pop(role, None):
            if slot.timer:
                slot.timer.cancel()
            if slot.process:
                slot.process.end()

    def _launch(self, role: str, slot: _Slot, after_failed_start: bool) -> None:
        if self._slots.get(role) is slot:
            setup = self._owner.setup_for(role, after_failed_start)
            slot.process = ServerProcess(
                role,
                setup,
                self._post_event,
                self._events.fail,
                self._owner.refusals,
                verbose=self._verbose,
            )

    def _post_event(self, process: ServerProcess, event: Up | Exited | ForkError) -> None:
        self._events.put(functools.partial(self._on_event, process, event))

    def _on_event(self, process: ServerProcess, event: Up | Exited | ForkError) -> Outcome | None:
        slot = self._slots.get(process.role)
        if slot is None or slot.process is not process:
            return None
        if not isinstance(event, Up):
            return self._on_failure(process, slot, event)
        # A worker says so again when it has restarted TensorFlow's server, on another port.
        is_new = slot.up_at is None
        slot.has_been_up, slot.up_at = True, slot.up_at or time.monotonic()
        self._owner.server_up(process.role, process.pid, event, slot.restarts.count, is_new)
        return None

    def _on_failure(
        self, process: ServerProcess, slot: _Slot, event: Exited | ForkError
    ) -> Outcome | None:
        role, failure = process.role, Outcome(1, self._describe(process, slot, event))
        # A journal that TensorFlow refuses ends a start with status 1. A signal has another cause.
        failed_start = slot.up_at is None and isinstance(event, Exited) and event.returncode > 0
        if not slot.has_been_up and (slot.restarts.count or not self._may_retry(role)):
            return self._owner.stop(failure)
        lived_s = 0.0 if slot.up_at is None else time.monotonic() - slot.up_at
        slot.process = slot.up_at = slot.frozen_s = None
        delay_s = slot.restarts.delay_s(lived_s)
        if delay_s is None:
            most = self._options.max_restarts
            then = f"It is not started again: it has reached --max-restarts {most}."
        else:
            then = f"Restarting the {role}{f' in {delay_s:g} s' if delay_s else ''}."
            step = functools.partial(self._launch, role, slot, failed_start)
            slot.timer = threading.Timer(delay_s, self._events.put, [step])
            slot.timer.daemon = True
            slot.timer.start()
        record = logs.event("failure", role=role, final=delay_s is None)
        _log.warning("%s\n%s", failure.reason, then, extra=record)
        if not slot.has_been_up:
            return self._owner.stop(failure) if delay_s is None else None
        return self._owner.server_down(role, failure.reason, slot.restarts.count, delay_s is None)

    def _describe(self, process: ServerProcess, slot: _Slot, event: Exited | ForkError) -> str:
        who = f"The {process.role} of {self._owner.name}"
        if isinstance(event, ForkError):
            return f"{who} could not start. {event}"
        how = describe_exit(event.returncode, hint=True, frozen_s=slot.frozen_s)
        reason = f"{who} (pid {process.pid} on {socket.gethostname()}) {how}."
        if lines := process.last_lines():
            reason += " Its last log lines:" + "".join(f"\n  {line}" for line in lines)
        return reason

    def _may_retry(self, role: str) -> bool:
        """A server that never came up is retried only if an old journal may be the cause."""
        return role == DISPATCHER and self._options.work_dir is not None

    def _end_frozen_servers(self) -> None:
        """Servers have threads that wake every second, so one that uses no CPU is frozen."""
        while not self._closed.wait(FREEZE_CHECK_S):
            for slot in list(self._slots.values()):
                process = slot.process
                if process and (detector := process.detector) and detector.is_frozen():
                    slot.frozen_s = detector.limit_s
                    process.kill()

    def close(self) -> None:
        self._closed.set()
        for role in reversed(list(self._slots)):
            self.end(role)
