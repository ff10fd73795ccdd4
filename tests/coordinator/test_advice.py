"""The verdict on a real service, as `dsrun status` gives it, and what following it does."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
import time

import msgspec
import pytest
import tensorflow as tf

import dsrun
from dsrun.net.calls import Connection
from dsrun.net.messages.status import GetReport
from tests.coordinator.test_metrics import free_port, samples
from tests.support import running_service, started, wait_until

pytestmark = pytest.mark.timed

DSRUN = [sys.executable, "-m", "dsrun"]
ELEMENT_S = 0.1


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    port = free_port()
    with running_service(tmp_path_factory.mktemp("advice"), 1, "--metrics-port", port) as service:
        service.metrics_port = port
        yield service


def waiting_pipeline():
    def fetch(number):
        time.sleep(ELEMENT_S)
        return number

    return tf.data.Dataset.range(10**6).map(lambda n: tf.numpy_function(fetch, [n], tf.int64))


@contextlib.contextmanager
def training(dataset, step_s):
    done, seen = threading.Event(), []

    def train():
        for element in dataset:
            seen.append(int(element))
            if done.wait(step_s):
                break

    thread = threading.Thread(target=train)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert len(set(seen)) == len(seen) > 0


def awaited(service, job, kind, elements=0, timeout_s=40):
    """The first report with this verdict, once the job's trainer has read so many elements."""
    last = {}

    def matches():
        time.sleep(0.2)
        with Connection(service.config) as connection:
            last.update(msgspec.to_builtins(connection.call(GetReport())))
        reading = [t for t in last["trainers"] if t["state"] == "reading"]
        is_alone = [t["job"] for t in reading] == [job] and reading[0]["elements"] >= elements
        return is_alone and last["verdict"]["kind"] == kind and {**last, "trainer": reading[0]}

    return wait_until(matches, timeout_s, lambda: last)


def test_behind_a_prefetch_the_wait_is_a_bound_and_the_advice_a_guess(lone):
    dataset = dsrun.send_to_data_service(waiting_pipeline(), lone.config, job_name="ahead")
    with training(dataset.prefetch(4), 0.7 * ELEMENT_S):
        report = awaited(lone, "ahead", "workers", elements=50)
    assert not report["trainer"]["waiting_is_exact"]
    assert (report["verdict"]["more_workers"], report["verdict"]["is_guess"]) == (1, True)


def test_a_slow_trainer_is_fed(lone):
    dataset = dsrun.send_to_data_service(waiting_pipeline(), lone.config, job_name="slow")
    with training(dataset, 2 * ELEMENT_S):
        report = awaited(lone, "slow", "fed", elements=15)
        text = subprocess.check_output([*DSRUN, "status", lone.path], text=True)
    assert report["verdict"]["more_workers"] == 0
    assert text.endswith("Trainers are fed: they do not wait for data.\n")
    assert text.isascii() and "\x1b" not in text


def test_following_the_advice_ends_a_starved_trainers_wait(lone):
    dataset = dsrun.send_to_data_service(waiting_pipeline(), lone.config, job_name="quick")
    with training(dataset, 0.6 * ELEMENT_S):
        report = awaited(lone, "quick", "workers", elements=60)
        (worker,), trainer, verdict = report["workers"], report["trainer"], report["verdict"]
        assert trainer["waiting_is_exact"]
        assert trainer["waiting"] == pytest.approx(0.4, abs=0.15)
        assert worker["elements_per_s"] == pytest.approx(trainer["elements_per_s"], rel=0.3)
        assert worker["cpu_cores"] < 0.5 and worker["memory_bytes"] > 2e7
        assert samples(lone.metrics_port)["dsrun_verdict", "workers"] == 1
        assert verdict["more_workers"] in (1, 2) and not verdict["is_guess"]
        with started([*DSRUN, "-np", verdict["more_workers"], "join", lone.path], lone.path):
            after = awaited(lone, "quick", "fed", timeout_s=120)
    assert after["trainer"]["elements_per_s"] > 1.2 * trainer["elements_per_s"]


def verdicts(watcher):
    *lines, _ = watcher.log().split("\n")
    return [json.loads(line)["verdict"]["kind"] for line in lines]


def test_watching_outlasts_the_service_and_ends_on_ctrl_c(lone):
    """The last of this module, since it stops the service."""
    with started([*DSRUN, "status", lone.path, "--watch", "--json"], lone.path) as watcher:
        # An earlier test's trainer counts as reading for as long as its rates reach back.
        wait_until(lambda: "idle" in verdicts(watcher), what=watcher.log)
        lone.config.compute_client().shutdown()
        wait_until(lambda: "unreachable" in watcher.log(), what=watcher.log)
        watcher.process.send_signal(signal.SIGINT)
        assert watcher.process.wait(10) == 130
        first, *_, last = map(json.loads, watcher.log().strip().splitlines())
    assert (first["state"], last["state"]) == ("ready", "unreachable")
