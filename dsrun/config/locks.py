"""Lock files, on file systems that may have no locks, held by hosts that may be gone."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from pathlib import Path

_ENOTSUPP = 524  # The kernel's own code, which some network file systems let out.
_NO_LOCKS = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS, _ENOTSUPP)
_POLL_S = 0.05


class LockFile:
    """An flock on `path`. The file itself means nothing, so a lost host leaves no lock behind.

    Raises BlockingIOError if another process still holds it after `wait_s`. With `by_force`, that
    one is left holding a file without a name.
    """

    def __init__(self, path: Path, wait_s: float, *, by_force: bool = False) -> None:
        self._path = path
        self.is_enforced = True
        if by_force:
            path.unlink(missing_ok=True)
        deadline = time.monotonic() + wait_s
        while True:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in _NO_LOCKS:
                    self.is_enforced = False
                    return
                if not isinstance(error, BlockingIOError) or time.monotonic() >= deadline:
                    self.close()
                    raise
            else:
                if self.is_held():  # Or else its last holder removed the file as it was opened.
                    return
            self.close()
            time.sleep(_POLL_S)

    def is_held(self) -> bool:
        """False once another process has taken it by force."""
        # Unlike a stat of the name, opening it makes an NFS client ask the server.
        with contextlib.suppress(OSError), self._path.open("rb") as named:
            return os.path.sameopenfile(self._descriptor, named.fileno())
        return False

    def close(self) -> None:
        os.close(self._descriptor)
