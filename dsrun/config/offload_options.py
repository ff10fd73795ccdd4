"""The launcher's options for offloaded loaders, which reach its command in environment variables.

An offloaded loader is a torch DataLoader whose work is moved to the service.
"""

from __future__ import annotations

import dataclasses
import os

SUMMARIES_VARIABLE = "DSRUN_SUMMARIES"  # The folder in which trainers leave their loaders' figures.
# This tells the hook in launch.offload_site, which runs as Python starts, to "offload" or "advise".
STARTUP_VARIABLE = "DSRUN_STARTUP"
# For `dsrun advise`: where the command's processes leave their reports, and how long they watch.
WATCH_FOLDER_VARIABLE, WATCH_SECONDS_VARIABLE = "DSRUN_WATCH_FOLDER", "DSRUN_WATCH_SECONDS"
_LOCAL_WORKERS, _REQUIRED = "DSRUN_LOCAL_WORKERS", "DSRUN_REQUIRE_OFFLOAD"
_EARLY = "DSRUN_BEFORE_SERVICE"


@dataclasses.dataclass(frozen=True)
class OffloadOptions:
    """The values of --local-workers and --require-offload, and when the command starts."""

    local_workers: int | None = None
    is_required: bool = False
    is_early: bool = False  # The command starts before its service does.

    def variables(self) -> dict[str, str]:
        """The environment variables from which `from_environment` reads these options back."""
        count = self.local_workers
        flags = {_REQUIRED: self.is_required, _EARLY: self.is_early}
        given = {} if count is None else {_LOCAL_WORKERS: str(count)}
        return given | {name: "1" for name, is_set in flags.items() if is_set}


def from_environment() -> OffloadOptions:
    count = os.environ.get(_LOCAL_WORKERS, "")
    local_workers = int(count) if count.isdecimal() else None
    return OffloadOptions(local_workers, _REQUIRED in os.environ, _EARLY in os.environ)
