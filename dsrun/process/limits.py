"""The CPU time and memory that this process may use, under control groups of version 1 or 2."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_RESERVE = 0.04  # This share of the memory is never counted as spare.
# For the controller of version 2 ("") and of version 1: the files with the limit and with the use,
# and the prefix of the counts in memory.stat.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclasses.dataclass(frozen=True)
class Quota:
    """One group's limit, and the CPU time that its processes have used."""

    cores: float
    used_s: float


def quotas(proc: Path = Path("/proc/self")) -> dict[str, Quota]:
    """The CPU limits that apply to this process, by their control group's folder.

    A limit may be on any group above this process's own, as on a job or a pod.
    """
    found = {}
    # These are the controllers that limit and that count CPU time, in version 2 and in version 1.
    for limiting, counting in ("", ""), ("cpu", "cpuacct"):
        folders = _group_folders(limiting, proc)
        # Version 1 may count the time in a folder of another mount.
        for limits, usage in zip(folders, _group_folders(counting, proc) or folders):
            # Without a limit, the file is missing, or says "max" or -1.
            with contextlib.suppress(OSError, ValueError, KeyError):
                if (quota := _read_quota(limits, usage)).cores > 0:
                    found[str(limits)] = quota
    return found


def usable_cores() -> int:
    """How many cores this process can keep busy, by its affinity and its CPU limits."""
    limits = [math.ceil(quota.cores) for quota in quotas().values()]
    return min([len(os.sched_getaffinity(0)), *limits])


def _read_quota(limits: Path, usage: Path) -> Quota:
    """Reads one group's CPU limit and use, from the files of version 2 or else of version 1."""
    if (limits / "cpu.max").exists():
        most, period = map(int, (limits / "cpu.max").read_text().split())
        counts = dict(map(str.split, (usage / "cpu.stat").read_text().splitlines()))
        return Quota(most / period, int(counts["usage_usec"]) / 1e6)
    most, period = (int((limits / f"cpu.cfs_{n}_us").read_text()) for n in ("quota", "period"))
    counter = usage / "cpuacct.usage"
    return Quota(most / period, int(counter.read_text()) / 1e9 if counter.exists() else 0.0)


def spare_bytes(proc: Path = Path("/proc/self")) -> float:
    """The memory left above a reserve, on the host and under every control group's limit."""
    host = psutil.virtual_memory()
    free_and_total = [(host.available, host.total), *_memory_of_groups(proc)]
    return min(free - _RESERVE * total for free, total in free_and_total)


def _memory_of_groups(proc: Path) -> Iterator[tuple[int, int]]:
    """Yields the free and the total bytes of each control group that limits memory.

    Memory that only caches files counts as free.
    """
    for controller, (limit, use, prefix) in _MEMORY_FILES.items():
        for folder in _group_folders(controller, proc):
            # Without a limit, the file is missing or says "max".
            with contextlib.suppress(OSError, ValueError, KeyError):
                most, used = (int((folder / name).read_text()) for name in (limit, use))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts[f"{prefix}{age}_file"]) for age in ("active", "inactive"))
                yield most - used + cached, most


def _group_folders(controller: str, proc: Path) -> list[Path]:
    """The folders of the process's control group and of all above it, innermost first.

    In version 2, `controller` is empty.
    """
    with contextlib.suppress(OSError, KeyError):
        groups: dict[str, Path] = {}
        for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), Path(path))
        for line in reversed(os.fsdecode((proc / "mountinfo").read_bytes()).splitlines()):
            fields = line.split()
            # A mount shows the groups from `root` down, in the folder `top`. A version 1 mount
            # lists its controllers among its options, in the last field.
            root, top, kind = Path(fields[3]), Path(fields[4]), fields[fields.index("-") + 1]
            has = {"cgroup2": [""], "cgroup": fields[-1].split(",")}.get(kind, [])
            if controller in has and groups[controller].is_relative_to(root):
                own = groups[controller].relative_to(root)
                return [top / group for group in (own, *own.parents)]
    return []
