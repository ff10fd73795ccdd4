import json
import os
import sys

import pytest

from tests.cluster.hosts import PYTHONS, ROOT
from tests.cluster.slurm import running_slurm
from tests.cluster.trainers import trainer_on
from tests.support import wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def login(cluster):
    """The host that jobs are submitted from. As on many clusters, ssh to the nodes is barred."""
    authorized = cluster.home / ".ssh" / "id_ed25519.pub"
    with running_slurm(cluster):
        authorized.rename(authorized.with_suffix(".off"))
        try:
            yield cluster.c
        finally:
            authorized.with_suffix(".off").rename(authorized)


def test_the_example_batch_script_serves_from_the_allocation(cluster, login):
    folder = cluster.folder()
    script = 'dsrun status "$DSRUN_CONFIG" --json >status.json && exec python "$0"'
    with login.start(
        *("sbatch", "--output=log", ROOT / "examples/train.sbatch"),
        *("sh", "-c", script, ROOT / "examples/train_digits.py"),
        cwd=folder,
        env={"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"},
    ) as submit:
        assert submit.wait() == 0, submit.log()

    def state():
        return login.run("squeue", "-h", "--states=all", "-n", "dsrun", "-o", "%T").stdout.strip()

    wait_until(lambda: state() in ("COMPLETED", "FAILED"), 150, state)
    log = (folder / "log").read_text()
    assert state() == "COMPLETED", log
    assert "hosts=n1:1,n2:1" in log
    assert "test accuracy" in log
    workers = json.loads((folder / "status.json").read_text())["workers"]
    assert [worker["host"] for worker in workers] == ["a", "b"]
    cluster.wait_until_idle()


@pytest.mark.parametrize("mpi", ["debian", "mpich"])
def test_ranks_go_to_the_allocations_slots(cluster, login, mpi):
    code = "from mpi4py import MPI; print(*MPI.COMM_WORLD.allgather(MPI.Get_processor_name()))"
    done = login.run(
        *("salloc", "--nodes=2", "--ntasks=3", PYTHONS[mpi], "-m", "dsrun"),
        *(PYTHONS[mpi], "-c", code),
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[{rank}] a a b" for rank in range(3)]


def test_sruns_tasks_form_one_service_where_mpi4py_has_no_world(cluster, login):
    config = cluster.folder() / "compute.json"
    # Open MPI does not speak PMI-2.
    srun = ["srun", "--mpi=pmi2", "--nodes=2", sys.executable, "-m", "dsrun", "compute", config]
    with login.start(*srun, config=config) as service, trainer_on(login) as trainer:
        service.wait_ready()
        trainer.assert_fed_by(config, "ab")
        assert login.dsrun("stop", config).returncode == 0
        assert service.wait(30) == 0, service.log()
    cluster.wait_until_idle()


def test_the_service_goes_on_without_a_node_of_its_allocation(cluster, login):
    config = cluster.folder() / "compute.json"
    salloc = ["salloc", "--nodes=2", sys.executable, "-m", "dsrun", "compute", config]
    with login.start(*salloc, config=config) as service, trainer_on(login) as trainer:
        service.wait_ready()
        trainer.assert_fed_by(config, "ab")
        cluster.b.kill_all()
        service.wait_for(lambda: "rank 1 on n2 ended without a word" in service.log(), 15)
        trainer.assert_fed_by(config, "a")
        assert login.dsrun("stop", config).returncode == 0
        assert service.wait(30) == 0, service.log()
    cluster.wait_until_idle()
