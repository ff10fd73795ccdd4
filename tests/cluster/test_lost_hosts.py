"""Hosts that are killed or cut off. The launcher and the trainer are on c, and rank 0 is on a."""

import contextlib
import signal
import time

import psutil
import pytest

import dsrun
from dsrun.launch.job import GRACE_S
from tests.launch.environments import NO_MPI
from tests.support import wait_until
from tests.support.faults import TIMEOUT_S

pytestmark = pytest.mark.cluster

ROWS = 6000


@contextlib.contextmanager
def serving(cluster, hosts, **way):
    others = cluster.processes()
    config = cluster.folder() / "compute.json"
    launch = "-H", hosts, "compute", config, "--timeout", TIMEOUT_S
    with cluster.c.start_dsrun(*launch, config=config, **way) as service:
        service.others = others
        service.wait_ready()
        wait_until(lambda: not running(cluster, "dsrun.launch.mpi.shim"), 10, service.log)
        yield service


def running(where, word=""):
    """sshd's own end of a cut connection stays until TCP gives up, and is none of dsrun's."""
    found = []
    for process in where.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() != "sshd" and word in " ".join(process.cmdline()):
                found.append(process)
    return found


@contextlib.contextmanager
def cut_off_until_it_is_idle(host):
    with host.cut_off():
        yield
        wait_until(lambda: not running(host), TIMEOUT_S + 15, lambda: running(host))
        host.kill_all()  # Only sshd's sessions are left.


def lines(service, word):
    return [line for line in service.log().splitlines() if word in line]


def read_until_fed_by(trainer, service, host):
    """The start of an epoch. A runner that starts late may miss the first half of one."""

    def first_half_has_it():
        seen = trainer.call("take", 50)
        while len(seen) < ROWS // 2:
            if host.name in dict(seen).values():
                return seen
            seen += trainer.call("take", 10)
        trainer.call("take")
        trainer.call("begin_again")
        return None

    trainer.call("begin", service.path, ROWS)
    seen = wait_until(first_half_has_it, what=service.log)
    trainer.call("warnings")
    return seen


def assert_goes_on_without(trainer, host, seen):
    rows = [row for row, _ in seen + trainer.call("take")]
    assert sorted(rows) == list(range(ROWS))
    trainer.call("begin_again")
    epoch = trainer.call("take")
    assert sorted(row for row, _ in epoch) == list(range(ROWS))
    assert host.name not in dict(epoch).values()


@pytest.fixture(scope="class")
def service(cluster, trainer):
    with serving(cluster, "a,b,d") as started:
        yield started


class TestOneHostAfterAnother:
    def test_a_host_is_killed_in_the_middle_of_an_epoch(self, cluster, service, trainer):
        seen = read_until_fed_by(trainer, service, cluster.b)
        cluster.b.kill_all()
        assert_goes_on_without(trainer, cluster.b, seen)
        service.wait_for(lambda: lines(service, "rank 1 on b ended without a word"), 10)
        (warning,) = lines(service, "warning")
        assert " on b " in warning

    def test_a_host_is_cut_off_in_the_middle_of_an_epoch(self, cluster, service, trainer):
        seen = read_until_fed_by(trainer, service, cluster.d)
        with cut_off_until_it_is_idle(cluster.d):
            assert_goes_on_without(trainer, cluster.d, seen)
            service.wait_for(lambda: lines(service, "rank 2 on d gave no sign"), TIMEOUT_S + 10)
        _, warning = lines(service, "warning")
        assert " on d " in warning

    def test_the_last_host_is_cut_off(self, cluster, service, trainer):
        service_id = dsrun.TfDataServiceConfig.read(service.path).service_id
        read_until_fed_by(trainer, service, cluster.a)
        with cut_off_until_it_is_idle(cluster.a):
            began = time.monotonic()
            with pytest.raises(dsrun.ServiceUnavailableError, match=service_id):
                trainer.call("take")
            assert time.monotonic() - began < TIMEOUT_S + 2
            assert service.wait(15) == 1
        (error,) = lines(service, "error")
        assert "rank 0 on a gave no sign of life" in error
        assert not service.path.exists()
        cluster.wait_until_idle(but=service.others)


@pytest.mark.slow
def test_a_stop_after_a_killed_host_is_a_success_on_open_mpi_4(cluster, trainer):
    with serving(cluster, "a,b:2", mpi="debian") as service:
        cluster.b.kill_all()
        service.wait_for(lambda: lines(service, "ranks 1 and 2 on b ended without a word"), 10)
        trainer.assert_fed_by(service.path, "a")
        assert cluster.c.dsrun("stop", service.path).returncode == 0
        assert service.wait(GRACE_S) == 0, service.log()
        cluster.wait_until_idle(but=service.others, timeout_s=5)


def test_nothing_outlives_a_killed_connection_and_then_launcher_on_mpich(cluster, trainer):
    with serving(cluster, "a,b", mpi="mpich") as service:
        (connection,) = running(cluster.c, "-- b sh -s")
        connection.kill()
        service.wait_for(lambda: lines(service, "rank 1 on b ended without a word"), 10)
        wait_until(lambda: not cluster.b.processes(), 15, cluster.b.processes)
        trainer.assert_fed_by(service.path, "a")
        assert len(lines(service, "warning")) == 1, service.log()
        service.send_signal(signal.SIGKILL)
        cluster.wait_until_idle(but=service.others)
        assert not list(service.path.parent.iterdir())


@pytest.mark.slow
def test_a_silent_host_does_not_hold_up_ctrl_c_without_mpi(cluster):
    with serving(cluster, "a,b", env=NO_MPI.variables) as service:
        with cluster.b.cut_off():
            service.send_signal(signal.SIGINT)
            assert service.wait(GRACE_S) == 130, service.log()
            assert not cluster.a.processes()
        cluster.wait_until_idle(but=service.others, timeout_s=TIMEOUT_S + 15)
        assert not lines(service, "error")


@pytest.mark.slow
def test_an_mpiexec_that_hangs_is_ended_once_the_service_is_ready(cluster, trainer):
    folder, others = cluster.folder(), cluster.processes()
    config, go_on = folder / "compute.json", folder / "go on"
    (folder / "holding.py").write_text(
        "import pathlib, socket, time\n"
        f"pathlib.Path({str(folder)!r}, 'met on ' + socket.gethostname()).touch()\n"
        f"while not pathlib.Path({str(go_on)!r}).exists(): time.sleep(0.05)\n"
    )
    launch = "-H", "a,b", "-x", f"PYTHONPATH={folder}", "compute", config, "--import", "holding"
    with cluster.c.start_dsrun(*launch, config=config) as service:
        service.wait_for((folder / "met on a").exists)
        (mpiexec,) = [each for each in running(cluster.c) if each.name() == "prterun"]
        mpiexec.suspend()
        go_on.touch()
        service.wait_ready()
        wait_until(lambda: not running(cluster, "dsrun.launch.mpi.shim"), 10, service.log)
        trainer.assert_fed_by(config, "ab")
        assert not lines(service, "warning")
    cluster.wait_until_idle(but=others)
