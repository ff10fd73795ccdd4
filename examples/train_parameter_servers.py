"""Trains on the digits with ParameterServerStrategy, fed by a dsrun service.

    dsrun -np 2 compute /tmp/compute.json -- python examples/train_parameter_servers.py

On a cluster, start this program once for each task of TF_CONFIG. Without TF_CONFIG it starts two
workers and one parameter server on this host.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import dsrun

STEPS_PER_ROUND = 40


@contextlib.contextmanager
def local_cluster() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in free]
    cluster = {"chief": addresses[:1], "ps": addresses[1:2], "worker": addresses[2:]}

    def tf_config(kind: str, index: int) -> dict[str, str]:
        return {
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
        }

    tasks = [
        subprocess.Popen([sys.executable, __file__], env={**os.environ, **tf_config(*task)})
        for task in [("ps", 0), ("worker", 0), ("worker", 1)]
    ]
    os.environ.update(tf_config("chief", 0))
    try:
        yield
    finally:
        for task in tasks:
            task.kill()
            task.wait()


def train(resolver: tf.distribute.cluster_resolver.ClusterResolver) -> None:
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        weights = tf.Variable(tf.zeros([64, 10]))

    images, labels = load_digits(return_X_y=True)
    dataset = tf.data.Dataset.from_tensor_slices((images.astype(np.float32), labels))
    dataset = dataset.shuffle(len(labels)).repeat().batch(32).map(lambda x, y: (x / 16, y))
    iterator = iter(dsrun.per_worker_dataset(coordinator, dataset))

    @tf.function
    def step(iterator: tf.data.Iterator) -> tf.Tensor:
        x, y = next(iterator)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, x @ weights))
        weights.assign_sub(0.5 * tape.gradient(loss, weights))
        return loss

    for number in range(3):
        losses = [coordinator.schedule(step, args=(iterator,)) for _ in range(STEPS_PER_ROUND)]
        print(f"round {number}: loss {np.mean(coordinator.fetch(losses)):.3f}", flush=True)


def main() -> None:
    os.environ["GRPC_FAIL_FAST"] = "use_caller"  # So that the coordinator outlives a worker.
    with contextlib.nullcontext() if "TF_CONFIG" in os.environ else local_cluster():
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        if resolver.task_type == "chief":
            train(resolver)
        else:
            cluster = resolver.cluster_spec()
            tf.distribute.Server(cluster, resolver.task_type, resolver.task_id, "grpc").join()


if __name__ == "__main__":
    main()
