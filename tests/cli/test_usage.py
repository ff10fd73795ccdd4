"""What the command says and returns before it starts anything."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import dsrun
from dsrun import compute_worker
from dsrun.cli import main
from dsrun.cli.entry import TRAINING_FLAGS
from dsrun.logs import LOGGER


@pytest.fixture
def cli(monkeypatch, capfd, tmp_path):
    """Runs the real entry point in this process, and gives (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "level", "propagate"):
        monkeypatch.setattr(LOGGER, name, [] if name == "handlers" else getattr(LOGGER, name))

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["dsrun", *args])
        with pytest.raises(SystemExit) as raised:
            main.main()
        return raised.value.code, *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ([], "no command given"),
        (["-np", "2"], "no command given"),
        (["-np", "0", "true"], "-np must be at least 1, got 0"),
        (["-np", "9" * 30, "true"], "-np must be at most 1000000"),
        (["-np", "two", "true"], "'two' is not a valid integer"),
        (["--start-timeout", "nan", "true"], "--start-timeout must be"),
        (["--log-level", "loud", "true"], "TRACE, DEBUG"),
        (["--mpi-args", "'open", "true"], "can't split"),
        (["-x", "1=2", "true"], "not a variable name"),
        (["-x", "DSRUN_TEST_UNSET", "true"], "DSRUN_TEST_UNSET is not set"),
        (["comptue", "c.json"], "did you mean 'compute'?"),
        ([__file__], f"write 'python {__file__}'"),
        (["compute"], "CONFIG"),
        (["compute", ""], "the path is empty"),
        (["compute", "c.json", "-np", "2"], "-np is a launch option: put it before 'compute'"),
        (["--timeout", "3", "compute", "c.json"], "--timeout belongs after 'compute CONFIG'"),
        (["compute", "c.json", "python"], "a command goes after '--'"),
        (["compute", "c.json", "--"], "a command must follow"),
        (["compute", "c.json", "--", "no-such-trainer"], "command not found"),
        (["compute", "c.json", "--timeout", "-1"], "--timeout must be"),
        (["compute", "c.json", "--cache-size", "9" * 400], "--cache-size"),
        (["compute", "c.json", "--timeout", "1e400"], "--timeout must be"),
        (["compute", "c.json", "--metrics-port", "99999"], "--metrics-port"),
        (["compute", "c.json", "--dispatcher-side", "left"], "'compute'"),
        (["-np", "3", "compute", "c.json", "--dispatchers", "2"], "must be a multiple"),
        (["-H", "a:x", "true"], "-H: can't read 'a:x' as a host"),
        (["-H", "", "true"], "-H names no host"),
        (["-H", "a:2,b", "-np", "4", "true"], "at most the hosts' slots (3), got 4"),
        (["-H", "a", "--hostfile", "hosts", "true"], "only one of"),
        (["-hostfile", "hosts", "true"], "Can't read the hostfile"),
        (["-p", "70000", "true"], "--ssh-port must be"),
        (["-i", "absent-key", "true"], "absent-key is not a file that you can read"),
        (["--network-interfaces", "lo,", "true"], "a name is empty"),
        (["--network-interface", "10.0.0/99", "compute", "c.json"], "--network-interface must be"),
        (["compute", "c.json", "--allow", "everyone"], "--allow must be"),
        (["compute", "c.json", "--port", "0"], "--port must be"),
        (["compute", "c.json", "--import", "a-b.py"], "--import must be"),
        (["-np", "2", "serve"], "-np does not apply to 'serve'"),
        (["--check-build", "true"], "takes no command"),
        (["--dry-run", "stop", "c.json"], "--dry-run does not apply to 'stop'"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(cli, args, said):
    status, out, err = cli(*args)
    assert (status, out, len(err.splitlines())) == (2, "", 1), err
    assert said in err
    assert os.listdir() == []


def test_each_of_horovodruns_training_flags_is_refused(cli):
    assert {"--fusion-threshold-mb", "--autotune", "--gloo", "--reset-limit"} <= TRAINING_FLAGS
    for flag in TRAINING_FLAGS:
        for spelling in ([flag], [f"{flag}=1"]):
            status, _, err = cli("-np", "2", *spelling, "compute", "c.json")
            assert (status, len(err.splitlines())) == (2, 1)
            assert f"{flag} is a horovodrun flag that tunes training" in err


@pytest.mark.parametrize(
    "args",
    [
        ["status", "absent.json"],
        ["stop", "absent.json"],
        ["join", "absent.json"],
        ["status", "notes.txt", "--json"],
        ["compute", "notes.txt"],
        ["compute", "absent/c.json"],
    ],
)
def test_a_bad_config_path_is_one_line_and_status_1(cli, args):
    Path("notes.txt").write_text("mine")
    status, out, err = cli(*args)
    assert (status, out, len(err.splitlines())) == (1, "", 1), err
    assert args[1].partition("/")[0] in err
    assert os.listdir() == ["notes.txt"]
    assert Path("notes.txt").read_text() == "mine"


def test_an_output_folder_that_is_a_file_is_refused(cli):
    Path("out").write_text("mine")
    status, _, err = cli("--output-filename", "out", "true")
    assert status == 1
    assert "Give --output-filename a folder" in err


def test_a_dry_run_prints_the_plan_and_touches_nothing(cli):
    status, out, err = cli(
        *("-np", "4", "--dry-run", "--output-filename", "out", "-x", "TOKEN=s3cret"),
        *("compute", "c.json", "--", "touch", "a b"),
    )
    ranks, _supervisor, command = out.splitlines()
    assert status == 0
    assert "mpiexec " in ranks
    assert " -n 4 " in ranks
    assert command.endswith("c.json PYTHONHASHSEED=0 touch 'a b'")
    assert "s3cret" not in out + err
    assert os.listdir() == []


def test_doctor_checks_this_host_by_default(cli):
    status, out, _ = cli("--network-interface", "lo", "doctor")
    assert (status, out) == cli("--network-interface", "lo", "--check-build")[:2]
    assert (status, out) == cli("--network-interface", "lo", "-cb")[:2]
    header, row = (line.split() for line in out.splitlines())
    assert (status, header[0], row[0], row[3], row[-1]) == (
        *(0, "HOST", "localhost"),
        *(dsrun.__version__, "ok"),
    )


@pytest.mark.parametrize(
    ("lacking", "said"),
    [
        ("SO_REUSEPORT", "keep other users off"),
        ("SO_REUSEPORT = socket.SO_BINDTODEVICE", "other hosts"),
    ],
)
def test_doctor_names_a_kernel_that_cannot_close_ports(cli, tmp_path, monkeypatch, lacking, said):
    (tmp_path / "sitecustomize.py").write_text(f"import socket; socket.{lacking} = 9999")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    status, out, _ = cli("--network-interface", "lo", "doctor")
    assert (status, said in out) == (1, True)


def test_horovods_variable_sets_the_start_timeout(cli, monkeypatch):
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "77")
    assert "start-timeout=77" in cli("--dry-run", "true")[2]
    assert "start-timeout=5" in cli("--start-timeout", 5, "--dry-run", "true")[2]


def test_names_of_this_host_need_no_ssh(cli):
    status, out, _ = cli(
        "--network-interface=lo", "-H", "localhost:2,127.0.0.1", "--dry-run", "true"
    )
    assert status == 0
    assert " -n 3 " in out
    assert "dsrun.launch.hosts.remote" not in out


def test_version(cli):
    assert cli("-v") == cli("--version") == (0, f"{dsrun.__version__}\n", "")


def test_help_loads_nothing_slow():
    argv = [sys.executable, "-X", "importtime", "-m", "dsrun", "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded
    assert not loaded & {"tensorflow", "numpy", "mpi4py", "grpc", "asyncio", "psutil"}


def test_compute_worker_main_checks_the_side():
    with pytest.raises(dsrun.ConfigError, match="'left'"):
        compute_worker.main(1, "left", "c.json", 60)


def test_the_reference_is_current():
    docs = Path(__file__).parents[2] / "docs"
    render = runpy.run_path(str(docs / "cli_reference.py"))["render"]
    assert (docs / "cli.md").read_text() == render(), "Run `make docs`."
