"""dsrun.start, and what --offload does to the command's Python processes."""

import os
import pickle
import signal
import subprocess
import sys

import psutil
import pytest

import dsrun
from dsrun.config.offload_options import OffloadOptions
from dsrun.launch.command import added_variables
from tests.support import is_running, started, wait_until
from tests.support.jobs import finished, succeeded
from tests.support.processes import only_in_runners
from tests.support.services import hiding

NOTEBOOK = """
import os, sys, time, dsrun
config = dsrun.start(1)
loader = dsrun.DataLoader(range(4), 4)
try:
    print("ready", flush=True)
    time.sleep(100)
except KeyboardInterrupt:
    print(next(iter(loader)), list(filter(sys.modules.get, ["torch", "tensorflow"])))
time.sleep(100)
"""

WHERE = """
import torch
list(torch.utils.data.DataLoader(range(3), None, num_workers=1))
"""


@pytest.fixture
def without_tensorflow(monkeypatch):
    for name, value in hiding("tensorflow").items():
        monkeypatch.setenv(name, value)


@pytest.mark.services
def test_it_is_the_default_inside_its_block_and_leaves_nothing(without_tensorflow, monkeypatch):
    monkeypatch.setenv("DSRUN_CONFIG", "earlier")
    before = set(psutil.Process().children(recursive=True))
    with dsrun.start(2, timeout=33, imports=["wave"], cache_size="2M", encrypt=True) as config:
        path, own = os.environ["DSRUN_CONFIG"], set(psutil.Process().children(True)) - before
        assert config == dsrun.TfDataServiceConfig.read() == pickle.loads(pickle.dumps(config))
        assert (config.timeout, config.workers_per_dispatcher, list(config.addresses)) == (
            33,
            2,
            ["lo"],
        )
        assert config.encrypt
        assert list(dsrun.from_shards([0], only_in_runners(lambda _: ["wave" in sys.modules]))) == [
            True
        ]
    assert os.environ["DSRUN_CONFIG"] == "earlier"
    assert not os.path.exists(os.path.dirname(path))
    wait_until(lambda: not any(map(is_running, own)))


@pytest.mark.services
def test_without_a_block_it_lasts_until_shutdown(without_tensorflow):
    config = dsrun.start()
    assert config.workers_per_dispatcher == len(os.sched_getaffinity(0))
    config.compute_client().shutdown()
    wait_until(lambda: "DSRUN_CONFIG" not in os.environ)
    with pytest.raises(dsrun.ConfigError, match=r"DSRUN_CONFIG is not set.*dsrun\.start\(\)"):
        dsrun.DataLoader(range(4))


@pytest.mark.services
def test_it_outlasts_ctrl_c_but_not_its_process(without_tensorflow, tmp_path):
    options = {"env": {**os.environ, "TMPDIR": str(tmp_path)}}
    with started([sys.executable, "-uc", NOTEBOOK], "", **options) as notebook:
        wait_until(lambda: "ready" in notebook.log(), 60, notebook.log)
        os.killpg(notebook.process.pid, signal.SIGINT)
        wait_until(lambda: "[0 1 2 3] []" in notebook.log(), 60, notebook.log)
        processes = notebook.processes()
        notebook.process.kill()
        wait_until(lambda: not any(map(is_running, processes)))


@pytest.mark.services
def test_a_failed_start_says_why(without_tensorflow):
    with pytest.raises(dsrun.ServiceUnavailableError, match="no_such_module"):
        dsrun.start(1, imports="no_such_module")
    assert "DSRUN_CONFIG" not in os.environ


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_proc": 0}, "num_proc must be"),
        ({"timout": 3}, "no option 'timout'. It has .* timeout"),
        ({"timeout": "soon"}, "--timeout"),
        ({"num_proc": 3, "dispatchers": 2}, "multiple of"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(dsrun.ConfigError, match=message):
        dsrun.start(**options)


def test_offload_imports_nothing_and_runs_the_users_sitecustomize(tmp_path, monkeypatch):
    def modules(variables):
        code = "import sys, sitecustomize; print(sitecustomize.MINE, sys.path, sorted(sys.modules))"
        return subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)

    (tmp_path / "sitecustomize.py").write_text("MINE = 7")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert modules(added_variables(tmp_path, OffloadOptions())) == modules({})


@pytest.mark.services
@pytest.mark.parametrize("first", ["", "import dsrun.torch"])
def test_offload_reaches_a_grandchild(without_tensorflow, tmp_path, first):
    compute = [sys.executable, "-m", "dsrun", "compute", tmp_path / "c.json", "--offload"]
    compute += ["--require-offload", "--"]
    assert "3 batches, 100% made by the service" in succeeded(
        [*compute, "sh", "-c", '"$0" -c "$1"; true', sys.executable, first + WHERE]
    )


def test_offload_needs_a_command(tmp_path):
    status, output = finished(
        [sys.executable, "-m", "dsrun", "compute", tmp_path / "c", "--offload"]
    )
    assert (status, "--offload needs a command" in output) == (2, True)
