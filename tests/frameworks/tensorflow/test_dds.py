"""dsrun.dds in one process. The PyTorch tests run it on two ranks."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import dsrun
from dsrun.frameworks.tensorflow.trainer.stock import registered
from dsrun.net.tensorflow_rpc import StockWorkerClient
from tests.support.data import counted

Dataset = tf.data.Dataset


def twice(dataset):
    return {element: 2 * times for element, times in counted(dataset).items()}


def test_without_a_service_the_dataset_stays_as_it_is():
    dataset = Dataset.range(3)
    assert dsrun.dds.maybe_distribute_dataset(dataset) is dataset


def test_every_worker_runs_the_whole_dataset(service, monkeypatch):
    monkeypatch.setenv("DSRUN_CONFIG", str(service.path))
    local = Dataset.from_tensor_slices({"x": np.arange(9000)}).batch(1000)
    sent = dsrun.dds.maybe_distribute_dataset(local)
    assert sent.element_spec == local.element_spec
    assert counted(sent) == counted(sent) == twice(local)


@pytest.mark.parametrize("compression", ["AUTO", "SNAPPY", None])
def test_a_dataset_is_read_by_its_id(service, compression):
    address = service.config.dispatcher_addresses[0]
    for local in Dataset.range(5), Dataset.range(5).map(tf.range).ragged_batch(2):
        dataset_id, job_name = dsrun.dds.register_dataset(local, address, compression)
        read = dsrun.dds.distribute_from_dataset_id(
            address, dataset_id, job_name, compression, None
        )
        assert counted(read) == twice(local)


def test_another_server_on_a_former_workers_port_is_a_worker_that_has_gone(service):
    address = service.config.dispatcher_addresses[0].removeprefix("grpc://")
    with contextlib.closing(StockWorkerClient(address)) as not_a_worker:
        assert registered._ask(not_a_worker, 4000) is None
