"""Dispatchers that run in the trainers, one for each rank."""

import os
import threading

import psutil
import pytest
import tensorflow as tf

import dsrun
from tests.support import is_running, running_service, wait_until
from tests.support.data import in_parallel, listed

pytestmark = pytest.mark.services

DATASET = tf.data.Dataset.range(40)


@pytest.fixture(scope="module")
def waiting(tmp_path_factory):
    options = "--dispatchers", "2", "--dispatcher-side", "training"
    with running_service(tmp_path_factory.mktemp("training"), 2, *options) as service:
        yield service


def test_each_rank_runs_its_own_dispatcher_and_a_later_run_can_too(waiting):
    assert waiting.config.dispatcher_side == "training"
    assert waiting.config.dispatcher_addresses == ()

    def train(rank):
        with dsrun.tf_data_service(waiting.path, rank) as address:
            (own,) = (d for d in waiting.status()["dispatchers"] if d["index"] == rank)
            assert address == own["address"]
            assert os.getpid() in [parent.pid for parent in psutil.Process(own["pid"]).parents()]
            stock = tf.data.experimental.service.distribute("parallel_epochs", address)
            assert listed(DATASET.apply(stock)) == list(range(40))  # So it has exactly one worker.
            sent = dsrun.send_to_data_service(DATASET, waiting.config, rank, 2)
            assert listed(sent) == list(range(40))
            if rank == 1:
                with pytest.raises(dsrun.DsrunError, match="Dispatcher 1 of this service is alr"):
                    dsrun.tf_data_service(waiting.path, rank).__enter__()
        assert not is_running(own["pid"])

    for ranks in (0, 1), (0,):
        in_parallel(train, ranks)
        wait_until(lambda: not waiting.status()["workers"])


def test_sending_needs_the_block(waiting):
    with pytest.raises(dsrun.ConfigError, match=r"inside `with dsrun.tf_data_service"):
        dsrun.send_to_data_service(DATASET, waiting.config, 0, 2)


def test_counts_that_do_not_fit_give_both_numbers(waiting):
    with pytest.raises(dsrun.ConfigError, match=r"2 dispatchers.*rank 5"):
        dsrun.tf_data_service(waiting.config, 5).__enter__()
    with pytest.raises(dsrun.ConfigError, match=r"2 dispatchers.*a run of 3 rank"):
        dsrun.send_to_data_service(DATASET, waiting.config, 0, 3)
    with pytest.raises(dsrun.ConfigError, match=r"The 3 ranks .* this service has 2"):
        dsrun.send_to_data_service(DATASET, waiting.config, 0, 3, reuse_dataset=True)


def test_the_timeout_leaves_out_another_ranks_loading_of_tensorflow():
    def enter(rank):
        with dsrun.tf_data_service(config, rank) as address:
            both_are_in.wait(60)
            return address

    both_are_in = threading.Barrier(2)
    with dsrun.start(1, dispatcher_side="training", timeout=2) as config:
        assert len(set(in_parallel(enter, [0, 1]))) == 1
