"""Reads a process's rank and its job's size from the variables of torchrun, MPI or the like."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from dsrun.errors import ConfigError
from dsrun.net.messages.trainers import MOST_RANKS


@dataclass(frozen=True)
class Placement:
    """A process's rank in a job of `size` processes, and the `launcher` that started them.

    `job_id` is equal on all ranks of one launch, and empty where the launcher gives none.
    """

    rank: int
    size: int
    launcher: str
    job_id: str = ""

    def __post_init__(self) -> None:
        if self.size > MOST_RANKS:
            raise ConfigError(
                f"size={self.size} is over the limit of {MOST_RANKS:,} ranks. It is the number of "
                "training processes, and not of examples."
            )
        if not 0 <= self.rank < self.size:
            raise ConfigError(f"Rank {self.rank} is outside a job of size {self.size}.")


@dataclass(frozen=True)
class _Launcher:
    """The variables in which one launcher gives a process its rank, size and job."""

    name: str
    rank: str
    size: str
    job: tuple[str, ...]


# Innermost first: torchrun and mpirun often run inside a Slurm step, whose variables they inherit.
_LAUNCHERS = (
    _Launcher(
        "torchrun",
        "RANK",
        "WORLD_SIZE",
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    ),
    _Launcher("dsrun", "DSRUN_RANK", "DSRUN_SIZE", ()),
    _Launcher(
        "openmpi",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    _Launcher("mpich", "PMI_RANK", "PMI_SIZE", ("PMI_KVSNAME", "PMI_JOBID")),
    _Launcher(
        "horovod",
        "HOROVOD_RANK",
        "HOROVOD_SIZE",
        ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    ),
    # A batch script has SLURM_PROCID too, but only srun's tasks have a step's size.
    _Launcher("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)

# These programs give a prompt, although their command line is that of a Python script.
_PROMPTS = ("ipython", "IPython", "jupyter", "jupyter-lab", "jupyter-notebook")
# The variables with these prefixes and names tie a process to its rank or its launch.
_RANK_PREFIXES = ("OMPI_COMM_WORLD_", "PMI_", "PMIX_", "TORCHELASTIC_", "HOROVOD_GLOO_RENDEZVOUS_")
_RANK_NAMES = frozenset(
    {"DSRUN_JOB_ID", "DSRUN_REMOTE_PLAN", "DSRUN_FORK_POOL", "DSRUN_LAUNCHER_LINK"}
    | {"LOCAL_RANK", "LOCAL_WORLD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"}
    | {"OMPI_MCA_ess", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_ess_base_vpid"}
    | {name for launcher in _LAUNCHERS for name in (launcher.rank, launcher.size)}
)


def from_environment(environ: Mapping[str, str] = os.environ) -> Placement | None:
    """This process's place, or None where no launcher started it."""
    for launcher in _LAUNCHERS:
        rank, size = environ.get(launcher.rank, "").strip(), environ.get(launcher.size, "").strip()
        if not rank or not size:
            continue
        # A shell that Slurm has started has a rank's variables, but what is run from it is no rank.
        if launcher.name == "slurm" and _is_interactive_step(environ):
            continue
        parts = [environ[name] for name in ("DSRUN_JOB_ID", *launcher.job) if environ.get(name)]
        try:
            return Placement(int(rank), int(size), launcher.name, "/".join(parts))
        except ValueError:
            raise ConfigError(
                f"{launcher.rank}={rank} and {launcher.size}={size} are not a rank and a larger "
                "size. Correct these environment variables, or unset them."
            ) from None
    return None


def _is_interactive_step(environ: Mapping[str, str]) -> bool:
    """Whether this runs from the shell of `salloc` or of `srun --pty`, which is no rank.

    SLURM_PTY_PORT alone does not tell: a real job may be run with --pty, or from such a shell.
    """
    if environ.get("SLURM_STEP_ID") in ("4294967290", "-6"):  # Reserved for salloc's.
        return True
    if "SLURM_PTY_PORT" not in environ or environ["SLURM_PROCID"].strip() != "0":
        return False
    import psutil

    try:
        task = psutil.Process(int(environ["SLURM_TASK_PID"]))
        ancestry = [psutil.Process(), *psutil.Process().parents()]
        below_task = ancestry[: ancestry.index(task)] if task in ancestry else []
        # Look for a prompt from this process up to Slurm's task, since the shell may be inside a
        # container's wrapper. The task is looked at even if it is no ancestor, as under tmux. A
        # prompt has a terminal, and no script to run but one of _PROMPTS.
        for process in [*below_task, task]:
            words = [os.path.basename(word) for word in process.cmdline() if word[:1] != "-"]
            if process.terminal() and (len(words) < 2 or words[1] in _PROMPTS):
                return True
    except (KeyError, ValueError, psutil.Error):
        return True
    return False


def without_launcher_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """An environment for a child that must not take itself for a rank of this job."""
    return {
        name: value
        for name, value in environ.items()
        # PMIX_MCA_ variables are the user's settings, not a rank's identity.
        if name.startswith("PMIX_MCA_")
        or not (name in _RANK_NAMES or name.startswith(_RANK_PREFIXES))
    }
