#!/bin/bash
# One worker for each task, on two nodes, and the trainer on the first of them:
#
#     sbatch examples/train.sbatch python examples/train_digits.py
#
# Submit it with dsrun's environment active, from a folder that the nodes share.
#SBATCH --job-name=dsrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=00:30:00
# Without this, Slurm ends the job when any of its nodes dies.
#SBATCH --no-kill
set -eu

# dsrun takes the hosts from the allocation. The job ends with the trainer, and has its status.
exec dsrun compute "compute-$SLURM_JOB_ID.json" -- "$@"
