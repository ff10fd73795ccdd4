"""The service's side of the config file: one live owner for a path, and nobody's file lost."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from dsrun.config import configfile, failed_start
from dsrun.config.configfile import beside, real_path
from dsrun.config.locks import LockFile
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net.calls import Connection, is_alive
from dsrun.net.messages.status import GetStatus

# Long enough for a service that is ending, or a launcher that only looks, to let go.
_LOCK_WAIT_S = 1.0
_ENDING_S = 10.0  # A watchdog has killed its ranks by then.
_PROBE_S = 2.0


def check_target(path: str | os.PathLike[str]) -> None:
    """Raise the ConfigError that a service would meet at `path`. Changes nothing."""
    target = real_path(path)
    _check_folder(target)
    with _locked(target, _LOCK_WAIT_S):
        _check_replaceable(target)


class Claim:
    """The hold on a path. Once it `is_handed_on`, leaving it removes nothing."""

    def __init__(self, lock: LockFile) -> None:
        self.is_held = lock.is_held
        self.is_handed_on = False

    @property
    def tidies_up(self) -> bool:
        return not self.is_handed_on and self.is_held()


@contextlib.contextmanager
def claim(path: str | os.PathLike[str], service_id: str) -> Iterator[Claim]:
    """Own `path`: clear a dead service's file from it now, and this service's at the end."""
    configfile.check_owner(configfile.as_path(path))
    target = real_path(path)
    _check_folder(target)
    with _locked(target, _LOCK_WAIT_S, service_id) as held:
        _check_replaceable(target)
        failed_start.clear(target)
        _record_owner(target, service_id)
        try:
            target.unlink(missing_ok=True)
        except OSError as error:
            raise configfile.write_error(target, error) from None
        yield held


@contextlib.contextmanager
def take_over(path: str | os.PathLike[str], service_id: str) -> Iterator[Claim]:
    """Own `path` in place of a lost coordinator, which may still hold the lock.

    Its file stays until the new one is published, since readers take a missing one for the end.
    """
    target = real_path(path)
    _check_folder(target)
    with _locked(target, _LOCK_WAIT_S, service_id, by_force=True) as held:
        _record_owner(target, service_id)
        yield held


def _record_owner(path: Path, service_id: str) -> None:
    owner = {"service_id": service_id, "host": socket.gethostname(), "pid": os.getpid()}
    configfile.store(beside(path, "owner"), owner)


def publish(path: str | os.PathLike[str], config: TfDataServiceConfig) -> None:
    """Write a claimed path. Start-up takes seconds, in which a file may have appeared there."""
    target = real_path(path)
    if _read_owner(target).get("service_id", config.service_id) != config.service_id:
        raise _in_use_error(target, _describe_owner(target))
    _check_replaceable(target, config.key)
    config.write(path)


def refresh(path: str | os.PathLike[str], config: TfDataServiceConfig) -> None:
    """Replace the file of this service's former coordinator, which the new one may not see."""
    with contextlib.suppress(ConfigError):
        former = TfDataServiceConfig.read(path)
        if former.key == config.key and former.service_id != config.service_id:
            config.write(path)


def withdraw(path: str | os.PathLike[str], service_id: str) -> None:
    """Remove the config file, if it is this service's."""
    with contextlib.suppress(ConfigError, OSError):
        if TfDataServiceConfig.read(path).service_id == service_id:
            real_path(path).unlink()


def remove_if_owned(path: str | os.PathLike[str], service_id: str) -> None:
    """Clear up after a service that was killed before it could."""
    withdraw(path, service_id)
    with contextlib.suppress(ConfigError), _locked(real_path(path), wait_s=0):
        pass  # Letting go of the lock removes the files that go with it.


def _check_folder(path: Path) -> None:
    if os.path.isdir(path):
        raise ConfigError(f"{path} is a folder. Name a file, such as {path / 'compute.json'}.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"{path} is a device, pipe or socket. Name an ordinary file.")
    try:
        # Only trying tells: access() is wrong for root, and on some network file systems.
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".dsrun-", suffix=".tmp"):
            pass
    except OSError as error:
        raise configfile.write_error(path, error) from None


def _check_replaceable(path: Path, own_key: bytes = b"") -> None:
    configfile.check_owner(path)
    if not os.path.exists(path):
        return
    if not os.access(path, os.R_OK):
        raise ConfigError(f"{path} belongs to another user. Choose another path.")
    try:
        document = configfile.load_json(path)
    except configfile.MissingFileError:
        return
    except ConfigError:
        document = None
    if not configfile.is_config(document):
        raise ConfigError(
            f"{path} exists and is not a dsrun or Horovod config, so dsrun will not overwrite it. "
            "Remove it, or choose another path."
        )
    try:
        config = TfDataServiceConfig.from_dict(document)
    except ConfigError:
        return
    # Network file systems may not honour the lock, so ask the file's service too.
    if config.service_id and config.key != own_key and is_alive(config, _PROBE_S):
        raise _in_use_error(path, f"the service {config.service_id}")


@contextlib.contextmanager
def _locked(
    path: Path, wait_s: float, service_id: str = "", *, by_force: bool = False
) -> Iterator[Claim]:
    """Where the file system has no locks, asking the file's service still guards the path."""
    lock_path = beside(path, "lock")
    try:
        try:
            lock = LockFile(lock_path, wait_s, by_force=by_force)
        except filelock.Timeout:
            if not (wait_s and _is_ending(path)):
                raise
            lock = LockFile(lock_path, _ENDING_S)
    except filelock.Timeout:
        raise _in_use_error(path, _describe_owner(path)) from None
    except OSError as error:
        raise ConfigError(
            f"Can't lock {lock_path}: {error.strerror}. Choose another path for the config."
        ) from None
    held = Claim(lock)
    try:
        yield held
    finally:
        if held.tidies_up:
            if service_id:
                withdraw(path, service_id)
            for leftover in beside(path, "owner"), lock_path:
                with contextlib.suppress(OSError):
                    leftover.unlink()
        lock.close()


def _is_ending(path: Path) -> bool:
    """Whether the file's service has stopped serving, as just after its launcher was killed."""
    try:
        with Connection(TfDataServiceConfig.read(path), _PROBE_S) as connection:
            return connection.call(GetStatus()).state == "stopping"
    except ServiceUnavailableError:
        return True
    except ConfigError:
        return False


def _read_owner(path: Path) -> dict[str, object]:
    with contextlib.suppress(ConfigError):
        if isinstance(owner := configfile.load_json(beside(path, "owner")), dict):
            return owner
    return {}


def _describe_owner(path: Path) -> str:
    try:
        return "the service {service_id} (pid {pid} on {host})".format_map(_read_owner(path))
    except KeyError:
        return "another service, which is starting"


def _in_use_error(path: Path, owner: str) -> ConfigError:
    return ConfigError(
        f"{path} is already in use by {owner}. End that with `dsrun stop {path}`, "
        "or choose another path."
    )
