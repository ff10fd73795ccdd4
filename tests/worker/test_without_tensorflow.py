"""A service where TensorFlow is not installed. It starts in a second."""

import builtins
import collections
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading

import pytest
import tensorflow as tf

import dsrun.torch
from tests.launch.environments import OWN
from tests.support import running_service, slow, started, wait_until
from tests.support.faults import restart, worker
from tests.support.processes import fork_server, runners_of
from tests.support.services import hiding

pytestmark = pytest.mark.services

ENVIRON = hiding("tensorflow", "mpi4py", "grpc")


def read(service, dataset, **options):
    return list(dsrun.torch.DataLoader(dataset, None, compute_config=service.config, **options))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    """It starts in a folder of its own, which holds the module of its --import."""
    folder = tmp_path_factory.mktemp("plain")
    (start := folder / "start").mkdir()
    (folder / "a_plugin.py").write_text("import builtins; builtins.PLUGIN = True")
    environ = {**ENVIRON, "PYTHONPATH": f"{folder}{os.pathsep}{ENVIRON['PYTHONPATH']}"}
    with running_service(folder, 2, "--import", "a_plugin", env=environ, cwd=start) as running:
        yield running


def test_it_says_so_in_one_line_and_serves_a_loader(service):
    assert read(service, range(30)) == list(range(30))
    assert [line for line in service.log().splitlines() if "TensorFlow" in line] == [
        f"[0] starting service {service.config.service_id} without TensorFlow, which is not "
        "installed: it serves the Python loaders only"
    ]
    assert (service.status()["dispatchers"], service.config.dispatcher_addresses) == ([], ())
    assert "2 of 2 workers up" in OWN.run("status", service.path).stdout


def test_what_needs_tensorflow_says_so(service):
    with pytest.raises(dsrun.ConfigError, match="runs without TensorFlow"):
        dsrun.send_to_data_service(tf.data.Dataset.range(1), service.config)
    with pytest.raises(dsrun.ConfigError, match="runs without TensorFlow"):
        dsrun.tf_data_service(service.config, 0).__enter__()
    with pytest.raises(dsrun.PipelineError, match="can't import TensorFlow"):
        list(dsrun.from_shards([1], tf.data.Dataset.range, service.config))


def test_import_reaches_a_loaders_runners(service):
    assert read(service, [0], collate_fn=lambda _: builtins.PLUGIN) == [True]


def test_a_worker_restarts_after_the_starting_folder_was_replaced_or_removed(service):
    start = service.path.parent / "start"
    for is_replaced in True, False:
        start.rmdir()
        if is_replaced:
            start.mkdir()
        fork_server(service, "plain").kill()  # So that it has to start there too.
        restart(service, worker(service, 1))
        assert read(service, range(8)) == list(range(8))


@pytest.mark.slow
def test_workers_that_came_and_went_leave_no_extra_runners(service):
    place = {"compute_config": service.config, "size": 4, "persistent_workers": True}
    loaders = [dsrun.torch.DataLoader(range(64), None, rank=rank, **place) for rank in range(4)]
    founders = service.status()["workers"]

    def states():
        return collections.Counter(entry["state"] for entry in service.status()["workers"])

    def has_eight_runners():
        assert sorted(index for loader in loaders for index in loader) == list(range(64))
        return len(runners_of(*founders)) == 8

    wait_until(has_eight_runners)
    for _ in range(2):
        argv = OWN.argv("-np", 6, "join", service.path)
        with started(argv, "", env=ENVIRON, cwd=service.path.parent) as joiners:
            wait_until(lambda: states()["up"] == 8, 60, joiners.log)
        wait_until(lambda: states()["up"] == 2 and not states()["leaving"])
    assert states() == {"up": 2, "left": 8}
    wait_until(has_eight_runners)


