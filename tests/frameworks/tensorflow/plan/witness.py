"""Shows which worker ran a map for which element."""

import collections

import tensorflow as tf


def process_id():
    """Of the worker, which is in its runner's name, or 0 in a trainer."""
    name = tf.data.TextLineDataset("/proc/self/comm").take(1).get_single_element()
    return tf.strings.to_number("0" + tf.strings.regex_replace(name, "^[^:]*:?", ""), tf.int64)


class Witness:
    """A map function that changes nothing, and notes each of its calls in a file."""

    def __init__(self, path):
        self._path = path

    def __call__(self, *parts):
        tf.print(process_id(), output_stream=f"file://{self._path}")
        return parts if len(parts) > 1 else parts[0]

    def processes(self):
        """Those that have run it since the last look at `calls`."""
        return set(map(int, self._path.read_text().split()))

    def calls(self):
        """How often each process ran it since the last look."""
        processes = self._path.read_text().split()
        self._path.unlink()
        return collections.Counter(map(int, processes))
