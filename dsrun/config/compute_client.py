"""What a user asks of a running service."""

from __future__ import annotations

import logging
from typing import Any

from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ServiceUnavailableError
from dsrun.net.calls import Connection

_log = logging.getLogger(__name__)


class ComputeClient:
    """Each call raises ServiceUnavailableError where the service does not answer."""

    def __init__(self, config: TfDataServiceConfig, verbose: int = 1) -> None:
        self._config = config
        self._level = logging.INFO if verbose > 1 else logging.DEBUG

    def status(self) -> dict[str, Any]:
        """What `dsrun status --json` prints, less the rates, the trainers and the verdict."""
        with Connection(self._config) as connection:
            return connection.call("status")

    def shutdown(self) -> None:
        """Stop the service, and return once its servers and its config file are gone."""
        name, timeout_s = self._config.service_id, self._config.timeout
        _log.log(self._level, "Stopping the service %s.", name)
        with Connection(self._config) as connection:
            connection.call("shutdown")
            if not connection.wait_closed(timeout_s):
                raise ServiceUnavailableError(
                    f"The dsrun service {name} agreed to stop, but still runs after "
                    f"{timeout_s:g} s. End it with a signal."
                )
