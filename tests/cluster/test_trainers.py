"""A dispatcher in the trainer, and a strategy's worker that never calls dsrun, on other hosts."""

import contextlib
import itertools
import json
import subprocess
import sys

import pytest

from tests.cluster.test_safety import NEIGHBOUR, ways_in

pytestmark = pytest.mark.cluster

SERVER = """
import tensorflow as tf
resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()
"""

CHIEF = """
import json, os, sys
import tensorflow as tf
import dsrun

rows = tf.data.Dataset.range(40)
with dsrun.tf_data_service(sys.argv[1], 0) as address:
    # Of another type: TensorFlow reuses a function for each, which later workers would not get.
    small = tf.data.Dataset.range(40, output_type=tf.int32)
    stock = small.apply(tf.data.experimental.service.distribute("parallel_epochs", address))
    results = {"address": address, "stock": sorted(map(int, stock))}
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    coordinator = tf.distribute.coordinator.ClusterCoordinator(
        tf.distribute.ParameterServerStrategy(resolver)
    )
    iterator = iter(dsrun.per_worker_dataset(coordinator, rows, sys.argv[1]))
    step = tf.function(lambda iterator: next(iterator))
    steps = [coordinator.schedule(step, args=(iterator,)) for _ in range(20)]
    coordinator.join()
    print("halfway", file=sys.stderr, flush=True)
    sys.stdin.read()
    steps += [coordinator.schedule(step, args=(iterator,)) for _ in range(20)]
    results["strategy"] = sorted(map(int, coordinator.fetch(steps)))
print(json.dumps(results), flush=True)
os._exit(0)
"""


def train(cluster, *flags, halfway=tuple):
    c, d = cluster.c, cluster.d
    tasks = {"chief": [f"{c.address}:7300"], "ps": [f"{d.address}:7301"]}
    tasks["worker"] = [f"{d.address}:7302"]

    def task(kind):
        return {"TF_CONFIG": json.dumps({"cluster": tasks, "task": {"type": kind, "index": 0}})}

    config = cluster.folder() / "compute.json"
    launch = "-H", "a,b", "compute", config, "--dispatcher-side", "training", *flags
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(cluster.a.start_dsrun(*launch, config=config))
        for kind in "ps", "worker":
            stack.enter_context(d.start(sys.executable, "-c", SERVER, env=task(kind)))
        service.wait_ready()
        argv = c.argv(sys.executable, "-c", CHIEF, config)
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen(argv, env=c.environ(task("chief")), text=True, **pipes) as chief:
            said = list(itertools.takewhile("halfway\n".__ne__, chief.stderr))
            halfway()
            output, rest = chief.communicate(timeout=120)
        return subprocess.CompletedProcess(argv, chief.returncode, output, "".join(said) + rest)


@pytest.mark.slow
def test_a_training_side_dispatcher_feeds_a_strategy_worker_on_a_fourth_host(cluster):
    ways = []
    done = train(cluster, halfway=lambda: ways.extend(ways_in(cluster, cluster.d, NEIGHBOUR)))
    assert done.returncode == 0, done.stderr
    # Only the strategy's own servers let another user in.
    assert {way.split()[-1] for way in ways} == {"7301", "7302"}
    results = json.loads(done.stdout)
    assert results["address"].startswith(f"grpc://{cluster.c.address}:")
    assert results["stock"] == sorted([*range(40)] * 2)
    assert results["strategy"] == list(range(40))


FIRST_LOADER = """
import sys, torch, dsrun.torch

dsrun.torch.offload(sys.argv[1], local_workers=0, required=True)
print(sum(torch.utils.data.DataLoader(range(8), None, num_workers=2)))
"""


def test_a_trainer_that_forks_while_it_first_connects_is_offloaded(cluster):
    config = cluster.folder() / "compute.json"
    with cluster.a.start_dsrun("compute", config, config=config) as service:
        done = cluster.c.run(sys.executable, "-c", FIRST_LOADER, service.wait_ready().path)
    assert done.stdout == "28\n", done.stderr


@pytest.mark.slow
def test_with_encrypt_a_strategy_worker_outside_allow_is_an_error_that_names_it(cluster):
    done = train(cluster, "--encrypt", "--allow", cluster.c.address)
    assert f"--allow for the readers' addresses ({cluster.d.address})" in done.stderr
