"""Turns a survey into where ranks go, and the settings that keep MPI on a network that works."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dsrun.launch.hosts import host_probe
from dsrun.launch.hosts.host_list import Host
from dsrun.launch.hosts.reports import Finding

HERE = "localhost"
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*|[0-9.]+")


@dataclass(frozen=True)
class Site:
    """`label` is what mpiexec calls the host."""

    finding: Finding
    label: str
    ranks: range


@dataclass(frozen=True)
class Meeting:
    """The launcher's address, the networks that lead to it, and each label's interface on them."""

    address: str
    networks: Sequence[str]
    interfaces: Mapping[str, str]


def assign(hosts: Sequence[Host], findings: Sequence[Finding], here_first: bool) -> list[Site]:
    counts: dict[str, int] = {}
    first: dict[str, Finding] = {}
    for number, (host, finding) in enumerate(zip(hosts, findings)):
        label = host.name if finding.login else HERE
        # mpiexec splits a name at a colon, and may cut it at a dot or an @.
        if not _PLAIN.fullmatch(label):
            label = f"host{number}-{re.sub('[^A-Za-z0-9]+', '-', label).strip('-')[:40]}"
        counts[label] = counts.get(label, 0) + host.slots
        first.setdefault(label, finding)
    sites, rank = [], 0
    for label in sorted(counts, key=lambda label: here_first and label != HERE):
        sites.append(Site(first[label], label, range(rank, rank + counts[label])))
        rank += counts[label]
    return sites


def meet_at(address: str, sites: Sequence[Site]) -> Meeting:
    ways: dict[str, Sequence[str]] = {HERE: host_probe.interface_of(address)}
    ways |= {site.label: site.finding.reached[address] for site in sites if site.label != HERE}
    networks = list(dict.fromkeys(way[1] for way in ways.values()))
    return Meeting(address, networks, {label: way[0] for label, way in ways.items()})


def interface_variables(interface: str, *, keep_rdma: bool) -> dict[str, str]:
    """For MPICH's two network layers, which take names only, and so a value for each host."""
    tcp = {"FI_TCP_IFACE": interface, "FI_SOCKETS_IFACE": interface}
    return tcp if keep_rdma else {**tcp, "UCX_NET_DEVICES": interface}
