"""Reads and writes the config file, and the note beside it that a start has failed.

The config file is the JSON that describes a running service, and holds its key. A file that can't
be used gives a ConfigError that tells the user why, and what to do.

The note is a hidden file in the same folder. It tells programs that are waiting for the config file
that none will come. The next start at the same path removes it.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from dsrun.errors import ConfigError
from dsrun.net import messages

VERSION = 2  # Version 1 is the same without `encrypt`.
MAX_BYTES = 1 << 20
# Horovod's files have these too, and no version.
REQUIRED_FIELDS = ("dispatchers", "workers_per_dispatcher", "dispatcher_side", "addresses", "key")
REWRITE = "Remove it, and start the service again with `dsrun compute`."
_CHECK_PATH = "Give the path that was given to `dsrun compute`."


class MissingFileError(ConfigError, FileNotFoundError):
    """There is no file yet. Programs written for Horovod catch FileNotFoundError."""


class IncompleteFileError(ConfigError):
    """The file is empty or cut short, as it is while another program copies it."""


def as_path(filename: object) -> Path:
    """Turns a user's file name into an absolute path. Raises ConfigError for anything else."""
    if isinstance(filename, (str, bytes, os.PathLike)):
        text = os.fsdecode(filename)
        if text and "\0" not in text:
            return Path(os.path.expanduser(text)).absolute()
        raise ConfigError(f"{text!r} can't be a config file's path. {_CHECK_PATH}")
    kind = f"{type(filename).__module__}.{type(filename).__name__}"
    raise ConfigError(
        f"A config is a dsrun.TfDataServiceConfig, a path, or None for DSRUN_CONFIG, not a {kind}."
    )


def beside(path: str | os.PathLike[str], purpose: str) -> Path:
    """The path of a hidden file that goes with the config file, such as its lock."""
    target = real_path(path)
    return target.with_name(f".{target.name}.{purpose}")


def real_path(path: str | os.PathLike[str]) -> Path:
    """The path with its links resolved, so that two spellings of one file share one lock."""
    return Path(os.path.realpath(as_path(path)))


def load(path: Path) -> dict[str, Any]:
    """Reads a config file's fields.

    Raises ConfigError unless it is in a format that this dsrun knows.
    """
    document = load_json(path)
    if not isinstance(document, dict) or not document.keys() & {"service_id", *REQUIRED_FIELDS}:
        raise ConfigError(f"{path} holds JSON, but is not a dsrun config. {_CHECK_PATH}")
    if "version" not in document:
        if is_config(document) and "service_id" not in document:
            raise ConfigError(
                f"{path} was written by Horovod's own compute service, which dsrun can't talk to. "
                "Start the service with `dsrun compute` or `python -m dsrun.compute_worker`."
            )
        raise ConfigError(f"{path} has no version, so it is not a dsrun config. {_CHECK_PATH}")
    check_version(document, str(path))
    return document


def is_config(document: object) -> bool:
    """Whether a parsed file has the fields that both dsrun's and Horovod's configs have."""
    return isinstance(document, dict) and all(name in document for name in REQUIRED_FIELDS)


def check_version(document: Mapping[str, Any], subject: str, newest: int = VERSION) -> None:
    """Raises ConfigError unless the format's version is one that this dsrun reads."""
    version = document.get("version", newest)
    if type(version) is not int or version < 1:
        raise ConfigError(f"{subject} has the version {version!r}, which no dsrun writes.")
    if version > newest:
        raise ConfigError(
            f"{subject} comes from a newer dsrun: its format is version {version}, and this dsrun "
            f"reads version {newest}. Upgrade dsrun here."
        )


def load_json(path: Path) -> Any:
    """Parses a small JSON file. Raises MissingFileError, IncompleteFileError or ConfigError."""
    data = _read_bytes(path)
    # Given bytes, json knows UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
    text = data.decode(json.detect_encoding(data), errors="replace").strip()
    if not text:
        raise IncompleteFileError(f"{path} is empty. {REWRITE}")
    try:
        return json.loads(text, object_pairs_hook=_without_stray_spaces)
    except json.JSONDecodeError as error:
        if text.startswith("{") and text.count("{") > text.count("}"):
            raise IncompleteFileError(
                f"{path} is cut short after {len(data)} bytes. Copy it again if it is a copy. "
                f"Otherwise: {REWRITE}"
            ) from None
        problem = f"{error.msg} at line {error.lineno}, column {error.colno}"
    except (ValueError, RecursionError):
        problem = "a value is too long or too deeply nested"
    raise ConfigError(f"{path} is not a dsrun config: it is not JSON ({problem}). {_CHECK_PATH}")


