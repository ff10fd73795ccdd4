"""The limits that control groups, of version 1 or 2, put on this process's CPU time."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Quota:
    """One group's limit, and the CPU time that its processes have used."""

    cores: float
    used_s: float


def quotas(proc: Path = Path("/proc/self")) -> dict[str, Quota]:
    """By group. A limit may be on any group above this process's own, as on a job or a pod."""
    found = {}
    for limiting, counting in ("", ""), ("cpu", "cpuacct"):
        folders = group_folders(limiting, proc)
        # Version 1 may count the time in a folder of another mount.
        for limits, usage in zip(folders, group_folders(counting, proc) or folders):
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


def group_folders(controller: str, proc: Path) -> list[Path]:
    """Those of the process's group and of all above it. In version 2, `controller` is empty."""
    with contextlib.suppress(OSError, KeyError):
        groups: dict[str, Path] = {}
        for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), Path(path))
        for line in reversed(os.fsdecode((proc / "mountinfo").read_bytes()).splitlines()):
            fields = line.split()
            root, top, kind = Path(fields[3]), Path(fields[4]), fields[fields.index("-") + 1]
            has = {"cgroup2": [""], "cgroup": fields[-1].split(",")}.get(kind, [])
            if controller in has and groups[controller].is_relative_to(root):
                own = groups[controller].relative_to(root)
                return [top / group for group in (own, *own.parents)]
    return []
