"""filelock's locks, on file systems that may have none, held by hosts that may be gone."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from pathlib import Path

import filelock

from dsrun.config import configfile

_ENOTSUPP = 524  # The kernel's own code, which some network file systems let out.
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, _ENOTSUPP)


class LockFile:
    """A lock on `path`. The file itself means nothing, so a lost host leaves no lock behind.

    Raises filelock.Timeout if another process still holds it after `wait_s`. With `by_force`, that
    one is left holding a file without a name.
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
                attempt.callback(self.close)
                self.is_enforced = _has_locks(self._descriptor)
                if self.is_enforced:
                    self._lock.acquire(max(0, deadline - time.monotonic()))
                    if not self.is_held():  # Its last holder has removed the file meanwhile.
                        continue
                attempt.pop_all()
                return

    def is_held(self) -> bool:
        """False once another process has taken it by force."""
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
