"""One run of one of an agent's servers: its process, its output and its reports."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import select
import threading
from collections.abc import Callable

from dsrun.net.authentication import Signer
from dsrun.net.inheritance import closed_on_fork
from dsrun.net.local import LocalChannel
from dsrun.net.messages.agents import DISPATCHER, WORKER
from dsrun.net.messages.forks import Exited, Fork
from dsrun.net.refusals import Refusals
from dsrun.process import templates, threads
from dsrun.process.forking import Child, ForkError
from dsrun.process.last_lines import LastLines
from dsrun.process.vitals import FreezeDetector
from dsrun.worker.orders import Finish, Handoff, Refused, Runners, Setup, Up

_log = logging.getLogger(__name__)

# Each role's template, entry, and name in top.
_PROGRAMS = {
    DISPATCHER: (
        templates.TENSORFLOW,
        "dsrun.frameworks.tensorflow.stock.servers:run_dispatcher",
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
        """Ends it once its output is in the log. It waits for no trainer, and saves nothing."""
        if self._child and self.role == WORKER and self._child.channels[0].writable(0):
            with contextlib.suppress(OSError):
                self._child.channels[0].send(Finish())
                self._ended.wait(_LAST_WORDS_S)
        self.kill()
        if self._child:
            self._ended.wait(_LAST_WORDS_S)

    def _run(self) -> None:
        template, entry, name = _PROGRAMS[self.role]
        try:
            outlet, inlet = os.pipe()
        except OSError as error:
            return self._on_event(self, ForkError(f"{error.strerror}."))
        try:
            self._child = child = Child(template, Fork(entry, name, self._setup.context), inlet)
        except ForkError as error:
            os.close(outlet)
            return self._on_event(self, error)
        finally:
            os.close(inlet)
        if self._is_killed:
            child.kill()
        self.pid, self.detector = child.pid, FreezeDetector(child.pid, self._setup.config.timeout)
        with contextlib.suppress(OSError):
            child.channels[0].send(self._setup)
        reader = threads.start(
            "output", lambda: self._read(outlet, child.channels[0]), self._on_error
        )
        exited = child.wait()
        self.detector = None
        reader.join(_LAST_WORDS_S)  # A process that it has detached may hold the pipe open.
        self._ended.set()
        self._on_event(self, exited)

    def _read(self, outlet: int, control: LocalChannel) -> None:
        """Output goes first, so that no report overtakes what was printed before it."""
        poll = select.poll()
        for descriptor in outlet, control.fileno():
            poll.register(descriptor, select.POLLIN)
        with closed_on_fork(os.fdopen(outlet, "rb", buffering=0)) as output:
            while True:
                ready = dict(poll.poll())
                if outlet in ready:
                    data = output.read(1 << 16)
                    self._take_output(data or b"\n")
                    if not data:
                        return
                if control.fileno() in ready:
                    try:
                        self._take_report(control.receive(Up, Runners, Refused))
                    except OSError:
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
        for text in self._output.feed(data):
            is_chatter = self._is_starting or self.role == DISPATCHER or bool(_CHATTER.match(text))
            self._was_chatter = is_chatter or (self._was_chatter and text[0].isspace())
            _log.log(self._chatter_level if self._was_chatter else logging.INFO, "%s", text)
