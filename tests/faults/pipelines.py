"""Pipelines whose elements say which worker made them."""

import itertools

import tensorflow as tf

from tests.support import wait_until
from tests.support.data import listed


def with_maker(value):
    """With the pid of the worker, which is in its runner's name."""
    name = tf.io.read_file(tf.where(value < 0, "", "/proc/self/comm"))
    return value, tf.strings.to_number(tf.strings.split(name, ":")[1], tf.int64)


def numbered(count):
    """Unordered and large, so that a worker always holds a part of the epoch."""

    def wide(value):
        number, pid = with_maker(value)
        return tf.concat([[number, pid], tf.zeros(5000, tf.int64)], 0)

    options = tf.data.Options()
    options.deterministic = False
    return tf.data.Dataset.range(count).map(wide).with_options(options)


def pairs(elements, count=None):
    """The (number, pid) of the next elements of `numbered`."""
    return [tuple(element.numpy()[:2].tolist()) for element in itertools.islice(elements, count)]


def until_made_by(pid, iterator, seen):
    wait_until(lambda: seen.extend(pairs(iterator, 1)) or seen[-1][1] == pid)


def numbers(seen):
    """Sorted, after a check that none came twice."""
    found = sorted(number for number, _ in seen)
    assert len(set(found)) == len(found)
    return found


def first(count, iterable):
    return listed(itertools.islice(iterable, count))
