"""The rank with the coordinator is lost, and another one takes over."""

import concurrent.futures
import contextlib
import dataclasses
import os
import signal
import threading
import time

import pytest
import tensorflow as tf
import torch

import dsrun
import dsrun.torch
from dsrun.config import moves
from tests.faults.pipelines import numbered, numbers, pairs
from tests.launch.programs import program
from tests.support import is_running, running_service, wait_until
from tests.support.data import listed
from tests.support.faults import MOVE_TIMEOUT_S, TIMEOUT_S, agent_of, worker

pytestmark = pytest.mark.faults


class Draws(torch.utils.data.IterableDataset):
    def __iter__(self):
        for _ in range(600):
            time.sleep(0.001)
            yield torch.rand(())


def draws():
    return torch.utils.data.DataLoader(
        Draws(), 4, num_workers=2, generator=torch.Generator().manual_seed(1)
    )


def read_through_the_loss_of(rank, number, service):
    config = service.config  # It stays the first coordinator's throughout.
    expected = [batch.tolist() for batch in draws()]
    wait_until(lambda: len(service.status()["workers"]) == 4 - rank, 30, service.log)
    former = dsrun.TfDataServiceConfig.read(service.path)
    shared = {"size": 2, "reuse_dataset": True, "round_robin": True, "ordered": False}
    sent = [
        dsrun.send_to_data_service(numbered(600).shuffle(50), config, n, **shared) for n in range(2)
    ]
    halfway, go_on = threading.Barrier(3), threading.Event()

    def train(dataset):
        seen = pairs(rows := iter(dataset), 50)
        halfway.wait(60)
        go_on.wait(60)
        return seen + pairs(rows)

    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        dsrun.torch.offload(config, local_workers=0),
    ):
        ranks = [pool.submit(train, dataset) for dataset in sent]
        ordered = iter(dsrun.send_to_data_service(numbered(3000), config, ordered=True))
        batches = iter(draws())
        in_order, drawn = pairs(ordered, 10), [next(batches).tolist()]
        halfway.wait(60)
        leader = agent_of(worker(service, rank))
        leader.send_signal(number)
        go_on.set()
        # A call that is first made in the gap waits too.
        assert numbers(pairs(dsrun.send_to_data_service(numbered(30), config))) == list(range(30))
        first, second = (each.result(60) for each in ranks)
        assert (len(first), numbers(first + second)) == (300, list(range(600)))
        assert [row for row, _ in in_order + pairs(ordered)] == list(range(3000))
        assert drawn + [batch.tolist() for batch in batches] == expected

    wait_until(lambda: f"[{rank + 1}] took the service over" in service.log(), 30)
    now = dsrun.TfDataServiceConfig.read(service.path)
    assert now.service_id == service.status()["service_id"] != former.service_id
    distribute = tf.data.experimental.service.distribute(
        "distributed_epoch", now.dispatcher_addresses[0]
    )
    assert sorted(listed(tf.data.Dataset.range(9).apply(distribute))) == list(range(9))
    wait_until(lambda: not is_running(leader), 10, service.log)


@pytest.mark.slow
def test_trainers_and_the_command_go_on_as_one_leader_after_another_is_lost(tmp_path, caplog):
    (folder := tmp_path / "service").mkdir()
    command = "--", *program("wait_for_file", tmp_path / "done")
    with running_service(folder, 4, "--timeout", MOVE_TIMEOUT_S, *command) as service:
        for rank, number in enumerate([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP]):
            read_through_the_loss_of(rank, number, service)
        assert "lost the elements" not in caplog.text

        (tmp_path / "done").touch()
        assert service.process.wait(30) == 0, service.log()
        assert "error" not in service.log()
        assert os.listdir(folder) == []


def test_a_trainer_that_cannot_see_the_file_follows_and_is_told_of_the_end(tmp_path):
    with running_service(
        tmp_path, 3, "--timeout", TIMEOUT_S, "--work-dir", tmp_path / "work"
    ) as service:
        config = dataclasses.replace(service.config)
        moves._trails.clear()
        rows = iter(dsrun.send_to_data_service(numbered(2000), config, ordered=False))
        seen = pairs(rows, 10)
        agent_of(worker(service, 0)).kill()
        assert numbers(seen + pairs(rows)) == list(range(2000))
        config.compute_client().shutdown()
        assert service.process.wait(30) == 0, service.log()


@pytest.mark.slow
def test_groups_and_the_trainers_own_dispatchers_outlast_a_move(tmp_path):
    for side in "compute", "training":
        options = "--dispatchers", 2, "--dispatcher-side", side, "--timeout", TIMEOUT_S
        with (
            running_service(tmp_path, 2 if side == "compute" else 4, *options) as service,
            contextlib.ExitStack() as stack,
        ):
            for rank in range(2):
                stack.enter_context(dsrun.tf_data_service(service.config, rank))
            sent = [
                dsrun.send_to_data_service(
                    numbered(900), service.config, rank, size=2, ordered=False
                )
                for rank in range(2)
            ]
            readers = list(map(iter, sent))
            seen = [pairs(rows, 10) for rows in readers]
            agent_of(worker(service, 0)).kill()
            for earlier, rows in zip(seen, readers):
                assert numbers(earlier + pairs(rows)) == list(range(900))
            again = dsrun.send_to_data_service(numbered(30), service.config, 0, size=2)
            assert numbers(pairs(again)) == list(range(30))


def test_a_trainer_does_not_wait_for_a_service_that_was_stopped(tmp_path):
    with running_service(tmp_path, 2, "--timeout", 600) as service:
        rows = iter(dsrun.send_to_data_service(numbered(9).repeat(), service.config))
        next(rows)
        service.config.compute_client().shutdown()
        with pytest.raises(dsrun.ServiceUnavailableError, match="ends: asked to stop"):
            pairs(rows)
