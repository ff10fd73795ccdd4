"""Both loaders while the service's processes are killed and frozen."""

import contextlib
import itertools
import os
import random
import re
import signal
import time

import psutil
import pytest
import tensorflow as tf

import dsrun.torch
from tests.client.loaders.datasets import Augmented, Numbers, as_bytes, noted
from tests.support import is_running, running_service, wait_until
from tests.support.processes import fork_server, is_in_runner, own_worker_pid, runners_of

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    options = "--max-restarts", 100, "--work-dir", folder / "work", "--timeout", 12
    with running_service(folder, 2, *options) as running:
        yield running


def all_up(service):
    def servers():
        status = service.status()
        found = status["workers"] + status["dispatchers"]
        return all(s["state"] == "up" and is_running(s["pid"]) for s in found) and status

    return wait_until(servers, 60, service.log)


def kill(service, kind, choose):
    """A server, or all that a worker runs for loaders. Returns whether there was one."""
    servers = service.status()["dispatchers" if kind == "dispatcher" else "workers"]
    up = [server for server in servers if server["state"] == "up"]
    with contextlib.suppress(psutil.NoSuchProcess, IndexError):
        if kind == "fork server":
            victims = list(filter(None, [fork_server(service, "torch")]))
        else:
            victims = (
                runners_of(choose(up)) if kind == "runner" else [psutil.Process(choose(up)["pid"])]
            )
        for victim in victims:
            victim.kill()
        return bool(victims)
    return False


def disturbed(service, items, count, kinds):
    """Reads `count` items, and kills one of each kind at a random point on the way."""
    dice, read = random.Random(os.environ.get("DSRUN_TEST_SEED", 0)), []
    plan = dict(zip(dice.sample(range(1, count * 3 // 4), len(kinds)), kinds))
    for number, item in enumerate(items):
        read.append(item)
        if number in plan:
            wait_until(lambda kind=plan[number]: kill(service, kind, dice.choice), 60)
    return read


@pytest.mark.slow
def test_batches_are_byte_for_byte_those_of_a_calm_run(service, loader, caplog):
    calm = as_bytes(loader(Augmented(600), 4, True))
    kinds = [*["worker"] * 3, *["runner"] * 4, "fork server", "dispatcher"]
    batches = disturbed(service, loader(Augmented(600, 0.005), 4, True), len(calm), kinds)
    assert as_bytes(batches) == calm
    assert "Lost the loader" in caplog.text
    assert all_up(service)["dispatchers"][0]["restarts"] == 1


def test_each_record_comes_once_and_in_the_same_order(service, caplog):
    def read(shard):
        rows = tf.data.Dataset.range(shard * 60, shard * 60 + 60).shuffle(20)
        return rows.map(lambda n: (n, tf.random.uniform([100_000])), tf.data.AUTOTUNE)

    def brief(records):
        return ((int(number), float(noise[-1])) for number, noise in records)

    all_up(service)
    shards = dsrun.from_shards(range(20), read, service.config, shuffle=True)
    calm = list(brief(shards))
    assert sorted(number for number, _ in calm) == list(range(1200))
    shards.set_epoch(0)
    kinds = ["worker", "runner", "runner", "dispatcher"]
    assert disturbed(service, brief(shards), len(calm), kinds) == calm
    assert "Lost the loader" in caplog.text


def test_another_worker_makes_what_a_frozen_process_owes(service, loader, tmp_path):
    all_up(service)
    iterator = iter(loader(Numbers(200, log=tmp_path / "log"), batch_size=None))
    assert list(itertools.islice(iterator, 10)) == list(range(10))
    frozen = noted(tmp_path / "log")[-1][1]
    os.kill(frozen, signal.SIGSTOP)
    assert list(iterator) == list(range(10, 200))
    del iterator
    wait_until(lambda: not is_running(frozen))


def test_a_slow_worker_gets_little_to_do(service, loader, tmp_path):
    class Uneven(Numbers):
        def __getitem__(self, index):
            time.sleep(0.2 if own_worker_pid() == slow else 0.005)
            return own_worker_pid()

    slow = all_up(service)["workers"][0]["pid"]
    ours = loader(Uneven(200), None)
    wait_until(lambda: len(set(itertools.islice(ours, 4))) == 2, 60)
    assert list(ours).count(slow) < 20


def test_a_sample_that_kills_whole_workers_is_named_and_made_in_a_fork(service, loader, caplog):
    def make(index):
        if index == 150 and is_in_runner():
            os.kill(own_worker_pid(), signal.SIGKILL)
            time.sleep(60)
        return index

    all_up(service)
    assert [int(n) for batch in loader(Numbers(160, make), 4) for n in batch] == list(range(160))
    assert re.search(r"Sample 150 kills .* whole worker was lost", caplog.text)


def test_a_rank_is_lost_for_good_and_then_the_service_stops(service, loader):
    """Last, because it ends the module's service."""
    agent = psutil.Process(all_up(service)["workers"][1]["agent_pid"])
    calm = as_bytes(loader(Augmented(200), 2))
    ours = loader(Augmented(200, 0.005), 2)
    iterator = iter(ours)
    before = as_bytes(itertools.islice(iterator, 30))
    processes = service.processes()
    agent.kill()
    assert before + as_bytes(iterator) == calm
    wait_until(lambda: service.status()["workers"][1]["state"] == "lost")
    iterator = iter(ours)
    service.config.compute_client().shutdown()
    with pytest.raises(dsrun.ServiceUnavailableError):
        list(iterator)
    wait_until(lambda: not any(map(is_running, processes)))
