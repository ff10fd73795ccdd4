"""The ways that ranks can be started, each as an installation that is not activated."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.support import started
from tests.support.services import hiding

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Environment:
    python: Path
    variables: dict = field(default_factory=dict)

    @property
    def environ(self):
        return {**os.environ, "PATH": os.defpath, **self.variables}

    def argv(self, *args):
        assert self.python.exists(), f"{self.python} is missing; `make test` sets it up."
        return [str(word) for word in (self.python, "-m", "dsrun", *args)]

    def mpiexec(self, ranks):
        """How a user would start ranks without dsrun's launcher."""
        options = ["--allow-run-as-root", "--oversubscribe"] if self is OPEN_MPI else []
        return [self.python.with_name("mpiexec"), *options, "-n", ranks]

    def without(self, *packages):
        """The same installation, in which these look as if they were not installed."""
        hidden = hiding(*packages)
        names = "PYTHONPATH", "DSRUN_TEST_HIDDEN"
        return Environment(self.python, self.variables | {name: hidden[name] for name in names})

    def run(self, *args, text=True, **options):
        if "input" not in options:
            options["stdin"] = subprocess.DEVNULL
        options.setdefault("env", self.environ)
        return subprocess.run(
            self.argv(*args), capture_output=True, text=text, timeout=120, **options
        )

    def start(self, path, *args, **options):
        return started(self.argv(*args), path, env=self.environ, **options)


# The tests' own environment has Open MPI, except under `make test-horovod`, where it has MPICH.
OWN = Environment(Path(sys.executable))
if OWN.python.with_name("mpiexec.hydra").exists():
    OPEN_MPI, MPICH = None, OWN
else:
    OPEN_MPI, MPICH = OWN, Environment(ROOT / ".venv-mpich" / "bin" / "python")
# mpi4py's own setting for where its library is. The install tests cover a really absent one.
NO_MPI = Environment(Path(sys.executable), {"MPI4PY_LIBMPI": "/nonexistent/libmpi.so"})
if OPEN_MPI is None:  # conda-forge's mpi4py is linked to its library, and has no such setting.
    NO_MPI = Environment(OWN.python, {"PYTHONPATH": str(Path(__file__).with_name("without_mpi"))})

BOTH_MPIS = [
    pytest.param(OPEN_MPI, id="openmpi", marks=pytest.mark.openmpi),
    pytest.param(MPICH, id="mpich"),
]
ALL = [*BOTH_MPIS, pytest.param(NO_MPI, id="no-mpi")]
