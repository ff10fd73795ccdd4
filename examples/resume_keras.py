"""Train with Keras on a tf.data pipeline that a dsrun service runs, and resume in mid-epoch.

dsrun -np 2 compute /tmp/c.json -- python examples/resume_keras.py FILE

FILE is the checkpoint. Kill the run at any moment and start it again: the model, which counts what
it is trained on, has seen each digit once in each epoch.
"""

import argparse
import pickle
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import dsrun


class Count(keras.layers.Layer):
    """Keeps, among the model's weights, how often it has been trained on each row."""

    def __init__(self, rows):
        super().__init__()
        self.seen = self.add_weight(shape=[rows], initializer="zeros", trainable=False)

    def call(self, images, rows, training=False):
        if training:
            self.seen.assign_add(keras.ops.sum(keras.ops.one_hot(rows, self.seen.shape[0]), 0))
        return images


class Save(keras.callbacks.Callback):
    def __init__(self, dataset, path, every):
        super().__init__()
        self.dataset, self.path, self.every = dataset, path, every
        self.resumed_at = dataset.state_dict()["taken"] % len(dataset)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        steps = self.resumed_at + batch + 1
        if steps == len(self.dataset):
            self.save(self.epoch + 1, steps)
        elif steps % self.every == 0:
            self.save(self.epoch, steps)

    def on_epoch_end(self, epoch, logs=None):
        self.resumed_at = 0

    def save(self, epoch, steps):
        """Keras may have read ahead, so it is told how many batches were trained on."""
        variables = [*self.model.variables, *self.model.optimizer.variables]
        values = [keras.ops.convert_to_numpy(variable) for variable in variables]
        unfinished = self.path.with_name(self.path.name + ".part")
        unfinished.write_bytes(pickle.dumps((epoch, values, self.dataset.state_dict(steps))))
        unfinished.replace(self.path)


def augment(row, image, label):
    return (tf.cast(image, tf.float32) / 16 + tf.random.normal([64], stddev=0.1), row), label


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path, help="is read if it exists")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    digits = tf.data.Dataset.from_tensor_slices((np.arange(len(labels)), images, labels))
    dataset = dsrun.send_to_data_service(digits.shuffle(len(labels)).map(augment).batch(16))

    inputs, count = (keras.Input([64]), keras.Input([], dtype="int32")), Count(len(labels))
    hidden = keras.layers.Dense(64, "relu")(count(*inputs))
    model = keras.Model(inputs, keras.layers.Dense(10, "softmax")(hidden))
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)

    epoch = 0
    if args.checkpoint.exists():
        epoch, values, state = pickle.loads(args.checkpoint.read_bytes())
        for variable, value in zip([*model.variables, *model.optimizer.variables], values):
            variable.assign(value)
        dataset.load_state_dict(state)
        print(f"resuming epoch {epoch} after {state['taken'] % len(dataset)} batches", flush=True)

    save = Save(dataset, args.checkpoint, args.save_every)
    options = {"initial_epoch": epoch, "shuffle": False, "verbose": 2, "callbacks": [save]}
    model.fit(dataset, epochs=args.epochs, **options)
    times = np.unique(keras.ops.convert_to_numpy(count.seen)).astype(int).tolist()
    print(f"times that each digit was seen: {times}")


if __name__ == "__main__":
    main()
