"""The limits that control groups, of version 1 or 2, put on this process's CPU time."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Quota:
    """One group's limit, and the CPU time that its processes have used."""

    cores: float
    used_s: float


def quotas(proc: Path = Path("/proc/self")) -> dict[str, Quota]:
    """By group. A limit may be on any group above this process's own, as on a job or a pod."""
    found = {}
    with contextlib.suppress(OSError):
        for limits, usage in _folders(proc):
            # Without a limit, the file is missing, or says "max" or -1.
            with contextlib.suppress(OSError, ValueError, KeyError):
                if (quota := _read(limits, usage)).cores > 0:
                    found[str(limits)] = quota
    return found


def usable_cores() -> int:
    limits = [math.ceil(quota.cores) for quota in quotas().values()]
    return min([len(os.sched_getaffinity(0)), *limits])


def _read(limits: Path, usage: Path) -> Quota:
    if (limits / "cpu.max").exists():
        most, period = map(int, (limits / "cpu.max").read_text().split())
        counts = dict(map(str.split, (usage / "cpu.stat").read_text().splitlines()))
        return Quota(most / period, int(counts["usage_usec"]) / 1e6)
    most, period = (int((limits / f"cpu.cfs_{n}_us").read_text()) for n in ("quota", "period"))
    counter = usage / "cpuacct.usage"
    return Quota(most / period, int(counter.read_text()) / 1e9 if counter.exists() else 0.0)


def _folders(proc: Path) -> Iterator[tuple[Path, Path]]:
    """Each group's folder, and the one that counts its time, which version 1 may mount apart."""
    groups: dict[str, Path] = {}
    for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), Path(path))
    tops = {}
    for line in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines():
        fields = line.split()
        root, top, kind = Path(fields[3]), Path(fields[4]), fields[fields.index("-") + 1]
        for controller in {"cgroup2": [""], "cgroup": fields[-1].split(",")}.get(kind, []):
            if controller in groups and groups[controller].is_relative_to(root):
                tops[controller] = top, groups[controller].relative_to(root)
    for limiting, counting in ("", ""), ("cpu", "cpuacct"):
        if limiting in tops:
            top, own = tops[limiting]
            for group in own, *own.parents:
                yield top / group, tops.get(counting, tops[limiting])[0] / group
