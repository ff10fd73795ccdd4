"""The hosts of the Slurm allocation that this process runs in.

A heterogeneous job has several *groups* of nodes, each with its own variables. In any other job,
the group is None. A *step* is what one srun starts, and a host's *slots* are the number of the
service's processes (*ranks*) that it may run.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import subprocess
from collections.abc import Mapping, Sequence

from dsrun.config import nodelist
from dsrun.errors import ConfigError
from dsrun.launch.host_list import Host, merged

# These match `scontrol --details show job`, in a line such as "Nodes=a[1-2] ...
# GRES=gpu:a100:4(IDX:0-3)".
_NODE_LINE = re.compile(r"^ +Nodes=(\S+) .*GRES=(\S*)", re.MULTILINE)
_GPU_COUNT = re.compile(r"gpu(?::[^:(,]+)?:(\d+)\(")


def nodes(environ: Mapping[str, str]) -> dict[str, int | None]:
    """The allocation's nodes, each with its group. Empty outside an allocation."""
    found: dict[str, int | None] = {}
    # In reverse, so that a node which is in several groups gets the first.
    for group in reversed(_groups(environ)):
        found |= dict.fromkeys(_names(environ, group), group)
    return found


def hosts(
    environ: Mapping[str, str], ranks: int | None, only: Sequence[int] = ()
) -> tuple[Host, ...]:
    """The allocation's hosts, with one slot for each of the job's tasks.

    Any `ranks` beyond those are spread evenly. `only` chooses among the groups of a heterogeneous
    job.
    """
    groups = _groups(environ)
    if unknown := [group for group in only if group not in groups]:
        has = f"has the groups 0 to {groups[-1]}" if groups[-1] else "is no heterogeneous Slurm job"
        raise ConfigError(f"--het-group {unknown[0]} names no group: this {has}.")
    found: list[Host] = []
    for group in list(dict.fromkeys(only)) or groups:
        if names := _names(environ, group):
            tasks = _tasks(_of_group(environ, "SLURM_TASKS_PER_NODE", group), len(names))
            found += map(Host, names, tasks)
    if not found:
        return ()
    each, rest = divmod(max((ranks or 0) - sum(host.slots for host in found), 0), len(found))
    extra = [each + 1] * rest + [each] * (len(found) - rest)
    return merged(Host(host.name, host.slots + more) for host, more in zip(found, extra))


def gpus_on(environ: Mapping[str, str], node: str, group: int | None) -> int | None:
    """How many GPUs a step on this node must ask for, or None if it need not ask.

    It must ask where the job was given --gpus or --gpus-per-task, since it would otherwise inherit
    that request. One node can't supply the whole job's GPUs, and a request by task would leave the
    step with only one task's. So it asks for all that the job has on this node.
    """
    if not any(_of_group(environ, name, group) for name in ("SLURM_GPUS", "SLURM_GPUS_PER_TASK")):
        return None
    for names, resources in _NODE_LINE.findall(_details(environ.get("SLURM_JOB_ID", ""))):
        if node in nodelist.expand(names):
            return sum(map(int, _GPU_COUNT.findall(resources)))
    return 0


@functools.cache
def _details(job: str) -> str:
    """What scontrol says about a job, or "" if it can't be asked."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        argv = ["scontrol", "--details", "show", "job", job]
        return subprocess.check_output(argv, text=True, errors="replace", timeout=30)
    return ""


def _groups(environ: Mapping[str, str]) -> Sequence[int | None]:
    """The numbers of a heterogeneous job's groups, or [None] for any other job."""
    numbers = itertools.takewhile(lambda group: _names(environ, group), itertools.count())
    return list(numbers) or [None]


def _names(environ: Mapping[str, str], group: int | None) -> list[str]:
    listed = _of_group(environ, "SLURM_JOB_NODELIST", group)
    return nodelist.expand(listed or _of_group(environ, "SLURM_NODELIST", group))


def _of_group(environ: Mapping[str, str], name: str, group: int | None) -> str:
    """The value of one of Slurm's variables for a group."""
    return environ.get(name if group is None else f"{name}_HET_GROUP_{group}", "").strip()


def _tasks(text: str, count: int) -> list[int]:
    """The number of tasks on each of `count` nodes, from a text like `2(x3),1`."""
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
