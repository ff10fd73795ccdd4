"""Whole trainers, which start, fork, are interrupted and are killed."""

import contextlib
import os
import re
import signal
import sys

import pytest
import torch

from tests.support import is_running, started, wait_until
from tests.support.jobs import ROOT, succeeded

pytestmark = pytest.mark.faults

BESIDE = """
import dataclasses
from random import random

@dataclasses.dataclass
class Row:
    text: str
    draw: float

def read(index):
    from late import NAME
    with open(NAME) as file:
        return Row(file.read().split()[index], random())
"""

SCRIPT = """
import os, sys, dsrun.torch, beside

class Words:
    def __len__(self):
        return 4
    def __getitem__(self, index):
        return beside.read(index)

def epoch():
    loader.set_epoch(0)
    return [row for batch in loader for row in batch]

loader = dsrun.torch.DataLoader(Words(), compute_config=sys.argv[1], collate_fn=list)
rows = epoch()
assert [row.text for row in rows] == ["a", "b", "c", "d"]
assert {type(row) for row in rows} == {beside.Row}
assert len({row.draw for row in rows}) == 4

begun = iter(loader)
if os.fork() == 0:
    try:
        next(begun)
    except dsrun.ConfigError:
        sys.exit(epoch() != rows)
    sys.exit(2)
assert os.wait()[1] == 0
assert len(list(begun)) == 4

assert "tensorflow" not in sys.modules
asked = []
sys.setprofile(lambda frame, *_: frame.f_code.co_name == "set_visible_devices" and asked.append(1))
import tensorflow
sys.setprofile(None)
assert asked
left_open = iter(loader)
print("all is well")
"""

STUCK = """
import os, pathlib, sys, time, dsrun.torch

class Stuck:
    def __getitem__(self, index):
        pathlib.Path(f"{os.getpid()}.pid").touch()
        time.sleep(600)

next(iter(dsrun.torch.DataLoader(Stuck(), sampler=[0], compute_config=sys.argv[1])))
"""

# Its batches take a moment in torch as they arrive, and the last ones are never asked for.
DROPPED = """
import atexit, sys, threading
atexit.register(lambda: print("left:", sum(t.name == "dsrun-link" for t in threading.enumerate())))
import torch, dsrun.torch

class Product:
    def __reduce__(self):
        return torch.mm, (torch.ones(500, 500),) * 2

class Products:
    def __getitem__(self, index):
        return Product()

next(iter(dsrun.torch.DataLoader(Products(), None, sampler=range(99), compute_config=sys.argv[1])))
"""

# Runs a script, and says which threads Python's shutdown will find.
WATCHED = """
import atexit, contextlib, pathlib, runpy, sys
def names():
    for path in pathlib.Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            yield path.read_text()
atexit.register(lambda: print("left:", sum("gloo" in name for name in names())))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_a_loader_dropped_just_before_the_exit_leaves_no_thread_in_torch(service):
    assert succeeded([sys.executable, "-c", DROPPED, service.path]).endswith("left: 0\n")


@pytest.mark.slow
def test_a_script_with_its_own_classes_modules_files_and_forks(service, tmp_path):
    (tmp_path / "beside.py").write_text(BESIDE)
    (tmp_path / "late.py").write_text("NAME = 'words.txt'")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "words.txt").write_text("a b c d")
    output = succeeded([sys.executable, "train.py", service.path], cwd=tmp_path)
    assert output.endswith("all is well\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_trainer_that_ends_takes_its_stuck_sample_with_it(service, tmp_path, number):
    options = {"cwd": tmp_path, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with started([sys.executable, "-c", STUCK, service.path], "", **options) as trainer:
        (note,) = wait_until(lambda: list(tmp_path.glob("*.pid")), 60, trainer.log)
        trainer.process.send_signal(number)
        assert trainer.process.wait(5) == -number
    wait_until(lambda: not is_running(int(note.stem)))


@contextlib.contextmanager
def example(service, checkpoint, group):
    """Its two ranks, started as torchrun does, but with no port for them to meet at."""
    argv = [sys.executable, "-c", WATCHED, ROOT / "examples/train_resumable.py", checkpoint]
    argv += ["--epochs", 4]
    argv += ["--save-every", 10, "--init-method", checkpoint.with_name(group).as_uri()]
    environ = {**os.environ, "DSRUN_CONFIG": str(service.path), "GLOO_SOCKET_IFNAME": "lo"}
    environ.update(WORLD_SIZE="2", OMP_NUM_THREADS="1")
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started(argv, "", env={**environ, "RANK": rank})) for rank in "01"
        ]


def output_of(ranks):
    for rank in ranks:
        assert rank.process.wait(120) == 0, rank.log()
        assert rank.log().endswith("left: 0\n")  # A thread of gloo's would abort some exits.
    return ranks[0].log()


@pytest.mark.slow
def test_the_example_ends_with_the_same_weights_after_a_kill(service, tmp_path):
    calm, killed = tmp_path / "calm.pt", tmp_path / "killed.pt"
    with example(service, calm, "first") as ranks:
        losses = [float(loss) for loss in re.findall(r"loss (\S+)", output_of(ranks))]
    assert losses[3] < losses[0] / 2
    with example(service, killed, "second") as ranks:
        wait_until(lambda: "epoch 0" in ranks[0].log(), 120, ranks[0].log)
        for rank in ranks:
            rank.process.kill()
    with example(service, killed, "third") as ranks:
        assert re.search(r"resuming epoch [0-3] after [1-9]", output_of(ranks))
    weights = [torch.load(path, weights_only=True)["network"] for path in (calm, killed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
