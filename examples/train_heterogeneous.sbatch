#!/bin/bash
# The trainer on a GPU node, and its workers on a CPU node beside it:
#
#     sbatch examples/train_heterogeneous.sbatch python examples/train_digits.py
#
# Submit it with dsrun's environment active, from a folder that the nodes share.
#SBATCH --job-name=dsrun
#SBATCH --time=00:30:00
# Without this, Slurm ends the job when any of its nodes dies.
#SBATCH --no-kill
#
# Group 0 runs this script and the trainer. Add your site's --partition and --gpus-per-node.
#SBATCH --nodes=1 --ntasks-per-node=1
#SBATCH hetjob
# Group 1 has a worker for each task. Add your site's --partition, and more nodes.
#SBATCH --nodes=1 --ntasks-per-node=2 --no-kill
set -eu

exec dsrun --het-group 1 compute "compute-$SLURM_JOB_ID.json" -- srun --het-group=0 "$@"
