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


def mixing(_, *paths):
    """One file for each class. BatchNorm learns nothing from batches that hold a single class."""

    def parse(record):
        number = tf.strings.to_number(tf.strings.substr(record, 0, 4))
        label = number // 1000
        return tf.stack([label + tf.sin(number) / 4, tf.cos(number)]), [label]

    def batches():
        records = tf.data.Dataset.from_tensor_slices(names).interleave(tf.data.TFRecordDataset, 2)
        return records.shuffle(10_000).map(parse).batch(32, drop_remainder=True)

    def accuracy(dataset):
        keras.utils.set_random_seed(1)
        layers = [keras.layers.BatchNormalization(), keras.layers.Dense(1, "sigmoid")]
        model = keras.Sequential([keras.Input((2,)), *layers])
        model.compile(keras.optimizers.SGD(0.5), "binary_crossentropy", metrics=["accuracy"])
        return model.fit(dataset, epochs=3, verbose=0).history["accuracy"][-1]

    with tempfile.TemporaryDirectory() as folder:
        names = [f"{folder}/{label}.tfrecord" for label in range(2)]
        for label, name in enumerate(names):  # 70 MB in all.
            with tf.io.TFRecordWriter(name) as writer:
                for row in range(700):
                    writer.write(b"%d%03d" % (label, row) + bytes(50_000))
        sent = [dsrun.send_to_data_service(batches(), path) for path in paths]
        shared = {"size": 2, "reuse_dataset": True}
        sent += [dsrun.send_to_data_service(batches(), paths[0], r, **shared) for r in range(2)]
        local, served = accuracy(batches()), list(map(accuracy, sent))
    assert local > 0.97 and min(served) > local - 0.02, (local, served)


def distributed(_, path):
    """Its file grows after each epoch."""

    def grow(epoch, _=None):
        steps.append(int(model.optimizer.iterations.numpy()))
        rows.write_text("1\n" * 8 * (epoch + 2))

    with tempfile.TemporaryDirectory() as folder:
        (rows := Path(folder, "rows")).write_text("1\n" * 8)
        numbers = tf.data.TextLineDataset(str(rows)).map(tf.strings.to_number)
        sent = dsrun.send_to_data_service(
            numbers.map(lambda n: (tf.stack([n, n]), n[None])).batch(2), path
        )
        strategy, steps = tf.distribute.MirroredStrategy(["CPU:0"]), []
        with strategy.scope():
            model = new_model()
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=grow)]
        model.fit(
            strategy.experimental_distribute_dataset(sent), epochs=3, verbose=0, callbacks=callbacks
        )
    assert np.diff([0, *steps]).tolist() == [4, 8, 12], steps


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        globals()[sys.argv[1]](like_tfds(scratch), *sys.argv[2:])
