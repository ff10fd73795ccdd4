"""Keeps one rank's servers running: restarts those that end, and ends those that freeze.

A server is the rank's worker or TensorFlow's dispatcher, and `role` says which. `ServerProcess` is
one run of it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import re
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import Protocol

from dsrun import logs
from dsrun.agent.events import EventQueue
from dsrun.config.service_options import ServiceOptions
from dsrun.net.authentication import Signer
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.local import LocalChannel
from dsrun.net.messages import ProtocolError
from dsrun.net.messages.agents import DISPATCHER, WORKER, Outcome
from dsrun.net.messages.forks import Exited, Fork
from dsrun.net.network import ClosedError
from dsrun.net.refusals import Refusals
from dsrun.process import templates, threads
from dsrun.process.forking import Child, ForkError
from dsrun.process.last_lines import LastLines
from dsrun.process.signals import describe_exit
from dsrun.process.vitals import FREEZE_CHECK_S, FreezeDetector, Restarts
from dsrun.worker.orders import Finish, Handoff, Refused, Runners, Setup, Up

_log = logging.getLogger(__name__)
# Each role's template, entry, and name in top.
_PROGRAMS = {
    DISPATCHER: (
        templates.TENSORFLOW,
        "dsrun.frameworks.tensorflow.stock_servers:run_dispatcher",
        "tf-dispatcher",
    ),
    WORKER: (templates.PLAIN, "dsrun.worker.server:main", "dsrun-worker"),
}
_LAST_LINES = 20
_LAST_WORDS_S = 2.0  # More than the second for which a stalled reader can hold up the log.
_HANDOFF_S = 0.1
# TensorFlow's own log lines. Even its errors are mostly about the GPU that we hid from it, and a
# pipeline's real errors go to the trainer.
_CHATTER = re.compile(
    r"[IWE]\d{4} [\d:.]+ |\d{4}-\d\d-\d\d [\d:.]+: [IWE] |WARNING: All log messages before absl"
    r"|WARNING:(tensorflow|absl):|To enable the following instructions|Skipping registering GPU"
)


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
class _Supervised:
    """One role, through the restarts of its server."""

    restarts: Restarts
    has_been_up: bool = False
    process: ServerProcess | None = None
    up_at: float | None = None
    frozen_s: float | None = None
    timer: threading.Timer | None = None


class Supervisor:
    """Starts each role's server, restarts it after a failure, and tells its owner of both.

    Runs in the agent's thread. Other threads put the steps that it is to take on `events`.
    """

    def __init__(
        self, owner: Owner, options: ServiceOptions, events: EventQueue, verbose: bool
    ) -> None:
        self._owner = owner
        self._options = options
        self._events = events
        self._verbose = verbose
        self._slots: dict[str, _Supervised] = {}
        self._closed = threading.Event()
        threads.start("freezes", self._end_frozen_servers, events.fail)

    def process_of(self, role: str) -> ServerProcess | None:
        slot = self._slots.get(role)
        return slot.process if slot else None

    def start(self, role: str) -> None:
        """Start a server, in the place of any that runs."""
        former = self._slots.get(role) or _Supervised(Restarts(self._options.max_restarts))
        self.end(role)
        self._slots[role] = slot = _Supervised(former.restarts, former.has_been_up)
        self._launch(role, slot, False)

    def end(self, role: str) -> None:
        """End a server, if there is one. That is not reported as a failure."""
        if slot := self._slots.pop(role, None):
            if slot.timer:
                slot.timer.cancel()
            if slot.process:
                slot.process.end()

    def _launch(self, role: str, slot: _Supervised, after_failed_start: bool) -> None:
        """Fork a role's server, unless that role has been ended or started anew in the meantime."""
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
        """Act on a server's coming up or ending. Returns an outcome if the agent is to end."""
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
        self, process: ServerProcess, slot: _Supervised, event: Exited | ForkError
    ) -> Outcome | None:
        """Log a server's failure, and schedule a restart if one is allowed. Returns an outcome if
        the agent is to end.

        A server that has never been up ends the agent, unless `_may_retry` allows one more try.
        After a start that exits with an error, the next start treats the dispatcher's journal as
        suspect.
        """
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

    def _describe(
        self, process: ServerProcess, slot: _Supervised, event: Exited | ForkError
    ) -> str:
        who = f"The {process.role} of {self._owner.name}"
        if isinstance(event, ForkError):
            return f"{who} could not start. {event}"
        how = describe_exit(event.returncode, hint=True, frozen_s=slot.frozen_s)
        reason = f"{who} (pid {process.pid} on {socket.gethostname()}) {how}."
        if lines := process.last_lines():
            reason += " Its last log lines:" + "".join(f"\n  {line}" for line in lines)
        return reason

    def _may_retry(self, role: str) -> bool:
        """A server that never came up is retried only if an old journal may be the cause.

        The journal is the dispatcher's saved state, which is kept only with a work directory.
        """
        return role == DISPATCHER and self._options.work_dir is not None

    def _end_frozen_servers(self) -> None:
        """Kill each server that has frozen, which leads to its restart.

        Servers have threads that wake every second, so one that uses no CPU is frozen.
        """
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


