"""What an agent and its spawner tell each other.

Requests go down the spawner's standard input, so the key is in no command line. Reports come up
among the servers' own output, behind a random marker: on one pipe, the report of a server's exit
can't overtake its last words.
"""

from __future__ import annotations

import ctypes
import json
import signal
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from dsrun.config.placement import without_launcher_variables
from dsrun.config.service_config import TfDataServiceConfig

DISPATCHER = "dispatcher"
WORKER = "worker"
NURSERY_VARIABLE = "DSRUN_NURSERY"  # The abstract address of the host's engine.nursery.

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """No pipe is watched during an import, or by a process that is stuck or stopped."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def server_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        **without_launcher_variables(environ),
        # GPU memory belongs to the trainers.
        "CUDA_VISIBLE_DEVICES": "-1",
        "HIP_VISIBLE_DEVICES": "-1",
        # gRPC reads this before http_proxy and its kin, which stay for pipelines that need them.
        "grpc_proxy": "",
    }


@dataclass(frozen=True)
class Request:
    """Start one server. Peers know it by `address`, its door's. A `port` of 0 is any free one."""

    role: str
    config: TfDataServiceConfig
    rank: int
    address: str
    dispatcher_address: str = ""
    lane: str = ""
    imports: Sequence[str] = ()
    cores: Sequence[int] = ()
    cache_bytes: int = 0
    life: str = ""
    port: int = 0
    journal: str = ""

    def encode(self) -> bytes:
        return json.dumps({**vars(self), "config": self.config.to_dict()}).encode() + b"\n"

    @staticmethod
    def decode(line: bytes) -> Request | str:
        """A request, or the role whose server is to end."""
        if isinstance(fields := json.loads(line), str):
            return fields
        return Request(**{**fields, "config": TfDataServiceConfig.from_dict(fields["config"])})


def ending(role: str) -> bytes:
    return json.dumps(role).encode() + b"\n"


@dataclass(frozen=True)
class Report:
    """`event` is "loaded" (TensorFlow), "forked", "up" (with a port) or "exit" (with a code)."""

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
