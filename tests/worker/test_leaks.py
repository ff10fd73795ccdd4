"""A runner that leaks is replaced before its host runs out of memory."""

import os
import time
from pathlib import Path

import pytest

import dsrun
from dsrun.process import limits
from dsrun.worker import runner_process
from tests.support import running_service
from tests.support.processes import is_in_runner

MB = 1 << 20


def grown(*sizes_mb):
    growth = runner_process.Growth(0)
    for size_mb in sizes_mb:
        growth.note(size_mb * MB)
    return growth


@pytest.mark.parametrize(
    ("spare_mb", "is_replaced"),
    [([900, 800], False), ([350, 250], True), ([20, 20], False), ([-1, -1], True)],
)
def test_the_worst_leak_goes_once_the_memory_is_about_to_run_out(spare_mb, is_replaced):
    worst = grown(100, 200, 300, 400)
    others = grown(100, 120, 140, 160), grown(100, 5000, 5000, 5001), grown(100, 9000)
    watch = runner_process.LeakWatch()
    found = [watch.worst([*others, worst], spare * MB) for spare in spare_mb]
    assert found[-1] is (worst if is_replaced else None)


def test_growth_without_deliveries_is_no_leak():
    growth, held = runner_process.Growth(os.getpid()), []
    for _ in range(5):
        held.append(b"x" * 20 * MB)
        growth.look()
    assert runner_process.LeakWatch().worst([growth], -1) is None


@pytest.mark.parametrize(
    ("group", "kind", "names"),
    [
        ("0:", "cgroup2 none rw", "memory.max memory.current "),
        (
            "4:memory",
            "cgroup none rw,memory",
            "memory.limit_in_bytes memory.usage_in_bytes total_",
        ),
    ],
)
def test_the_limit_of_a_group_above_counts(tmp_path, group, kind, names):
    (tmp_path / "cgroup").write_text(f"{group}:/job/step\n")
    (tmp_path / "mountinfo").write_text(f"1 0 0:1 / {tmp_path} rw - {kind}\n")
    (tmp_path / "job" / "step").mkdir(parents=True)
    limit, use, prefix = names.split(" ")
    counts = f"{prefix}active_file 150\n{prefix}inactive_file 50"
    for name, text in (limit, "1000"), (use, "900"), ("memory.stat", counts):
        (tmp_path / "job" / name).write_text(text)
    assert limits.spare_bytes(tmp_path) == 300 - 40


class Leaky:
    """Its samples say how much their process holds, and how the kernel's killer ranks that."""

    def __init__(self):
        self.held = []

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if is_in_runner():
            self.held.append(b"x" * MB)
            time.sleep(0.02)
        # Checks pass over a field that never repeats.
        return index, f"{os.getpid()} {Path('/proc/self/oom_score_adj').read_text()} {time.time()}"


@pytest.mark.faults
def test_a_leaking_runner_is_replaced_with_the_same_batches(tmp_path):
    environ = {**os.environ, "PYTHONPATH": str(Path(__file__).with_name("little_memory"))}
    with running_service(tmp_path, 1, env=environ) as service:
        indices, pids = [], set()
        for some, texts in dsrun.DataLoader(Leaky(), 2, compute_config=service.config):
            indices += some.tolist()
            pid, score, _ = texts[0].split()
            assert score == "1000"
            if len(pids := pids | {pid}) == 3:
                break
        assert (len(pids), indices) == (3, list(range(len(indices))))
        assert "running out of memory. It is replaced" in service.log()
