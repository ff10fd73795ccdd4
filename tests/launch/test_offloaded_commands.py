"""Whole commands under --offload: what the launcher says, and a service that dies."""

import re
import sys

import psutil
import pytest

from tests.support import running_service, started, wait_until
from tests.support.jobs import finished, succeeded
from tests.support.processes import from_each, kill_together
from tests.support.services import hiding

pytestmark = pytest.mark.services

LOADERS = """
import enum, logging, shutil, sys, tempfile, torch
from torch.utils.data import DataLoader, dataloader
logging.disable(logging.CRITICAL)

class Label(enum.Enum):
    CAT, DOG = "ab"

def flip(label): return label.name[::-1]

class Good:
    names = set("the order of this set follows the seed of hash".split())
    def __init__(self): self.folder = tempfile.mkdtemp(dir=".", prefix="unpacked")
    def __len__(self): return 6
    def __getitem__(self, index):
        return globals()["flip"](Label.CAT), list(self.names), hash("a"), Label.DOG
    def __del__(self): shutil.rmtree(self.folder)

class Stuck(list):
    rows = (row for row in ())

good = Good()
assert list(DataLoader(good, None, num_workers=2, collate_fn=tuple)) == [good[0]] * 6
assert list(DataLoader(Stuck(range(3)), None, num_workers=1)) == [0, 1, 2]
list(DataLoader(range(4), None))
list(dataloader._MultiProcessingDataLoaderIter(DataLoader((1, 2), None, num_workers=1)))

class Counting(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader):
        self.starts = getattr(self, "starts", 0) + 1
        super().__init__(loader)
    def _next_data(self): return self.starts, super()._next_data()

class Managing(dataloader._MultiProcessingDataLoaderIter):
    def _try_put_index(self): super()._try_put_index()

assert list(Counting(DataLoader("ab", None, num_workers=1))) == [(1, "a"), (1, "b")]
assert list(Managing(DataLoader([7], None, num_workers=1))) == [7]
"""

ENDLESS = """
import os, pathlib, sys, time, torch
from torch.utils.data import DataLoader

def note(index):
    time.sleep(0.002)
    if pathlib.Path("/proc/self/comm").read_text().startswith("runner") and index % 50 == 49:
        pathlib.Path("remote").touch()
    return index

class Rows:
    def __len__(self): return 300
    def __getitem__(self, index): return note(index)

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return map(note, range(torch.utils.data.get_worker_info().id, 1000, 2))

dataset = {"map": Rows, "stream": Stream}[sys.argv[1]]()
while not os.path.exists("enough"):
    seen = list(DataLoader(dataset, None, num_workers=2))
    assert seen == list(range(len(seen))) and len(seen) in (300, 1000)
    with open("epochs", "a") as file:
        file.write(".")
"""


def compute(*options):
    return [
        sys.executable,
        "-m",
        "dsrun",
        "-np",
        2,
        "compute",
        "c.json",
        "--offload",
        *options,
        "--",
    ]


def test_the_launcher_has_a_line_for_each_loader(tmp_path):
    (tmp_path / "train.py").write_text(LOADERS)
    argv = [*compute("--local-workers", 0), sys.executable, "train.py"]
    output = succeeded(argv, cwd=tmp_path, env=hiding("tensorflow"))
    lines = re.findall(r"Loader (\w+): (\d+) batches, (\d+)% made by .* s of waiting\.(.*)", output)
    assert [line[:3] for line in lines] == [
        ("Good", "6", "100"),
        ("Stuck", "3", "0"),
        ("range", "4", "0"),
        ("tuple", "2", "100"),
        ("str", "2", "100"),
        ("list", "1", "0"),
    ]
    for line, why in zip(lines[1:], ["named 'rows'", "num_workers=0", "", "", "Managing runs the"]):
        assert why in line[3]
    assert "Traceback" not in output
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == []


@pytest.mark.parametrize("options, status", [((), 0), (["--require-offload"], 1)])
def test_it_says_so_where_it_has_seen_no_loader(tmp_path, options, status):
    result = finished([*compute(*options), "true"], cwd=tmp_path, env=hiding("tensorflow"))
    assert result[0] == status and re.search("no loader was offloaded.*environment", result[1])


def test_jobs_use_a_running_service_and_leave_it_running(service, tmp_path):
    program = (
        "import sys, torch; sys.exit(sum(torch.utils.data.DataLoader([3, 4], None, num_workers=1)))"
    )
    argv = [sys.executable, "-m", "dsrun", "offload", service.path, "--local-workers", 0, "--"]
    status, output = finished([*argv, sys.executable, "-c", program], cwd=tmp_path)
    assert status == 7 and "Loader list: 2 batches, 100% made by the service" in output
    assert len(service.config.compute_client().status()["workers"]) == 2
    argv[4] = "gone.json"
    status, output = finished([*argv, "true"], cwd=tmp_path)
    assert (status, "gone.json" in output, "Traceback" in output) == (1, True, False)


def test_a_script_that_sets_its_own_pythonpath_is_offloaded(service, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch; list(torch.utils.data.DataLoader(range(4), num_workers=1))"
    )
    argv = [sys.executable, "-m", "dsrun", "offload", service.path, "--require-offload", "--"]
    output = succeeded([*argv, "env", "PYTHONPATH=.", sys.executable, "train.py"], cwd=tmp_path)
    assert "Loader range: 4 batches" in output


def test_status_has_the_same_line(service):
    import torch

    import dsrun.torch

    loader = torch.utils.data.DataLoader(range(8), 2, num_workers=1)
    with dsrun.torch.offload(service.config, local_workers=0):
        list(loader)
    argv = [sys.executable, "-m", "dsrun", "status", service.path]
    wait_until(lambda: "Loader range: 4 batches, 100% made by the service" in succeeded(argv))


@pytest.mark.parametrize("kind", ["map", pytest.param("stream", marks=pytest.mark.slow)])
def test_a_program_outlives_its_service_and_uses_the_next(tmp_path, kind):
    def await_epochs(count):
        goal = len(epochs.read_text()) + count
        wait_until(lambda: len(epochs.read_text()) >= goal, 60, job.log)

    def of_the_service():
        launcher = psutil.Process(job.process.pid)
        lines = from_each(launcher.children(True), lambda p: (p, " ".join(p.cmdline())))
        return [process for process, line in lines if "train.py" not in line]

    (tmp_path / "train.py").write_text(ENDLESS)
    (epochs := tmp_path / "epochs").touch()
    argv = [*compute("--local-workers", 0), sys.executable, "train.py", kind]
    argv[argv.index("c.json")] = "compute.json"
    with started(argv, "", cwd=tmp_path, env=hiding("tensorflow")) as job:
        wait_until((tmp_path / "remote").exists, 60, job.log)
        kill_together(of_the_service)
        await_epochs(3)
        (tmp_path / "remote").unlink()
        (tmp_path / "compute.json").unlink(missing_ok=True)
        with running_service(tmp_path, 1, env=hiding("tensorflow")):
            wait_until((tmp_path / "remote").exists, 60, job.log)
            (tmp_path / "enough").touch()
            assert job.process.wait(60) == 0, job.log()
