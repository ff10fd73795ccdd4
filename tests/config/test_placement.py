import pytest

from dsrun import ConfigError
from dsrun.config.placement import Placement, from_environment, without_launcher_variables

SLURM_SCRIPT = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "7"}
SLURM_STEP = {**SLURM_SCRIPT, "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_ID": "2"}
LAUNCHERS = {
    "torchrun": {"RANK": "1", "WORLD_SIZE": "3"},
    "dsrun": {"DSRUN_RANK": "1", "DSRUN_SIZE": "3"},
    "openmpi": {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "3"},
    "mpich": {"PMI_RANK": "1", "PMI_SIZE": "3"},
    "horovod": {"HOROVOD_RANK": "1", "HOROVOD_SIZE": " 3 "},
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_each_launcher_wins_over_the_slurm_step_around_it(name):
    environ = {**SLURM_STEP, **LAUNCHERS[name]}
    assert from_environment(environ) == Placement(1, 3, name)
    assert from_environment(without_launcher_variables(environ)) is None


def test_only_sruns_tasks_are_slurm_ranks():
    assert from_environment(SLURM_STEP) == Placement(0, 8, "slurm", "7/2")
    assert from_environment(SLURM_SCRIPT) is None
    assert from_environment({**SLURM_STEP, "SLURM_STEP_ID": "4294967290"}) is None


def test_the_launchers_job_id_tells_launches_apart():
    assert from_environment({**LAUNCHERS["mpich"], "DSRUN_JOB_ID": "abc"}).job_id == "abc"


@pytest.mark.parametrize("rank", ["x", "-1", "3"])
def test_an_impossible_rank_names_its_variables(rank):
    with pytest.raises(ConfigError, match=f"RANK={rank} and WORLD_SIZE=3"):
        from_environment({"RANK": rank, "WORLD_SIZE": "3"})


def test_the_users_own_settings_stay():
    environ = {"PATH": "/bin", "OMPI_MCA_btl": "self", "PMIX_MCA_gds": "hash", "DSRUN_CONFIG": "c"}
    assert without_launcher_variables({**environ, "PMI_FD": "5", "PMIX_RANK": "0"}) == environ
