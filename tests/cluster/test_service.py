"""Workers on a and b feed a trainer on c, while d belongs to no job. Each class has one service."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

import dsrun
from dsrun.launch.job import GRACE_S
from tests.cluster.hosts import PYTHONS
from tests.cluster.network import DATA_NETWORK, SSH_PORT
from tests.cluster.trainers import PROXIES, ROWS, trainer_on
from tests.launch.environments import NO_MPI
from tests.launch.programs import program
from tests.support import slow
from tests.support.processes import from_each

pytestmark = pytest.mark.cluster

FIRST_PORT = 7100
PLUG_IN = """
import os, pathlib, socket
pathlib.Path(f"{socket.gethostname()}.proxy").write_text(os.environ["http_proxy"])
"""


@pytest.fixture(scope="module")
def trainer(cluster):
    with trainer_on(cluster.c, PROXIES) as running:
        yield running


@pytest.fixture(scope="module")
def stranger(cluster):
    with trainer_on(cluster.d) as running:
        yield running


@pytest.fixture(scope="class")
def service(request, cluster, trainer, stranger):
    """What the class's `launch` starts, and its last test stops."""
    for reader in (trainer, stranger):
        reader.call("take", 0)  # It has loaded TensorFlow.
    others = cluster.processes()
    config = cluster.folder("my runs é") / "compute.json"
    with request.cls.launch(cluster, config) as running:
        running.others = others
        yield running.wait_ready()


def assert_ctrl_c_leaves_nothing(cluster, service):
    assert cluster.a.processes()
    assert cluster.b.processes()
    service.send_signal(signal.SIGINT)
    assert service.wait(30) == 130, service.log()
    cluster.wait_until_idle(but=service.others, timeout_s=5)
    assert not list(service.path.parent.glob("*compute.json*"))
    assert "error" not in service.log().partition("stopping on SIGINT")[2]


class TestOpenMpiWheel:
    @staticmethod
    def launch(cluster, config):
        (config.parent / "plug_in.py").write_text(PLUG_IN)
        return cluster.c.start_dsrun(
            *("--verbose", "-H", "a:2,b", "compute", config, "--port", FIRST_PORT),
            *("--import", "plug_in", "--affinity", "cores"),
            config=config,
            cwd=config.parent,
            env=PROXIES,
        )

    def test_every_element_arrives_once_past_the_proxy(self, service, trainer):
        trainer.assert_fed_by(service.path, "ab")
        assert trainer.call("variables").items() >= PROXIES.items()

    def test_plug_ins_load_on_each_host_and_see_the_proxy(self, service):
        seen = {path.stem: path.read_text() for path in service.path.parent.glob("*.proxy")}
        assert seen == dict.fromkeys("ab", PROXIES["http_proxy"])

    def test_only_the_fixed_ports_are_needed(self, cluster, service):
        status = cluster.status(service.path)
        addresses = [server["address"] for server in status["dispatchers"] + status["workers"]]
        ports = {int(address.rpartition(":")[2]) for address in addresses}
        config = dsrun.TfDataServiceConfig.read(service.path)
        ports |= {port for pairs in config.addresses.values() for _, port in pairs}
        assert ports == set(range(FIRST_PORT, FIRST_PORT + 4))

    def test_workers_on_one_host_have_cores_of_their_own(self, cluster, service):
        pids = [w["pid"] for w in cluster.status(service.path)["workers"] if w["host"] == "a"]
        code = f"import os; print(*(c for pid in {pids} for c in os.sched_getaffinity(pid)))"
        cores = cluster.a.run(sys.executable, "-c", code).stdout.split()
        assert sorted(map(int, cores)) == sorted(os.sched_getaffinity(0))

    def test_the_key_is_in_no_command_line_or_log(self, cluster, service):
        key = dsrun.TfDataServiceConfig.read(service.path).key.hex()
        lines = from_each(cluster.processes(), lambda process: " ".join(process.cmdline()))
        assert any("compute_worker" in line for line in lines)
        assert key not in "".join([*lines, service.log()])

    def test_a_stranger_is_refused_until_it_proves_the_key(self, cluster, service, stranger):
        status = cluster.status(service.path)
        (dispatcher,), workers = status["dispatchers"], status["workers"]

        def at(server, port=None):
            host = getattr(cluster, server["host"])
            return f"{host.address}:{port or server['address'].rpartition(':')[2]}"

        def answered():
            registered = stranger.call("register_graph", at(dispatcher)) == "OK"
            listed = [stranger.call("list_tasks", at(worker)) == "OK" for worker in workers]
            # Only a worker itself can say that it has no such task.
            read = ["Task 0" in stranger.call("get_element", at(worker)) for worker in workers]
            return {registered, *listed, *read}

        assert answered() == {False}
        cluster.status(service.path, on=cluster.d)  # A process that has ended speaks for nobody.
        assert answered() == {False}
        stranger.call("workers", service.path)
        assert answered() == {True}
        for server in (dispatcher, *workers):
            # TensorFlow's own port, behind the advertised one, stays closed to every other host.
            inner = at(server, server["route"]["inner_port"])
            assert stranger.call("get_element", inner).startswith("UNAVAILABLE")
        stranger.assert_fed_by(service.path, "ab")

    def test_a_worker_joins_in_the_middle_of_an_epoch_and_leaves(self, cluster, service, trainer):
        rows = 4000
        trainer.call("begin", service.path, rows)
        seen = trainer.call("take", 100)
        join = ["-H", "d", "join", service.path]
        with cluster.c.start_dsrun(*join, cwd=service.path.parent, env=PROXIES) as joiner:
            joiner.wait_for(lambda: "joined" in joiner.log())
            joiner.wait_for(
                lambda: seen.extend(trainer.call("take", 10)) or "d" in dict(seen).values()
            )
            joiner.send_signal(signal.SIGINT)
            joiner.wait_for(lambda: "leaving" in joiner.log())
            # The trainer pauses. The joiner waits for it, unless all that it held is prefetched.
            with contextlib.suppress(subprocess.TimeoutExpired):
                joiner.process.wait(GRACE_S + 2)
            seen += trainer.call("take")
            assert joiner.wait(60) == 130, joiner.log()
        assert sorted(row for row, _ in seen) == list(range(rows))
        assert cluster.status(service.path)["workers"][-1]["state"] == "left"
        trainer.assert_fed_by(service.path, "ab")

    def test_ctrl_c_leaves_nothing(self, cluster, service):
        assert_ctrl_c_leaves_nothing(cluster, service)


