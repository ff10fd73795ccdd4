"""Makes os.fork fail as under `ulimit -u`, which root is exempt from, while a file exists."""

import errno
import os

_fork = os.fork


def fork():
    if os.path.exists(os.environ["DSRUN_TEST_FULL"]):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    return _fork()


os.fork = fork
