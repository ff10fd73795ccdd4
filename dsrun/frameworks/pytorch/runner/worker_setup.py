"""Makes a runner's process look, to the user's code, like a worker that torch has forked.

A *runner* is a process that makes batches for the trainer, the user's training process, in place of
one of torch's workers.
"""

from __future__ import annotations

import multiprocessing
import random
from typing import Any

import numpy as np
import torch.distributed

from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.runner import collation


class ProcessGroupCopy:
    """Carries the rank and the size of torch.distributed from the trainer to a runner.

    Unpickling it makes torch.distributed report them there. So a task puts it first in its pickle,
    before the user's objects, which may ask for them.
    """

    def __reduce__(self) -> Any:
        dist = torch.distributed
        if not (dist.is_available() and dist.is_initialized()):
            return tuple, ()
        group = dist.get_rank(), dist.get_world_size(), str(dist.get_backend())
        return private.pretend_process_group, group


def become_runner() -> None:
    """Limits torch to one thread, as in its workers, and keeps batches out of shared memory."""
    torch.set_num_threads(1)
    collation.stack_in_own_memory()


def become_worker(worker_id: int, workers: int, base_seed: int, dataset: Any) -> None:
    """Seeds the global generators and sets the worker info, as torch does in a new worker.

    With `workers` of 0, this process stands for the trainer itself, and gets no worker info.
    """
    random.seed(base_seed + worker_id)
    torch.manual_seed(base_seed + worker_id)
    np.random.seed(private.numpy_seed(base_seed, worker_id))
    if workers:
        private.set_worker(worker_id, workers, base_seed + worker_id, dataset)
        # Some datasets tell their worker by the name or the identity of its process.
        process: Any = multiprocessing.current_process()
        process.name, process._identity = f"Process-{worker_id + 1}", (worker_id + 1,)
