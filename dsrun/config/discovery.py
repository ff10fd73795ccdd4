"""Waiting for a service to publish its config file."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from pathlib import Path

from dsrun.config import roles
from dsrun.config.configfile import IncompleteFileError, MissingFileError
from dsrun.config.service_config import TfDataServiceConfig, reread
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net import authentication
from dsrun.net.calls import Connection, is_alive

_log = logging.getLogger(__name__)

_POLL_S = 0.1
_PROBE_S = 5.0
_FIRST_NOTICE_S = 3.0
_NOTICE_EVERY_S = 30.0
# dsrun never shows a part of a file, but `cp` and `scp` do, for a moment.
_COPY_GRACE_S = 2.0


class WaitTimeoutError(ServiceUnavailableError, TimeoutError):
    """No service appeared in time."""


def wait_for_config(path: Path, timeout_s: float | None) -> TfDataServiceConfig:
    """Poll until `path` names a service that answers, or is a config made with no service."""
    if timeout_s is None:
        timeout_s = math.inf
    if not isinstance(timeout_s, (int, float)) or not timeout_s >= 0:
        raise ConfigError(f"timeout must be None or 0 or more seconds, not {timeout_s!r}.")
    start = time.monotonic()
    notice_at_s = _FIRST_NOTICE_S
    last_whole = start
    while True:
        # Listing the folder makes an NFS client drop its cached "no such file".
        with contextlib.suppress(OSError):
            os.listdir(path.parent)
        left_s = start + timeout_s - time.monotonic()
        try:
            config = TfDataServiceConfig.read(path)
            if not config.service_id or is_alive(config, min(_PROBE_S, max(left_s, 0.5))):
                return config
            state = f"the file is there, but its service ({config.service_id}) does not answer"
            last_whole = time.monotonic()
        except MissingFileError:
            absent = "the file" if os.path.isdir(path.parent) else f"the folder {path.parent}"
            state = f"{absent} does not exist"
            last_whole = time.monotonic()
        except IncompleteFileError:
            if left_s <= _POLL_S or time.monotonic() - last_whole > _COPY_GRACE_S:
                raise
            state = "the file is incomplete"
        waited_s = time.monotonic() - start
        if waited_s >= timeout_s:
            raise WaitTimeoutError(
                f"Timed out after {timeout_s:g} s waiting for a service at {path}: {state}. "
                "Start one with `dsrun compute`, or wait longer."
            )
        if waited_s >= notice_at_s:
            # A warning, since a trainer that has not set up logging shows nothing milder.
            _log.warning("Waiting for a dsrun service at %s (%.0f s): %s.", path, waited_s, state)
            notice_at_s = waited_s + _NOTICE_EVERY_S
        time.sleep(min(_POLL_S, timeout_s - waited_s))


def wait_for_return(config: TfDataServiceConfig) -> bool:
    """Whether a service that has gone is started again on its work directory within its timeout."""
    deadline = time.monotonic() + config.timeout
    while not is_alive(reread(config), _PROBE_S):
        if time.monotonic() > deadline:
            return False
        time.sleep(5 * _POLL_S)
    return True


def wait_for_answer(config: TfDataServiceConfig, timeout_s: float | None, state: str = "") -> None:
    """Wait for a service that the platform starts in its own time, and for it to be in `state`."""
    start, notice_at_s = time.monotonic(), _FIRST_NOTICE_S
    while True:
        try:
            with Connection(config, _PROBE_S) as connection:
                status = connection.call("status")
            if state in ("", status["state"]):
                return
            cause = f"It is {status['state']}, with {len(status['workers'])} worker(s) so far."
        except ServiceUnavailableError as error:
            if isinstance(error.__cause__, authentication.RefusedError):
                raise ConfigError(
                    f"The service at {config.dispatcher_addresses[0]} refused this process. Give "
                    f"both the same {roles.KEY_VARIABLE}; where there is none, --allow must cover "
                    "this host."
                ) from None
            cause = str(error)
        waited_s = time.monotonic() - start
        if timeout_s is not None and waited_s >= timeout_s:
            raise WaitTimeoutError(
                f"Timed out after {timeout_s:g} s waiting for a service. {cause}"
            )
        if waited_s >= notice_at_s:
            _log.warning("Waiting for the dsrun service (%.0f s). %s", waited_s, cause)
            notice_at_s = waited_s + _NOTICE_EVERY_S
        time.sleep(5 * _POLL_S)
