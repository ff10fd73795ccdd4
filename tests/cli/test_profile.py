"""`dsrun status --profile` names the step that takes the time, and says whether it waits."""

import contextlib
import json
import operator
import re
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.cli.status import profile, view
from dsrun.net.calls import Connection
from dsrun.net.messages.status import GetReport, Profile, ProfileEntry, StepProfile
from tests.support import wait_until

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
    def counts():
        with Connection(service.config) as connection:
            return [worker.elements or 0 for worker in connection.call(GetReport()).workers]

    def all_take_part():
        next(iterator)
        return all(map(operator.gt, counts(), before))

    before, iterator = counts(), iter(data)
    wait_until(all_take_part)
    with status(service, "--profile", "1", *options) as process:
        while process.poll() is None:
            next(iterator)
        return process.stdout.read() or process.stderr.read()


def in_a_pipeline(function, batch=2):
    def make(config):
        local = Dataset.range(10**6).map(function).batch(batch)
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
        (in_a_pipeline(multiply, 16), "map(multiply)", "", True),
    ],
    ids=["a dataset", "Python in a pipeline", "TensorFlow", "small rows"],
)
def test_the_slow_step_comes_first(service, make, step, detail, computes):
    profile = json.loads(profile_while_reading(service, make(service.config), "--json"))["profile"]
    # Earlier tests' runners may still be ending.
    top = next(each for each in profile["steps"] if each["step"] != "dsrun itself")
    assert top["step"].startswith(step) and detail in top["mostly_in"], profile
    assert (profile["workers"], top["computing"] > 0.5) == (2, computes), profile


def test_the_text_has_a_row_for_each_step(service):
    loader = dsrun.DataLoader(Samples(fetch), compute_config=service.config)
    assert re.search(
        r"^fetch \(\S+ +\d+% +\d+% +\d+%", profile_while_reading(service, loader), re.M
    )


def test_a_runner_that_cannot_be_profiled_says_why_at_once(service, tmp_path):
    def profiles_itself(number):
        with contextlib.suppress(tf.errors.AlreadyExistsError):
            tf.profiler.experimental.start(str(tmp_path))
        return fetch(number)

    make = in_a_pipeline(lambda n: tf.numpy_function(profiles_itself, [n], tf.int64))
    iterator = iter(make(service.config))
    next(iterator)  # A runner's own profiler is on by then.
    with status(service, "--profile", "1") as process:
        while process.poll() is None:
            next(iterator)
        assert "has no profile: Another profiler is running" in process.stderr.read()


def test_the_text_ends_with_what_would_help(capsys):
    steps = [StepProfile("fetch", 0.8, 0.1, "line 3"), StepProfile("batch", 0.2, 1.0, "")]
    view.new_console().print(profile.render(Profile(1, 2, steps), 80))
    last = " ".join(capsys.readouterr().out.rpartition("\n\n")[2].split())
    assert last.startswith("fetch takes 80% of the time, and mostly waits: more workers")


@pytest.mark.parametrize(
    ("times_s", "steps"),
    [
        ({"dsrun itself": 0.01}, []),
        ({"dsrun itself": 1.5}, ["dsrun itself"]),
        ({"dsrun itself": 0.01, "fetch": 0.02}, ["fetch", "dsrun itself"]),
    ],
    ids=["idle", "busy sending", "a light load"],
)
def test_an_idle_runners_own_reports_are_no_step(times_s, steps):
    entries = [ProfileEntry(step, "", time_s, 0) for step, time_s in times_s.items()]
    assert [each.step for each in profile.by_step(entries, 2)] == steps


@pytest.mark.parametrize("options", [["0"], ["nan"], ["999"], ["1", "--watch"]])
def test_a_wrong_duration_is_refused(service, options):
    with status(service, "--profile", *options) as process:
        error = process.communicate(timeout=30)[1]
    assert process.returncode and "--profile" in error and "Traceback" not in error
