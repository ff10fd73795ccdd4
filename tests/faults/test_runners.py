"""Runners that freeze or are killed, while their worker stays up. For hangs, see test_contract."""

import itertools
import signal
import time

import numpy as np
import pytest
import tensorflow as tf

import dsrun.dds
import dsrun.torch
from tests.faults.pipelines import first, numbered, numbers, pairs, until_made_by
from tests.support import is_running, running_service, wait_until
from tests.support.data import listed
from tests.support.faults import worker
from tests.support.processes import only_in_runners, runners_of

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Its timeout is shorter than TensorFlow's import. It ends with no restart of any worker."""
    folder = tmp_path_factory.mktemp("runners")
    (folder / "a_plugin.py").write_text("import builtins; builtins.PLUGIN = True")
    with running_service(folder, 2, "--timeout", 6, "--import", "a_plugin", cwd=folder) as running:
        yield running
        assert [entry["restarts"] for entry in running.status()["workers"]] == [0, 0]


def test_a_shard_reader_that_is_frozen_is_replaced(service):
    def slowly(index):
        time.sleep(0.005)
        return np.int64(index)

    def read(shard):
        rows = tf.data.Dataset.range(100 * shard, 100 * shard + 100)
        return rows.map(lambda x: tf.numpy_function(slowly, [x], tf.int64))

    shards = dsrun.from_shards(range(4), read, service.config)
    calm = listed(shards)
    assert sorted(calm) == list(range(400))
    records = iter(shards)
    seen = first(8, records)
    frozen = runners_of(worker(service, 0))
    assert frozen
    for runner in frozen:
        runner.suspend()
    assert seen + listed(records) == calm
    wait_until(lambda: not any(map(is_running, frozen)))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_pipelines_runner_that_is_killed_or_frozen_costs_no_element(service, number):
    victim, seen = worker(service, 1), []
    sent = dsrun.send_to_data_service(numbered(1500), service.config)
    iterator = iter(sent)
    until_made_by(victim["pid"], iterator, seen)
    for runner in runners_of(victim):
        runner.send_signal(number)
    assert numbers(seen + pairs(iterator)) == list(range(1500))
    again = pairs(sent)
    assert numbers(again) == list(range(1500))
    assert victim["pid"] in dict(again).values()


def test_tensorflows_own_worker_is_restarted_and_harms_no_other_job(service):
    iterator = iter(dsrun.send_to_data_service(numbered(300), service.config))
    seen, victim = pairs(iterator, 20), worker(service, 1)
    (stock,) = runners_of(victim, kind="stock")
    stock.send_signal(signal.SIGSEGV)
    wait_until(lambda: worker(service, 1)["route"] != victim["route"])
    assert numbers(seen + pairs(iterator)) == list(range(300))
    distribute = tf.data.experimental.service.distribute
    address = service.config.dispatcher_addresses[0]
    copies = tf.data.Dataset.range(5).apply(distribute("parallel_epochs", address))
    assert sorted(listed(copies)) == sorted([*range(5)] * 2)


def test_import_reaches_every_kind_of_runner(service):
    def is_loaded(_):
        import builtins

        return np.bool_(hasattr(builtins, "PLUGIN"))

    def asking(_):
        return tf.data.Dataset.range(1).map(lambda x: tf.numpy_function(is_loaded, [x], tf.bool))

    readers = [
        dsrun.send_to_data_service(asking(0), service.config, processing_mode="parallel_epochs"),
        dsrun.from_shards([0, 1], asking, service.config),
        dsrun.torch.DataLoader(
            [0, 1], collate_fn=only_in_runners(is_loaded), compute_config=service.config
        ),
    ]
    assert list(map(bool, itertools.chain(*readers))) == [True] * 6
