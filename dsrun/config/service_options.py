"""The options that a user starts a service with, and their validation."""

import ipaddress
from dataclasses import dataclass
from typing import Optional

from dsrun.config.service_config import check_count, check_seconds
from dsrun.errors import ConfigError
from dsrun.net.messages import Call

AFFINITIES = ("none", "cores", "numa")


@dataclass(frozen=True)
class ServiceOptions:
    """The options of `dsrun compute`, which docs/cli.md describes.

    `timeout_s` bounds the start-up, and each later wait for an answer.
    """

    dispatchers: int = 1
    timeout_s: float = 60.0
    port: Optional[int] = None
    allow: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    affinity: str = "none"
    interfaces: tuple[str, ...] = ()
    dispatcher_side: str = "compute"
    cache_bytes: int = 1 << 30
    work_dir: Optional[str] = None
    max_restarts: int = 10
    idle_timeout_s: Optional[float] = None
    metrics_port: Optional[int] = None
    # These two are --min-np and --max-np. They are set only for an elastic service, which adds and
    # removes workers as the trainers' demand changes.
    least_workers: Optional[int] = None
    most_workers: Optional[int] = None
    encrypt: bool = False
    metrics_allow: tuple[str, ...] = ()
    no_encrypt: bool = False
    max_runners: Optional[int] = None

    def __post_init__(self) -> None:
        check_count("--dispatchers", self.dispatchers)
        check_seconds("--timeout", self.timeout_s)
        if self.idle_timeout_s is not None:
            check_seconds("--idle-timeout", self.idle_timeout_s)
        if self.max_runners is not None:
            check_count("--max-runners", self.max_runners)
        if self.encrypt and self.no_encrypt:
            raise ConfigError("--encrypt and --no-encrypt contradict each other. Leave one out.")
        if self.max_restarts < 0:
            raise ConfigError(f"--max-restarts must be 0 or more, not {self.max_restarts}.")
        for option, port in ("--port", self.port), ("--metrics-port", self.metrics_port):
            if port is not None and not (isinstance(port, int) and 0 < port < 65536):
                raise ConfigError(f"{option} must be from 1 to 65535, not {port!r}.")
        if self.affinity not in AFFINITIES:
            raise ConfigError(f"--affinity must be none, cores or numa, not {self.affinity!r}.")
        if self.dispatcher_side not in ("compute", "training"):
            raise ConfigError(
                f"--dispatcher-side must be compute or training, not {self.dispatcher_side!r}."
            )
        if not 1 << 10 <= self.cache_bytes < 1 << 62:
            raise ConfigError("--cache-size must be at least 1K, and less than 4194304T.")
        for text in self.allow:
            _check_network("--allow", text)
        for text in self.metrics_allow:
            _check_network("--metrics-allow", text)
        for text in self.interfaces:
            # Any other text is taken for an interface's name.
            if "/" in text or not text:
                _check_network("--network-interface", text)
        for name in self.imports:
            if not all(part.isidentifier() for part in name.split(".")):
                raise ConfigError(
                    f"--import must be a module's name, such as tensorflow_io, not {name!r}."
                )

    def workers_per_dispatcher(self, ranks: int) -> int:
        """The size of each dispatcher's group, where `ranks` divide evenly among them."""
        if ranks % self.dispatchers:
            raise ConfigError(
                f"The number of ranks ({ranks}) must be a multiple of the number of dispatchers "
                f"({self.dispatchers}). Change -np or --dispatchers."
            )
        return ranks // self.dispatchers


def rank_numbers(most_workers: Optional[int]) -> int:
    """How many rank numbers a launcher needs for an elastic service of at most so many workers.

    It is twice as many, since a rank that is being replaced keeps its number until it has ended.
    """
    return 2 * (most_workers or 0)


class GetOptions(Call[ServiceOptions]):
    """Asks the coordinator for the service's options."""


def _check_network(option: str, text: str) -> None:
    try:
        ipaddress.ip_network(text, strict=False)
    except ValueError:
        raise ConfigError(
            f"{option} must be an address or a network, such as 10.0.0.0/24, not {text!r}."
        ) from None
