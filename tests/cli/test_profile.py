"""`dsrun status --profile` names the step that takes the time, and says whether it waits."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

import dsrun

Dataset = tf.data.Dataset


def fetch(number):
    time.sleep(0.02)
    return number


def crunch(number):
    return np.int64(number + sum(range(500_000)))


def multiply(number):
    square = tf.fill([400, 400], tf.cast(number, tf.float32))
    return tf.reduce_sum(square @ square)


class Samples:
    def __init__(self, load):
        self._load = load

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self._load(index)


def status(service, *options):
    argv = [sys.executable, "-m", "dsrun", "status", service.path, *options]
    return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def profile_while_reading(service, data, *options):
    iterator = iter(data)
    next(iterator)
    with status(service, "--profile", "1", *options) as process:
        while process.poll() is None:
            next(iterator)
        return process.stdout.read() or process.stderr.read()


def in_a_pipeline(function):
    def make(config):
        local = Dataset.range(10**6).map(function).batch(2)
        return dsrun.send_to_data_service(local, config, ordered=False)

    return make


@pytest.mark.parametrize(
    ("make", "step", "detail", "computes"),
    [
        (
            lambda c: dsrun.DataLoader(Samples(crunch), compute_config=c),
            "crunch (test_",
            "line",
            True,
        ),
        (
            in_a_pipeline(lambda n: tf.numpy_function(fetch, [n], tf.int64)),
            "fetch (",
            "line",
            False,
        ),
        (in_a_pipeline(multiply), "map(multiply)", "MatMul", True),
    ],
    ids=["a dataset", "Python in a pipeline", "TensorFlow"],
)
def test_the_slow_step_comes_first(service, make, step, detail, computes):
    profile = json.loads(profile_while_reading(service, make(service.config), "--json"))["profile"]
    top = profile["steps"][0]
    assert top["step"].startswith(step) and detail in top["mostly_in"], profile
    assert (profile["workers"], top["computing"] > 0.5) == (2, computes), profile


def test_the_text_ends_with_what_would_help(service):
    text = profile_while_reading(
        service, dsrun.DataLoader(Samples(fetch), compute_config=service.config)
    )
    last = " ".join(text.rpartition("\n\n")[2].split())
    assert last.startswith("fetch (test_profile.py:") and "mostly waits: more workers" in last


@pytest.mark.parametrize("options", [["0"], ["nan"], ["999"], ["1", "--watch"]])
def test_a_wrong_duration_is_refused(service, options):
    with status(service, "--profile", *options) as process:
        error = process.communicate(timeout=30)[1]
    assert process.returncode and "--profile" in error and "Traceback" not in error
