import base64
import json
import os
import re
import shlex
import sys

import pytest

from dsrun.process import watchdog
from tests.cluster.capture import capturing
from tests.cluster.hosts import PYTHONS, ROOT
from tests.cluster.slurm import running_slurm
from tests.cluster.trainers import trainer_on
from tests.launch.environments import NO_MPI
from tests.support import wait_until

pytestmark = pytest.mark.cluster

DIGITS = ROOT / "examples" / "train_digits.py"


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


def batch_job(login, folder, example, *command, meanwhile=lambda: None):
    """The log of one of the examples, once it has succeeded."""
    env = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"}
    argv = "sbatch", "--parsable", "--output=log", ROOT / "examples" / example, *command
    submitted = login.run(*argv, cwd=folder, env=env)
    assert submitted.returncode == 0, submitted.stderr

    def state():
        job = submitted.stdout.strip()
        return login.run("squeue", "-h", "--states=all", "-j", job, "-o", "%T").stdout.split()[0]

    meanwhile()
    wait_until(lambda: state() in ("COMPLETED", "FAILED", "NODE_FAIL"), 150, state)
    log = (folder / "log").read_text()
    assert state() == "COMPLETED", log
    return log


def test_the_example_batch_script_serves_from_the_allocation_and_outlasts_a_node(cluster, login):
    def lose_a_node():
        wait_until((folder / "status.json").exists, 120)
        login.admin("scontrol", "update", "nodename=n2", "state=down", "reason=test")
        cluster.b.kill_all()
        (folder / "go").touch()

    folder = cluster.folder()
    script = (
        'dsrun status "$DSRUN_CONFIG" --json >draft && mv draft status.json && '
        'until test -e go; do sleep 0.1; done && exec python "$0"'
    )
    try:
        log = batch_job(
            login, folder, "train.sbatch", "sh", "-c", script, DIGITS, meanwhile=lose_a_node
        )
    finally:
        login.admin("scontrol", "update", "nodename=n2", "state=resume")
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


def test_the_service_goes_on_without_the_first_node_of_its_allocation(cluster, login):
    config = cluster.folder() / "compute.json"
    salloc = ["salloc", "--nodes=2", sys.executable, "-m", "dsrun", "compute", config]
    with (
        capturing(cluster) as packets,
        login.start(*salloc, config=config) as service,
        trainer_on(login) as trainer,
    ):
        key = json.loads(service.wait_ready().path.read_text())["key"].encode()
        trainer.assert_fed_by(config, "ab")
        cluster.a.kill_all()
        service.wait_for(lambda: "rank 0 on n1 ended without a word" in service.log(), 15)
        trainer.assert_fed_by(config, "b")
        assert login.dsrun("stop", config).returncode == 0
        assert service.wait(30) == 0, service.log()
    # A rank's reports cross srun in base64, and the launcher's orders with a bit set.
    reports = [base64.b64encode(key[start:][:60]) for start in range(3)]
    order = bytes(byte | watchdog.TEXT for byte in key)
    assert [any(form in packets for form in reports), order in packets] == [False, False]
    cluster.wait_until_idle()


@pytest.mark.slow
def test_the_heterogeneous_example_keeps_the_workers_to_their_group(cluster, login):
    folder = cluster.folder()
    script = (
        'hostname >trainer && dsrun status "$DSRUN_CONFIG" --json >status.json && exec python "$0"'
    )
    log = batch_job(login, folder, "train_heterogeneous.sbatch", "sh", "-c", script, DIGITS)
    assert "test accuracy" in log
    hosts = [
        worker["host"] for worker in json.loads((folder / "status.json").read_text())["workers"]
    ]
    assert sorted([hosts, [(folder / "trainer").read_text().strip()] * 2]) == [
        ["a", "a"],
        ["b", "b"],
    ]
    cluster.wait_until_idle()


def test_a_remote_nodes_ranks_get_all_of_its_cpus(login):
    code = "scontrol show step $SLURM_JOB_ID.$SLURM_STEP_ID | grep -o ' CPUs=[0-9]*'"
    # These are what Slurm sets from 23.11 on, and its srun then obeys the first two.
    one_each = "SLURM_CPUS_PER_TASK=1", "SLURM_TRES_PER_TASK=cpu=1", "SRUN_CPUS_PER_TASK=1"
    done = login.run(
        *("salloc", "--nodes=1", "--ntasks=2", "--cpus-per-task=1", "env", *one_each),
        *(sys.executable, "-m", "dsrun", "sh", "-c", code),
        env=NO_MPI.variables,
    )
    assert sorted(done.stdout.split()) == ["CPUs=2", "CPUs=2", "[0]", "[1]"], done.stderr


@pytest.mark.parametrize(
    ("wish", "on_b"),
    [
        ("--gpus=3", "0"),
        ("--gpus=4 --ntasks-per-gpu=1", "0,1"),
        ("--gpus=4 --cpus-per-gpu=1", "0,1"),
        ("--gpus-per-node=2", "0,1"),
        ("--ntasks=4 --gpus-per-task=1", "0,1"),
    ],
)
def test_ranks_start_in_a_job_with_gpus_and_see_their_nodes(login, wish, on_b):
    show = "sh", "-c", "echo $(hostname):$CUDA_VISIBLE_DEVICES"
    job = "salloc", "--nodes=2", *wish.split(), sys.executable, "-m", "dsrun"
    done = login.run(*job, *show, env=NO_MPI.variables)
    assert set(done.stdout.split()[1::2]) == {"a:0,1", f"b:{on_b}"}, done.stderr


def test_a_shell_from_srun_is_no_rank_but_a_job_from_it_is(cluster, login):
    (show := cluster.folder() / "show.py").write_text(
        "import sys\nfrom dsrun.client import ranks\nplace = ranks.resolve(None, None)\n"
        "print(f'<{sys.argv[1]} {place.rank} of {place.size}>')\n"
    )
    python = shlex.join([sys.executable, str(show)])

    def places(*command, typed=""):
        srun = shlex.join(["srun", "-N1", "-n2", "--pty", *command])
        done = login.run("script", "-qec", srun, "/dev/null", input=typed)
        return sorted(re.findall(r"<(\w+ \d of \d)>", done.stdout))

    typed = f"{python} shell; srun --overlap -n2 {python} job </dev/null; exit\n"
    assert places("bash", "--norc", typed=typed) == ["job 0 of 2", "job 1 of 2", "shell 0 of 1"]
    assert places(sys.executable, str(show), "job") == ["job 0 of 2"]
