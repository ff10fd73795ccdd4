import json
import math

import pytest

from dsrun.errors import ConfigError
from dsrun.launch import command_lines
from dsrun.launch.mpi.installation import MPICH, OPEN_MPI, Mpi, matches
from dsrun.launch.spec import LaunchSpec


def test_open_mpi_runs_as_root_oversubscribed_and_unbound():
    spec = LaunchSpec(num_proc=3, mpi_args=("--mca", "a", "b c"), variables={"TOKEN": "secret"})
    start = command_lines.through_mpi(
        spec, Mpi(OPEN_MPI, "5.0", "/m/mpiexec"), "/py", ["a", ":", "b"]
    )
    assert start.argv == (
        *("/m/mpiexec", "--allow-run-as-root", "--oversubscribe", "--tag-output"),
        *("--bind-to", "none", "-x", "TOKEN", "--mca", "a", "b c", "-n", "3"),
        *("/py", "-m", "dsrun.launch.node.relay", json.dumps(["a", ":", "b"])),
    )


@pytest.mark.parametrize("flavour", [OPEN_MPI, MPICH])
def test_binding_args_replace_the_default(flavour):
    spec = LaunchSpec(binding_args=("--bind-to", "core"))
    argv = command_lines.through_mpi(spec, Mpi(flavour, "4.1", "mpiexec"), "py", ["true"]).argv
    assert "core" in argv
    assert "none" not in argv


def test_without_mpi_each_rank_is_told_its_place():
    starts = command_lines.without_mpi(LaunchSpec(num_proc=2), "job", "py", ["true"])
    assert [start.variables for start in starts] == [
        {"DSRUN_RANK": rank, "DSRUN_SIZE": "2", "DSRUN_JOB_ID": "job"} for rank in "01"
    ]


@pytest.mark.parametrize(
    ("flavour", "version", "banner", "expected"),
    [
        (OPEN_MPI, "5.0.11", "mpiexec (Open MPI) 5.0.11", True),
        (OPEN_MPI, "4.1.4", "mpiexec (OpenRTE) 4.1.4", True),
        (OPEN_MPI, "5.0.11", "mpiexec (OpenRTE) 4.1.4", False),
        (OPEN_MPI, "5.0.11", "HYDRA build details:\n Version: 5.0.2", False),
        (MPICH, "4.3.1", "HYDRA build details:\n Version: 4.3.1", True),
        (MPICH, "4.3.1", "mpiexec (Open MPI) 4.1.4", False),
        (MPICH, "4.3.1", "", False),
    ],
)
def test_an_mpiexec_must_match_the_library(flavour, version, banner, expected):
    assert matches(flavour, version, banner) is expected


@pytest.mark.parametrize(
    "fields",
    [{"num_proc": 0}, {"start_timeout_s": 0}, {"start_timeout_s": math.nan}, {"log_format": "xml"}],
)
def test_a_spec_checks_itself(fields):
    with pytest.raises(ConfigError, match=r"must be .* got"):
        LaunchSpec(**fields)
