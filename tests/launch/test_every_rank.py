"""`dsrun -np N COMMAND`, which also covers the launcher's parts without TensorFlow's start-up."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.launch.environments import MPICH, NO_MPI, OPEN_MPI, OWN
from tests.launch.programs import program
from tests.support import is_running, wait_until

RANK = "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$DSRUN_RANK}}"


def test_ranks_form_one_unbound_world_larger_than_the_machine(mpi):
    cores = sorted(os.sched_getaffinity(0))[:2]
    code = (
        "import os; from mpi4py.MPI import COMM_WORLD as world;"
        "print(world.allreduce(1), sorted(os.sched_getaffinity(0)))"
    )
    done = mpi.run(
        *("-np", 3, mpi.python, "-c", code), preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[{rank}] 3 {cores}" for rank in range(3)]
    assert ("(MPICH " if mpi is MPICH else "(Open MPI ") in done.stderr


@pytest.mark.openmpi
def test_another_mpis_mpiexec_on_the_path_is_passed_over():
    environ = {**os.environ, "PATH": f"{MPICH.python.parent}:{os.defpath}"}
    done = OPEN_MPI.run("--dry-run", "true", env=environ)
    assert os.path.samefile(done.stdout.split()[0], OPEN_MPI.python.with_name("mpiexec"))


def test_without_mpi_one_line_says_so_unless_mpi_is_required():
    done = NO_MPI.run("-np", 2, "true")
    assert (done.returncode, done.stderr.count("no MPI found")) == (0, 1)
    done = NO_MPI.run("--mpi", "true")
    assert done.returncode == 1
    assert "[openmpi] extra" in done.stderr


def test_arguments_variables_folder_and_input_arrive_intact(anywhere, tmp_path):
    words = [":", "a b", "", "$HOME;'\"\\", "--mca", "-np", "--", "é\n"]
    code = (
        "import json, os, sys;"
        "print(json.dumps([sys.argv[1:], os.environ['ODD'], os.getcwd(), input()]))"
    )
    folder = tmp_path / "my runs; é"
    folder.mkdir()
    done = anywhere.run(
        "-x", "ODD=s3cret = 'x'\n", sys.executable, "-c", code, *words, cwd=folder, input="hi\n"
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout[len("[0] ") :]) == [words, "s3cret = 'x'\n", str(folder), "hi"]
    assert "s3cret" not in done.stderr


def test_long_lines_and_raw_bytes_stay_whole_and_with_their_rank(anywhere, tmp_path):
    code = (
        "import sys; digit = sys.argv[1].encode();"
        "sys.stdout.buffer.writelines([digit * 30000 + b'\\n'] * 30);"
        "sys.stderr.buffer.write(b'\\xff no line end')"
    )
    script = f'exec "$0" -c "$1" {RANK}'
    done = anywhere.run(
        *("-np", 2, "--output-filename", tmp_path / "out", "--log-level", "error"),
        *("sh", "-c", script, sys.executable, code),
        text=False,
    )
    lines = [b"[%d] " % rank + b"%d" % rank * 30000 for rank in (0, 1) for _ in range(30)]
    assert sorted(done.stdout.splitlines()) == lines
    assert sorted(done.stderr.splitlines()) == [b"[0] \xff no line end", b"[1] \xff no line end"]
    assert (tmp_path / "out/rank.1/stdout").read_bytes() == (b"1" * 30000 + b"\n") * 30
    assert (tmp_path / "out/rank.0/stderr").read_bytes() == b"\xff no line end"


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "was killed by SIGKILL")],
)
def test_the_first_failure_ends_the_other_ranks(anywhere, ending, status, said):
    done = anywhere.run("-np", 2, "sh", "-c", f"[ {RANK} = 1 ] && {ending}; exec sleep 300")
    assert done.returncode == status
    assert done.stderr.splitlines()[-1] == f"dsrun: error: rank 1 {said}"
    assert done.stderr.count("error") == 1


def test_a_failure_of_mpiexec_is_reported_in_its_words(mpi):
    done = mpi.run("--mpi-args=--no-such-flag", "true")
    assert done.returncode == 1
    assert "error: mpiexec exited" in done.stderr
    assert "no-such-flag" in done.stderr.partition("error: mpiexec")[2]


def test_ranks_that_do_not_start_in_time_are_a_failure():
    done = OWN.run("-np", 2, "--start-timeout", "0.001", "sleep", 300)
    assert done.returncode == 1
    assert "only 0 of 2 ranks started" in done.stderr


def test_a_program_with_a_broken_first_line_gets_a_message(tmp_path):
    script = tmp_path / "train"
    script.write_text("#!/bin/sh\r\ntrue\r\n")
    script.chmod(0o755)
    done = NO_MPI.run(script)
    assert done.returncode == 127
    assert "#! line" in done.stderr
    assert "Traceback" not in done.stderr


def test_json_logs_and_timestamps():
    done = NO_MPI.run("--log-format", "json", "echo", "hello")
    line = json.loads(done.stdout)
    assert (line["rank"], line["stream"], line["message"]) == (0, "stdout", "hello")
    records = [json.loads(line) for line in done.stderr.splitlines()]
    assert [r["options"]["np"] for r in records if r.get("event") == "options"] == [1]
    done = NO_MPI.run("-prefix-timestamp", "echo", "hello")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d [\d:.]+ \[0\] hello\n", done.stdout)


def test_the_job_ends_when_its_reader_leaves():
    with subprocess.Popen(OWN.argv("yes"), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"[0] y\n"
        process.stdout.close()
        assert process.wait(30) == 128 + signal.SIGPIPE


def test_a_signal_gives_every_rank_time_to_finish(anywhere, tmp_path):
    with anywhere.start(tmp_path, "-np", 2, *program("note_signals", tmp_path)) as job:
        wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, 30, job.log)
        job.process.send_signal(signal.SIGINT)
        assert job.process.wait(30) == 130
    noted = [json.loads(path.read_text())[0] for path in tmp_path.glob("signals-*")]
    assert noted == [[signal.SIGTERM]] * 2


def test_detached_processes_do_not_outlive_a_killed_launcher(tmp_path):
    with MPICH.start(tmp_path, "-np", 2, *program("stubborn_family", tmp_path)) as job:
        wait_until(lambda: len(list(tmp_path.glob("daemon-*"))) == 2, 30, job.log)
        daemons = [int(path.name.partition("-")[2]) for path in tmp_path.glob("daemon-*")]
        processes = [*job.processes(), *daemons]
        job.process.kill()
        wait_until(lambda: not any(map(is_running, processes)), 15)
