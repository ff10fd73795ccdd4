"""Services whose processes read their roles from the environment."""

import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.cluster.platforms import KEY, SERVE, pods, slurm, tf_config
from tests.cluster.trainers import PROXIES, trainer_on

pytestmark = pytest.mark.cluster

THROUGH_DDS = [sys.executable, "-c", "import dsrun.dds as dds; dds.maybe_start_dataset_service()"]


@pytest.mark.parametrize(
    ("platform", "order", "command", "secret"),
    [
        (pods, "bdac", THROUGH_DDS, KEY),
        (slurm, "abdc", [*SERVE, "--allow", "10.77.0.0/24"], {}),
        pytest.param(tf_config, "cbad", SERVE, KEY, marks=pytest.mark.slow),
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


def test_serve_as_process_1_ends_on_sigterm_while_it_waits(cluster):
    env = {"DSRUN_DISPATCHER": "a", "DSRUN_ROLE": "worker", **KEY}
    with cluster.b.start("unshare", "--pid", "--fork", *SERVE, env=env, root=True) as container:
        container.wait_for(lambda: "Waiting for the dsrun service" in container.log())
        psutil.Process(container.process.pid).children(recursive=True)[-1].terminate()
        assert container.wait(10) == 143
