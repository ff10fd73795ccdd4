"""Hosts that can't fork, and fork servers that are killed just as they are asked to."""

import os
import random
import re
import sys
import threading
from pathlib import Path

import pytest
import torch

import dsrun
import dsrun.torch
from dsrun.client import connection
from tests.faults.pipelines import numbered, numbers, pairs
from tests.support import is_running, running_service, started, wait_until
from tests.support.processes import fork_server

pytestmark = pytest.mark.faults


def full_while(marker):
    folder = str(Path(__file__).with_name("full_host"))
    return {**os.environ, "PYTHONPATH": folder, "DSRUN_TEST_FULL": str(marker)}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """Workers 0 and 1 are on the host "first", and worker 2 is on "second"."""
    folder = tmp_path_factory.mktemp("forks")
    with running_service(folder, 2, "--timeout", 6, env=full_while(folder / "first")) as running:
        argv = [sys.executable, "-m", "dsrun", "join", running.path]
        with started(argv, running.path, env=full_while(folder / "second")) as joiner:
            wait_until(lambda: "joined as" in joiner.log(), 60, joiner.log)
            yield running
            assert [entry["restarts"] for entry in running.status()["workers"]] == [0, 0, 0]


@pytest.fixture
def full(service):
    """The files that make each host full."""
    connection._warned.clear()
    markers = {host: service.path.with_name(host) for host in ("first", "second")}
    yield markers
    for marker in markers.values():
        marker.unlink(missing_ok=True)


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(60))


def of_loader(loader):
    return sorted(int(number) for batch in loader for number in batch)


READERS = {
    "numpy": lambda config: of_loader(dsrun.DataLoader(range(60), 4, compute_config=config)),
    "iterable": lambda config: of_loader(dsrun.torch.DataLoader(Counting(), compute_config=config)),
    "shards": lambda config: sorted(dsrun.from_shards(range(60), lambda shard: [shard], config)),
    "ordered": lambda config: numbers(
        pairs(dsrun.send_to_data_service(numbered(60), config, ordered=True))
    ),
    "unordered": lambda config: numbers(
        pairs(dsrun.send_to_data_service(numbered(60), config, ordered=False))
    ),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_host_that_cannot_fork_is_named_once_and_left_out(service, full, caplog, kind):
    full["first"].touch()

    def read_and_find_named():
        assert READERS[kind](service.config) == list(range(60))
        return sorted(re.findall(r"for worker (\d) .* temporarily unavailable", caplog.text))

    wait_until(lambda: len(read_and_find_named()) >= 2)  # It may end before that host answers.
    assert read_and_find_named() == ["0", "1"]


@pytest.mark.parametrize("kind", ["numpy", "unordered"])
def test_where_no_host_can_fork_a_reader_waits_for_one(service, full, kind):
    def make_room():
        wait_until(lambda: len(connection._warned) == 3)
        full["second"].unlink()

    for marker in full.values():
        marker.touch()
    (helper := threading.Thread(target=make_room)).start()
    assert READERS[kind](service.config) == list(range(60))
    helper.join()
    full["second"].touch()
    with pytest.raises(dsrun.ServiceUnavailableError, match=r"Can't fork .* raise its limits"):
        READERS[kind](service.config)


@pytest.mark.slow
def test_a_fork_server_that_is_killed_as_a_loader_starts_costs_nothing(service):
    """At the lowest priority, it is slow to end on a busy core."""
    dice = random.Random(0)
    for _ in range(10):
        assert READERS["numpy"](service.config) == list(range(60))
        server = wait_until(lambda: fork_server(service, "numpy"))
        os.sched_setscheduler(server.pid, os.SCHED_IDLE, os.sched_param(0))
        (killer := threading.Timer(dice.uniform(0.005, 0.05), server.kill)).start()
        assert READERS["numpy"](service.config) == list(range(60))
        killer.join()
        wait_until(lambda server=server: not is_running(server))
