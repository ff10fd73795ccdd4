"""Divides a host's cores among the service's workers on it, for the option --affinity.

A *CPU* is a hardware thread, as Linux numbers them, and a core may have several. A *node* is a NUMA
node.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

SYSTEM = Path("/sys/devices/system")


def cores_for(
    affinity: str, allowed: Iterable[int], index: int, count: int, system: Path = SYSTEM
) -> list[int]:
    """Return the CPUs, out of those `allowed`, for worker `index` of the host's `count` workers.

    With the `affinity` "numa", a worker gets whole nodes if there are enough, and otherwise a part
    of one node. With "cores", all allowed CPUs count as one node. Two workers get the same CPU only
    where there are too few.
    """
    allowed = set(allowed)
    nodes = _groups(system.glob("node/node*/cpulist"), allowed) if affinity == "numa" else []
    if count <= len(nodes):
        return _share(nodes, index, count)
    # Every node gets one worker. Each further worker goes to the node where it would get the most
    # CPUs.
    nodes = nodes or [sorted(allowed)]
    workers_by_node = [[number] for number in range(len(nodes))]
    for worker in range(len(nodes), count):
        roomiest = max(
            range(len(nodes)), key=lambda n: len(nodes[n]) / (len(workers_by_node[n]) + 1)
        )
        workers_by_node[roomiest].append(worker)
    node, workers = next(
        (n, workers) for n, workers in zip(nodes, workers_by_node) if index in workers
    )
    # The hardware threads of one core go together, where there are cores enough.
    cores = _groups(system.glob("cpu/cpu*/topology/thread_siblings_list"), set(node))
    if len(cores) < len(workers):
        cores = [[cpu] for cpu in node]
    return _share(cores, workers.index(index), len(workers))


def _share(groups: Sequence[list[int]], index: int, count: int) -> list[int]:
    """The CPUs in part `index` when the `groups` are divided into `count` parts.

    With more parts than groups, each part is one group, and the groups are used in turn.
    """
    if count > len(groups):
        return groups[index % len(groups)]
    mine = groups[index * len(groups) // count : (index + 1) * len(groups) // count]
    return sorted(cpu for group in mine for cpu in group)


def _groups(files: Iterable[Path], allowed: set[int]) -> list[list[int]]:
    """The distinct groups of `allowed` CPUs that these files of sysfs list."""
    found = {tuple(sorted(allowed & _listed(file.read_text()))) for file in files}
    return [list(group) for group in sorted(found) if group]


def _listed(text: str) -> set[int]:
    """The numbers of a list such as "0-3,8"."""
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
