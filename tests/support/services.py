"""Real services, each in processes of its own."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from dsrun.config.service_config import TfDataServiceConfig
from tests.support.logs import log_of
from tests.support.processes import signal_each
from tests.support.waiting import wait_until

START_TIMEOUT_S = 120


def hiding(*packages):
    """An environment in which these look as if they were not installed."""
    path = [str(Path(__file__).with_name("hiding")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path),
        "DSRUN_TEST_HIDDEN": " ".join(packages),
    }


class RunningService:
    """`process` is what was started, and `config` is set once the service is ready."""

    def __init__(self, path, process, log_path):
        self.path = path
        self.process = process
        self.config = None
        self._log_path = log_path
        self._seen = set()

    def wait_ready(self):
        def is_ready():
            assert self.process.poll() is None, f"The service ended:\n{self.log()}"
            return self.path.exists()

        wait_until(is_ready, START_TIMEOUT_S, self.log)
        self.config = TfDataServiceConfig.read(self.path, True, timeout=START_TIMEOUT_S)
        self.processes()
        return self

    def status(self):
        return self.config.compute_client().status()

    def log(self):
        """Standard output and standard error so far."""
        return self._log_path.read_text(errors="replace")

    def processes(self):
        """The started process and every descendant seen so far, those that have ended included."""
        if self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                top = psutil.Process(self.process.pid)
                self._seen.update([top, *top.children(recursive=True)])
        return list(self._seen)

    def end(self):
        processes = self.processes()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        # Once psutil has seen a process end, it signals whichever has that pid by now.
        signal_each(filter(psutil.Process.is_running, processes), signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def started(argv, path, kind=RunningService, **popen_options):
    """Run any command that serves at `path`, without waiting for it. Leaves no process behind.

    It gets a session of its own. In a process group that it shared with other tests, the end of
    their commands could orphan the group, and the kernel then hangs up on whatever is frozen.
    """
    with log_of(argv) as log:
        files = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        options = {**files, "start_new_session": True, **popen_options}
        process = subprocess.Popen([str(word) for word in argv], **options)
        service = kind(Path(path), process, Path(log.name))
        try:
            yield service
        finally:
            service.end()


@contextlib.contextmanager
def running_service(folder, ranks=2, *args, launch_args=(), **popen_options):
    """A ready `dsrun -np RANKS LAUNCH_ARGS compute FOLDER/compute.json ARGS`."""
    path = Path(folder) / "compute.json"
    argv = [sys.executable, "-m", "dsrun", "-np", ranks, *launch_args, "compute", path, *args]
    with started(argv, path, **popen_options) as service:
        yield service.wait_ready()
