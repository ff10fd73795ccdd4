"""Hosts whose networks are set up in less usual ways. Each is a namespace with no way out."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.cluster


def succeeds_after(setup, program):
    script = f'ip link set lo up && {setup} && exec "$@"'
    argv = ["unshare", "--net", "sh", "-c", script, "sh", sys.executable, "-c", program]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_service_starts_with_ipv6_off():
    off = "echo 1 | tee /proc/sys/net/ipv6/conf/*/disable_ipv6"
    succeeds_after(off, "import dsrun; dsrun.start(1)")


def test_a_caller_to_a_secondary_address_is_local():
    program = """
import socket
from dsrun.net import callers
server = socket.create_server(("", 0))
client = socket.create_connection(("192.0.2.2", server.getsockname()[1]))
accepted = server.accept()[0]
callers.identify([caller := callers.of(accepted)])
assert (caller.host, caller.user) == ("192.0.2.1", callers.this_user()), caller
"""
    link = "ip link add a0 type veth peer name a1 && ip link set a0 up && ip link set a1 up"
    addresses = "ip addr add 192.0.2.1/24 dev a0 && ip addr add 192.0.2.2/24 dev a0"
    succeeds_after(f"{link} && {addresses}", program)
