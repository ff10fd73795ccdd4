"""Decides which ranks go on which host, and keeps MPI on a network that all hosts reach."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dsrun.launch.host_list import Host
from dsrun.launch.hosts import host_probe
from dsrun.launch.hosts.reports import HostReport

HERE = "localhost"
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*|[0-9.]+")


@dataclass(frozen=True)
class Site:
    """A host with its ranks and its report. `label` is what mpiexec calls it."""

    report: HostReport
    label: str
    ranks: range


@dataclass(frozen=True)
class MpiNetwork:
    """The launcher's address, the networks that lead to it, and each label's interface on them."""

    address: str
    networks: Sequence[str]
    interfaces: Mapping[str, str]


def assign(
    hosts: Sequence[Host], host_reports: Sequence[HostReport], here_first: bool
) -> list[Site]:
    counts: dict[str, int] = {}
    first: dict[str, HostReport] = {}
    for number, (host, report) in enumerate(zip(hosts, host_reports)):
        label = host.name if report.login else HERE
        # mpiexec splits a name at a colon, and may cut it at a dot or an @.
        if not _PLAIN.fullmatch(label):
            label = f"host{number}-{re.sub('[^A-Za-z0-9]+', '-', label).strip('-')[:40]}"
        counts[label] = counts.get(label, 0) + host.slots
        first.setdefault(label, report)
    sites, rank = [], 0
    for label in sorted(counts, key=lambda label: here_first and label != HERE):
        sites.append(Site(first[label], label, range(rank, rank + counts[label])))
        rank += counts[label]
    return sites


def meet_at(address: str, sites: Sequence[Site]) -> MpiNetwork:
    ways: dict[str, Sequence[str]] = {HERE: host_probe.interface_of(address)}
    ways |= {site.label: site.report.reached[address] for site in sites if site.label != HERE}
    networks = list(dict.fromkeys(way[1] for way in ways.values()))
    return MpiNetwork(address, networks, {label: way[0] for label, way in ways.items()})


def interface_variables(interface: str, *, keep_rdma: bool) -> dict[str, str]:
    """For MPICH's two network layers, which take names only, and so a value for each host."""
    tcp = {"FI_TCP_IFACE": interface, "FI_SOCKETS_IFACE": interface}
    return tcp if keep_rdma else {**tcp, "UCX_NET_DEVICES": interface}
