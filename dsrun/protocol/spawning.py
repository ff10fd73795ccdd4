"""What an agent and its spawner tell each other.

Requests go down the spawner's standard input, so the key is in no command line. Reports come up
among the servers' own output, behind a random marker: on one pipe, the report of a server's exit
can't overtake its last words.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from dsrun.protocol.config import TfDataServiceConfig

DISPATCHER = "dispatcher"
WORKER = "worker"


@dataclass(frozen=True)
class Request:
    """Start one server. Peers know it by `address`, its door's; it listens on any free port.

    A server of that role that still runs is ended first. With no address, that is all.
    """

    role: str
    config: TfDataServiceConfig
    rank: int
    address: str
    dispatcher_address: str = ""
    lane: str = ""
    imports: Sequence[str] = ()
    cores: Sequence[int] = ()
    cache_bytes: int = 0

    def encode(self) -> bytes:
        return json.dumps({**vars(self), "config": self.config.to_dict()}).encode() + b"\n"

    @staticmethod
    def decode(line: bytes) -> Request:
        fields = json.loads(line)
        return Request(**{**fields, "config": TfDataServiceConfig.from_dict(fields["config"])})


@dataclass(frozen=True)
class Report:
    """`event` is "loaded" (TensorFlow is imported), "up" (with a port) or "exit" (with a code)."""

    event: str
    role: str = ""
    pid: int = 0
    port: int = 0
    returncode: int = 0

    def encode(self, marker: str) -> bytes:
        return f"{marker}{json.dumps(asdict(self))}\n".encode()

    @staticmethod
    def split(line: str, marker: str) -> tuple[str, Report | None]:
        """The ordinary output in a line, and the report that follows it, if one does."""
        output, found, report = line.partition(marker)
        return output, Report(**json.loads(report)) if found else None
