"""The tf.data pipelines of samples/tf-data-v1.json. Each was saved after 7 batches of epoch 1."""

import tensorflow as tf

Dataset = tf.data.Dataset


def rows():
    return Dataset.range(500).shuffle(500).take(100).batch(4)


def lanes():
    firsts = Dataset.range(0, 5000, 5).shuffle(1000).take(200)
    return firsts.interleave(lambda first: Dataset.range(first, first + 5), 2).shuffle(9).batch(8)


PIPELINES = {"ordered": (rows, True), "rows": (rows, False), "lanes": (lanes, False)}
