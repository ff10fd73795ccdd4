"""Pipelines that TensorFlow's and Keras's own helpers build."""

import contextlib
import sqlite3

import numpy as np
import pytest
import tensorflow as tf

from tests.support.data import counted

Dataset = tf.data.Dataset
experimental = tf.data.experimental
WORDS = ["a b", "b", "c d a", "e", "a"] * 4


def images(folder):
    for index in range(12):
        png = tf.io.encode_png(tf.fill([2, 2, 3], np.uint8(index)))
        tf.io.write_file(str(folder / str(index % 2) / f"{index}.png"), png)
    batches = tf.keras.utils.image_dataset_from_directory(folder, batch_size=5, image_size=(2, 2))
    return batches.unbatch()


def features(folder):
    with tf.io.TFRecordWriter(str(folder / "records")) as writer:
        for index in range(20):
            example = tf.train.Example()
            example.features.feature["x"].int64_list.value.append(index)
            writer.write(example.SerializeToString())
    wanted = {"x": tf.io.FixedLenFeature([], tf.int64)}
    pattern = str(folder / "records")
    return experimental.make_batched_features_dataset(pattern, 3, wanted, num_epochs=2).unbatch()


def sql(folder):
    with contextlib.closing(sqlite3.connect(folder / "db")) as database:
        database.executescript("create table t (x); insert into t values (1), (2), (3);")
    return experimental.SqlDataset("sqlite", str(folder / "db"), "select x from t", (tf.int64,))


def looked_up(table):
    return Dataset.from_tensor_slices(WORDS).map(lambda word: table.lookup(word))


def vocabulary(_):
    content = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.arange(2))
    return looked_up(tf.lookup.StaticVocabularyTable(content, 3))


def mutable_table(_):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    table.insert(["a", "e"], np.arange(2))
    return looked_up(table)


def text_vectorization(_):
    layer = tf.keras.layers.TextVectorization(vocabulary=list("abcd"), output_sequence_length=3)
    return Dataset.from_tensor_slices(WORDS).batch(4).map(layer)


BUILDERS = {
    "image_dataset_from_directory": images,
    "timeseries_dataset_from_array": lambda _: tf.keras.utils.timeseries_dataset_from_array(
        np.arange(30), np.arange(30), 4, batch_size=5
    ),
    "TextVectorization": text_vectorization,
    "make_batched_features_dataset": features,
    "SqlDataset": sql,
    "StaticVocabularyTable": vocabulary,
    "MutableHashTable": mutable_table,
    "index_table_from_dataset": lambda _: looked_up(
        experimental.index_table_from_dataset(Dataset.from_tensor_slices(["b", "a"]))
    ),
    "map_and_batch": lambda _: Dataset.range(20).apply(experimental.map_and_batch(tf.abs, 3)),
    "parallel_interleave": lambda _: Dataset.range(20).apply(
        experimental.parallel_interleave(Dataset.range, 3)
    ),
    "shuffle_and_repeat": lambda _: Dataset.range(9).apply(experimental.shuffle_and_repeat(9, 2)),
    "pad_to_cardinality": lambda _: (
        Dataset.range(5).map(lambda x: {"x": x}).apply(experimental.pad_to_cardinality(8))
    ),
}


@pytest.mark.parametrize("helper", BUILDERS)
def test_the_same_examples(send, tmp_path, helper):
    local = BUILDERS[helper](tmp_path)
    assert counted(send(local)) == counted(local)
