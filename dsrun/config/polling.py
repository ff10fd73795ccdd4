"""Waits for a service to publish its config file."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil

from dsrun.config import configfile
from dsrun.config.configfile import IncompleteFileError, MissingFileError
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net.calls import Service, is_alive

_log = logging.getLogger(__name__)

_C = TypeVar("_C", bound=Service)

POLL_S = 0.1
PROBE_S = 5.0
FIRST_NOTICE_S = 3.0
NOTICE_EVERY_S = 30.0
# An incomplete file is tolerated this long. dsrun never leaves one, but `cp` and `scp` do for a
# moment.
_COPY_GRACE_S = 2.0
# A start that fails leaves a note beside the config file. A new start gets this long to remove it.
_RESTART_GRACE_S = 5.0


class WaitTimeoutError(ServiceUnavailableError, TimeoutError):
    """No service appeared in time."""


def wait_for_config(path: Path, timeout_s: float | None, read: Callable[[Path], _C]) -> _C:
    """Polls until the file at `path` names a service that answers, and returns its config.

    A config with no service id, such as one made by hand, is returned without that check. `read`
    loads the file. Raises WaitTimeoutError after `timeout_s`, and ServiceUnavailableError as soon
    as the start that it waits for has failed.
    """
    if timeout_s is None:
        timeout_s = math.inf
    if not isinstance(timeout_s, (int, float)) or not timeout_s >= 0:
        raise ConfigError(f"timeout must be None or 0 or more seconds, not {timeout_s!r}.")
    start = time.monotonic()
    notice_at_s = FIRST_NOTICE_S
    last_whole = start  # The last time at which the file was whole or missing.
    earlier_failure = configfile.read_failed_start(path)
    while True:
        # Listing the folder makes an NFS client drop its cached "no such file".
        with contextlib.suppress(OSError):
            os.listdir(path.parent)
        left_s = start + timeout_s - time.monotonic()
        try:
            config = read(path)
            if not config.service_id or is_alive(config, min(PROBE_S, max(left_s, 0.5))):
                return config
            state = f"the file is there, but its service ({config.service_id}) does not answer"
            last_whole = time.monotonic()
        except MissingFileError:
            absent = "the file" if os.path.isdir(path.parent) else f"the folder {path.parent}"
            state = f"{absent} does not exist"
            last_whole = time.monotonic()
        except IncompleteFileError:
            if left_s <= POLL_S or time.monotonic() - last_whole > _COPY_GRACE_S:
                raise
            state = "the file is incomplete"
        waited_s = time.monotonic() - start
        if failure := configfile.read_failed_start(path):
            # A note that has appeared during this wait ends it at once. One that was there already
            # does so after a grace period, unless it is older than this process, and so is not
            # about the start that it is waiting for.
            is_recent = failure.time > psutil.Process().create_time()
            if failure != earlier_failure or (is_recent and waited_s > _RESTART_GRACE_S):
                raise ServiceUnavailableError(
                    f"The service at {path} has failed to start: {failure.reason}"
                )
            state += f", and the last start there failed: {failure.reason.rstrip('.')}"
        if waited_s >= timeout_s:
            raise WaitTimeoutError(
                f"Timed out after {timeout_s:g} s waiting for a service at {path}: {state}. "
                "Start one with `dsrun compute`, or wait longer."
            )
        if waited_s >= notice_at_s:
            # A warning, since a trainer that has not set up logging shows nothing milder.
            _log.warning("Waiting for a dsrun service at %s (%.0f s): %s.", path, waited_s, state)
            notice_at_s = waited_s + NOTICE_EVERY_S
        time.sleep(min(POLL_S, timeout_s - waited_s))
