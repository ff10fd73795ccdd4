"""Ordinary Keras programs, run locally and through services. Arguments: a name, and configs."""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import dsrun


def new_model():
    keras.utils.set_random_seed(1)
    layers = [keras.Input((2,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    return model


def like_tfds(folder):
    def parse(line):
        number = tf.strings.to_number(line)
        return tf.stack([tf.sin(number), tf.cos(number)]), [number / 320]

    paths = [str(Path(folder, str(index))) for index in range(16)]
    for index, path in enumerate(paths):
        Path(path).write_text("".join(f"{row}\n" for row in range(index, 320, 16)))
    lines = tf.data.Dataset.from_tensor_slices(paths).interleave(tf.data.TextLineDataset)
    return lines.apply(tf.data.experimental.assert_cardinality(320)).map(parse)


def habits(rows, path):
    def run(send):
        model, ordered = new_model(), send(rows.batch(30))
        model.fit(ordered, epochs=2, steps_per_epoch=len(ordered), verbose=0)
        results = model.predict(ordered, verbose=0), model.evaluate(ordered, verbose=0)
        shuffled = send(rows.filter(lambda *_: True).shuffle(99).batch(30).apply(known(11)))
        model.fit(shuffled, epochs=3, steps_per_epoch=len(shuffled), verbose=0)
        return *results, int(model.optimizer.iterations.numpy())

    known = tf.data.experimental.assert_cardinality
    local, sent = run(lambda same: same), run(lambda d: dsrun.send_to_data_service(d, path))
    np.testing.assert_equal(sent, local)

    def trial(name):
        model, job = new_model(), f"sweep on {keras.backend.backend()}"
        endless = rows.shuffle(99).repeat().batch(8)
        endless = dsrun.send_to_data_service(endless, path, job_name=job, trainer_id=name)
        model.fit(endless, steps_per_epoch=15, epochs=2, verbose=0)
        return model.get_weights(), int(model.optimizer.iterations.numpy())

    first = trial("a")
    np.testing.assert_equal(trial("b"), (first[0], 30))


def determinism(rows, *paths):
    def weights(path):
        model, noise = new_model(), keras.layers.GaussianNoise(0.1)

        def augment(x, y):
            return noise(x, training=True) + tf.random.normal([2], stddev=0.1), y

        batches = rows.shuffle(99).map(augment, tf.data.AUTOTUNE).batch(30)
        model.fit(dsrun.send_to_data_service(batches, path), epochs=3, verbose=0)
        return model.get_weights()

    tf.config.experimental.enable_op_determinism()
    first, *others = map(weights, paths * 2)
    np.testing.assert_equal(others, [first] * len(others))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[1]](like_tfds(scratch), *sys.argv[2:])
