"""An agent's hold on its spawner, and through that on its TensorFlow servers."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import re
import secrets
import threading
from collections.abc import Callable

from dsrun.agent.spawner_process import SpawnerProcess
from dsrun.process.spawning import WORKER, Report, Request, ending

_log = logging.getLogger(__name__)

SPAWNER = "TensorFlow loader"
_LAST_LINES = 20
_STOP_WAIT_S = 2.0
# TensorFlow's own log lines. Even its errors are mostly about the GPU that we hid from it, and a
# pipeline's real errors go to the trainer.
_CHATTER = re.compile(
    r"[IWE]\d{4} [\d:.]+ |\d{4}-\d\d-\d\d [\d:.]+: [IWE] |WARNING: All log messages before absl"
    r"|WARNING:(tensorflow|absl):|To enable the following instructions|Skipping registering GPU"
)


class Children:
    """`on_report` is called from a thread. The spawner's own end is an "exit" of role SPAWNER."""

    def __init__(self, on_report: Callable[[Report], None], *, verbose: bool = False) -> None:
        self._on_report = on_report
        self._chatter_level = logging.INFO if verbose else logging.DEBUG
        self._marker = secrets.token_hex(8)
        self._last_lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        self._loaded = False
        (requests, inlet), (outlet, output) = os.pipe(), os.pipe()
        self._requests, self._output = os.fdopen(inlet, "wb"), os.fdopen(outlet, "rb")
        self._process = SpawnerProcess(self._marker, requests, output)
        self._ended = threading.Event()
        self._reader = threading.Thread(target=self._read, name="dsrun-output", daemon=True)
        self._reader.start()
        threading.Thread(target=self._wait, name="dsrun-spawner", daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def start(self, request: Request) -> None:
        self._write(request.encode())

    def end(self, role: str) -> None:
        """End a server. Its exit is not reported."""
        self._write(ending(role))

    def _write(self, line: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # The spawner's exit is reported by itself.
            self._requests.write(line)
            self._requests.flush()

    def last_lines(self) -> list[str]:
        """The latest output, since the last step of start-up that went well."""
        return list(self._last_lines.copy())

    def stop(self) -> None:
        """Ask the spawner to end its servers, then kill whatever is left of its process group."""
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self._ended.wait(_STOP_WAIT_S if self._loaded else 0)
        self._process.kill()
        self._ended.wait(_STOP_WAIT_S)

    def _read(self) -> None:
        starting = is_chatter = True
        with self._output as pipe:
            for line in pipe:
                output, report = Report.split(line.decode(errors="replace").rstrip(), self._marker)
                if output:
                    self._last_lines.append(output[:500])
                    continues = is_chatter and output[0].isspace()
                    is_chatter = starting or continues or bool(_CHATTER.match(output))
                    _log.log(self._chatter_level if is_chatter else logging.INFO, "%s", output)
                if report:
                    if report.event in ("loaded", "up"):
                        self._loaded = True
                        self._last_lines.clear()
                    if report.role == WORKER and report.event != "exit":
                        starting = report.event == "forked"
                    self._on_report(report)

    def _wait(self) -> None:
        returncode = self._process.run()
        self._ended.set()
        self._reader.join(1.0)  # For its last words; a stray grandchild may hold the pipe open.
        self._on_report(Report("exit", SPAWNER, self._process.pid, returncode=returncode))