class TestDebiansOpenMpi:
    @staticmethod
    def launch(cluster, config):
        return cluster.a.start_dsrun(
            *("-H", "a,b", "-p", SSH_PORT, "-i", cluster.spare_key),
            *("--network-interfaces", "eth0,ens5"),
            *("compute", config, "--allow", f"{cluster.d.address}/32"),
            config=config,
            mpi="debian",
        )

    def test_every_element_arrives_once(self, service, trainer):
        assert "(Open MPI 4.1" in service.log()
        trainer.assert_fed_by(service.path, "ab")

    def test_an_allowed_host_reads_without_the_key(self, service, stranger):
        (dispatcher,) = dsrun.TfDataServiceConfig.read(service.path).dispatcher_addresses
        assert sorted(stranger.call("stock_epoch", dispatcher, 50)) == list(range(50))

    def test_ctrl_c_leaves_nothing(self, cluster, service):
        assert_ctrl_c_leaves_nothing(cluster, service)


class TestMpich:
    @staticmethod
    def launch(cluster, config):
        return cluster.c.start_dsrun(
            *("-H", "b,a", "--network-interface", DATA_NETWORK, "compute", config),
            config=config,
            mpi="mpich",
        )

    def test_a_trainer_is_told_which_worker_it_can_not_reach(self, cluster, service, trainer):
        told = pytest.raises(dsrun.ServiceUnavailableError, match="c can't reach worker 1 on a")
        with cluster.a.refusing(cluster.c), told:
            trainer.call("begin", service.path, ROWS)
            trainer.call("take")

    def test_every_element_arrives_once(self, cluster, service, trainer):
        assert "(MPICH " in service.log()
        trainer.assert_fed_by(service.path, "ab")
        workers = cluster.status(service.path)["workers"]
        advertised = [worker["address"].rpartition(":")[0] for worker in workers]
        assert advertised == [cluster.b.address, cluster.a.address]

    def test_ctrl_c_leaves_nothing(self, cluster, service):
        assert_ctrl_c_leaves_nothing(cluster, service)


@pytest.mark.parametrize("obstacle", ["a firewall against MPI", *slow("no MPI")])
def test_a_command_reads_from_ranks_that_dsrun_starts_itself(cluster, obstacle):
    folder = cluster.folder()
    others = cluster.processes()
    with contextlib.nullcontext() if obstacle == "no MPI" else cluster.c.refusing(cluster.b):
        done = cluster.c.dsrun(
            *("-H", "a,b", "compute", "compute.json", "--"),
            *program("trainer", 0, 1, ROWS, 1, "seen.json"),
            cwd=folder,
            env=NO_MPI.variables if obstacle == "no MPI" else {},
        )
    assert done.returncode == 0, done.stderr
    assert "dsrun starts the ranks itself" in done.stderr
    assert sorted(json.loads((folder / "seen.json").read_text())[0]) == list(range(ROWS))
    cluster.wait_until_idle(but=others)


def test_ranks_form_a_service_under_the_users_own_mpiexec(cluster, trainer):
    config = cluster.folder() / "compute.json"
    python = PYTHONS["mpich"]
    cluster.d.run("ssh", "-o", "StrictHostKeyChecking=accept-new", "a", "true").check_returncode()
    mpiexec = [python.with_name("mpiexec"), "-hosts", "a,d", "-n", 2]
    with cluster.d.start(*mpiexec, python, "-m", "dsrun", "compute", config, config=config) as job:
        job.wait_ready()
        trainer.assert_fed_by(config, "ad")
        assert cluster.c.dsrun("stop", config).returncode == 0
        assert job.wait(30) == 0


def test_ranks_form_a_service_from_horovods_gloo_variables(cluster, trainer):
    config = cluster.folder() / "compute.json"
    job = {"HOROVOD_SIZE": "2", "HOROVOD_GLOO_RENDEZVOUS_PORT": "1"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                host.start_dsrun(
                    "compute", config, config=config, env={**job, "HOROVOD_RANK": rank}
                )
            )
            for host, rank in ((cluster.b, "1"), (cluster.a, "0"))
        ]
        ranks[0].wait_ready()
        trainer.assert_fed_by(config, "ab")
        assert cluster.c.dsrun("stop", config).returncode == 0
        assert [rank.wait(30) for rank in ranks] == [0, 0]


def test_nothing_outlives_kill_9_of_a_services_launcher(cluster):
    config = cluster.folder() / "compute.json"
    others = cluster.processes()
    with cluster.c.start_dsrun("-H", "a,b", "compute", config, config=config) as service:
        service.wait_ready().send_signal(signal.SIGKILL)
        cluster.wait_until_idle(but=others)
    assert os.listdir(config.parent) == []
