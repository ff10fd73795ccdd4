"""Workers that join a running service and leave it, and the options that every worker follows."""

import collections
import contextlib
import itertools
import os
import signal
import sys

import psutil
import pytest
import tensorflow as tf

import dsrun
from tests.faults.pipelines import numbered, numbers, pairs, until_made_by, with_maker
from tests.support import is_running, started, wait_until
from tests.support.data import listed
from tests.support.processes import runners_of

pytestmark = pytest.mark.services

SERVICE = """
import sys
from dsrun.config.service_options import ServiceOptions
from dsrun.agent.rank_main import run_rank
sys.exit(run_rank(sys.argv[1], ServiceOptions(imports=("plug_in",), affinity="cores")))
"""
JOINER = (
    "import sys; from dsrun.agent.rank_main import run_joiner; sys.exit(run_joiner(sys.argv[1]))"
)
PLUG_IN = "import os, pathlib; pathlib.Path(f'loaded-{os.getpid()}').touch()"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joining")
    (folder / "plug_in.py").write_text(PLUG_IN)
    path = folder / "c.json"
    with started([sys.executable, "-c", SERVICE, path], path, cwd=folder) as service:
        yield service.wait_ready()


@contextlib.contextmanager
def joined(service):
    known = len(service.status()["workers"])
    argv = [sys.executable, "-c", JOINER, service.path]
    with started(argv, service.path, cwd=service.path.parent) as joiner:
        wait_until(lambda: len(service.status()["workers"]) > known, 120, joiner.log)
        yield joiner, service.status()["workers"][-1]


def state_of(service, worker):
    return next(w["state"] for w in service.status()["workers"] if w["rank"] == worker["rank"])


def test_a_worker_joins_and_leaves_in_the_middle_of_epochs_and_nothing_is_lost(small):
    filtered = tf.data.Dataset.range(100).map(with_maker).filter(tf.less_equal)
    pipelines = {
        "one pass": (tf.data.Dataset.range(1500).map(with_maker), 1500, 1),
        "passes": (filtered.repeat(15), 100, 15),
        "joined batches": (filtered.batch(7).repeat(15).unbatch(), 100, 15),
    }
    iterators = {
        k: iter(dsrun.send_to_data_service(v[0], small.config, ordered=False))
        for k, v in pipelines.items()
    }
    seen = {name: listed(itertools.islice(iterators[name], 10)) for name in pipelines}

    def step():
        for name, iterator in iterators.items():
            seen[name] += listed(itertools.islice(iterator, 5))

    with joined(small) as (joiner, worker):
        wait_until(lambda: step() or all(worker["pid"] in dict(s).values() for s in seen.values()))
        joiner.process.send_signal(signal.SIGTERM)
        wait_until(lambda: state_of(small, worker) == "leaving")
        for name, iterator in iterators.items():
            seen[name] += listed(iterator)
        assert joiner.process.wait(30) == 128 + signal.SIGTERM
    assert state_of(small, worker) == "left"
    for name, (_, length, times) in pipelines.items():
        counts = collections.Counter(value for value, _ in seen[name])
        assert counts == dict.fromkeys(range(length), times), name

    # TensorFlow's own reader would wait for the worker that left, had nobody answered for it.
    stock = tf.data.experimental.service.distribute(
        "distributed_epoch", small.config.dispatcher_addresses[0]
    )
    assert sorted(listed(tf.data.Dataset.range(9).apply(stock))) == list(range(9))


def test_a_killed_joiner_costs_no_element(small):
    with joined(small) as (joiner, worker):
        sent, seen = dsrun.send_to_data_service(numbered(500), small.config), []
        iterator = iter(sent)
        until_made_by(worker["pid"], iterator, seen)
        joiner.process.kill()
        wait_until(lambda: state_of(small, worker) == "lost")
        assert numbers(seen + pairs(iterator)) == list(range(500))
    assert numbers(pairs(sent)) == list(range(500))


def test_plug_ins_and_affinity_reach_the_servers(small):
    status = small.status()
    (stock,) = runners_of(status["workers"][0], kind="stock")
    for pid in status["dispatchers"][0]["pid"], stock.pid:
        assert (small.path.parent / f"loaded-{pid}").exists()
    assert set(psutil.Process(status["workers"][0]["pid"]).cpu_affinity()) == os.sched_getaffinity(
        0
    )


def test_a_joiner_ends_with_the_service_and_a_reader_raises(small):
    with joined(small) as (joiner, worker):
        iterator = iter(dsrun.send_to_data_service(tf.data.Dataset.range(9).repeat(), small.config))
        next(iterator)
        small.config.compute_client().shutdown()
        assert not is_running(worker["pid"])
        assert joiner.process.wait(30) == 0
    with pytest.raises(dsrun.ServiceUnavailableError):
        collections.deque(iterator, 0)
