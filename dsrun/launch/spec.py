"""What the user asked the launcher for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dsrun.errors import ConfigError
from dsrun.launch.host_list import Host

_MOST_RANKS = 1_000_000  # More than any cluster runs, so that a slip can't fill the memory.


@dataclass(frozen=True)
class LaunchSpec:
    """Where ranks run, how they are started, and where their output goes."""

    num_proc: int = 1
    hosts: tuple[Host, ...] = ()
    ssh_port: int | None = None
    ssh_identity_file: Path | None = None
    interfaces: tuple[str, ...] = ()
    start_timeout_s: float = 30.0
    require_mpi: bool = False
    mpi_args: tuple[str, ...] = ()
    binding_args: tuple[str, ...] = ()
    # Values may be tokens or passwords, so they stay out of logs and command lines.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    output_folder: Path | None = None
    log_level: str = "INFO"
    log_format: str = "text"
    timestamps: bool = False
    verbose: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        if self.num_proc < 1:
            raise ConfigError(f"-np must be at least 1, got {self.num_proc}")
        if self.num_proc > _MOST_RANKS:
            raise ConfigError(f"-np must be at most {_MOST_RANKS}, got {self.num_proc}")
        if self.hosts and self.num_proc > (slots := sum(host.slots for host in self.hosts)):
            raise ConfigError(
                f"-np must be at most the hosts' slots ({slots}), got {self.num_proc}; "
                f"give them more, as in {self.hosts[0].name}:4"
            )
        if self.ssh_port is not None and not 0 < self.ssh_port < 65536:
            raise ConfigError(f"--ssh-port must be from 1 to 65535, got {self.ssh_port}")
        if not 0 < self.start_timeout_s < math.inf:
            raise ConfigError(
                f"--start-timeout must be a positive number of seconds, got {self.start_timeout_s}"
            )
        if self.log_format not in ("text", "json"):
            raise ConfigError(f"--log-format must be text or json, got {self.log_format!r}")

    @property
    def needs_mpi(self) -> bool:
        return bool(self.require_mpi or self.mpi_args or self.binding_args)

    def effective_options(self) -> dict[str, object]:
        """The options that shape the job, under their command-line names."""
        optional = {
            "hosts": ",".join(f"{host.name}:{host.slots}" for host in self.hosts),
            "ssh-port": self.ssh_port,
            "ssh-identity-file": self.ssh_identity_file and str(self.ssh_identity_file),
            "network-interface": ",".join(self.interfaces),
            "mpi-args": list(self.mpi_args),
            "binding-args": list(self.binding_args),
            "x": list(self.variables),
            "output-filename": self.output_folder and str(self.output_folder),
        }
        given = {name: value for name, value in optional.items() if value}
        return {"np": self.num_proc, "start-timeout": self.start_timeout_s, **given}
