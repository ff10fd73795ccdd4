"""The hosts that a user names, with -H or in a hostfile, and how ranks are dealt to them.

A *rank* is one of a job's numbered processes, and a host has a *slot* for each that it may run.
"""

from __future__ import annotations

import io
import ipaddress
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dsrun.errors import ConfigError

_FORMS = "Write NAME, NAME:SLOTS or NAME slots=SLOTS, and an IPv6 address as [ADDRESS]."
_ENTRY = re.compile(
    r"""(?P<user>\w[\w.-]*@)?
    (?: \[ (?P<address>[^\]]*) \] | (?P<name>\w[\w.-]*) )
    (?: (?: \s*:\s* | \s+slots\s*=\s* ) (?P<slots>[0-9]{1,6}) )?
    (?: \s+max[-_]slots\s*=\s*[0-9]+ )?  # Open MPI's own hostfiles have it.
    """,
    re.VERBOSE | re.IGNORECASE,
)
MAX_BYTES = 1 << 22  # The largest list of hosts that is read.


@dataclass(frozen=True)
class Host:
    """A host and its number of slots. `name` is as ssh takes it."""

    name: str
    slots: int = 1


def parse_list(text: str, slots: int = 1) -> tuple[Host, ...]:
    """The hosts of -H, as in "a:4,b". `slots` is for those that are given none."""
    entries = [entry for entry in text.split(",") if entry.strip()]
    return _not_empty(merged(_parse(entry, "-H", slots) for entry in entries), "-H")


def read_file(path: Path, slots: int = 1) -> tuple[Host, ...]:
    """The hosts of a hostfile. `slots` is for those that are given none."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Can't read the hostfile {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is too large to be a hostfile. Check the path.")
    return _not_empty(merged(parse_lines(data, str(path), slots)), f"The hostfile {path}")


def parse_lines(data: bytes, source: str, slots: int) -> list[Host]:
    """The hosts in a text that has one on each line. `source` names it in errors, and `slots` is
    the default.
    """
    # json's detector knows UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
    lines = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
    # Besides comments, drop the byte-order marks that joining files leaves in the middle, and the
    # Ctrl-Z that DOS tools leave at the end.
    entries = (re.sub("#.*|[\ufeff\x1a]", "", line).strip() for line in lines)
    return [
        _parse(entry, f"{source}, line {n}", slots) for n, entry in enumerate(entries, 1) if entry
    ]


def merged(hosts: Iterable[Host]) -> tuple[Host, ...]:
    """Each host once, with the slots of all its entries, as in the node files of batch systems."""
    slots: dict[str, int] = {}
    for host in hosts:
        slots[host.name] = slots.get(host.name, 0) + host.slots
    return tuple(Host(name, count) for name, count in slots.items())


def fill(hosts: Sequence[Host], ranks: int) -> tuple[Host, ...]:
    """Deal `ranks` to the hosts in order, and return those that get any, with that many slots.

    For example, 5 ranks on a:4,b:4,c:4 give a:4,b:1.
    """
    used = []
    for host in hosts:
        if taken := min(host.slots, ranks):
            used.append(Host(host.name, taken))
            ranks -= taken
    return tuple(used)


def _parse(entry: str, place: str, slots: int) -> Host:
    """Read one entry, such as "me@a:4". `place` names it in errors, and `slots` is the default."""
    entry = entry.strip()
    match = _ENTRY.fullmatch(entry)
    if not match or not (match["name"] or _is_address(match["address"])):
        raise ConfigError(f"{place}: can't read {entry[:80]!r} as a host. {_FORMS}")
    slots = int(match["slots"] or slots)
    if slots < 1:
        raise ConfigError(f"{place}: {entry!r} has no slots. Give it 1 or more, or leave it out.")
    return Host((match["user"] or "") + (match["name"] or match["address"]), slots)


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _not_empty(hosts: tuple[Host, ...], source: str) -> tuple[Host, ...]:
    if not hosts:
        raise ConfigError(f"{source} names no host. {_FORMS}")
    return hosts
