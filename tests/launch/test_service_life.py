"""Every way for a launched service to begin and end. Each test pays for a start."""

import fcntl
import functools
import json
import os
import pty
import signal
import subprocess
import sys
import termios

import psutil
import pytest

import dsrun
from dsrun.launch.job import GRACE_S
from tests.launch.environments import MPICH, NO_MPI, OPEN_MPI, OWN
from tests.launch.programs import program
from tests.support import is_running, running_service, started, wait_until
from tests.support.services import hiding

pytestmark = pytest.mark.services

# These tests are about the launcher, and a service starts in a third of the time this way.
QUICK = OWN.without("tensorflow")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "config").mkdir()
    return tmp_path / "config" / "compute.json"


def assert_nothing_left(service, processes):
    assert [process for process in processes if is_running(process)] == []
    assert os.listdir(service.path.parent) == []


def test_the_command_gets_the_config_and_sets_the_status(path):
    script = 'cd /; "$0" -m dsrun status "$DSRUN_CONFIG" --json; exit 7'
    done = NO_MPI.run(
        *("-np", 2, "compute", path.name, "--dispatchers", 2),
        *("--", "sh", "-c", script, sys.executable),
        cwd=path.parent,
    )
    assert done.returncode == 7, done.stderr
    document = json.loads(done.stdout)
    assert (len(document["dispatchers"]), len(document["workers"])) == (2, 2)
    assert not any(is_running(worker["pid"]) for worker in document["workers"])
    assert os.listdir(path.parent) == []


@pytest.mark.slow
@pytest.mark.faults
def test_a_command_that_stops_the_service_can_still_finish(path):
    done = QUICK.run("compute", path, "--", *program("shut_down_and_finish", 5, GRACE_S + 3))
    assert (done.returncode, done.stdout) == (5, "model saved\n"), done.stderr


def test_ctrl_c_reaches_the_command_once_and_before_the_service_goes(path, tmp_path):
    keyboard, terminal = pty.openpty()
    args = "compute", path, "--", *program("note_signals", tmp_path)
    take_terminal = functools.partial(fcntl.ioctl, 0, termios.TIOCSCTTY, 0)
    try:
        with QUICK.start(path, *args, stdin=terminal, preexec_fn=take_terminal) as service:
            wait_until(lambda: list(tmp_path.glob("waiting-*")), 120, service.log)
            processes = service.processes()
            os.write(keyboard, b"\x03")
            assert service.process.wait(30) == 130
            assert_nothing_left(service, processes)
    finally:
        os.close(keyboard)
        os.close(terminal)
    (noted,) = tmp_path.glob("signals-*")
    assert json.loads(noted.read_text()) == [[signal.SIGINT], True]
    assert "error" not in service.log().lower()


def test_sigterm_with_json_logs_kept_in_files(path, tmp_path):
    options = ["-np", 2, "--log-format", "json", "--output-filename", tmp_path / "out"]
    with MPICH.without("tensorflow").start(path, *options, "compute", path) as service:
        processes = service.wait_ready().processes()
        service.process.terminate()
        assert service.process.wait(30) == 143
        assert_nothing_left(service, processes)
        records = [json.loads(line) for line in service.log().splitlines()]
    assert {record["level"] for record in records} == {"INFO"}
    assert sum(record.get("event") == "options" for record in records) == 1
    kept = [json.loads(line) for line in (tmp_path / "out/rank.0/stderr").read_text().splitlines()]
    (ready,) = [record for record in kept if record.get("event") == "ready"]
    assert ready["addresses"] == list(service.config.dispatcher_addresses)


def test_a_signal_during_start_up(anywhere, path):
    with anywhere.start(path, "-np", 2, "compute", path) as service:
        wait_until(lambda: "loading TensorFlow" in service.log(), 60, service.log)
        processes = service.processes()
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(30) == 130
        assert_nothing_left(service, processes)
        assert "Traceback" not in service.log()


@pytest.mark.faults
def test_nothing_outlives_kill_9_of_the_launcher(mpi, path, tmp_path):
    args = ["-np", 2, "compute", path, "--", *program("stubborn_family", tmp_path)]
    with mpi.start(path, *args) as service:
        (daemon,) = wait_until(lambda: list(tmp_path.glob("daemon-*")), 120, service.log)
        processes = [*service.processes(), int(daemon.name.partition("-")[2])]
        # The launcher alone, or its whole process group as `timeout -s KILL` does.
        (os.kill if mpi is OPEN_MPI else os.killpg)(service.process.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, processes)), 15)
        assert_nothing_left(service, processes)


