"""A trainer that takes orders. Each line of input names a function, which prints one line."""

import json
import sys
import time

import tensorflow as tf

import dsrun
from dsrun import dds

CONFIG = sys.argv[1]
WIDE = tf.data.Dataset.range(500).map(lambda x: tf.fill([5000], x))
NEVER = tf.data.Dataset.range(1).map(
    lambda x: tf.numpy_function(lambda: time.sleep(60) or 0, [], x.dtype)
)
SCARCE = tf.data.Dataset.range(9).repeat().filter(lambda x: x < 0)

held, kept = [], []


def say(value):
    print(json.dumps(value), flush=True)


def begin():
    held[:] = [iter(dsrun.send_to_data_service(WIDE, CONFIG, ordered=False))]
    return [int(next(held[0])[0]) for _ in range(10)]


def keep():
    kept.append(held.pop())


def finish():
    return [int(row[0]) for row in held.pop()]


def hoard():
    """Leave epochs unfinished in every way, with threads still reading ahead."""
    sent = dsrun.send_to_data_service(WIDE.repeat(), CONFIG)
    ordered = dsrun.send_to_data_service(WIDE, CONFIG)
    held.extend(
        map(iter, [sent, sent.prefetch(4), ordered, dds.maybe_distribute_dataset(WIDE.repeat())])
    )
    return [int(next(iterator)[0]) >= 0 for iterator in held]


def wait(how):
    sent = dsrun.send_to_data_service(NEVER, CONFIG)
    ways = {
        "directly": lambda: next(iter(sent)),
        "behind a prefetch": lambda: next(iter(sent.map(lambda x: x + 1).prefetch(2))),
        "in a function": lambda: tf.function(lambda iterator: next(iterator))(iter(sent)),
        "through dds": lambda: next(iter(dds.maybe_distribute_dataset(SCARCE))),
    }
    say("waiting")
    ways[how]()


def wait_and_recover(how):
    try:
        wait(how)
    except KeyboardInterrupt:
        return "interrupted"


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        say(globals()[name](*arguments))
