"""Finds the service that a user means, and waits for one that is not there yet."""

from __future__ import annotations

import logging
import os
import time

from dsrun.config import moves, roles
from dsrun.config.polling import FIRST_NOTICE_S, NOTICE_EVERY_S, POLL_S, PROBE_S, WaitTimeoutError
from dsrun.config.service_config import CONFIG_VARIABLE, TfDataServiceConfig, reread
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net import authentication
from dsrun.net.calls import Connection, is_alive
from dsrun.net.messages.status import GetStatus

_log = logging.getLogger(__name__)

_PLATFORM_START_S = 600.0  # Pods may have to be scheduled, and images pulled.


def resolve_config(
    config: TfDataServiceConfig | str | os.PathLike[str] | None,
) -> TfDataServiceConfig:
    """The config that a user means by a config, a path, or None for the environment's.

    Where the platform lays a service out in environment variables, None waits until that is ready.
    """
    if isinstance(config, TfDataServiceConfig):
        return config
    # A service that the platform's variables describe comes before DSRUN_CONFIG, as it does for
    # `dsrun serve`.
    if config is None and (layout := roles.from_environment()):
        wait_for_answer(layout.config(), _PLATFORM_START_S, "ready")
        return layout.config()
    return TfDataServiceConfig.read(config)


def is_configured() -> bool:
    """Whether the environment names a service."""
    return bool(os.environ.get(CONFIG_VARIABLE) or roles.from_environment())


def running_id(config: TfDataServiceConfig) -> str | None:
    """The id of the service that answers, or None if none does. It is new after each start."""
    try:
        with Connection(config, PROBE_S) as connection:
            return connection.call(GetStatus()).service_id
    except ServiceUnavailableError:
        return None


def wait_for_return(config: TfDataServiceConfig, *, is_lasting: bool) -> bool:
    """Waits up to its timeout for a service that has gone, and says whether it is back.

    A service `is_lasting` if it has a work directory, which keeps its key for the next start. For
    any other, the wait ends as soon as its config file is removed or has another key.
    """
    deadline = time.monotonic() + config.timeout
    while not is_alive(reread(config), PROBE_S):
        if time.monotonic() > deadline or (not is_lasting and moves.has_ended(config)):
            return False
        time.sleep(5 * POLL_S)
    return True


def wait_for_answer(config: TfDataServiceConfig, timeout_s: float | None, state: str = "") -> None:
    """Waits until a service answers, and is in `state` if one is given.

    This is for a service that a platform such as Kubernetes starts in its own time. Raises
    WaitTimeoutError after `timeout_s`, and ConfigError at once if the service refuses this process.
    """
    start, notice_at_s = time.monotonic(), FIRST_NOTICE_S
    while True:
        try:
            with Connection(config, PROBE_S) as connection:
                status = connection.call(GetStatus())
            if state in ("", status.state):
                return
            cause = f"It is {status.state}, with {len(status.workers)} worker(s) so far."
        except ServiceUnavailableError as error:
            if isinstance(error.__cause__, authentication.RefusedError):
                raise ConfigError(
                    f"The service at {config.dispatcher_addresses[0]} refused this process. Give "
                    f"both the same {authentication.KEY_VARIABLE}; where there is none, --allow "
                    "must cover this host."
                ) from None
            cause = str(error)
        waited_s = time.monotonic() - start
        if timeout_s is not None and waited_s >= timeout_s:
            raise WaitTimeoutError(
                f"Timed out after {timeout_s:g} s waiting for a service. {cause}"
            )
        if waited_s >= notice_at_s:
            _log.warning("Waiting for the dsrun service (%.0f s). %s", waited_s, cause)
            notice_at_s = waited_s + NOTICE_EVERY_S
        time.sleep(5 * POLL_S)
