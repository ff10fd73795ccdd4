"""Comparing what pipelines give, by identity."""

import collections
import concurrent.futures

import numpy as np
import tensorflow as tf


def plain(element):
    """An element as nested tuples of Python values, which can be compared and counted."""

    def leaf(value):
        if isinstance(value, tf.SparseTensor):
            value = tf.sparse.to_dense(value)
        if isinstance(value, tf.RaggedTensor):
            return frozen(value.to_list())
        return frozen(np.asarray(value.numpy()).tolist())

    def frozen(value):
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    leaves = tuple(leaf(value) for value in tf.nest.flatten(element))
    return leaves[0] if len(leaves) == 1 else leaves


def listed(dataset):
    return [plain(element) for element in dataset]


def counted(dataset):
    """Which elements one epoch has, and how often."""
    return collections.Counter(listed(dataset))


def in_parallel(function, arguments):
    """Ranks as threads, which is enough where a test is not about processes."""
    arguments = list(arguments)
    with concurrent.futures.ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))
