"""What a user can choose about a service."""

from __future__ import annotations

from dataclasses import dataclass

from dsrun.errors import ConfigError
from dsrun.protocol.config import check_count, check_seconds


@dataclass(frozen=True)
class ServiceOptions:
    """`timeout_s` bounds the start-up, and each later wait for an answer."""

    dispatchers: int = 1
    timeout_s: float = 60.0

    def __post_init__(self) -> None:
        check_count("--dispatchers", self.dispatchers)
        check_seconds("--timeout", self.timeout_s)

    def workers_per_dispatcher(self, ranks: int) -> int:
        """The size of each dispatcher's group, where `ranks` divide evenly among them."""
        if ranks % self.dispatchers:
            raise ConfigError(
                f"The number of ranks ({ranks}) must be a multiple of the number of dispatchers "
                f"({self.dispatchers}). Change -np or --dispatchers."
            )
        return ranks // self.dispatchers
