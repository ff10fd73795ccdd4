"""Keras's fit() sees whole epochs. It stops later epochs at the first one's count if left alone."""

import collections
import json
import subprocess
import sys

import pytest

# Each row is a one-hot vector, and the model counts which rows it trained and validated on.
PROGRAM = """
import json, sys, time
import numpy as np
import tensorflow as tf
import dsrun

path, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
keras = tf.keras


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
    model, record = Counter(), Record()
    model.compile()
    train, validation = send(0, 100, known, **options), send(100, 130, known, **options)
    arguments.update(validation_data=validation, epochs=3, callbacks=[record], verbose=0)
    model.fit(train, **arguments)
    results[name] = record.epochs
print(json.dumps(results))
"""


@pytest.mark.parametrize("size", [1, 2])
def test_fit_sees_every_row_once_in_each_epoch(service, size):
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM, service.path, str(rank), str(size)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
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
    assert "lockstep" in results[0]
    for name in results[0]:
        epochs = zip(*(result[name] for result in results))
        counts = [
            collections.Counter(row for share in shares for row in share) for shares in epochs
        ]
        assert counts == [dict.fromkeys(range(130), 1)] * 3, name
