"""Lets one live service at a time own a config file's path, and overwrites nobody else's file.

The owner holds a hidden lock file beside the config file, and names itself in a second hidden file,
the *owner's note*. A host that is lost must leave no lock behind. Some file systems have no locks,
so a config file that is already there is replaced only if its service does not answer.

The owner is the service's *coordinator*, the process that manages it. If that is lost, a new one
takes the path over, with the same key and a new service id.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from dsrun.config import configfile
from dsrun.config.configfile import beside, real_path
from dsrun.config.service_config import TfDataServiceConfig
from dsrun.errors import ConfigError, ServiceUnavailableError
from dsrun.net.calls import Connection, is_alive
from dsrun.net.messages.status import GetStatus

# Long enough for a service that is ending, or a launcher that only looks, to let go.
_LOCK_WAIT_S = 1.0
# A service that is already ending gets this long to let go. Its processes have been killed by then.
_ENDING_S = 10.0
_PROBE_S = 2.0


_ENOTSUPP = 524  # The kernel's own code, which some network file systems let out.
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, _ENOTSUPP)


class LockFile:
    """An exclusive lock on the file at `path`.

    The file's existence means nothing, so a lost host leaves no lock behind. Where the file system
    has no locks, `is_enforced` is false.

    Raises filelock.Timeout if another process still holds it after `wait_s`. With `by_force`, the
    file is first removed and made anew, so a former holder's lock is on a file that nobody can
    find.
    """

    def __init__(self, path: Path, wait_s: float, *, by_force: bool = False) -> None:
        self._path = path
        self._lock = filelock.FileLock(path, mode=0o600, thread_local=False)
        configfile.check_owner(path)
        if by_force:
            path.unlink(missing_ok=True)
        deadline = time.monotonic() + wait_s
        while True:
            # By this, is_held tells the locked file from a later one of the same name.
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            with contextlib.ExitStack() as attempt, contextlib.suppress(FileNotFoundError):
                # An attempt that fails closes its file. One that succeeds cancels that with
                # pop_all().
                attempt.callback(self.close)
                self.is_enforced = _has_locks(self._descriptor)
                if self.is_enforced:
                    self._lock.acquire(max(0, deadline - time.monotonic()))
                    if not self.is_held():  # Its last holder has removed the file meanwhile.
                        continue
                attempt.pop_all()
                return

    def is_held(self) -> bool:
        """Whether the lock is still this one's.

        It is not once another process has taken it by force.
        """
        # Unlike a stat of the name, opening it makes an NFS client ask the server.
        with contextlib.suppress(OSError), self._path.open("rb") as named:
            return os.path.sameopenfile(self._descriptor, named.fileno())
        return False

    def close(self) -> None:
        self._lock.release()
        os.close(self._descriptor)


def _has_locks(descriptor: int) -> bool:
    """Whether this file's file system can lock it.

    Where it can't, filelock 3.19 reports a lock that another process holds, and later releases
    fall back on a marker file, which a lost host would leave behind.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        return error.errno not in _NO_LOCKS
    return True


def check_target(path: str | os.PathLike[str]) -> None:
    """Raise the ConfigError that a service would meet at `path`. Changes nothing."""
    target = real_path(path)
    _check_folder(target)
    with _locked(target, _LOCK_WAIT_S):
        _check_replaceable(target)


class Claim:
    """A service's hold on a config file's path.

    At its end the config file, the owner's note and the lock file are removed. They stay if the
    claim `is_handed_on` to a new coordinator, or if one has taken the lock by force.
    """

    def __init__(self, lock: LockFile) -> None:
        self.is_held = lock.is_held
        self.is_handed_on = False


@contextlib.contextmanager
def claim(path: str | os.PathLike[str], service_id: str) -> Iterator[Claim]:
    """Own `path`: clear a dead service's file from it now, and this service's at the end."""
    configfile.check_owner(configfile.as_path(path))
    target = real_path(path)
    _check_folder(target)
    with _locked(target, _LOCK_WAIT_S, service_id) as held:
        _check_replaceable(target)
        configfile.clear_failed_start(target)
        _record_owner(target, service_id)
        try:
            target.unlink(missing_ok=True)
        except OSError as error:
            raise configfile.write_error(target, error) from None
        yield held


@contextlib.contextmanager
def take_over(path: str | os.PathLike[str], service_id: str) -> Iterator[Claim]:
    """Owns `path` in place of a lost coordinator, which may still hold the lock.

    The old config file stays until the new one is published, since trainers take a missing file for
    the service's end.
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
    """Writes the config to a path that this service has claimed.

    It checks again, since start-up takes seconds, in which a file may have appeared there.
    """
    target = real_path(path)
    if _read_owner(target).get("service_id", config.service_id) != config.service_id:
        raise _in_use_error(target, _describe_owner(target))
    _check_replaceable(target, config.key)
    config.write(path)


def refresh(path: str | os.PathLike[str], config: TfDataServiceConfig) -> None:
    """Rewrites the file if it still describes this service's former coordinator.

    The launcher calls this, since the new coordinator's host may not see the same file.
    """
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
    """Removes the files of a service that was killed before it could do so."""
    withdraw(path, service_id)
    with contextlib.suppress(ConfigError), _locked(real_path(path), wait_s=0):
        pass  # Letting go of the lock removes the files that go with it.


def _check_folder(path: Path) -> None:
    """Raises ConfigError unless an ordinary file can be written at `path`."""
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
    """Raises ConfigError unless `path` is free, or has a config that may be overwritten.

    That is one whose service does not answer, one with `own_key`, one with invalid values, or
    Horovod's.
    """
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
    """Holds the path's lock, and raises ConfigError if another service has it.

    It waits `wait_s` for the lock, and longer for a service that is ending. At the end it removes
    the lock file, the owner's note, and the config if that is `service_id`'s. See Claim for the
    exceptions.
    """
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
        if not held.is_handed_on and held.is_held():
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
    """The fields of the owner's note, or no fields if there is no readable one."""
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
