"""A program in the style of Horovod's users. Only the import of compute_service is dsrun's.

It trains with an all-reduce at each step, writes what it saw to FOLDER/RANK.json, and stops the
service.
"""

import json
import sys
from pathlib import Path

import horovod.tensorflow as hvd
import tensorflow as tf

from dsrun.compute_service import TfDataServiceConfig, tf_data_service

ROWS = 101


def three_epochs(dataset):
    """Each step's rows, and the sum of all ranks' rows at that step."""
    return [
        [[batch.numpy().tolist(), int(reduced(batch))] for batch in dataset.prefetch(2)]
        for _ in range(3)
    ]


def reduced(batch):
    return hvd.allreduce(tf.reduce_sum(batch), op=hvd.Sum)


def main(config_file, folder):
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    config = TfDataServiceConfig.read(config_file, wait_for_file_creation=True)
    rows = tf.data.Dataset.range(ROWS)
    results = {}

    with tf_data_service(config, rank) as address:
        results["address"] = address
        distribute = tf.data.experimental.service.distribute
        results["direct"] = [int(x) for x in rows.apply(distribute("parallel_epochs", address))]
        reduced(0)  # No rank ends a dispatcher that another still reads from.

    if config.dispatcher_side == "compute":
        own = rows.take(100).shard(size, rank).shuffle(50).batch(5)
        results["own"] = three_epochs(own.send_to_data_service(config, rank, size))

    if config.dispatcher_side == "compute" and config.dispatchers == 1:
        for name, source in ("known", rows), ("unknown", rows.filter(lambda x: x >= 0)):
            batches = source.shuffle(ROWS).batch(4)
            results[name] = three_epochs(
                batches.send_to_data_service(
                    config, rank, size, reuse_dataset=True, round_robin=True
                )
            )

    Path(folder, f"{rank}.json").write_text(json.dumps(results))
    reduced(0)
    if rank == 0:
        config.compute_client(verbose=2).shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
