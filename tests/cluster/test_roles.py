"""Each platform's environment, with the dispatcher on a, workers on b and d, and a trainer on c."""

import contextlib
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.hosts import PYTHONS
from tests.cluster.trainers import PROXIES, trainer_on

pytestmark = pytest.mark.cluster

KEY = {"DSRUN_KEY": "a secret of this job"}
SERVE = [PYTHONS["openmpi"], "-m", "dsrun", "serve"]
THROUGH_DDS = [sys.executable, "-c", "import dsrun.dds as dds; dds.maybe_start_dataset_service()"]


def pods(cluster):
    machines = {"dataset_worker": {}, "dataset_dispatcher": {}, "num_dataset_workers": 2}
    job = {"JOB_NAME": "job", "MACHINES_CONFIG": json.dumps(machines)}
    roles = {"a": "datasetdispatcher-0", "b": "datasetworker-0", "d": "datasetworker-1"}
    for name, role in roles.items():
        cluster.add_name(f"job-{role}", getattr(cluster, name))
    return {
        name: {**job, "SPEC_TYPE": role.partition("-")[0], "MY_POD_NAME": f"job-{role}"}
        for name, role in {**roles, "c": "chief-0"}.items()
    }


def slurm(cluster):
    nodes = {"a": "node01", "b": "node09", "d": "node10", "c": "gpu1"}
    roles = {"a": "datasetdispatcher", "b": "datasetworker", "d": "datasetworker", "c": "chief"}
    job = {"HAS_READERS": "True", "SLURM_JOB_NODELIST_HET_GROUP_0": "node01"}
    job["SLURM_JOB_NODELIST_HET_GROUP_1"] = "node[09-10]"
    for name, node in nodes.items():
        cluster.add_name(node, getattr(cluster, name))
    return {
        name: {**job, "TASK_TYPE": roles[name], "SLURMD_NODENAME": nodes[name]} for name in nodes
    }


def tf_config(_):
    # To a itself its name means loopback, and to b its own name means nothing.
    places = {"chief": ["c:2222"], "dispatcher": ["a:5000"], "data_worker": ["b:5001", "d:5001"]}
    tasks = {"a": ("dispatcher", 0), "b": ("data_worker", 0), "d": ("data_worker", 1)}
    return {
        name: {"TF_CONFIG": json.dumps({"cluster": places, "task": {"type": role, "index": index}})}
        for name, (role, index) in {**tasks, "c": ("chief", 0)}.items()
    }


@pytest.mark.parametrize(
    ("platform", "order", "command", "secret"),
    [
        (pods, "bdac", THROUGH_DDS, KEY),
        (slurm, "abdc", [*SERVE, "--allow", "10.77.0.0/24"], {}),
        (tf_config, "cbad", SERVE, KEY),
    ],
    ids=["workers-first-pods", "dispatcher-first-slurm", "trainer-first-tf_config"],
)
def test_the_roles_form_a_service_in_any_order(cluster, platform, order, command, secret):
    environments = platform(cluster)
    with ThreadPoolExecutor(1) as reading, contextlib.ExitStack() as stack:
        servers = {}
        trainer = stack.enter_context(trainer_on(cluster.c, {**environments["c"], **secret}))
        for name in order:
            if name == "c":
                trainer.call("take", 0)  # It has loaded TensorFlow.
                fed = reading.submit(trainer.assert_fed_by, None, "bd")
                continue
            env = {**environments[name], **secret, **PROXIES}
            server = stack.enter_context(getattr(cluster, name).start(*command, env=env))
            server.wait_for(server.log)  # It is waiting for the others.
            servers[name] = server
        try:
            fed.result(120)
        finally:
            print(*(f"{name}:\n{server.log()}" for name, server in servers.items()))
        servers["a"].send_signal(signal.SIGTERM)
        assert [servers[name].wait(30) for name in "abd"] == [143] * 3
        assert KEY["DSRUN_KEY"] not in "".join(server.log() for server in servers.values())
    cluster.wait_until_idle()


def test_serve_refuses_to_be_open_to_everyone(cluster):
    done = cluster.a.run(*SERVE, env=tf_config(cluster)["a"])
    assert done.returncode == 1
    assert "DSRUN_KEY" in done.stderr
    assert "--allow" in done.stderr
