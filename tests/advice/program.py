"""Training programs for `dsrun advise`. The one argument is JSON with `main`'s options.

With `steps`, it prints its rate after so many. Each batch's checksum is appended to `log`.
"""

import functools
import itertools
import json
import os
import queue
import sys
import threading
import time
import zlib

import numpy as np


def compute(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(200))


def download(seconds):
    if seconds:
        time.sleep(seconds)


class Samples:
    def __init__(self, length, computing_s, waiting_s, extra=None):
        self.length, self.computing_s, self.waiting_s = length, computing_s, waiting_s
        self.extra = extra

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        compute(self.computing_s), download(self.waiting_s)
        return np.full(1000, index + np.random.rand(), np.float32)


class Device:
    """Runs steps in the background, as a GPU does, with a few of them queued."""

    def __init__(self, step_s):
        self._queue = queue.Queue(3)
        threading.Thread(target=self._run, args=(step_s,), daemon=True).start()

    def _run(self, step_s):
        while self._queue.get():
            time.sleep(step_s)

    def __call__(self):
        self._queue.put(True)


def torch_loader(samples, workers, **options):
    import torch

    torch.manual_seed(0)
    return torch.utils.data.DataLoader(samples, 4, True, num_workers=workers, **options)


def pipeline(samples, workers, sends=False, is_native=False):
    import tensorflow as tf

    def load(index):
        return tf.ensure_shape(tf.numpy_function(samples.__getitem__, [index], tf.float32), [1000])

    def blur(index):
        noise = tf.random.stateless_uniform([128, 128, 3], [index, 0])
        return tf.reshape(tf.image.resize(noise, [400, 400], "lanczos3"), [-1])[:1000]

    dataset = tf.data.Dataset.range(samples.length).map(
        blur if is_native else load, workers or None
    )
    options = tf.data.Options()
    options.threading.private_threadpool_size = workers
    dataset = dataset.batch(4).prefetch(2)
    dataset = dataset.with_options(options) if workers > 1 else dataset
    if sends:
        import dsrun

        return dsrun.send_to_data_service(dataset)
    return dataset


def fit(dataset, step):
    import keras

    model = keras.Sequential([keras.Input([1000]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    after_each = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: step([0]))
    model.fit(dataset.map(lambda x: (x, x[:, :1])), epochs=1000, verbose=0, callbacks=[after_each])


def main(kind="torch", length=10**5, computing_s=0, waiting_s=0, step_s=0.02, workers=1, **options):
    log, steps, times = options.pop("log", os.devnull), options.pop("steps", 0), []
    kind_of_step = options.pop("step", "waits")
    work = functools.partial(compute if kind_of_step == "computes" else time.sleep, step_s)
    work = Device(step_s) if kind_of_step == "async" else work
    extra = (row for row in range(9)) if options.pop("has_generator", False) else None
    samples = Samples(length, computing_s, waiting_s, extra)
    np.random.seed(0)
    if "LOCAL_RANK" in os.environ:
        import torch.distributed

        torch.distributed.init_process_group("gloo")

    def step(batch):
        work()
        if "LOCAL_RANK" in os.environ:
            torch.distributed.barrier()
        with open(log, "a") as file:
            print(zlib.crc32(np.asarray(batch).tobytes()), file=file)
        times.append(time.perf_counter())
        if len(times) == steps:
            print("rate", (steps // 2) / (times[-1] - times[-1 - steps // 2]), flush=True)
            sys.exit()

    loader = (torch_loader if kind == "torch" else pipeline)(samples, workers, **options)
    if kind == "keras":
        return fit(loader, step)
    for _ in itertools.count():
        for batch in loader:
            step(batch)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
