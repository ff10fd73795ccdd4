"""An agent's hold on its spawner, and through that on its TensorFlow servers."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from dsrun.protocol.placement import without_launcher_variables
from dsrun.protocol.spawning import WORKER, Report, Request, ending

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


def server_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        **without_launcher_variables(environ),
        # GPU memory belongs to the trainers.
        "CUDA_VISIBLE_DEVICES": "-1",
        "HIP_VISIBLE_DEVICES": "-1",
        # gRPC reads this before http_proxy and its kin, which stay for pipelines that need them.
        "grpc_proxy": "",
    }


class Children:
    """`on_report` is called from a thread. The spawner's own end is an "exit" of role SPAWNER."""

    def __init__(self, on_report: Callable[[Report], None], *, verbose: bool = False) -> None:
        self._on_report = on_report
        self._chatter_level = logging.INFO if verbose else logging.DEBUG
        self._marker = secrets.token_hex(8)
        self._last_lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)
        self._loaded = False
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-m", "dsrun.engine.spawner", self._marker],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=server_environment(os.environ),
            # A signal to the job's process group must reach the agent alone, or a server's
            # death could be taken for the cause of the stop.
            start_new_session=True,
        )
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
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # The spawner's exit is reported by itself.
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def last_lines(self) -> list[str]:
        """The latest output, since the last step of start-up that went well."""
        return list(self._last_lines.copy())

    def stop(self) -> None:
        """Ask the spawner to end its servers, then kill whatever is left of its process group."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_WAIT_S if self._loaded else 0)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_STOP_WAIT_S)

    def _read(self) -> None:
        assert self._process.stdout
        starting = is_chatter = True
        with self._process.stdout as pipe:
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
        returncode = self._process.wait()
        self._reader.join(1.0)  # For its last words; a stray grandchild may hold the pipe open.
        self._on_report(Report("exit", SPAWNER, self._process.pid, returncode=returncode))
