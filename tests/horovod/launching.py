"""Jobs under horovodrun."""

import contextlib
import os
import sys
from pathlib import Path

import psutil

from dsrun.launch.command_lines import ONE_HOST_TRANSPORTS
from dsrun.launch.mpi.listeners import keep_to_loopback
from tests.support import started, wait_until

BIN = Path(sys.executable).parent


@contextlib.contextmanager
def horovodrun(ranks, *arguments, config_path="", cwd=None):
    """A started `horovodrun -np RANKS python ARGUMENTS`."""
    argv = [BIN / "horovodrun", "-np", ranks, "--mpi", sys.executable, *arguments]
    environ = {**os.environ, **ONE_HOST_TRANSPORTS, "PATH": f"{BIN}:{os.defpath}"}
    with started(argv, config_path, env=environ, cwd=cwd) as job:

        def proxies():
            assert job.process.poll() is None, job.log()
            with contextlib.suppress(psutil.NoSuchProcess):
                family = psutil.Process(job.process.pid).children(recursive=True)
                return [process for process in family if process.name() == "hydra_pmi_proxy"]

        keep_to_loopback(wait_until(proxies, 120, job.log)[0].parent().ppid())
        yield job


@contextlib.contextmanager
def compute_job(ranks, folder, *options):
    path = folder / "compute.json"
    with horovodrun(ranks, "-m", "dsrun.compute_worker", *options, path, config_path=path) as job:
        yield job


def training_job(ranks, *arguments, cwd=None):
    """The output of a job that must succeed."""
    with horovodrun(ranks, *arguments, cwd=cwd) as job:
        wait_until(lambda: job.process.poll() is not None, 240, job.log)
        assert job.process.returncode == 0, job.log()
        return job.log()
