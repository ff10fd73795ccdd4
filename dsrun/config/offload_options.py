"""The launcher's options for offloaded loaders, on their way through the command's environment."""

from __future__ import annotations

import dataclasses
import os

SUMMARIES_VARIABLE = "DSRUN_SUMMARIES"  # The folder in which trainers leave their loaders' figures.
STARTUP_VARIABLE = "DSRUN_STARTUP"  # "offload" or "advise". See launch.offload_site.
WATCH_FOLDER_VARIABLE, WATCH_SECONDS_VARIABLE = "DSRUN_WATCH_FOLDER", "DSRUN_WATCH_SECONDS"
_LOCAL_WORKERS, _REQUIRED = "DSRUN_LOCAL_WORKERS", "DSRUN_REQUIRE_OFFLOAD"
_EARLY = "DSRUN_BEFORE_SERVICE"


@dataclasses.dataclass(frozen=True)
class OffloadOptions:
    """--local-workers and --require-offload."""

    local_workers: int | None = None
    is_required: bool = False
    is_early: bool = False  # The command starts before its service does.

    def variables(self) -> dict[str, str]:
        given = {_LOCAL_WORKERS: self.local_workers, _REQUIRED: 1 if self.is_required else None}
        given[_EARLY] = 1 if self.is_early else None
        return {name: str(value) for name, value in given.items() if value is not None}


def from_environment() -> OffloadOptions:
    count = os.environ.get(_LOCAL_WORKERS, "")
    local_workers = int(count) if count.isdecimal() else None
    return OffloadOptions(local_workers, _REQUIRED in os.environ, _EARLY in os.environ)