def store(path: Path, document: Mapping[str, Any]) -> None:
    """Writes a JSON file that only its owner can read.

    It is written beside the path and renamed, so that a reader gets all of the old or of the new.
    """
    path = Path(os.path.realpath(path))
    try:
        descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".dsrun-", suffix=".tmp")
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                os.fchmod(descriptor, 0o600)
                file.write(json.dumps(document, indent=2) + "\n")
                file.flush()
                # Without this, a crash or another NFS client can see the name before the content.
                os.fsync(descriptor)
            os.replace(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
    except OSError as error:
        raise write_error(path, error) from None


def write_error(path: Path, error: OSError) -> ConfigError:
    """The error that tells a user why a file can't be made at `path`."""
    if error.errno == errno.ENOENT:
        cause = f"the folder {path.parent} does not exist. Create it, or choose another path"
    elif error.errno == errno.ENOTDIR:
        cause = f"{path.parent} is not a folder. Choose another path"
    elif error.errno == errno.EISDIR:
        cause = f"it is a folder. Name a file, such as {path / 'compute.json'}"
    elif error.errno in (errno.EACCES, errno.EROFS):
        cause = f"the folder {path.parent} is read-only for this user. Choose one that is writable"
    else:
        cause = f"{error.strerror}. Put that right, or choose another path"
    return ConfigError(f"Can't write {path}: {cause}.")


def check_owner(path: Path) -> None:
    """Raises ConfigError for another user's file in a folder where anyone can make one, as /tmp.

    Such a file may be there to pose as ours.
    """
    for name in path, Path(os.path.realpath(path)):
        with contextlib.suppress(OSError):
            folder, owner = name.parent.stat(), name.lstat().st_uid
            # Root, this user and the folder's owner are trusted.
            is_public = folder.st_mode & stat.S_ISVTX and folder.st_mode & stat.S_IWOTH
            if is_public and owner not in (0, os.geteuid(), folder.st_uid):
                raise ConfigError(
                    f"{name} belongs to another user ({owner}), in a folder where anyone could "
                    "have put it. Choose another path, or copy it if you trust that user."
                )


def _read_bytes(path: Path) -> bytes:
    """Reads a small, ordinary file. Raises MissingFileError or ConfigError, with advice."""
    check_owner(path)
    try:
        # Looking first matters: opening a named pipe would block for ever.
        info = path.stat()
        if not stat.S_ISREG(info.st_mode):
            kind = "a folder" if stat.S_ISDIR(info.st_mode) else "a device, pipe or socket"
            raise ConfigError(f"{path} is {kind}, not a config file. {_CHECK_PATH}")
        if info.st_size > MAX_BYTES:
            raise ConfigError(
                f"{path} is too large to be a config: {info.st_size:,} bytes, and the limit is "
                f"{MAX_BYTES:,}. {_CHECK_PATH}"
            )
        with path.open("rb") as file:
            return file.read(MAX_BYTES)
    except PermissionError:
        raise ConfigError(
            f"This user may not read {path}. It holds the service's key, so only its owner can: "
            "run as the user who started the service."
        ) from None
    except OSError as error:
        # NFS answers ESTALE for a file that another host has just removed or replaced.
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise ConfigError(f"Can't read {path}: {error.strerror}. {_CHECK_PATH}") from None
    if not os.path.isdir(path.parent):
        raise MissingFileError(
            f"The folder {path.parent} does not exist, so there is no {path.name}. {_CHECK_PATH}"
        )
    raise MissingFileError(
        f"{path} does not exist: no service is running there. Start one with `dsrun compute`."
    )


def _without_stray_spaces(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object with the spaces stripped from its keys and from its text values."""
    return {k.strip(): v.strip() if isinstance(v, str) else v for k, v in pairs}


class FailedStart(msgspec.Struct, frozen=True):
    """The note's content. `time` is in Unix seconds."""

    time: float
    reason: str
    version: int = 1


def record_failed_start(config_path: Path, reason: str) -> None:
    """Leaves the note, unless there is one: later reasons are consequences of the first."""
    if not read_failed_start(config_path):
        with contextlib.suppress(ConfigError):  # The folder may be what failed.
            note = msgspec.to_builtins(FailedStart(time.time(), reason))
            store(_path(config_path), note)


def read_failed_start(config_path: Path) -> FailedStart | None:
    """The note beside this config file, or None if there is no readable one."""
    try:
        return messages.convert(load_json(_path(config_path)), FailedStart)
    except (ConfigError, messages.ProtocolError):
        return None


def clear_failed_start(config_path: Path) -> None:
    with contextlib.suppress(OSError):
        _path(config_path).unlink()


def _path(config_path: Path) -> Path:
    return beside(config_path, "failed")
