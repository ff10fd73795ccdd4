"""Training jobs under their own launchers."""

import contextlib
import secrets
import socket
import subprocess
from pathlib import Path

from tests.support.services import started

ROOT = Path(__file__).parents[2]
# The kernel hands out the ports above these, and would give one away before its server has started.
_FIRST_EPHEMERAL = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
_unused_ports = list(range(1024, _FIRST_EPHEMERAL))


def free_port():
    """For a server that takes seconds to start, while other tests run."""
    while True:
        port = _unused_ports.pop(secrets.randbelow(len(_unused_ports)))
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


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