def test_a_wrong_import_fails_the_start_and_the_wait_for_it(tmp_path):
    path, errors = tmp_path / "c.json", []

    def wait():
        with pytest.raises(dsrun.ServiceUnavailableError) as raised:
            dsrun.TfDataServiceConfig.read(path, wait_for_file_creation=True, timeout=60)
        errors.append(str(raised.value))

    (waiter := threading.Thread(target=wait)).start()
    done = OWN.run("compute", path, "--import", "not_there", env=ENVIRON)
    waiter.join()
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    for text in done.stderr, *errors:
        assert "--import not_there failed" in text
    assert "has failed to start" in errors[0]
    assert OWN.run("compute", path, "--", "true", env=ENVIRON).returncode == 0
    assert os.listdir(tmp_path) == []


def test_a_worker_whose_thread_dies_is_restarted(tmp_path):
    breaker = f"""
import os, runpy, sys
runpy.run_path({ENVIRON["PYTHONPATH"].split(os.pathsep)[0]!r} + "/sitecustomize.py")
if "plain" in open("/proc/self/cmdline").read().split("\\0"):
    import dsrun.worker.server as server
    heartbeat = server.WorkerHeartbeat

    def breaking(*fields):
        os.path.exists("break") and (os.remove("break"), 1 / 0)
        return heartbeat(*fields)

    server.WorkerHeartbeat = breaking
"""
    (tmp_path / "sitecustomize.py").write_text(breaker)
    environ = {**ENVIRON, "PYTHONPATH": f"{tmp_path}{os.pathsep}{ENVIRON['PYTHONPATH']}"}
    with running_service(tmp_path, 1, env=environ, cwd=tmp_path) as service:
        (tmp_path / "break").touch()
        wait_until(
            lambda: (worker(service, 0)["restarts"], worker(service, 0)["state"]) == (1, "up")
        )
        assert "ZeroDivisionError" in worker(service, 0)["failure"]


def test_at_its_limit_of_open_files_the_service_says_so_once_and_lives_on(tmp_path):
    argv = ["prlimit", "--nofile=100:100", *OWN.argv("compute", tmp_path / "c.json")]
    with started(argv, tmp_path / "c.json", env=ENVIRON) as service:
        address = service.wait_ready().config.addresses["lo"][0]
        for _ in range(2):
            with contextlib.ExitStack() as stack:
                for _ in range(150):
                    stack.enter_context(socket.create_connection(address))
                wait_until(lambda: "can't accept" in service.log(), what=service.log)
                with pytest.raises(subprocess.TimeoutExpired):  # Past a round of its checks.
                    service.process.wait(1.2)
            assert "Its limit is 100: raise `ulimit -Hn`" in service.status()["warnings"][0]
        assert service.log().count("can't accept") == 1
        assert len(service.log().splitlines()) < 10
        assert read(service, range(3)) == [0, 1, 2]


@pytest.mark.parametrize(
    "launcher", [["dsrun", "compute"], *slow(["dsrun.compute_worker"])], ids=["launcher", "rank"]
)
def test_a_log_reader_that_pauses_stops_no_training_and_is_told_of_the_gap(tmp_path, launcher):
    def noisy(index):
        if index >= 10:  # Probes make the first ones again.
            print(f"{'x' * 999}\n" * 500, end="")
        return index

    argv, pipe = [sys.executable, "-m", *launcher, tmp_path / "c.json"], subprocess.PIPE
    with subprocess.Popen(
        argv, stdout=pipe, stderr=subprocess.STDOUT, env=ENVIRON, text=True
    ) as job:
        try:
            config = dsrun.TfDataServiceConfig.read(tmp_path / "c.json", True, timeout=60)
            place = {"compute_config": config, "collate_fn": noisy, "timeout": 30}
            assert list(dsrun.torch.DataLoader(range(40), None, **place)) == list(range(40))
            config.compute_client().shutdown()
            lines = job.stdout.readlines()
        finally:
            job.send_signal(signal.SIGTERM)
    dropped = [int(line.split()[2]) for line in lines if "were dropped" in line]
    shown = sum("x" * 999 in line for line in lines)
    assert dropped
    assert 15_000 <= shown + sum(dropped) <= 15_005  # The service's own last lines count too.
