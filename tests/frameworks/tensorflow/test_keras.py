"""Keras's fit() sees whole epochs. It stops later epochs at the first one's count if left alone."""

import collections
import contextlib
import json
import os
import subprocess
import sys
import types

import pytest
import tensorflow as tf

import dsrun
from dsrun.frameworks.tensorflow.trainer import keras_epochs
from tests.support import running_service, slow
from tests.support.data import in_parallel
from tests.support.jobs import ROOT, succeeded

# Each row is a one-hot vector, and the model counts which rows it trained and validated on.
PROGRAM = """
import json, sys, time
import numpy as np
import tensorflow as tf
import dsrun

path, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dsrun.send_to_data_service(tf.data.Dataset.range(1), path)  # Keras may be imported after this.
import keras


class Counter(keras.Model):
    def __init__(self):
        super().__init__()
        self.seen = tf.Variable(tf.zeros(130))

    def call(self, x):
        return x

    def train_step(self, x):
        self.seen.assign_add(tf.reduce_sum(x, axis=0))
        return {"rows": tf.reduce_sum(self.seen)}

    test_step = train_step


class Record(keras.callbacks.Callback):
    epochs = ()

    def on_epoch_begin(self, epoch, logs=None):
        self.slow = epoch % size == rank  # The ranks' shares change from epoch to epoch.

    def on_train_batch_end(self, batch, logs=None):
        time.sleep(0.01 * self.slow)

    def on_epoch_end(self, epoch, logs=None):
        rows = np.repeat(range(130), self.model.seen.numpy().astype(int))
        self.epochs = [*self.epochs, rows.tolist()]
        self.model.seen.assign(tf.zeros(130))


def send(start, stop, known, **options):
    rows = tf.data.Dataset.range(start, stop).shuffle(100)
    rows = rows if known else rows.filter(lambda x: x >= 0)
    batches = rows.map(lambda x: tf.one_hot(x, 130)).batch(3)
    sent = dsrun.send_to_data_service(batches, path, rank, size, reuse_dataset=True, **options)
    return sent.prefetch(2)


results = {}
for name, known, options, arguments in [
    ("known", True, {}, {}),
    ("unknown", False, {}, {}),
    ("steps", True, {}, {"steps_per_epoch": 34 // size}),
    ("lockstep", True, {"round_robin": True}, {"steps_per_epoch": 34 // size}),
]:
    if not hasattr(keras, "ops") and name != "lockstep":
        continue  # Keras 2 is sure to see whole epochs only where the length is known.
    if getattr(keras, "__version__", "") == "3.6.0" and arguments:
        continue  # With steps_per_epoch it never starts a second pass, of a local dataset either.
    model, record = Counter(), Record()
    model.compile()
    train, validation = send(0, 100, known, **options), send(100, 130, known, **options)
    arguments.update(validation_data=validation, epochs=3, callbacks=[record], verbose=0)
    model.fit(train, **arguments)
    results[name] = record.epochs
print(json.dumps({"version": keras.__version__ if hasattr(keras, "ops") else "2", **results}))
"""


OLD_KERAS = {"PYTHONPATH": os.pathsep.join([str(ROOT / ".venv-keras"), *sys.path])}


@pytest.mark.parametrize(
    ("size", "variables"),
    [
        pytest.param(1, {}, marks=[pytest.mark.frameworks, pytest.mark.slow]),
        pytest.param(2, {}, marks=pytest.mark.frameworks),
        pytest.param(2, OLD_KERAS, marks=pytest.mark.old_keras),
    ],
)
def test_fit_sees_every_row_once_in_each_epoch(service, size, variables):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, service.path, str(rank), str(size)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env={**os.environ, **variables},
        )
        for rank in range(size)
    ]
    try:
        outputs = [rank.communicate(timeout=200) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * size, outputs
    results = [json.loads(out) for out, _ in outputs]
    versions = {result.pop("version") for result in results}
    assert (versions == {"3.6.0"}) == bool(variables)
    assert ("unknown" if variables else "lockstep") in results[0]
    for name in results[0]:
        epochs = zip(*(result[name] for result in results))
        counts = [
            collections.Counter(row for share in shares for row in share) for shares in epochs
        ]
        assert counts == [dict.fromkeys(range(130), 1)] * 3, name


@pytest.mark.timeout(60)
def test_a_local_dataset_that_is_its_own_input_trains_as_ever(service):
    dsrun.send_to_data_service(tf.data.Dataset.range(3), service.config)
    rows = tf.data.Dataset.from_tensor_slices(([[1.0]] * 4, [[1.0]] * 4))
    model = tf.keras.Sequential([tf.keras.Input((1,)), tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(rows.concatenate(rows).apply(lambda same: same).batch(2), verbose=0)
    assert int(model.optimizer.iterations.numpy()) == 4


def test_a_keras_whose_internals_are_unknown_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "later_keras", types.SimpleNamespace(__version__="9.0"))
    keras_epochs._patch("later_keras")
    assert "does not know the internals of later_keras 9.0" in caplog.text


def with_keras(*arguments, backend="tensorflow"):
    argv = [sys.executable, ROOT / "tests/frameworks/tensorflow/with_keras.py", *arguments]
    succeeded(argv, env={**os.environ, "KERAS_BACKEND": backend})


@pytest.mark.frameworks
@pytest.mark.ecosystem
@pytest.mark.parametrize("backend", ["tensorflow", "jax", *slow("torch")])
def test_predict_evaluate_fit_and_sweeps_give_the_local_results(service, backend):
    with_keras("habits", service.path, backend=backend)


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.ecosystem
def test_seeded_runs_end_with_the_same_weights_on_one_worker_and_on_three(tmp_path_factory):
    starts = [running_service(tmp_path_factory.mktemp("service"), ranks) for ranks in (1, 3)]
    with contextlib.ExitStack() as stack:
        with_keras("determinism", *(s.path for s in in_parallel(stack.enter_context, starts)))


@pytest.mark.frameworks
@pytest.mark.ecosystem
def test_a_distributed_dataset_keeps_epochs_that_grow(service):
    with_keras("distributed", service.path)


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.ecosystem
def test_batch_norm_learns_from_sorted_files_on_two_workers_on_five_and_on_ranks(service, tmp_path):
    with running_service(tmp_path, 5) as larger:
        with_keras("mixing", service.path, larger.path)
