"""Both jobs under horovodrun, started together as Horovod's users start them."""

import collections
import json

import pytest
import tensorflow as tf

import dsrun
from tests.horovod.launching import compute_job, training_job
from tests.support import is_running, wait_until
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.horovod, pytest.mark.timeout(400)]


def train_and_stop(service, folder):
    training_job(2, ROOT / "tests/horovod/ported.py", service.path, folder)
    processes = service.processes()
    assert service.process.wait(60) == 0, service.log()
    wait_until(lambda: not any(map(is_running, processes)))
    assert not service.path.exists()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def epochs_in_step(ranks, name):
    """The rows of each epoch over both ranks, which must have met at every step."""
    epochs = []
    for first, second in zip(ranks[0][name], ranks[1][name]):
        assert len(first) == len(second)
        for (rows, total), (other_rows, other_total) in zip(first, second):
            assert total == other_total == sum(rows + other_rows)
        epochs.append(sorted(row for rows, _ in first + second for row in rows))
    assert len(epochs) == 3
    return epochs


def workers_read_by(rank):
    """In parallel_epochs mode, each row comes once from each worker."""
    counts = collections.Counter(rank["direct"])
    assert sorted(counts) == list(range(101))
    (workers,) = set(counts.values())
    return workers


def test_one_dispatcher_and_four_workers(tmp_path):
    with compute_job(4, tmp_path) as service:
        ranks = train_and_stop(service, tmp_path)
    assert ranks[0]["address"] == ranks[1]["address"]
    assert [workers_read_by(rank) for rank in ranks] == [4, 4]
    assert epochs_in_step(ranks, "own") == [list(range(100))] * 3
    assert epochs_in_step(ranks, "known") == [list(range(101))] * 3
    for rows in epochs_in_step(ranks, "unknown"):
        assert len(set(rows)) == len(rows) >= 101 - 4


@pytest.mark.slow
def test_a_dispatcher_for_each_rank(tmp_path):
    with compute_job(4, tmp_path, "--dispatchers", 2) as service:
        config = service.wait_ready().config
        assert (config.dispatchers, config.workers_per_dispatcher) == (2, 2)
        for rank, size in (2, 3), (0, 3):
            with pytest.raises(dsrun.ConfigError, match=r"2 dispatchers.* of 3 rank"):
                dsrun.send_to_data_service(tf.data.Dataset.range(3), config, rank, size)
        ranks = train_and_stop(service, tmp_path)
    assert [rank["address"] for rank in ranks] == list(config.dispatcher_addresses)
    assert [workers_read_by(rank) for rank in ranks] == [2, 2]
    assert epochs_in_step(ranks, "own") == [list(range(100))] * 3


@pytest.mark.slow
@pytest.mark.parametrize("dispatchers", [1, 2])
def test_dispatchers_in_the_training_job(tmp_path, dispatchers):
    options = [
        "--dispatchers",
        dispatchers,
        "--dispatcher-side",
        "training",
        "--timeout",
        3,
    ]  # As Horovod's own test has it.
    with compute_job(2, tmp_path, *options) as service:
        ranks = train_and_stop(service, tmp_path)
    assert len({rank["address"] for rank in ranks}) == dispatchers
    assert [workers_read_by(rank) for rank in ranks] == [2 // dispatchers] * 2


def test_ranks_that_do_not_divide_among_the_dispatchers(tmp_path):
    with compute_job(3, tmp_path, "--dispatchers", 2) as service:
        assert service.process.wait(120) != 0
        (error,) = [line for line in service.log().splitlines() if "error:" in line]
        assert "ranks (3) must be a multiple of the number of dispatchers (2)" in error
        assert "Traceback" not in service.log()
    assert not service.path.exists()
