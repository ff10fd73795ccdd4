"""`dsrun advise` on real programs. How near its rates come is a benchmark's matter."""

import shlex
import subprocess
import sys

import pytest

from tests.advice.running import advised, command

pytestmark = [pytest.mark.forks, pytest.mark.timeout(500)]


def test_asynchronous_steps_are_measured_and_the_batches_stay_the_same(tmp_path):
    options = {"waiting_s": 0.03, "step_s": 0.03, "step": "async", "length": 120}
    script = (
        f"PYTHONUNBUFFERED=1 {shlex.join(command(log=str(tmp_path / 'a'), **options))}; sleep 600"
    )
    advice, text = advised(tmp_path, ["bash", "-c", script])
    (loader,) = advice["loaders"]
    assert (advice["version"], advice["verdict"]) == (1, "raise_num_workers")
    # The loop spends next to no time outside next(), so that alone would promise thousands.
    assert loader["waiting"] > 0.5 and loader["best_batches_per_s"] < 40
    assert loader["bytes_per_s"] == pytest.approx(16_000 * loader["best_batches_per_s"], 0.01)
    assert "download (program.py" in text and "mostly waits" in text and "can be offloaded" in text
    assert f"Set num_workers={loader['workers_needed']} " in text

    watched = (tmp_path / "a").read_text().split()
    unwatched = command(log=str(tmp_path / "b"), steps=len(watched), length=120, step_s=0)
    subprocess.run(unwatched, check=True)
    assert len(watched) > 30 and (tmp_path / "b").read_text().split() == watched


def test_a_loader_that_cannot_travel_is_told_why_although_the_program_ends_early(tmp_path):
    argv = command(is_confined=True, computing_s=0.02, has_generator=True, workers=0, steps=12)
    advice, text = advised(tmp_path, argv, seconds=60)
    assert advice["verdict"] == "cannot_offload"
    assert "generator" in advice["loaders"][0]["why"] and "mostly computes" in text


@pytest.mark.slow
def test_keras_on_too_few_cores_gets_the_command_to_run(tmp_path):
    argv = command(is_confined=True, kind="keras", computing_s=0.04, workers=0)
    advice, text = advised(tmp_path, argv)
    assert advice["verdict"] == "offload" and "compute (program.py" in text
    assert "send_to_data_service" in text
    assert shlex.split(text.splitlines()[-1])[3:] == [
        "--sync",
        "compute",
        "compute.json",
        "--",
        *argv,
    ]


@pytest.mark.slow
def test_two_fed_ranks_under_torchrun_gain_nothing(tmp_path):
    advice, text = advised(tmp_path, command(ranks=2, step_s=0.3))
    assert (advice["verdict"], advice["loaders"][0]["ranks"]) == ("fed", 2)
    assert "would gain nothing" in text


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ([], 2, "a command is missing"),
        (["--seconds", "0", "--", "true"], 2, "--seconds"),
        (["--json", "/nowhere/a.json", "--", "true"], 2, "there is no folder /nowhere"),
        (["--", "true"], 1, "No process of the command was seen"),
        (["--", "sh", "-c", "exit 7"], 1, "exited with status 7"),
    ],
)
def test_what_cannot_be_watched_is_one_error(arguments, status, said):
    argv = [sys.executable, "-m", "dsrun", "advise", *arguments]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (
        status,
        True,
        False,
    )
