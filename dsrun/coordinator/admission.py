"""Which hosts may reach a service's servers."""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable

from dsrun.bounded import BoundedDict
from dsrun.net import network


class Admissions:
    """The admitted hosts. Of those that proved the key, it keeps the latest 65,536."""

    def __init__(self, allow: Iterable[str], *, keyed: bool) -> None:
        self._allowed = [ipaddress.ip_network(text, strict=False) for text in allow]
        self._keyed = keyed
        self._own = {host for _, host in network.all_addresses()}
        self._proved: BoundedDict[str, bool] = BoundedDict(1 << 16)

    def admits(self, host: str) -> bool:
        address = ipaddress.ip_address(network.plain(host))
        known = address.is_loopback or str(address) in self._own or str(address) in self._proved
        return known or any(address in allowed for allowed in self._allowed)

    def proved(self, *hosts: str) -> bool:
        """A process with these addresses has shown the key. Returns whether that lets it in."""
        if self._keyed:
            self._proved.update(dict.fromkeys(map(network.plain, hosts), True))
        return all(map(self.admits, hosts))
