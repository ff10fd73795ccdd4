"""One of the soak's two trainer ranks: `rank.py FOLDER RANK`. It reads four streams at once.

Each stream adds a line to FOLDER/STREAM-RANK for each epoch, and keeps its number of steps in
FOLDER/STREAM-RANK.steps. It ends before the epoch that FOLDER/STREAM.stop names.
"""

import concurrent.futures
import hashlib
import itertools
import json
import logging
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
import torch

import dsrun
import dsrun.torch

ROWS, SAMPLES, SHARDS, RECORDS = 600, 240, 8, 30
LOADER_EPOCHS = 2  # It goes through these again and again. The first round is left in peace.
STEP_S = 0.01  # Stands in for training, and leaves the cores to the service.


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item()])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        for index in np.random.permutation(range(info.id, SAMPLES, info.num_workers)):
            time.sleep(STEP_S / 4)  # So that a fault finds the stream in mid-pass.
            yield Augmented()[index]


def digests(batches, step=lambda batch: batch):
    return [hashlib.sha256(step(batch).numpy().tobytes()).hexdigest()[:12] for batch in batches]


def stream_loader():
    return torch.utils.data.DataLoader(Stream(), 4, num_workers=2, generator=torch.Generator())


def stream_epoch(loader, epoch, *step):
    loader.generator.manual_seed(epoch % LOADER_EPOCHS)
    return digests(loader, *step)


def read_shard(shard):
    return tf.data.Dataset.range(shard * RECORDS, (shard + 1) * RECORDS)


def main(folder, rank):
    place = {"compute_config": folder / "compute.json", "rank": rank, "size": 2}
    logging.getLogger("dsrun").addHandler(logging.StreamHandler())
    files = tf.data.Dataset.range(ROWS // RECORDS).shuffle(ROWS)
    rows = files.interleave(read_shard, 3).shuffle(50).map(lambda x: tf.fill([5000], x))
    rows = rows.apply(tf.data.experimental.assert_cardinality(ROWS))  # So none is left over.
    # An ordered stream would recover as the loaders do.
    sent = dsrun.send_to_data_service(
        rows, **place, reuse_dataset=True, round_robin=True, ordered=False
    )
    loader = dsrun.torch.DataLoader(Augmented(), batch_size=4, shuffle=True, **place)
    shards = dsrun.from_shards(range(SHARDS), read_shard, **place, shuffle=True)
    dsrun.torch.offload(place["compute_config"])
    iterable = stream_loader()

    def pipeline(epoch, step):
        return [int(step(row)[0]) for row in sent]

    def batches(epoch, step):
        loader.set_epoch(epoch % LOADER_EPOCHS)
        return digests(loader, step)

    def offloaded(epoch, step):
        return stream_epoch(iterable, epoch, step)

    def records(epoch, step):
        return [int(step(record)) for record in shards]

    def run(stream):
        steps, stop = itertools.count(1), folder / f"{stream.__name__}.stop"
        path = folder / f"{stream.__name__}-{rank}"
        with path.open("w", buffering=1) as epochs, open(f"{path}.steps", "wb") as progress:

            def step(element):
                os.pwrite(progress.fileno(), b"%12d" % next(steps), 0)
                time.sleep(STEP_S)
                return element

            for epoch in itertools.count():
                if stop.exists() and epoch >= int(stop.read_text()):
                    break
                print(json.dumps(stream(epoch, step)), file=epochs)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        running = [pool.submit(run, stream) for stream in (pipeline, batches, records, offloaded)]
        for done in concurrent.futures.as_completed(running):
            if error := done.exception():
                logging.error("A stream failed.", exc_info=error)
                os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
