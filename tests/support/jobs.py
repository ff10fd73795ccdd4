"""Training jobs under their own launchers."""

import socket
import subprocess
from pathlib import Path

from tests.support.services import started

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def finished(argv, timeout_s=170, **popen_options):
    """The status and the output of a launcher. Its ranks are ended too if it takes too long."""
    with started(argv, "", **popen_options) as job:
        try:
            return job.process.wait(timeout_s), job.log()
        except subprocess.TimeoutExpired:
            raise AssertionError(f"Still running after {timeout_s} s:\n{job.log()}") from None


def succeeded(argv, **options):
    status, output = finished(argv, **options)
    assert status == 0, output
    return output
