"""Ranks as real processes, placed by variables as they are without MPI."""

import contextlib
import os
import signal
import socket
import sys

import pytest

from tests.support import is_running, started, wait_until

pytestmark = pytest.mark.services


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a folder").mkdir()
    return tmp_path / "a folder" / "c.json"


@pytest.fixture
def start(path):
    def start_rank(rank, size, *args, **variables):
        place = {"DSRUN_RANK": str(rank), "DSRUN_SIZE": str(size), "DSRUN_JOB_ID": "job"}
        argv = [sys.executable, "-m", "dsrun.compute_worker", path, *args]
        return stack.enter_context(started(argv, path, env={**os.environ, **place, **variables}))

    with contextlib.ExitStack() as stack:
        yield start_rank


def wait_for_fork_servers(*ranks):
    for rank in ranks:
        wait_until(lambda rank=rank: len(rank.processes()) > 1, what=rank.log)


def wait_for_the_end(*ranks):
    processes = [process for rank in ranks for process in rank.processes()]
    wait_until(lambda: not any(map(is_running, processes)), 15)
    return [rank.process.wait() for rank in ranks]


def test_two_groups_behind_a_proxy_and_a_worker_that_crashes(start, path):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It refuses connections, so any use of it is fatal.
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "grpc_proxy": url, "no_proxy": ""}
        second, first = (start(rank, 2, "--dispatchers", "2", **proxies) for rank in (1, 0))
        status = first.wait_ready().status()
    assert [d["address"] for d in status["dispatchers"]] == list(first.config.dispatcher_addresses)
    assert [worker["dispatcher"] for worker in status["workers"]] == [0, 1]
    assert second.log() == ""

    second.processes()
    pid = status["workers"][1]["pid"]
    with open(f"/proc/{pid}/fd/2", "w") as output:
        output.write("its last words\n")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: "is up again" in second.log(), what=second.log)
    report = f"worker of rank 1 (pid {pid} on {socket.gethostname()}) was killed by SIGKILL"
    assert report in second.log()
    assert "  its last words" in second.log()
    first.config.compute_client().shutdown()
    assert wait_for_the_end(first, second) == [0, 0]
    assert "Traceback" not in first.log() + second.log()
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize(
    ("target", "number"), [(0, signal.SIGINT), (0, signal.SIGTERM), (1, signal.SIGTERM)]
)
def test_a_signal_to_any_rank_stops_all(start, path, target, number):
    ranks = [start(rank, 2) for rank in (0, 1)]
    wait_for_fork_servers(*ranks)
    ranks[target].process.send_signal(number)
    assert wait_for_the_end(*ranks) == [128 + number, 0]
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize(("killed", "message"), [(0, "does not answer"), (1, "Rank 1 (pid")])
def test_a_killed_rank_leaves_no_process(start, killed, message):
    ranks = [start(rank, 2) for rank in (0, 1)]
    wait_for_fork_servers(*ranks)
    ranks[killed].process.kill()
    assert wait_for_the_end(*ranks)[1 - killed] == 1
    assert message in ranks[1 - killed].log()


def test_a_rank_ends_when_its_launcher_is_killed(path):
    launcher = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])"
    argv = [sys.executable, "-c", launcher, "-m", "dsrun.compute_worker", path]
    with started(argv, path, env={**os.environ, "DSRUN_RANK": "0", "DSRUN_SIZE": "1"}) as job:
        wait_until(lambda: len(job.processes()) > 2, what=job.log)
        job.process.kill()
        wait_for_the_end(job)
    assert os.listdir(path.parent) == []


def test_a_rank_without_its_rank_0_gives_up(start):
    alone = start(1, 2, "--timeout", "1")
    assert alone.process.wait(30) == 1
    assert "Rank 1 did not find rank 0 in 1 s" in alone.log()


def test_a_broken_tensorflow_is_reported(start, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('libexample.so is missing')")
    search_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    rank = start(0, 1, PYTHONPATH=search_path)
    assert rank.process.wait(30) == 1
    assert "can't import TensorFlow (libexample.so is missing)" in rank.log()
