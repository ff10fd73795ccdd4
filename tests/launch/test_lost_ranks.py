"""Ranks that are killed or frozen once their service is ready."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from dsrun.launch.job import GRACE_S
from tests.launch.environments import NO_MPI, OWN
from tests.launch.programs import program
from tests.support import is_running, wait_until

pytestmark = pytest.mark.faults


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config").mkdir()
    return tmp_path / "config" / "compute.json"


def agent_of(service, rank):
    (worker,) = [worker for worker in service.status()["workers"] if worker["rank"] == rank]
    return psutil.Process(worker["agent_pid"])


def states(service):
    return [worker["state"] for worker in service.status()["workers"]]


def lines(service, word):
    return [line for line in service.log().splitlines() if word in line]


def running(service, word):
    found = []
    for process in service.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if is_running(process) and word in process.cmdline():
                found.append(process)
    return found


def assert_nothing_left(service):
    assert [process for process in service.processes() if is_running(process)] == []
    assert os.listdir(service.path.parent) == []


def test_the_service_and_its_command_outlive_mpi_an_agent_and_a_relay(anywhere, path, tmp_path):
    args = ["-np", 3, "compute", path, "--", *program("wait_for_file", tmp_path / "done")]
    with anywhere.start(path, *args) as service:
        service.wait_ready()
        wait_until(lambda: not running(service, "dsrun.launch.mpi.shim"), 10, service.log)
        first, second = agent_of(service, 1), agent_of(service, 2)

        first.kill()
        wait_until(lambda: lines(service, "rank 1 was killed by SIGKILL"), 10, service.log)
        assert states(service) == ["up", "lost", "up"]
        assert len(lines(service, "warning")) == 1, service.log()

        second.parent().kill()
        (told,) = wait_until(lambda: lines(service, "relay of rank 2 was killed"), 10, service.log)
        assert "warning" in told
        wait_until(lambda: not is_running(second), 10, service.log)
        assert states(service)[0] == "up"

        assert anywhere.run("stop", path).returncode == 0
        (tmp_path / "done").touch()
        assert service.process.wait(30) == 0, service.log()
        assert_nothing_left(service)
        assert lines(service, "[0] stopping")
        assert lines(service, "the command saw")
        assert not lines(service, "error")


def test_frozen_ranks_do_not_delay_ctrl_c(path):
    with OWN.start(path, "-np", 3, "compute", path) as service:
        agent_of(service.wait_ready(), 1).suspend()
        agent_of(service, 2).parent().suspend()
        began = time.monotonic()
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(30) == 130
        assert time.monotonic() - began < GRACE_S
        assert_nothing_left(service)


@pytest.mark.slow
def test_a_frozen_last_rank_fails_the_launch_with_one_error(path):
    with NO_MPI.start(path, "-np", 1, "compute", path, "--timeout", 20) as service:
        agent_of(service.wait_ready(), 0).suspend()
        assert service.process.wait(60) == 1
        assert_nothing_left(service)
        (error,) = lines(service, "error")
        assert "rank 0 gave no sign of life for 12 s" in error


def test_a_lost_joiner_leaves_the_other_at_work(path):
    with NO_MPI.start(path, "compute", path) as service:
        service.wait_ready()
        with OWN.start(
            path, "-np", 2, "--binding-args=--bind-to hwthread", "join", path
        ) as joiners:
            wait_until(lambda: len(lines(joiners, "joined")) == 2, 120, joiners.log)
            joiners.processes()
            cores = [agent_of(service, rank).cpu_affinity() for rank in (1, 2)]
            assert [len(own) for own in cores] == [1, 1]  # MPI's binding outlasts its job.
            agent_of(service, 1).kill()
            wait_until(lambda: lines(joiners, "was killed by SIGKILL"), 10, joiners.log)
            assert sorted(states(service)) == ["lost", "up", "up"]
            service.config.compute_client().shutdown()
            assert (joiners.process.wait(30), service.process.wait(30)) == (0, 0), joiners.log()
            assert_nothing_left(joiners)
            assert len(lines(joiners, "warning")) == 1
