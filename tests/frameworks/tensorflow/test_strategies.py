"""tf.distribute strategies, with each task in a process of its own."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import running_service
from tests.support.faults import kill_everything, restart, worker
from tests.support.jobs import free_port

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_parameter_servers.py"

SERVER = """
import tensorflow as tf
resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, "grpc").join()
"""

CHIEF = """
import json, os, sys
import tensorflow as tf
import dsrun

strategy = tf.distribute.ParameterServerStrategy(
    tf.distribute.cluster_resolver.TFConfigClusterResolver()
)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)


def table(factor):
    keys = tf.range(60, dtype=tf.int64)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, keys * factor), -1)


outside = table(2)
with strategy.scope():
    inside = table(3)


@tf.function
def step(iterator):
    element = iterator.get_next_as_optional()
    value = tf.cond(element.has_value(), element.get_value, lambda: tf.constant([-1] * 3, tf.int64))
    stat = tf.io.read_file(tf.where(value[0] < -1, "", "/proc/self/stat"))
    return value, tf.strings.to_number(tf.strings.split(stat)[0], tf.int64)


def read(iterator, steps):
    results = [coordinator.schedule(step, args=(iterator,)) for _ in range(steps)]
    return [(value.tolist(), int(pid)) for value, pid in coordinator.fetch(results)]


def say(result):
    print(json.dumps(result), flush=True)


numbers = tf.data.Dataset.range(60).map(
    lambda x: tf.reshape(tf.py_function(lambda n: 59 - n, [x], tf.int64), [])
)
rows = numbers.map(lambda x: tf.stack([x, outside.lookup(x), inside.lookup(x)]))
finite = dsrun.per_worker_dataset(coordinator, rows, sys.argv[1])
for _ in range(2):
    iterator, seen = iter(finite), []
    while len({pid for value, pid in seen if value[0] < 0}) < 2:
        seen += read(iterator, 40)
    say(seen)

endless = tf.data.Dataset.range(10**9).map(lambda x: tf.stack([x] * 3))
iterator = iter(dsrun.per_worker_dataset(coordinator, endless, sys.argv[1]))
say(read(iterator, 40))
for line in sys.stdin:
    say(read(iterator, 40))
os._exit(0)
"""

WATCHED_CHIEF = """
import os, sys
import tensorflow as tf
import dsrun

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
iterator = iter(dsrun.per_worker_dataset(coordinator, tf.data.Dataset.range(10**9), sys.argv[1]))
step = tf.function(lambda iterator: next(iterator))
try:
    while True:
        results = [coordinator.schedule(step, args=(iterator,)) for _ in range(60)]
        coordinator.join()
        print([int(value) for value in coordinator.fetch(results)], flush=True)
        sys.stdin.readline()
except dsrun.ServiceUnavailableError as error:
    print(error, flush=True)
os._exit(0)
"""

MIRRORED = """
import json, sys
import tensorflow as tf
import dsrun

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id
batches = tf.data.Dataset.range(48).batch(4)
shared = {"reuse_dataset": True, "round_robin": True}
sent = dsrun.send_to_data_service(batches, sys.argv[1], rank, 2, **shared)
seen, total = [], 0
for share in strategy.experimental_distribute_dataset(sent):
    seen += strategy.experimental_local_results(share)[0].numpy().tolist()
    total += int(strategy.reduce("SUM", strategy.run(tf.reduce_sum, (share,)), None))
print(json.dumps([seen, total]), flush=True)
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, **sizes):
        super().__init__()
        self._spec = {
            kind: [f"127.0.0.1:{free_port()}" for _ in range(count)]
            for kind, count in sizes.items()
        }

    def start(self, kind, index, program, *args):
        tf_config = json.dumps({"cluster": self._spec, "task": {"type": kind, "index": index}})
        process = subprocess.Popen(
            [sys.executable, "-c", program, *args],
            env={**os.environ, "TF_CONFIG": tf_config, "GRPC_FAIL_FAST": "use_caller"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process


@pytest.mark.slow
@pytest.mark.faults
def test_parameter_server_workers_share_a_stream_through_a_workers_death(service):
    with Cluster(chief=1, ps=1, worker=2) as cluster:
        cluster.start("ps", 0, SERVER)
        workers = [cluster.start("worker", index, SERVER) for index in range(2)]
        chief = cluster.start("chief", 0, CHIEF, service.path)

        def answer():
            return json.loads(chief.stdout.readline())

        for _ in range(2):
            epoch = sorted(value for value, _ in answer() if value[0] >= 0)
            assert epoch == [[x, 2 * x, 3 * x] for x in range(60)]

        seen = answer()
        workers[0].kill()
        workers[0].wait()
        returned = cluster.start("worker", 0, SERVER)
        while returned.pid not in {pid for _, pid in seen}:
            chief.stdin.write("more\n")
            seen += answer()
        values = [value[0] for value, _ in seen]
        assert len(set(values)) == len(values)
        assert min(values) >= 0


@pytest.mark.faults
@pytest.mark.slow
def test_parameter_servers_outlive_a_data_worker_and_raise_without_the_service(tmp_path):
    with running_service(tmp_path, 1) as service, Cluster(chief=1, ps=1, worker=1) as cluster:
        for kind in "ps", "worker":
            cluster.start(kind, 0, SERVER)
        chief = cluster.start("chief", 0, WATCHED_CHIEF, service.path)
        seen = json.loads(chief.stdout.readline())
        restart(service, worker(service, 0))
        chief.stdin.write("more\n")
        seen += json.loads(chief.stdout.readline())
        assert len(set(seen)) == 120
        assert [loss["worker"] for loss in service.status()["losses"]] == [0]
        kill_everything(service)
        chief.stdin.write("more\n")
        assert service.config.service_id in chief.stdout.readline()


@pytest.mark.frameworks
def test_multi_worker_mirrored_strategy_does_not_shard_a_second_time(service):
    with Cluster(worker=2) as cluster:
        ranks = [cluster.start("worker", index, MIRRORED, service.path) for index in range(2)]
        (first, total), (second, _) = (json.loads(rank.stdout.readline()) for rank in ranks)
    assert sorted(first + second) == list(range(48))
    assert total == sum(range(48))


@pytest.mark.slow
@pytest.mark.frameworks
def test_the_parameter_server_example_learns(service):
    environ = {**os.environ, "DSRUN_CONFIG": str(service.path)}
    done = subprocess.run([sys.executable, EXAMPLE], env=environ, stdout=subprocess.PIPE, text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert (done.returncode, len(losses)) == (0, 3)
    assert losses[-1] < 0.6 * losses[0]
