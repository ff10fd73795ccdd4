"""Programs of other people's libraries give under --offload what they give without it."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.support.jobs import succeeded

pytestmark = [pytest.mark.programs, pytest.mark.timeout(600)]


def run(folder, program, *offload, **variables):
    """Its result, and the share that the service has made of each loader's batches."""
    folder.mkdir()
    argv = [sys.executable, Path(__file__).with_name(f"with_{program}.py"), folder]
    if offload:
        argv = [sys.executable, "-m", "dsrun", "-np", 4, "compute", "c.json", *offload, "--", *argv]
    environ = {**os.environ, "OMP_NUM_THREADS": "1", "SAMPLES": "64", "SAMPLE_S": "0", **variables}
    output = succeeded(argv, env=environ, cwd=folder)
    print(*re.findall("dsrun.*Loader.*", output), sep="\n")
    shares = list(map(int, re.findall(r"(\d+)% made by the service", output)))
    return json.loads((folder / "result.json").read_text()), shares


@pytest.mark.parametrize(
    "program",
    ["monai", "hydra", "ultralytics", "fastai", "litdata", "batchgenerators"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("mmengine", "lhotse", "timm")],
)
def test_the_service_makes_every_batch_as_torchs_workers_do(tmp_path, program):
    local, _ = run(tmp_path / "local", program)
    offloaded, shares = run(tmp_path / "offloaded", program, "--offload", "--local-workers", 0)
    assert offloaded == local and set(shares) == {100}


@pytest.mark.slow
@pytest.mark.timed
@pytest.mark.parametrize("program", ["monai", "hydra", "mmengine", "lhotse", "timm"])
def test_with_slow_samples_and_no_option_it_makes_most(tmp_path, program):
    local, _ = run(tmp_path / "local", program, SAMPLES="1600")
    offloaded, shares = run(
        tmp_path / "offloaded", program, "--offload", SAMPLES="1600", SAMPLE_S="0.05"
    )
    assert offloaded == local and shares[0] >= 80


@pytest.mark.slow
@pytest.mark.timed
@pytest.mark.parametrize("program", ["fastai", "litdata", "batchgenerators"])
def test_streams_move_to_a_service_that_is_quicker_than_their_forks(tmp_path, program):
    """As on a trainer's host that has a core for every fourth fork."""
    local, _ = run(tmp_path / "local", program, SAMPLES="1600")
    offloaded, shares = run(
        tmp_path / "offloaded", program, "--offload", SAMPLES="1600", SAMPLE_S="0.02", CROWDING="4"
    )
    assert offloaded == local and shares[0] > 50