class ServerProcess:
    """Forks a dispatcher or a worker, and logs what it and its runners print.

    `on_event` is called from threads: with each Up, and last with Exited or a ForkError.
    """

    def __init__(
        self,
        role: str,
        setup: Setup,
        on_event: Callable[[ServerProcess, Up | Exited | ForkError], None],
        on_error: Callable[[Exception], None],
        refusals: Refusals,
        *,
        verbose: bool,
    ) -> None:
        self.role = role
        self._refusals = refusals
        self.pid = 0  # Until it has been forked.
        self.runners = Runners([], 0.0)
        self.detector: FreezeDetector | None = None
        self._setup, self._on_event, self._on_error = setup, on_event, on_error
        self._chatter_level = logging.INFO if verbose else logging.DEBUG
        self._output = LastLines(_LAST_LINES)
        self._is_starting = self._was_chatter = True
        self._child: Child | None = None
        self._is_killed = False
        self._ended = threading.Event()
        threads.start(role, self._run, on_error)

    def last_lines(self) -> list[str]:
        """Its latest output, since it came up."""
        return list(self._output.lines.copy())

    def hand_off(self, descriptor: int, signer: Signer) -> None:
        """Give a worker a trainer's connection, unless it has stopped taking them."""
        if self._child and self._child.channels[0].writable(_HANDOFF_S):
            self._child.channels[0].send(Handoff(signer), [descriptor])

    def kill(self) -> None:
        self._is_killed = True
        if self._child:
            self._child.kill()

    def end(self) -> None:
        """End the server once its output is in the log. It waits for no trainer, and saves
        nothing.
        """
        if self._child and self.role == WORKER and self._child.channels[0].writable(0):
            with contextlib.suppress(ClosedError):
                self._child.channels[0].send(Finish())
                self._ended.wait(_LAST_WORDS_S)
        self.kill()
        if self._child:
            self._ended.wait(_LAST_WORDS_S)

    def _run(self) -> None:
        """Fork the server, send it its setup, and wait for its end."""
        template, entry, name = _PROGRAMS[self.role]
        try:
            read_end, write_end = os.pipe()
        except OSError as error:
            return self._on_event(self, ForkError(f"{error.strerror}."))
        try:
            self._child = child = Child(template, Fork(entry, name, self._setup.context), write_end)
        except ForkError as error:
            os.close(read_end)
            return self._on_event(self, error)
        finally:
            os.close(write_end)
        if self._is_killed:
            child.kill()
        self.pid, self.detector = child.pid, FreezeDetector(child.pid, self._setup.config.timeout)
        with contextlib.suppress(ClosedError):
            child.channels[0].send(self._setup)
        reader = threads.start(
            "output", lambda: self._read(read_end, child.channels[0]), self._on_error
        )
        exited = child.wait()
        self.detector = None
        reader.join(_LAST_WORDS_S)  # A process that it has detached may hold the pipe open.
        self._ended.set()
        self._on_event(self, exited)

    def _read(self, read_end: int, control: LocalChannel) -> None:
        """Read the server's output and reports until its output ends.

        Output goes first, so that no report overtakes what was printed before it.
        """
        poll = select.poll()
        for descriptor in read_end, control.fileno():
            poll.register(descriptor, select.POLLIN)
        with closed_on_fork(os.fdopen(read_end, "rb", buffering=0)) as output:
            while True:
                ready = dict(poll.poll())
                if read_end in ready:
                    data = output.read(1 << 16)
                    self._take_output(data or b"\n")
                    if not data:
                        return
                if control.fileno() in ready:
                    try:
                        self._take_report(control.receive(Up, Runners, Refused))
                    except (ClosedError, ProtocolError):
                        poll.unregister(control)

    def _take_report(self, report: object) -> None:
        if isinstance(report, Runners):
            self.runners = report
        elif isinstance(report, Refused):
            self._refusals.note(report.who, report.why, report.count)
        elif isinstance(report, Up):
            self._is_starting = False
            self._output.lines.clear()
            self._on_event(self, report)

    def _take_output(self, data: bytes) -> None:
        """Log the server's lines.

        Some show only with --verbose: start-up messages, all of a dispatcher's lines, TensorFlow's
        own chatter, and the indented lines that continue any of those.
        """
        for text in self._output.feed(data):
            is_chatter = self._is_starting or self.role == DISPATCHER or bool(_CHATTER.match(text))
            self._was_chatter = is_chatter or (self._was_chatter and text[0].isspace())
            _log.log(self._chatter_level if self._was_chatter else logging.INFO, "%s", text)
