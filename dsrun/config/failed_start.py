"""A note beside the config file that a start has failed, for readers that wait for that file.

The next start at the same path removes it.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import msgspec

from dsrun.config import configfile
from dsrun.errors import ConfigError
from dsrun.net import messages


class FailedStart(msgspec.Struct, frozen=True):
    """The note's content. `time` is in Unix seconds."""

    time: float
    reason: str
    version: int = 1


def record(config_path: Path, reason: str) -> None:
    """Leaves the note, unless there is one: later reasons are consequences of the first."""
    if not read(config_path):
        with contextlib.suppress(ConfigError):  # The folder may be what failed.
            note = msgspec.to_builtins(FailedStart(time.time(), reason))
            configfile.store(_path(config_path), note)


def read(config_path: Path) -> FailedStart | None:
    """The note beside this config file, or None if there is no readable one."""
    try:
        return messages.convert(configfile.load_json(_path(config_path)), FailedStart)
    except (ConfigError, messages.ProtocolError):
        return None


def clear(config_path: Path) -> None:
    with contextlib.suppress(OSError):
        _path(config_path).unlink()


def _path(config_path: Path) -> Path:
    return configfile.beside(config_path, "failed")
