"""The main job as a user installs it: outside the checkout, and with no extras, so no MPI."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import slow

pytestmark = [pytest.mark.install, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[1]
ENVIRON = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*argv, cwd=None):
    done = subprocess.run(
        [str(word) for word in argv], cwd=cwd, env=ENVIRON, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Shared, so that TensorFlow is installed once. Each test replaces only dsrun."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def wheel(folder):
    # By way of the source distribution, which shows that it is complete too.
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(_):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, *slow(git_url)])
def test_the_main_job_runs_from_an_install(environment, source, tmp_path):
    python = environment / "python"
    run(python, "-m", "pip", "uninstall", "--yes", "dsrun")
    run(python, "-m", "pip", "install", "--no-compile", source(tmp_path))
    home = Path(run(python, "-c", "import dsrun; print(dsrun.__file__, end='')", cwd=tmp_path))
    assert environment.parent in home.parents
    assert home.with_name("py.typed").exists() and home.parent.with_name("dsrun.pth").exists()
    assert not (environment / "mpiexec").exists()
    assert "mpi4py" not in run(python, "-m", "pip", "freeze")

    trainer = [python, shutil.copy(ROOT / "tests/launch/programs.py", tmp_path), "trainer"]
    run(
        *(environment / "dsrun", "-np", 2, "compute", "compute.json"),
        *("--", *trainer, 0, 1, 500, 2, "seen.json"),
        cwd=tmp_path,
    )
    epochs = json.loads((tmp_path / "seen.json").read_text())
    assert [sorted(epoch) for epoch in epochs] == [list(range(500))] * 2
    assert not (tmp_path / "compute.json").exists()


TORCH_TRAINER = """
import importlib.util, dsrun.torch
assert not any(map(importlib.util.find_spec, ["tensorflow", "mpi4py", "grpc"]))
loader = dsrun.torch.DataLoader(range(100), 8, shuffle=True)
print(sorted(int(index) for batch in loader for index in batch))
"""


def test_a_torch_loader_runs_with_neither_tensorflow_nor_mpi4py(tmp_path):
    folder, clone = tmp_path / "environment", tmp_path / "clone"
    run(sys.executable, "-m", "venv", folder)
    run("git", "clone", "--quiet", ROOT, clone)
    python, pins, skinny = folder / "bin/python", ROOT / "constraints.txt", "./skinny[torch]"
    try:
        run(python, "-m", "pip", "install", "--no-compile", "-c", pins, skinny, cwd=clone)
        service = folder / "bin/dsrun", "-np", 2, "compute", "compute.json"
        seen = run(*service, "--", python, "-c", TORCH_TRAINER, cwd=tmp_path)
        assert json.loads(seen) == list(range(100))
        assert list(folder.glob("lib/*/site-packages/dsrun.pth"))
        assert run(folder / "bin/dsrun", "doctor", cwd=tmp_path).split()[-1] == "ok"
    finally:
        shutil.rmtree(folder)
