"""The work directory, which lets a service that is started again be taken for the same one.

    service.json      the key, the ports, and the workers that the journals name
    service.lock      held by the coordinator, the process that manages the service
    dispatcher-N/     TensorFlow's journal and graphs, on that dispatcher's host

A *journal* is the files in which TensorFlow's dispatcher records its state.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from dsrun.config import configfile
from dsrun.config.ownership import LockFile
from dsrun.errors import ConfigError

_log = logging.getLogger(__name__)

VERSION = 1
_LOCK_WAIT_S = 5.0  # A service that was killed a moment ago may still be ending.


@dataclasses.dataclass
class Record:
    """What a service keeps from one start to the next: the content of service.json.

    With no work directory `path` is None, and nothing is stored.
    """

    path: Path | None = None
    key: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    # Each server's port, under a name such as "worker 3" or "coordinator".
    ports: dict[str, int] = dataclasses.field(default_factory=dict)
    # For each worker's address, the index of its dispatcher.
    workers: dict[str, int] = dataclasses.field(default_factory=dict)
    # Whether the key has only ever travelled encrypted. None if it is new.
    is_secret: bool | None = dataclasses.field(default=None, compare=False)
    # This tells whether this process still holds the directory's lock.
    is_owned: Callable[[], bool] = dataclasses.field(default=lambda: True, compare=False)

    def note_use(self) -> None:
        """Marks a new key as secret, and warns of one that was once sent in plain text."""
        if self.is_secret is False:
            _log.warning(
                "The key in %s is from a dsrun that sent it in plain text, and may have been seen "
                "on the network. Remove that file for a new key.",
                self.path,
            )
        self.is_secret = self.is_secret is not False

    def store(self) -> None:
        """Writes the file, unless another coordinator has taken the directory over."""
        if self.path and self.is_owned():
            fields = {"key": self.key.hex(), "ports": self.ports, "workers": self.workers}
            secrecy = {"encrypt": True} if self.is_secret else {}
            configfile.store(self.path, {"version": VERSION, **fields, **secrecy})


@contextlib.contextmanager
def claim(folder: str | None, *, by_force: bool = False) -> Iterator[Record]:
    """Locks a work directory, which is made if need be, and yields its record.

    With `by_force`, it takes the lock from a lost coordinator that may still hold it.
    """
    if folder is None:
        yield Record()
        return
    if "://" in folder:
        raise ConfigError(f"--work-dir must be a folder of a mounted file system, not {folder}.")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        for path in Path(folder), Path(folder, "service.json"), *Path(folder).glob("dispatcher-*"):
            configfile.check_owner(path)
        lock = LockFile(Path(folder, "service.lock"), _LOCK_WAIT_S, by_force=by_force)
    except filelock.Timeout:
        raise ConfigError(
            f"Another service is using the work directory {folder}. Stop that one, or choose "
            "another --work-dir."
        ) from None
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigError(f"Can't use {folder} as --work-dir: {cause}. Choose another.") from None
    if not lock.is_enforced:
        _log.warning("%s has no file locks, so see to it that no other service uses it.", folder)
    with contextlib.closing(lock):
        record = _load(Path(folder, "service.json"))
        record.is_owned = lock.is_held
        yield record


def _load(path: Path) -> Record:
    """Reads service.json.

    A missing file gives a new record. So does one that is cut short, which is moved aside. Any
    other file that can't be used raises ConfigError.
    """
    try:
        document: Any = configfile.load_json(path)
    except configfile.MissingFileError:
        return Record(path)
    except configfile.IncompleteFileError:
        aside = path.with_name(f"service.json.damaged-{secrets.token_hex(4)}")
        path.rename(aside)
        _log.warning(
            "%s is cut short, and was moved to %s. The service starts with a new key, so trainers "
            "of the former one must be started again.",
            path,
            aside.name,
        )
        return Record(path)
    except ConfigError:
        if not os.access(path, os.R_OK):
            raise
        document = None
    with contextlib.suppress(AttributeError, KeyError, OverflowError, TypeError, ValueError):
        if document["version"] <= VERSION and (key := bytes.fromhex(document["key"])):
            ports = {name: int(port) for name, port in document["ports"].items()}
            workers = {address: int(group) for address, group in document["workers"].items()}
            if all(0 < port < 65536 for port in ports.values()):
                return Record(path, key, ports, workers, document.get("encrypt") is True)
    # A file from a newer dsrun gets an error that says so.
    if isinstance(document, dict) and "key" in document:
        configfile.check_version(document, str(path), VERSION)
    raise ConfigError(
        f"{path} was not written by dsrun, or is damaged. Remove it, or choose another --work-dir."
    )
