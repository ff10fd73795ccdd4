"""Rates from totals, and what processes use."""

import dataclasses
import sys

import msgspec
import psutil
import pytest

from dsrun.agent.usage import IdleCores, ProcessTable, ServerMeter
from dsrun.coordinator.trainers import Trainer
from dsrun.net.messages.status import TrainerInfo
from dsrun.net.messages.trainers import Meter
from dsrun.process.rates import RateWindow
from tests.support import started, wait_until

INFO = TrainerInfo(dispatcher=0, job="", rank=0, size=1, host="a", pid=1)
CHILD = "import time; held = b'x' * 100_000_000; [0 for _ in iter(time.time, 0) if False]"
PARENT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {CHILD!r}])"


def rate_after(totals, step_s=1.0, later_s=0.0):
    window = RateWindow()
    for index, total in enumerate(totals):
        window.add(index * step_s, {"elements": total})
    rates = window.rates(index * step_s + later_s)
    return rates and rates["elements"]


def test_a_rate_follows_the_last_seconds():
    assert rate_after([0, 100]) is None
    assert rate_after([100 * n for n in range(60)]) == 100
    assert rate_after([100 * min(n, 50) for n in range(60)]) == 0
    assert rate_after(range(1000), step_s=0.01) == pytest.approx(100)


def test_a_total_that_starts_again_or_falls_silent_gives_no_false_rate():
    assert rate_after([0, 900, 1800, 0, 100, 200]) == 100
    assert rate_after([0, 100, 200], later_s=10) is None


@pytest.mark.parametrize("seconds", range(30, 37))
def test_rare_elements_give_a_steady_rate(seconds):
    assert rate_after([n // 7 for n in range(seconds)]) == pytest.approx(1 / 7, rel=0.31)


@dataclasses.dataclass
class Reading:
    trainer: Trainer = dataclasses.field(default_factory=lambda: Trainer(0, INFO))
    now: int = 0

    def goes_on(self, seconds, **each_second):
        for _ in range(seconds):
            self.now += 1
            totals = msgspec.structs.asdict(self.trainer.meter)
            meter = Meter(**totals | {name: totals[name] + n for name, n in each_second.items()})
            self.trainer.note(meter, self.now)
        return self.trainer.stats(self.now)


def test_a_trainers_wait_is_exact_only_while_its_loop_is_seen():
    reading = Reading()
    assert reading.goes_on(2).state == "idle"
    assert reading.goes_on(9, waited_s=1).state == "starting"
    assert reading.goes_on(6).state == "idle"  # Its epoch was empty.
    assert reading.goes_on(9, waited_s=1).state == "starting"
    fed = reading.goes_on(3, elements=50, blocked_s=0.01)
    assert (fed.state, fed.waiting, fed.starved) == ("reading", 0.01, 0)
    seen = reading.goes_on(6, elements=30, waited_s=0.99, blocked_s=0.4)
    assert (seen.starved, seen.waiting_is_exact, seen.fed_per_s) == (0.4, True, 50)
    hidden = reading.goes_on(6, elements=30, waited_s=0.99)
    assert (hidden.waiting, hidden.waiting_is_exact) == (0.99, False)
    assert reading.goes_on(6).state == "idle"
    assert reading.trainer.stats(reading.now + 10).state == "silent"


def test_a_servers_use_includes_its_children():
    table = ProcessTable()
    table.update()
    with started([sys.executable, "-c", PARENT], "") as running:
        pid = running.process.pid
        (child,) = wait_until(psutil.Process(pid).children)
        wait_until(lambda: child.memory_info().rss > 1e8)
        table.update()
        assert table.with_descendants([pid]) == {pid, child.pid}
        server = ServerMeter(pid)
        assert server.sample(table.with_descendants([pid])).memory_bytes > 9e7
        assert wait_until(lambda: server.sample(table.with_descendants([pid])).cpu_cores) > 0.02
        child.kill()
        running.process.wait()
    assert ServerMeter(pid).sample({pid, child.pid}).memory_bytes == 0


@pytest.mark.parametrize("version", [1, 2])
def test_a_job_at_the_quota_of_a_group_above_it_has_no_idle_cores(tmp_path, version):
    limits, usage = tmp_path / "cpu", tmp_path / ("cpu" if version == 2 else "cpuacct")
    for top in limits, usage:
        (top / "job" / "step").mkdir(parents=True, exist_ok=True)
    if version == 2:
        files = {
            "cgroup": "0::/pod/job/step",
            "mountinfo": f"1 0 0:1 /pod {limits} rw - cgroup2 none rw",
        }
        files |= {"cpu/job/cpu.max": "50000 100000", "cpu/job/step/cpu.max": "max 100000"}
    else:
        mounts = [
            f"1 0 0:1 / {top} rw shared:1 - cgroup none rw,{top.name}" for top in (limits, usage)
        ]
        files = {"cgroup": "2:cpuacct:/job/step\n1:cpu:/job/step", "mountinfo": "\n".join(mounts)}
        for group, quota in ("job", "50000"), ("job/step", "-1"):
            files |= {
                f"cpu/{group}/cpu.cfs_quota_us": quota,
                f"cpu/{group}/cpu.cfs_period_us": "100000",
            }
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    confined, free = IdleCores(tmp_path), IdleCores(tmp_path / "absent")
    for now in 0, 2:
        (usage / "job" / "cpu.stat").write_text(f"usage_usec {now * 400_000}\nnr_periods 3\n")
        (usage / "job" / "cpuacct.usage").write_text(f"{now * 400_000_000}\n")
        found = confined.sample(now, idle_s=3.0 * now), free.sample(now, idle_s=3.0 * now)
    assert found == (0.1, 3)
