"""Workers that are killed or frozen under a running epoch."""

import collections
import os
import signal
import socket
import threading
import time

import pytest
import tensorflow as tf

import dsrun
from tests.faults.pipelines import first, numbered, numbers, pairs, until_made_by, with_maker
from tests.support import wait_until
from tests.support.data import in_parallel, listed
from tests.support.faults import TIMEOUT_S, replaced, restart, worker
from tests.support.processes import fork_server

pytestmark = pytest.mark.faults

Dataset = tf.data.Dataset


def test_a_killed_worker_comes_back_and_nothing_is_lost(service, send, caplog):
    sent, victim, seen = send(numbered(3000)), worker(service, 1), []
    iterator = iter(sent)
    until_made_by(victim["pid"], iterator, seen)
    successor = restart(service, victim)
    assert (successor["address"], successor["restarts"]) == (
        victim["address"],
        victim["restarts"] + 1,
    )
    until_made_by(successor["pid"], iterator, seen)
    assert (numbers(seen + pairs(iterator)), caplog.text) == (list(range(3000)), "")
    assert f"(pid {victim['pid']} on {socket.gethostname()}) was killed by SIGKILL" in service.log()


def test_an_epoch_waits_while_no_worker_is_up(service, send):
    iterator = iter(send(numbered(1500).filter(lambda row: row[0] >= 0)))
    seen, victims = [], service.status()["workers"]
    for victim in victims:
        until_made_by(victim["pid"], iterator, seen)
    for victim in victims:
        os.kill(victim["pid"], signal.SIGKILL)
    assert numbers(seen + pairs(iterator)) == list(range(1500))


def test_packed_rows_come_once_each(service, send):
    rows = Dataset.range(15_000).map(with_maker)
    iterator, victim = iter(send(rows).batch(100)), worker(service, 0)
    seen = []
    while victim["pid"] not in {pid for _, pid in seen}:
        seen += zip(*(column.numpy().tolist() for column in next(iterator)))
    restart(service, victim)
    for batch in iterator:
        seen += zip(*(column.numpy().tolist() for column in batch))
    assert numbers(seen) == list(range(15_000))


def test_a_frozen_worker_is_replaced_and_its_epochs_are_whole(service, send):
    running, victim, seen = iter(send(numbered(600))), worker(service, 1), []
    until_made_by(victim["pid"], running, seen)
    os.kill(victim["pid"], signal.SIGSTOP)
    start = time.monotonic()
    later = send(numbered(601))
    begun_before, begun_after = in_parallel(pairs, [running, later])
    assert time.monotonic() - start < TIMEOUT_S
    assert numbers(seen + begun_before) == list(range(600))
    assert numbers(begun_after) == list(range(601))
    assert "was frozen" in replaced(service, victim)["failure"]


@pytest.mark.parametrize("known_length", [True, False])
def test_lockstep_ranks_stay_in_step(service, send, caplog, known_length):
    local = numbered(2400) if known_length else numbered(2400).filter(lambda row: row[0] >= 0)
    shared = {"size": 3, "reuse_dataset": True, "round_robin": True}
    sent = [send(local, rank=rank, **shared) for rank in range(3)]
    victim, barrier = worker(service, int(known_length)), threading.Barrier(3)
    first_blow = threading.Lock()

    def train(rank):
        """Like an all-reduce, the barrier breaks if one rank takes a step that another doesn't."""
        seen = []
        for row in sent[rank]:
            seen += pairs([row])
            if len(seen) >= 50 and seen[-1][1] == victim["pid"] and first_blow.acquire(False):
                os.kill(victim["pid"], signal.SIGKILL)
            barrier.wait(TIMEOUT_S)
        return seen

    shares = in_parallel(train, range(3))
    seen = numbers([pair for share in shares for pair in share])
    assert len(set(map(len, shares))) == 1
    assert len(seen) == len(set(seen) & set(range(2400)))
    # With no length to go by, ranks fetch a few elements ahead, also where no worker is lost.
    left_over = sum(record.args[1] for record in caplog.records if "left over" in record.msg)
    assert len(seen) + left_over == 2400
    assert left_over <= (0 if known_length else 2 * service.config.workers_per_dispatcher)


def test_a_copy_of_a_parallel_epoch_is_not_started_again(service, send, caplog):
    iterator, seen = iter(send(numbered(400), processing_mode="parallel_epochs")), []
    victim = worker(service, 0)
    until_made_by(victim["pid"], iterator, seen)
    restart(service, victim)
    counts = collections.Counter(number for number, _ in seen + pairs(iterator))
    assert (sorted(counts), set(counts.values())) == (list(range(400)), {1, 2})
    assert "that worker 0 on" in caplog.text


def test_an_endless_stream_outlives_the_one_worker_that_ran_it(service, send, caplog):
    local = numbered(10**9).repeat().filter(lambda _: tf.random.uniform([]) < 2).skip(1)
    iterator, _other = (iter(send(local, rank=n, size=2, reuse_dataset=True)) for n in range(2))
    assert "one worker" in caplog.text
    ((_, maker),) = pairs(iterator, 1)
    os.kill(maker, signal.SIGKILL)
    wait_until(lambda: pairs(iterator, 1)[0][1] != maker)
    assert "lost the elements" in caplog.text


def test_a_sweep_goes_on_through_a_restart_of_either_server(service, send):
    local = numbered(10**9).repeat()
    trials = [iter(send(local, job_name="faulty", trainer_id=name)) for name in "ab"]
    seen = [pairs(trial, 10) for trial in trials]
    restart(service, service.status()["dispatchers"][0])
    successor = restart(service, worker(service, 1))
    for trial, own in zip(trials, seen):
        until_made_by(successor["pid"], trial, own)
        numbers(own)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_fork_servers_are_replaced_and_their_children_lose_nothing(service, send, number):
    iterator, before = iter(send(numbered(300))), service.status()
    seen = pairs(iterator, 20)
    for template in "plain", "tensorflow":
        fork_server(service, template).send_signal(number)
    assert sorted(listed(send(Dataset.range(50)))) == list(range(50))
    assert numbers(seen + pairs(iterator)) == list(range(300))
    assert service.status()["workers"] == before["workers"]
    assert "SIGKILL" in restart(service, worker(service, 1))["failure"]


def test_an_error_of_the_pipeline_reaches_every_rank_and_harms_no_worker(service, send):
    local = numbered(10**6).map(lambda row: tf.debugging.check_numerics(1 / (row - 40), "row 40"))
    sent = [send(local, rank=rank, size=2, reuse_dataset=True) for rank in range(2)]
    before = service.status()["workers"]

    def train(dataset):
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)On worker \d.*row 40"):
            collections.deque(dataset, 0)

    in_parallel(train, sent)
    assert [w["pid"] for w in service.status()["workers"]] == [w["pid"] for w in before]
    assert first(1, dsrun.send_to_data_service(Dataset.range(1), service.config)) == [0]


def test_workers_that_are_forked_from_one_process_draw_different_random_numbers(service, send):
    draws = Dataset.range(1).map(lambda _: tf.random.uniform([], 0, 2**62, tf.int64))
    seen = []
    for _ in range(2):
        for server in service.status()["workers"]:
            restart(service, server)
        seen += listed(send(draws, processing_mode="parallel_epochs"))
    assert len(set(seen)) == 4
