"""Faults that last: a worker that keeps crashing, a lost agent, and the loss of the service."""

import concurrent.futures
import os
import re
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import tensorflow as tf

import dsrun
from dsrun import dds
from tests.faults.pipelines import numbered, numbers, pairs, until_made_by
from tests.support import is_running, running_service, wait_until
from tests.support.data import listed
from tests.support.faults import TIMEOUT_S, agent_of, kill_everything, worker
from tests.support.processes import signal_each

pytestmark = pytest.mark.faults

Dataset = tf.data.Dataset

CRASHING = """
import os, pathlib, signal
if pathlib.Path("crash").exists():
    print("the last words of a plug-in", flush=True)
    os.kill(os.getpid(), signal.SIGSEGV)
"""


def stock_epoch(service):
    address = service.config.dispatcher_addresses[0]
    distribute = tf.data.experimental.service.distribute("distributed_epoch", address)
    return sorted(listed(Dataset.range(9).apply(distribute)))


def test_a_worker_that_keeps_crashing_is_given_up_and_the_last_one_ends_the_service(tmp_path):
    (tmp_path / "plug_in.py").write_text(CRASHING)
    options = "--max-restarts", 3, "--import", "plug_in"
    with running_service(tmp_path, 2, *options, cwd=tmp_path) as service:
        sent, seen = dsrun.send_to_data_service(numbered(400), service.config), []
        iterator = iter(sent)
        until_made_by(worker(service, 1)["pid"], iterator, seen)
        (tmp_path / "crash").touch()
        os.kill(worker(service, 1)["pid"], signal.SIGKILL)
        assert numbers(seen + pairs(iterator))[-1] == 399
        wait_until(lambda: worker(service, 1)["state"] == "failed", what=service.log)
        wait_until(lambda: "--max-restarts 3" in service.log(), what=service.log)

        failed = worker(service, 1)
        assert failed["restarts"] == 3
        for report in failed["failure"], service.log():
            assert f"on {socket.gethostname()})" in report
            assert "TensorFlow's worker was killed by SIGSEGV" in report
            assert "the last words of a plug-in" in report
        assert re.findall(r"Restarting the worker(.*)\.", service.log()) == [
            "",
            " in 0.25 s",
            " in 0.5 s",
        ]
        for _ in range(2):
            assert numbers(pairs(sent)) == list(range(400))
            assert stock_epoch(service) == list(range(9))

        iterator = iter(sent)
        next(iterator)
        os.kill(worker(service, 0)["pid"], signal.SIGKILL)
        with pytest.raises(dsrun.ServiceUnavailableError, match=service.config.service_id):
            pairs(iterator)
        assert service.process.wait(30) == 1
        assert "No worker is left" in service.log()


def test_a_group_whose_agent_froze_borrows_the_other_groups_worker(tmp_path):
    with running_service(tmp_path, 2, "--dispatchers", 2, "--timeout", TIMEOUT_S) as service:
        sent = dsrun.send_to_data_service(numbered(400), service.config, rank=1, size=2)
        iterator, victim = iter(sent), worker(service, 1)
        seen, agent = pairs(iterator, 10), agent_of(victim)
        agent.suspend()
        wait_until(lambda: worker(service, 1)["state"] == "lost", TIMEOUT_S, service.log)
        wait_until(lambda: "was silent" in service.log(), TIMEOUT_S, service.log)
        assert numbers(seen + pairs(iterator)) == list(range(400))
        assert numbers(pairs(sent)) == list(range(400))

        signal_each([agent], signal.SIGCONT)  # The launcher kills it 2 s after it is lost.
        wait_until(lambda: not is_running(victim["pid"]))
        assert service.status()["state"] == "ready"

        # A new dataset has the latest news, where the former may be a second behind.
        iterator = iter(dsrun.send_to_data_service(numbered(400), service.config, rank=1, size=2))
        next(iterator)
        kill_everything(service)
        service.path.unlink()  # Without that or a work directory, there is nothing to wait for.
        start = time.monotonic()
        with pytest.raises(dsrun.ServiceUnavailableError, match="workers: 1 up, 1 lost"):
            pairs(iterator)
        assert time.monotonic() - start < TIMEOUT_S / 2


