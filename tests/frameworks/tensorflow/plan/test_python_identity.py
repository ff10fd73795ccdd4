"""Which Python functions count as the same on two ranks."""

import argparse
import functools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from dsrun.frameworks.tensorflow.plan.common.plan import Setting
from dsrun.frameworks.tensorflow.plan.planner import make_plan


class Reader:
    def __init__(self, options):
        self.options = options

    def __call__(self):
        return self.rows()

    def rows(self):
        yield self.options.folder


def fingerprint(generator):
    dataset = tf.data.Dataset.from_generator(generator, tf.int64)
    return make_plan(dataset, Setting(2)).fingerprint


HOLDERS = {
    "closure": lambda n: lambda: [n],
    "default": lambda n: lambda m=n: [m],
    "partial": lambda n: functools.partial(range, n),
    "array": lambda n: functools.partial(iter, np.arange(n)),
    "tensor": lambda n: functools.partial(iter, tf.range(n)),
    "nested": lambda n: functools.partial(iter, {"files": [(Path(str(n)), 1)]}),
    "attribute": lambda n: Reader(argparse.Namespace(folder=n)),
    "method": lambda n: Reader(argparse.Namespace(folder=n)).rows,
    "code": lambda n: [lambda: [1], lambda: [2]][n - 1],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_values_that_code_names_count(holder):
    first, same, other = (fingerprint(HOLDERS[holder](n)) for n in (1, 1, 2))
    assert first == same != other


def test_other_values_do_not():
    readers = [Reader(argparse.Namespace(folder="a", rank=rank)) for rank in (0, 1)]
    assert fingerprint(readers[0]) == fingerprint(readers[1])
