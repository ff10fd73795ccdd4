"""The private torch names that dsrun uses. A test reaches each on both supported ends."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dsrun.frameworks.moved import needing

with needing("torch", torch.__version__):
    from torch.utils.data._utils import worker
    from torch.utils.data._utils.collate import default_collate_fn_map as default_collate_fn_map
    from torch.utils.data._utils.pin_memory import pin_memory as pin_memory

    _no_worker = worker._worker_info  # Setting a name that has moved would fail in silence.


@contextlib.contextmanager
def as_only_worker(seed: int, dataset: Any) -> Iterator[None]:
    """Within this, `get_worker_info()` says worker 0 of 1."""
    worker._worker_info = worker.WorkerInfo(id=0, num_workers=1, seed=seed, dataset=dataset)
    try:
        yield
    finally:
        worker._worker_info = None  # With it, default_collate would allocate shared memory.


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse tensor, also of one that is not coalesced."""
    return tensor._indices(), tensor._values()
