"""Which of the trainer's environment variables a runner gets."""

from __future__ import annotations

import contextlib
import functools
import os
import re

import psutil

# These describe a host or a process, and not the job, so a runner keeps its own.
_OF_THE_HOST = re.compile(
    r"PATH|HOME|HOST(NAME)?|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|_|TERM|DISPLAY|TMP(DIR)?|TEMP"
    r"|VIRTUAL_ENV|(LD|DSRUN|SSH|XDG|DBUS|CONDA|MALLOC|KUBERNETES|HYDRA|PMIX?|OMPI_MCA|KMP)_.*"
    r"|PYTHON[A-Z]*|.*_VISIBLE_DEVICES|.*_NUM_(INTEROP_|INTRAOP_)?THREADS|(?i:.*_proxy)"
)
_OF_THE_RUN = re.compile(
    r".*RANK.*|.*_(SEED|SIZE|PORT|ADDR)|(SLURM|TORCHELASTIC|OMPI|HOROVOD|PYTEST)_.*"
)
_SECRET = re.compile(r"(?i)(^|_)(TOKEN|SECRET|(API)?KEY|PASS(WORD|WD)?|CREDENTIALS?|AUTH)(_|$)")


def to_send() -> dict[str, str | None]:
    """None stands for one that the script has removed.

    Traffic may be plain, so what looks like a secret travels only if the script has set it.
    """
    initial = _initial()
    return {
        name: os.environ.get(name)
        for name in sorted({*initial, *os.environ})
        if not _OF_THE_HOST.fullmatch(name)
        and not (_SECRET.search(name) and os.environ.get(name) == initial.get(name))
    }


def for_imports() -> dict[str, str]:
    """Without those that differ between ranks and runs, so that these can share an import."""
    sent = to_send().items()
    return {k: v for k, v in sent if v is not None and not _OF_THE_RUN.fullmatch(k)}


def changed() -> dict[str, str | None]:
    """Only those of `to_send` that the script has set or removed."""
    return {name: value for name, value in to_send().items() if value != _initial().get(name)}


def adopt(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@functools.cache
def _initial() -> dict[str, str]:
    """Those with which the program began. Under Lightning, the script has started this rank."""
    first = process = psutil.Process()
    found = first.environ()
    with contextlib.suppress(psutil.Error):
        while (process := process.parent()) and process.exe() == first.exe():
            found = process.environ()
    return found
