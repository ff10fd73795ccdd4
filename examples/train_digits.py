"""Train a Keras model on handwritten digits, with the input pipeline on a dsrun service.

dsrun -np 2 compute /tmp/digits.json -- python examples/train_digits.py
"""

import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import dsrun

BATCH_SIZE = 32
EPOCHS = 8
STEPS_PER_EPOCH = 100


def scale(image, label):
    return tf.cast(image, tf.float32) / 16.0, label


def add_noise(image, label):
    return image + tf.random.normal(tf.shape(image), stddev=0.1), label


def main():
    digits = load_digits()
    train_images, test_images, train_labels, test_labels = train_test_split(
        digits.images, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )

    train = (
        tf.data.Dataset.from_tensor_slices((train_images, train_labels))
        .repeat()
        .shuffle(len(train_labels))
        .map(scale)
        .map(add_noise)
        .batch(BATCH_SIZE)
    )
    # All of the above now runs on the service, which this process finds through DSRUN_CONFIG.
    train = dsrun.send_to_data_service(train)

    test = tf.data.Dataset.from_tensor_slices((test_images, test_labels)).map(scale).batch(128)

    model = tf.keras.Sequential(
        [
            tf.keras.Input(shape=(8, 8)),
            tf.keras.layers.Flatten(),
            tf.keras.layers.Dense(128, activation="relu"),
            tf.keras.layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        optimizer=tf.keras.optimizers.Adam(3e-3),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    model.fit(train, epochs=EPOCHS, steps_per_epoch=STEPS_PER_EPOCH, shuffle=False, verbose=2)
    _, accuracy = model.evaluate(test, verbose=0)
    print(f"test accuracy: {accuracy:.3f} on {len(test_labels)} held-out digits")


if __name__ == "__main__":
    main()
