"""Which of the trainer's environment variables a runner gets.

A service of the trainer's own user gets all that do not describe a host, in place of its own: half
of each side's, as of two cloud identities, would be neither's. Another user's gets those named.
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
_OF_THE_RUN = re.compile(
    r".*RANK.*|.*_(SEED|SIZE|PORT|ADDR)|(SLURM|TORCHELASTIC|OMPI|HOROVOD|PYTEST)_.*"
)


class Variables(NamedTuple):
    """Where they are `whole`, a runner drops its others."""

    values: dict[str, str]
    whole: bool

    def for_imports(self) -> dict[str, str]:
        """Without those that differ between ranks and runs, so that these can share an import."""
        return {k: v for k, v in self.values.items() if not _OF_THE_RUN.fullmatch(k)}

    def adopt(self) -> None:
        if self.whole:
            for name in _of_the_job() - self.values.keys() - _named_in(KEEP_VARIABLE):
                del os.environ[name]
        os.environ.update({k: v for k, v in self.values.items() if os.environ.get(k) != v})


def to_send(key: bytes) -> Variables:
    """For the service with this key."""
    is_own = calls.owners.get(key) == callers.user_name()
    names = _named_in(SEND_VARIABLE) & os.environ.keys() | (_of_the_job() if is_own else set())
    return Variables({name: os.environ[name] for name in sorted(names)}, is_own)


def _of_the_job() -> set[str]:
    return {name for name in os.environ if not _OF_THE_HOST.fullmatch(name)}


def _named_in(variable: str) -> set[str]:
    return set(os.environ.get(variable, "").replace(",", " ").split())
