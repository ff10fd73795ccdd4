"""horovodrun's flags that mean nothing to a data service, and what to say about each."""

from __future__ import annotations

_TRAINING = """
    --fusion-threshold-mb --cycle-time-ms --cache-capacity
    --hierarchical-allreduce --no-hierarchical-allreduce
    --hierarchical-allgather --no-hierarchical-allgather --torus-allreduce --no-torus-allreduce
    --autotune --no-autotune --autotune-log-file --autotune-warmup-samples
    --autotune-steps-per-sample --autotune-bayes-opt-max-samples --autotune-gaussian-process-noise
    --elastic-timeout --reset-limit
    --timeline-filename --timeline-mark-cycles --no-timeline-mark-cycles
    --stall-check --no-stall-check
    --stall-check-warning-time-seconds --stall-check-shutdown-time-seconds
    --mpi-threads-disable --no-mpi-threads-disable --tcp --num-nccl-streams --thread-affinity
    --gloo --gloo-timeout-seconds --jsrun --disable-cache --config-file
    --log-with-timestamp --log-without-timestamp --log-hide-timestamp --no-log-hide-timestamp
"""

TRAINING_FLAGS = frozenset(_TRAINING.split())


def refusal(flag: str) -> str:
    return f"{flag} is a horovodrun flag that tunes training, which dsrun does not do; leave it out"
