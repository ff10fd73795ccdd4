"""The examples that resume a tf.data stream, killed in the middle of an epoch."""

import contextlib
import os
import sys

import pytest

from tests.support import slow, started
from tests.support.jobs import ROOT

pytestmark = pytest.mark.frameworks

# Runs an example. A doomed one is killed ten steps after its third checkpoint.
DOOMED = """
import itertools, os, pathlib, runpy, signal, sys
is_doomed, *sys.argv = sys.argv[1:]
replace, saves = pathlib.Path.replace, itertools.count(1)
def counting(path, target):
    if is_doomed and next(saves) == 4:
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = counting
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run(service, example, checkpoint, environments, *arguments, is_doomed):
    """Returns the first rank's output."""
    argv = [
        sys.executable,
        "-c",
        DOOMED,
        "yes" * is_doomed,
        ROOT / "examples" / example,
        checkpoint,
    ]
    common = {**os.environ, "DSRUN_CONFIG": str(service.path), "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(started([*argv, "--epochs", 2, *arguments], "", env=common | own))
            for own in environments
        ]
        for rank in ranks[:1] if is_doomed else ranks:
            assert rank.process.wait(150) == (-9 if is_doomed else 0), rank.log()
        return ranks[0].log()


@pytest.mark.ecosystem
@pytest.mark.parametrize("backend", ["tensorflow", *slow("jax", "torch")])
def test_keras(service, tmp_path, backend):
    given = service, "resume_keras.py", tmp_path / "saved", [{"KERAS_BACKEND": backend}]
    run(*given, is_doomed=True)
    output = run(*given, is_doomed=False)
    assert "resuming epoch 0 after 30 batches" in output
    assert "times that each digit was seen: [2]" in output
    assert "ran out of data" not in output


@pytest.mark.slow
def test_two_torch_ranks(service, tmp_path):
    ranks = [{"RANK": rank, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"} for rank in "01"]
    given = service, "resume_torch.py", tmp_path / "saved", ranks, "--init-method"
    run(*given, (tmp_path / "first").as_uri(), is_doomed=True)
    output = run(*given, (tmp_path / "second").as_uri(), is_doomed=False)
    assert "resuming epoch 0 after 960 digits" in output
    assert "times that each digit was seen: [2]" in output
