"""Hosts come and go, that of the coordinator too. The launcher and the trainer are on c."""

import contextlib
import signal

import pytest

import dsrun
from dsrun.net import network
from tests.cluster.test_lost_hosts import lines, running
from tests.launch.programs import program
from tests.launch.test_elastic import script
from tests.support import wait_until
from tests.support.faults import MOVE_TIMEOUT_S
from tests.support.processes import signal_each

pytestmark = pytest.mark.cluster

ROWS = 20_000


class Reading:
    """A tf.data epoch and an offloaded loader, both under way."""

    def __init__(self, trainer, service):
        self._trainer, self._service = trainer, service
        self._rows, self._samples = [], []
        trainer.call("begin", service.path, ROWS)
        trainer.call("begin_loader", service.path)

    def until_fed_by(self, hosts):
        def is_fed():
            self._rows += self._trainer.call("take", 5)
            self._samples += self._trainer.call("take_batches", 3)
            assert len(self._rows) < ROWS, self._service.log()
            return {host for _, host in self._samples[-60:]} == set(hosts) and up() == set(hosts)

        def up():
            return {worker["host"] for worker in self._trainer.call("workers", self._service.path)}

        wait_until(is_fed, 60, self._service.log)

    def finish(self):
        self._rows += self._trainer.call("take")
        assert sorted(row for row, _ in self._rows) == list(range(ROWS))
        assert [index for index, _ in self._samples] == list(range(len(self._samples)))
        self._trainer.call("forget")  # An open pass has forks of the trainer.
        return {host for _, host in self._rows}


@contextlib.contextmanager
def serving(cluster, folder, *launch):
    """The command after `--` outlasts all that happens inside."""
    others, config, done = cluster.processes(), folder / "compute.json", folder / "done"
    options = "--timeout", MOVE_TIMEOUT_S, "--max-runners", 1  # Waits stand for work.
    command = "compute", config, *options, "--", *program("wait_for_file", done)
    with cluster.c.start_dsrun(*launch, *command, config=config) as service:
        yield service.wait_ready()
        assert not lines(service, "error")
        done.touch()
        assert service.wait(30) == 0, service.log()
        assert not [path for path in folder.iterdir() if "compute" in path.name]
    cluster.wait_until_idle(but=others)


@pytest.mark.slow
def test_a_script_adds_and_removes_hosts_in_the_middle_of_an_epoch(cluster, trainer):
    folder = cluster.folder()
    options = "--host-discovery-script", script(folder, "echo a; echo nowhere"), "--max-np", 2
    with serving(
        cluster, folder, "-np", 1, *options, "--blacklist-cooldown-range", 2, 60
    ) as service:
        reading = Reading(trainer, service)
        reading.until_fed_by("a")
        service.wait_for(lambda: lines(service, "Can't use nowhere"))
        script(folder, "echo a; echo b")  # The loader waits for its slow samples, so b is used.
        reading.until_fed_by("ab")
        script(folder, "echo b; echo d")  # With a, the coordinator's host goes.
        reading.until_fed_by("bd")
        wait_until(lambda: not cluster.a.processes(), 15, cluster.a.processes)

        cluster.d.kill_all()
        service.wait_for(lambda: lines(service, "d has lost a rank"), 15)
        reading.until_fed_by("bd")
        assert reading.finish() == set("abd")


def test_the_coordinators_host_is_killed(cluster, trainer):
    with serving(cluster, cluster.folder(), "-H", "a,b") as service:
        reading = Reading(trainer, service)
        reading.until_fed_by("ab")
        cluster.a.kill_all()
        reading.until_fed_by("b")
        reading.finish()
        (address,) = dsrun.TfDataServiceConfig.read(service.path).dispatcher_addresses
        assert network.parse_address(address)[0] in (cluster.b.address, "10.78.0.2")


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True], ids=["running", "frozen"])
def test_the_coordinators_host_is_cut_off_and_comes_back(cluster, trainer, is_frozen):
    """A frozen one wakes up with no idea that time has passed. Both can write to the folder."""

    def files():
        return {path: (path.stat().st_ino, path.read_bytes()) for path in folder.iterdir()}

    with serving(cluster, folder := cluster.folder(), "-H", "a,b") as service:
        reading = Reading(trainer, service)
        reading.until_fed_by("ab")
        former = dsrun.TfDataServiceConfig.read(service.path)
        with contextlib.ExitStack() as afterwards, cluster.a.cut_off():
            frozen = running(cluster.a) * is_frozen
            # After a failure too, or later tests would find them. The first may end the others.
            afterwards.callback(signal_each, frozen, signal.SIGCONT)
            signal_each(frozen, signal.SIGSTOP)
            reading.until_fed_by("b")
            service.wait_for(lambda: lines(service, "[1] took the service over"), 10)
            before = files()
        wait_until(lambda: not running(cluster.a), 30, lambda: running(cluster.a))
        cluster.a.kill_all()  # Only sshd's sessions are left.
        assert files() == before
        assert dsrun.TfDataServiceConfig.read(service.path).service_id != former.service_id
        reading.until_fed_by("b")
        reading.finish()
