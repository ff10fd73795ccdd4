"""Finds the mpiexec that belongs to the MPI library that mpi4py loads, or without mpi4py, any.

With an mpiexec from another MPI, every process can believe that it is rank 0 of 1.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dsrun.errors import DsrunError
from dsrun.launch.mpi import library_probe

OPEN_MPI = "Open MPI"
MPICH = "MPICH"

# Debian installs both under suffixed names, and points plain mpiexec at one of them.
_PROGRAMS = {
    OPEN_MPI: ("mpiexec", "mpiexec.openmpi", "mpirun"),
    MPICH: ("mpiexec", "mpiexec.mpich", "mpiexec.hydra", "mpirun"),
}
_ANSWER_TIMEOUT_S = 30.0


class NoMpiError(DsrunError):
    """No usable MPI was found: there is none, or mpi4py's library has no matching mpiexec."""


@dataclass(frozen=True)
class Mpi:
    """An installed MPI. `flavour` is OPEN_MPI or MPICH, which includes the MPIs derived from it."""

    flavour: str
    version: str
    mpiexec: str

    @property
    def is_open_mpi_4(self) -> bool:
        """Whether it is Open MPI 4 or older. Release 5 has another run-time, with other names for
        its settings.
        """
        return self.flavour == OPEN_MPI and int(self.version.partition(".")[0]) < 5

    def __str__(self) -> str:
        # Intel MPI's versions are years.
        is_intel = self.flavour == MPICH and int(self.version.partition(".")[0]) > 2000
        return f"{'Intel MPI' if is_intel else self.flavour} {self.version}"


def find_mpi(environ: Mapping[str, str]) -> Mpi:
    """Return the MPI that ranks will load when started with `environ`, or raise NoMpiError."""
    answer = _ask([sys.executable, "-m", "dsrun.launch.mpi.library_probe"], environ).splitlines()
    if answer == [library_probe.ABSENT]:
        return _find_without_mpi4py(environ)
    if not answer:
        raise NoMpiError("mpi4py can't load an MPI library")
    found = json.loads(answer[-1])
    version = ".".join(map(str, found["version"]))
    # Intel MPI, MVAPICH and Cray's MPI descend from MPICH; Spectrum MPI reports as Open MPI.
    flavour = OPEN_MPI if found["vendor"] == OPEN_MPI else MPICH
    for program in _candidates(flavour, found["libraries"], environ):
        if matches(flavour, version, _ask([program, "--version"], environ)):
            return Mpi(flavour, version, program)
    raise NoMpiError(f"mpi4py uses {found['vendor']} {version}, but its mpiexec is not on PATH")


def _find_without_mpi4py(environ: Mapping[str, str]) -> Mpi:
    """The first MPI that has an mpiexec. Any will do, since the ranks of a service then meet
    through a file.
    """
    for program in _candidates(OPEN_MPI, [], environ):
        banner = _ask([program, "--version"], environ)
        if version := re.search(r"\d+(?:\.\d+)+|\d{4}", banner):
            for flavour in OPEN_MPI, MPICH:
                if matches(flavour, version[0], banner):
                    return Mpi(flavour, version[0], program)
    raise NoMpiError("no mpiexec of Open MPI or MPICH is on PATH")


def matches(flavour: str, version: str, banner: str) -> bool:
    """Whether an mpiexec that answers --version with `banner` can start this library's ranks.

    For Open MPI, the major versions must be equal. For MPICH, any mpiexec of that family will do.
    """
    if flavour == MPICH:
        return "HYDRA" in banner or "Intel(R) MPI" in banner
    release = re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)\.", banner)
    return release is not None and release[1] == version.partition(".")[0]


def _candidates(flavour: str, libraries: list[str], environ: Mapping[str, str]) -> Iterator[str]:
    """The programs that may be this MPI's mpiexec, the likeliest first.

    `libraries` are the paths of the MPI libraries that mpi4py has loaded.
    """
    # Beside the library comes first: a virtual environment need not be activated, and PATH may
    # lead to another build. Libraries lie in PREFIX/lib or PREFIX/lib/ARCHITECTURE.
    prefixes = [prefix for path in libraries for prefix in list(Path(path).parents)[1:3]]
    folders = [str(prefix / "bin") for prefix in (*prefixes, Path(sys.prefix))]
    for folder in dict.fromkeys([*folders, *os.get_exec_path(environ)]):
        for name in _PROGRAMS[flavour]:
            program = os.path.abspath(os.path.join(folder, name))
            if os.access(program, os.X_OK):
                yield program


def _ask(argv: list[str], environ: Mapping[str, str]) -> str:
    """A program's output, or "" if it fails."""
    try:
        return subprocess.run(
            argv,
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_TIMEOUT_S,
            check=True,
        ).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return ""
