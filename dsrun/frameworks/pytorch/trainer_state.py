"""What one of torch's forked workers would know of torch in the trainer, and do at its start."""

from __future__ import annotations

import multiprocessing
import random
from typing import Any

import numpy as np
import torch.distributed

from dsrun.frameworks.pytorch import collation, private


class TrainerState:
    """Unpickling this gives the runner that knowledge, so it comes before the user's code."""

    def __reduce__(self) -> Any:
        dist = torch.distributed
        if not (dist.is_available() and dist.is_initialized()):
            return tuple, ()
        group = dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
        return private.pretend_process_group, group


def become_runner() -> None:
    torch.set_num_threads(1)
    collation.stack_in_own_memory()


def become_worker(worker_id: int, workers: int, base_seed: int, dataset: Any) -> None:
    """With torch's seeds. With no `workers`, it stands for the trainer, and has no worker info."""
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(private.numpy_seed(base_seed, worker_id))
    if workers:
        private.set_worker(worker_id, workers, base_seed + worker_id, dataset)
        process: Any = multiprocessing.current_process()  # Some tell a worker by these.
        process.name, process._identity = f"Process-{worker_id + 1}", (worker_id + 1,)
