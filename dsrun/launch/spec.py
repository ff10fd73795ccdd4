"""The launch options: what the user has asked the launcher for.

A *rank* is one of a job's numbered processes, and a host has a *slot* for each that it may run. An
*elastic* service changes its number of ranks while it runs, between `least` and `most`.
`cli.options` has the help for each field's option.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dsrun.errors import ConfigError
from dsrun.launch.host_list import Host

_MOST_RANKS = 1_000_000  # More than any cluster runs, so that a slip can't fill the memory.
_MOST_DISCOVERED = 1024  # The default of --max-np where a discovery script gives the hosts.
_COOLDOWN_S = 10.0, 600.0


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
    # The environment variables of -x. Their values may be tokens or passwords, so they stay out of
    # logs and command lines.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    output_folder: Path | None = None
    log_level: str = "INFO"
    log_format: str = "text"
    timestamps: bool = False
    verbose: bool = False
    dry_run: bool = False
    min_np: int | None = None
    max_np: int | None = None
    discovery_script: Path | None = None
    slots_per_host: int = 1
    cooldown_range: tuple[float, float] | None = None
    sync: bool = False
    sync_paths: tuple[Path, ...] = ()
    # This is no option. Under --sync, it is filled in as each host gets its copy of this Python: by
    # the host's name, the argument list that starts a shell there which sees the copy.
    logins: dict[str, tuple[str, ...]] = field(default_factory=dict, repr=False)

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
        if self.sync_paths and not self.sync:
            raise ConfigError("--sync-path needs --sync")
        if self.sync and self.needs_mpi:
            raise ConfigError("--sync starts its ranks without MPI; leave out the MPI options")
        self._check_elastic()

    def _check_elastic(self) -> None:
        for flag, count in ("--min-np", self.min_np), ("--max-np", self.max_np):
            if count is not None and not 0 < count <= _MOST_RANKS:
                raise ConfigError(f"{flag} must be from 1 to {_MOST_RANKS}, got {count}")
        if self.min_np and self.max_np and self.min_np > self.max_np:
            raise ConfigError(f"--min-np ({self.min_np}) must be at most --max-np ({self.max_np})")
        if self.num_proc < self.least:
            raise ConfigError(f"-np ({self.num_proc}) must be at least --min-np ({self.min_np})")
        if self.max_np and self.num_proc > self.max_np:
            raise ConfigError(f"-np ({self.num_proc}) must be at most --max-np ({self.max_np})")
        if not 0 < self.cooldown_s[0] <= self.cooldown_s[1] < math.inf:
            raise ConfigError(
                "--blacklist-cooldown-range takes two positive numbers of seconds, the lower "
                "first, got {:g} {:g}".format(*self.cooldown_s)
            )

    @property
    def is_elastic(self) -> bool:
        """Whether any option was given that only an elastic service has."""
        return bool(self.min_np or self.max_np or self.discovery_script or self.cooldown_range)

    @property
    def least(self) -> int:
        """The fewest ranks that the service may run."""
        return self.min_np or self.num_proc

    @property
    def most(self) -> int:
        """The most ranks that the service may run."""
        if self.discovery_script:
            return self.max_np or max(_MOST_DISCOVERED, self.num_proc)
        slots = sum(host.slots for host in self.hosts) or self.max_np or self.num_proc
        return min(slots, self.max_np or slots)

    @property
    def cooldown_s(self) -> tuple[float, float]:
        """The shortest and the longest wait before a host that has failed is tried again."""
        return self.cooldown_range or _COOLDOWN_S

    @property
    def needs_mpi(self) -> bool:
        return bool(self.require_mpi or self.mpi_args or self.binding_args)

    def effective_options(self) -> dict[str, object]:
        """The options that shape the job, under their command-line names."""
        optional = {
            "hosts": ",".join(f"{host.name}:{host.slots}" for host in self.hosts),
            "min-np": self.min_np,
            "max-np": self.max_np,
            "host-discovery-script": self.discovery_script and str(self.discovery_script),
            "blacklist-cooldown-range": list(self.cooldown_range or ()),
            "ssh-port": self.ssh_port,
            "ssh-identity-file": self.ssh_identity_file and str(self.ssh_identity_file),
            "network-interface": ",".join(self.interfaces),
            "mpi-args": list(self.mpi_args),
            "binding-args": list(self.binding_args),
            "sync": self.sync,
            "sync-path": list(map(str, self.sync_paths)),
            "x": list(self.variables),
            "output-filename": self.output_folder and str(self.output_folder),
        }
        given = {name: value for name, value in optional.items() if value}
        return {"np": self.num_proc, "start-timeout": self.start_timeout_s, **given}
