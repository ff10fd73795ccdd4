"""What a user asks of a running service."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

import msgspec

from dsrun.config import moves
from dsrun.errors import ServiceUnavailableError
from dsrun.net.calls import Connection, Service, has_answered
from dsrun.net.messages.status import GetStatus, Shutdown

_log = logging.getLogger(__name__)


class ComputeClient:
    """Asks a service for its status, or to stop. Raises ServiceUnavailableError if it is gone."""

    def __init__(self, config: Service, verbose: int = 1) -> None:
        self._config = config
        self._level = logging.INFO if verbose > 1 else logging.DEBUG

    def status(self) -> dict[str, Any]:
        """What `dsrun status --json` prints, less the rates, the trainers and the verdict."""
        # The coordinator may leave just as it is asked. Its successor is then waited for.
        with self._connect() as connection, contextlib.suppress(ServiceUnavailableError):
            return msgspec.to_builtins(connection.call(GetStatus()))
        with self._connect() as connection:
            return msgspec.to_builtins(connection.call(GetStatus()))

    def shutdown(self) -> None:
        """Stop the service, and return once its servers and its config file are gone."""
        name, timeout_s = self._config.service_id, self._config.timeout
        _log.log(self._level, "Stopping the service %s.", name)
        with self._connect() as connection:
            connection.call(Shutdown())
            if not connection.wait_closed(timeout_s):
                raise ServiceUnavailableError(
                    f"The dsrun service {name} agreed to stop, but still runs after "
                    f"{timeout_s:g} s. End it with a signal."
                )

    def _connect(self) -> Connection:
        """A program that has used the service waits through a move. A command does not."""
        return moves.connect(self._config, waits=has_answered(self._config))
