"""Train a Keras model with Horovod on JPEG files, which a dsrun service decodes and augments.

dsrun -np 4 compute /tmp/compute.json &
horovodrun -np 2 python examples/train_horovod.py /tmp/compute.json \
    --train 'photos/train/*/*.jpg' --validation 'photos/validation/*/*.jpg'

A file's class is the name of its folder. The service's hosts must see the files too.
"""

import argparse
import glob
import json
import time
from pathlib import Path

import horovod.tensorflow.keras as hvd
import tensorflow as tf

from dsrun.compute_service import TfDataServiceConfig


def parse_arguments():
    parser = argparse.ArgumentParser(description="Train a Keras model with Horovod and dsrun.")
    parser.add_argument("config", nargs="?", help="the service's file; by default DSRUN_CONFIG")
    parser.add_argument("--train", required=True, nargs="+", metavar="PATTERN")
    parser.add_argument("--validation", nargs="+", metavar="PATTERN")
    parser.add_argument("--batch-size", type=positive, default=64, help="over all ranks")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--image-size", type=positive, default=64)
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--output", default="horovod-run", help="folder for logs and arguments")
    parser.add_argument("--benchmark", action="store_true", help="time the steps, and exit")
    parser.add_argument("--warmup-steps", type=positive, default=10)
    parser.add_argument("--benchmark-steps", type=positive, default=100)
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def pin_gpu():
    if gpus := tf.config.list_physical_devices("GPU"):
        gpu = gpus[hvd.local_rank() % len(gpus)]
        tf.config.set_visible_devices(gpu, "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)


def find_files(patterns):
    """Sorted, since ranks share a stream only if they send the same pipeline."""
    found = set()
    for pattern in patterns:
        if not (matches := glob.glob(pattern, recursive=True)):
            raise SystemExit(f"No file matches {pattern!r}.")
        found.update(Path(match).absolute() for match in matches)
    return sorted(found)


def batches(files, classes, config, args, training):
    if unknown := {path.parent.name for path in files} - set(classes):
        raise SystemExit(f"No training file has the class {min(unknown)!r}.")

    def load(path, label):
        image = tf.io.decode_jpeg(tf.io.read_file(path), channels=3)
        image = tf.image.resize(image, [args.image_size] * 2) / 127.5 - 1.0
        return tf.image.random_flip_left_right(image) if training else image, label

    labels = [classes[path.parent.name] for path in files]
    dataset = tf.data.Dataset.from_tensor_slices(([str(path) for path in files], labels))
    if training:
        dataset = dataset.shuffle(len(files))
    if args.benchmark:
        dataset = dataset.repeat()
    dataset = dataset.map(load, tf.data.AUTOTUNE).batch(args.batch_size // hvd.size())
    if 0 <= dataset.cardinality() < hvd.size():
        raise SystemExit(f"{len(files)} files give too few batches. Lower --batch-size.")
    # All of the above now runs on the service. Each rank takes the same number of batches.
    dataset = dataset.send_to_data_service(config, reuse_dataset=True, round_robin=True)
    return dataset.prefetch(tf.data.AUTOTUNE)


def make_model(classes, args):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            tf.keras.Input([args.image_size, args.image_size, 3]),
            layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
            layers.Conv2D(32, 3, strides=2, padding="same", activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(classes),
        ]
    )
    model.compile(
        optimizer=hvd.DistributedOptimizer(tf.keras.optimizers.legacy.Adam(args.learning_rate)),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def benchmark(model, train, callbacks, args):
    """The warm-up covers tracing, the broadcast and the start of the stream."""
    ends = []
    timer = tf.keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_: ends.append(time.perf_counter())
    )
    steps = args.warmup_steps + args.benchmark_steps
    model.fit(train, steps_per_epoch=steps, callbacks=[*callbacks, timer], verbose=0)
    rate = args.benchmark_steps * args.batch_size / (ends[-1] - ends[args.warmup_steps - 1])
    if hvd.rank() == 0:
        print(f"{rate:.0f} images/s on {hvd.size()} rank(s), over {args.benchmark_steps} steps")


def main():
    args = parse_arguments()
    hvd.init()
    pin_gpu()
    if args.batch_size % hvd.size():
        raise SystemExit(f"--batch-size {args.batch_size} does not divide by {hvd.size()} ranks.")
    files = find_files(args.train)
    classes = {name: n for n, name in enumerate(sorted({path.parent.name for path in files}))}
    output = Path(args.output)
    if hvd.rank() == 0:
        output.mkdir(parents=True, exist_ok=True)
        (output / "arguments.json").write_text(json.dumps(vars(args), indent=2))

    config = TfDataServiceConfig.read(args.config, wait_for_file_creation=True)
    train = batches(files, classes, config, args, training=True)
    model = make_model(len(classes), args)
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    if args.benchmark:
        return benchmark(model, train, callbacks, args)

    validation = None
    if args.validation:
        validation = batches(find_files(args.validation), classes, config, args, training=False)
    callbacks.append(hvd.callbacks.MetricAverageCallback())
    if hvd.rank() == 0:
        callbacks.append(tf.keras.callbacks.CSVLogger(str(output / "history.csv")))
    model.fit(
        train,
        validation_data=validation,
        epochs=args.epochs,
        callbacks=callbacks,
        verbose=2 if hvd.rank() == 0 else 0,
    )


if __name__ == "__main__":
    main()
