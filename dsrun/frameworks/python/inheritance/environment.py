"""Chooses which of the trainer's environment variables a runner gets, and sets them there.

The trainer is the user's training process, and a runner is the service's process that runs the
user's dataset. A service of the trainer's own user gets all variables that do not describe a host,
in place of its own: half of each side's, as of two cloud identities, would be neither's. Another
user's service gets only those that DSRUN_SEND_VARIABLES names.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from dsrun.net import callers, calls
from dsrun.process.templates import KEEP_VARIABLE

SEND_VARIABLE = "DSRUN_SEND_VARIABLES"

# These describe a host or a process, and not the job, so a runner keeps its own.
_OF_THE_HOST = re.compile(
    r"PATH|HOME|HOST(NAME)?|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|_|TERM|DISPLAY|TMP(DIR)?|TEMP"
    r"|VIRTUAL_ENV|(LD|DSRUN|SSH|XDG|DBUS|CONDA|MALLOC|KUBERNETES|HYDRA|PMIX?|OMPI_MCA|KMP)_.*"
    r"|PYTHON[A-Z]*|.*_VISIBLE_DEVICES|.*_NUM_(INTEROP_|INTRAOP_)?THREADS|(?i:.*_proxy)"
    r"|KRB5CCNAME|AWS_CONTAINER_.*"
)
# These differ between the ranks or the runs of one program.
_OF_THE_RUN = re.compile(
    r".*RANK.*|.*_(SEED|SIZE|PORT|ADDR)|(SLURM|TORCHELASTIC|OMPI|HOROVOD|PYTEST)_.*"
)


class Variables(NamedTuple):
    """The environment variables that a trainer sends to its runners."""

    values: dict[str, str]
    is_complete: bool  # They are all of the job's variables, so a runner drops its others.

    def for_imports(self) -> dict[str, str]:
        """The variables with which a fork server imports packages for the runners.

        Those that differ between ranks and runs are left out, so that these can share a server.
        """
        return {k: v for k, v in self.values.items() if not _OF_THE_RUN.fullmatch(k)}

    def adopt(self) -> None:
        """Sets them in this process, a runner. Those that the service was told to keep stay set."""
        if self.is_complete:
            for name in _job_variables() - self.values.keys() - _listed_in(KEEP_VARIABLE):
                del os.environ[name]
        os.environ.update({k: v for k, v in self.values.items() if os.environ.get(k) != v})


def to_send(key: bytes) -> Variables:
    """Picks the trainer's variables that the service with this key may have."""
    is_own_service = calls.owners.get(key) == callers.user_name()
    names = _listed_in(SEND_VARIABLE) & os.environ.keys()
    if is_own_service:
        names |= _job_variables()
    return Variables({name: os.environ[name] for name in sorted(names)}, is_own_service)


def _job_variables() -> set[str]:
    """The names of this process's variables that do not describe its host."""
    return {name for name in os.environ if not _OF_THE_HOST.fullmatch(name)}


def _listed_in(variable: str) -> set[str]:
    """The names that a variable lists, apart by commas or spaces."""
    return set(os.environ.get(variable, "").replace(",", " ").split())