@pytest.mark.faults
def test_the_same_command_can_run_at_once_after_kill_9_of_the_launcher(path, tmp_path):
    def start():
        options = "--work-dir", tmp_path / "work"
        return running_service(path.parent, 2, *options, env=hiding("tensorflow"))

    with start() as first:
        reading = iter(dsrun.DataLoader(range(10**6), 1, compute_config=first.config))
        next(reading)
        first.process.kill()
        with start() as second:
            wait_until(lambda: "ready in" in second.log(), 60, second.log)


def test_a_killed_last_rank_fails_the_launch_and_ends_the_command(path, tmp_path):
    args = ["-np", 1, "compute", path, "--", *program("note_signals", tmp_path)]
    with QUICK.start(path, *args) as service:
        wait_until(lambda: list(tmp_path.glob("waiting-*")), 120, service.log)
        processes = service.wait_ready().processes()
        psutil.Process(service.status()["workers"][0]["agent_pid"]).kill()
        assert service.process.wait(30) == 1
        assert_nothing_left(service, processes)
        errors = [line for line in service.log().splitlines() if "error" in line]
    assert errors == ["dsrun: error: rank 0 was killed by SIGKILL"]
    assert len(list(tmp_path.glob("signals-*"))) == 1


def test_a_service_that_is_late_fails_with_one_error(path, tmp_path):
    (tmp_path / "stuck.py").write_text("import signal; signal.pause()")
    args = ["-np", 2, "compute", path, "--timeout", 1, "--import", "stuck", "--", "echo", "ran"]
    done = QUICK.run(*args, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.count("error") == 1, done.stderr
    assert "--timeout" in done.stderr


def test_under_mpirun_each_process_is_a_rank_and_the_command_runs_once(path):
    script = 'test -z "$PMI_RANK$OMPI_COMM_WORLD_RANK" && "$0" -m dsrun status "$1" --json'
    command = MPICH.argv("compute", path, "--", "sh", "-c", script, sys.executable, path)
    done = subprocess.run(
        [*map(str, MPICH.mpiexec(2)), *command],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        env=QUICK.environ,
    )
    assert done.returncode == 0, done.stderr
    assert [worker["rank"] for worker in json.loads(done.stdout)["workers"]] == [0, 1]
    assert os.listdir(path.parent) == []


@pytest.mark.openmpi
def test_ranks_meet_under_another_mpis_launcher(path):
    argv = [*MPICH.mpiexec(2), *OPEN_MPI.argv("--network-interface", "lo", "compute", path)]
    with started(argv, path, env=QUICK.environ) as service:
        assert [worker["rank"] for worker in service.wait_ready().status()["workers"]] == [0, 1]


def test_the_timeout_leaves_out_the_loading_of_tensorflow(path):
    """Horovod's own test of its compute worker allows 3 s, and the import alone takes longer."""
    code = "import sys, dsrun.compute_worker as w\nw.main(1, 'compute', sys.argv[1], 3)"
    with started([*OWN.mpiexec(2), sys.executable, "-c", code, path], path) as service:
        service.wait_ready().config.compute_client().shutdown()
        assert service.process.wait(30) == 0


def test_a_systems_mpiexec_starts_a_service_without_mpi4py(mpi, path):
    argv = [*mpi.mpiexec(2), *mpi.argv("compute", path)]
    with started(argv, path, env=mpi.without("mpi4py", "tensorflow").environ) as service:
        assert [worker["rank"] for worker in service.wait_ready().status()["workers"]] == [0, 1]


def test_mpi_is_used_without_mpi4py(mpi, path):
    args = ["-np", 2, "--mpi", "compute", path]
    with mpi.without("mpi4py", "tensorflow").start(path, *args) as service:
        assert len(service.wait_ready().status()["workers"]) == 2
        assert ("(MPICH " if mpi is MPICH else "(Open MPI ") in service.log()


def test_compute_worker_as_a_module_and_as_a_function(path):
    code = "import sys, dsrun.compute_worker as w\nw.main(1, 'compute', sys.argv[1], 90)"
    argv = [*OWN.mpiexec(1), sys.executable, "-c", code, path, ":", "-n", 1, sys.executable]
    argv += ["-m", "dsrun.compute_worker", path, "--dispatcher-side", "compute", "--timeout", 90]
    with started(argv, path, env=QUICK.environ) as service:
        config = service.wait_ready().config
        assert (config.workers_per_dispatcher, config.timeout) == (2, 90)
        config.compute_client().shutdown()
        assert service.process.wait(30) == 0
