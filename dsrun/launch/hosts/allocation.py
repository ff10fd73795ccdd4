"""The hosts of the Slurm allocation that this process runs in."""

from __future__ import annotations

import re
from collections.abc import Mapping

from dsrun.config import nodelist
from dsrun.errors import ConfigError
from dsrun.launch.host_list import Host


def nodes(environ: Mapping[str, str]) -> list[str]:
    """Empty outside an allocation."""
    return nodelist.expand(environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", ""))


def hosts(environ: Mapping[str, str], ranks: int | None) -> tuple[Host, ...]:
    """One slot for each of the job's tasks. Any `ranks` beyond those are spread evenly."""
    names = nodes(environ)
    if not names:
        return ()
    slots = _tasks(environ.get("SLURM_TASKS_PER_NODE", "").strip(), len(names))
    each, rest = divmod(max((ranks or 0) - sum(slots), 0), len(names))
    return tuple(Host(name, slots[i] + each + (i < rest)) for i, name in enumerate(names))


def _tasks(text: str, count: int) -> list[int]:
    """Reads the like of `2(x3),1`."""
    if not text:
        return [1] * count
    items = [re.fullmatch(r"(\d{1,6})(?:\(x(\d{1,6})\))?", item) for item in text.split(",")]
    tasks = [int(item[1]) for item in items if item for _ in range(int(item[2] or 1))]
    if not all(items) or len(tasks) != count or not any(tasks):
        raise ConfigError(
            f"SLURM_TASKS_PER_NODE={text} does not fit the allocation's {count} nodes. "
            "Unset it, or name the hosts with -H."
        )
    return tasks
