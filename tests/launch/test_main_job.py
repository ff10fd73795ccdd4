"""The main job on each MPI. The tests share one service, which the last of them stops."""

import contextlib
import ipaddress
import json
import os
import socket
import subprocess

import psutil
import pytest

from tests.launch.environments import OPEN_MPI
from tests.launch.programs import program
from tests.support import is_running, wait_until
from tests.support.processes import from_each

ROWS = 3000


@pytest.fixture(scope="module")
def launched(mpi, tmp_path_factory):
    path = tmp_path_factory.mktemp("my runs é") / "compute.json"
    with mpi.start(path, "-np", 2, "compute", path) as service:
        yield service.wait_ready()


def test_start_up_is_a_few_lines(launched):
    wait_until(lambda: "ready" in launched.log())
    lines = launched.log().splitlines()
    assert len(lines) <= 5, launched.log()
    assert sum("np=2" in line and "dispatchers=1" in line for line in lines) == 1
    assert lines[-1].startswith("[0] ready")
    assert launched.config.dispatcher_addresses[0] in lines[-1]
    assert launched.config.key.hex() not in launched.log()


def test_no_port_answers_beyond_loopback(launched):
    addresses = [address for nic in psutil.net_if_addrs().values() for address in nic]
    own = [address.address for address in addresses if address.family == socket.AF_INET]
    outward = [address for address in own if not ipaddress.ip_address(address).is_loopback]
    tables = from_each(launched.processes(), lambda process: process.net_connections("tcp"))
    ports = {row.laddr.port for rows in tables for row in rows if row.status == psutil.CONN_LISTEN}
    assert len(ports) >= 4  # The coordinator and three servers.
    assert _answers("127.0.0.1", int(launched.config.dispatcher_addresses[0].rpartition(":")[2]))
    assert [(host, port) for host in outward for port in ports if _answers(host, port)] == []


def _answers(host, port):
    """The decoy on a port of TensorFlow's hangs up without a word."""
    with contextlib.suppress(OSError), socket.create_connection((host, port), timeout=2) as sock:
        with contextlib.suppress(socket.timeout):
            return bool(sock.recv(1))
        return True
    return False


def test_status_shows_the_servers(mpi, launched):
    document = json.loads(mpi.run("status", launched.path, "--json").stdout)
    assert document["state"] == "ready"
    assert [worker["rank"] for worker in document["workers"]] == [0, 1]
    table = mpi.run("status", launched.path).stdout
    for server in document["dispatchers"] + document["workers"]:
        assert psutil.Process(server["pid"]) in launched.processes()
        assert server["address"] in table


def test_a_second_service_is_told_of_the_first(mpi, launched):
    done = mpi.run("compute", launched.path)
    assert done.returncode == 1
    assert launched.config.service_id in done.stderr
    assert launched.status()["state"] == "ready"


def test_two_trainers_get_every_element_once_an_epoch(launched, tmp_path):
    environ = {**os.environ, "DSRUN_CONFIG": str(launched.path)}
    results = [tmp_path / f"{rank}.json" for rank in (0, 1)]
    with contextlib.ExitStack() as stack:
        trainers = []
        for rank, result in enumerate(results):
            trainers.append(
                subprocess.Popen(program("trainer", rank, 2, ROWS, 3, result), env=environ)
            )
            stack.callback(trainers[-1].kill)
        assert [trainer.wait(120) for trainer in trainers] == [0, 0]
    first, second = (json.loads(result.read_text()) for result in results)
    assert [sorted(a + b) for a, b in zip(first, second)] == [list(range(ROWS))] * 3


def test_stopping_on_request_leaves_nothing(mpi, launched):
    processes = launched.processes()
    if mpi is OPEN_MPI:
        assert mpi.run("stop", launched.path).returncode == 0
    else:
        launched.config.compute_client().shutdown()
    assert not launched.path.exists()
    assert launched.process.wait(30) == 0
    assert not any(map(is_running, processes))
    assert os.listdir(launched.path.parent) == []
    assert "error" not in launched.log()
