"""Which hosts may reach a service's servers."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable

from dsrun.net import network


class Admissions:
    """A host stays admitted as long as the service runs."""

    def __init__(self, allow: Iterable[str], *, keyed: bool) -> None:
        self._allowed = [ipaddress.ip_network(text, strict=False) for text in allow]
        self._keyed = keyed
        self._hosts = {host for _, host in network.all_addresses()}

    def admits(self, host: str) -> bool:
        address = ipaddress.ip_address(network.plain(host))
        known = address.is_loopback or str(address) in self._hosts
        return known or any(address in allowed for allowed in self._allowed)

    def proved(self, *hosts: str) -> bool:
        """A process with these addresses has shown the key. Returns whether that lets it in."""
        if self._keyed:
            self._hosts.update(map(network.plain, hosts))
        return all(map(self.admits, hosts))