def test_trainers_go_on_when_the_service_comes_back_and_raise_when_it_does_not(tmp_path, caplog):
    options = "--work-dir", tmp_path / "work dir", "--timeout", TIMEOUT_S
    shuffled = numbered(1200).shuffle(50)
    barrier, halfway, go_on = threading.Barrier(2), threading.Barrier(3), threading.Event()

    def train(dataset):
        epochs = [[], []]
        for epoch, seen in enumerate(epochs):
            for row in dataset:
                seen += pairs([row])
                barrier.wait(60)
                if (epoch, len(seen)) == (0, 100):
                    halfway.wait(60)
                    go_on.wait(60)
        return epochs

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with running_service(tmp_path, 2, *options) as service:
            config, address = service.config, service.config.dispatcher_addresses[0]
            shared = {"size": 2, "reuse_dataset": True, "round_robin": True, "ordered": False}
            ranks = [
                pool.submit(train, dsrun.send_to_data_service(shuffled, config, rank, **shared))
                for rank in range(2)
            ]
            idle = dsrun.send_to_data_service(numbered(50), config)
            thrice = numbered(300).shuffle(9).repeat(3)
            passes = iter(dsrun.send_to_data_service(thrice, config, ordered=False))
            earlier = pairs(passes, 450)
            ordered = iter(dsrun.send_to_data_service(numbered(9000), config, ordered=True))
            in_order = pairs(ordered, 10)
            registered = dds.register_dataset(Dataset.range(5), address)
            halfway.wait(60)
            kill_everything(service)
        go_on.set()
        service.path.unlink()

        with running_service(tmp_path, 2, *options) as service:
            assert (service.config.key, service.config.dispatcher_addresses[0]) == (
                config.key,
                address,
            )
            broken, whole = zip(*(rank.result(60) for rank in ranks))
            for first, second in broken, whole:
                assert (len(first), numbers(first + second)) == (600, list(range(1200)))
            assert numbers(pairs(idle)) == list(range(50))
            assert sorted(n for n, _ in earlier + pairs(passes)) == sorted([*range(300)] * 3)
            assert [number for number, _ in in_order + pairs(ordered)] == list(range(9000))
            assert "lost the elements" not in caplog.text
            from_journal = dds.distribute_from_dataset_id(address, *registered)
            assert sorted(listed(from_journal)) == sorted([*range(5)] * 2)
            assert stock_epoch(service) == list(range(9))

            endless = numbered(9).repeat()
            os.environ["DSRUN_CONFIG"] = str(service.path)
            try:
                readers = [
                    dsrun.send_to_data_service(endless),
                    dds.maybe_distribute_dataset(endless),
                ]
            finally:
                del os.environ["DSRUN_CONFIG"]
            iterators = list(map(iter, readers))
            for iterator in iterators:
                next(iterator)
            # Frozen is worse than dead: nothing hangs up.
            signal_each(filter(is_running, service.processes()), signal.SIGSTOP)
            start = time.monotonic()
            for reading in [pool.submit(pairs, iterator) for iterator in iterators]:
                with pytest.raises(dsrun.ServiceUnavailableError, match="Last known state"):
                    reading.result(2 * TIMEOUT_S)
            assert time.monotonic() - start < TIMEOUT_S + 1
            kill_everything(service)


def test_a_work_directory_of_version_1_opens_with_its_journal(tmp_path):
    work = shutil.copytree(Path(__file__).with_name("samples") / "work-dir-1", tmp_path / "work")
    with running_service(tmp_path, 1, "--work-dir", work) as service:
        assert service.config.key == bytes(range(32))
        address = service.config.dispatcher_addresses[0]
        assert listed(dds.distribute_from_dataset_id(address, "sample", None)) == [0, 1, 2]
        # The journal also names a worker that is no more, which stock readers would wait for.
        assert stock_epoch(service) == list(range(9))
