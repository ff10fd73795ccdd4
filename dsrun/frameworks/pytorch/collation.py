"""torch's `default_collate`, except that large samples are stacked by sending them back to back.

That spares the worker a copy of the batch. Whatever is not plainly such a case is left to torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.utils.data

from dsrun.frameworks.python.inheritance.memory import is_plain
from dsrun.frameworks.pytorch import private
from dsrun.frameworks.pytorch.private import default_collate_fn_map
from dsrun.frameworks.pytorch.tensor_codec import Stack, is_flat

_LARGE_BYTES = 128 * 1024  # Below this, a copy is cheaper than a system call for each sample.
_TORCHS_RULES = dict(default_collate_fn_map)  # A runner imports this before the user's code.
_stack = _TORCHS_RULES[torch.Tensor]
_HAS_RESIZABLE = hasattr(torch.UntypedStorage, "resizable")  # Older releases of torch lack it.


def added_rules() -> dict[Any, Any]:
    """What the program has put in torch's registry of collations."""
    home = torch.utils.data.default_collate.__module__
    rules = default_collate_fn_map.items()
    return {kind: rule for kind, rule in rules if getattr(rule, "__module__", "") != home}


def adopt_rules(added: dict[Any, Any]) -> None:
    """For a runner."""
    _TORCHS_RULES[torch.Tensor] = _stack_in_own_memory
    default_collate_fn_map.update(_TORCHS_RULES | added)


def _stack_in_own_memory(batch: Any, **options: Any) -> Any:
    """In a worker, torch would allocate shared memory for the batch."""
    with private.no_worker():
        return _stack(batch, **options)


def apply(collate_fn: Any, samples: Any, is_batched: bool) -> Any:
    """What the codec delivers as `collate_fn(samples)`."""
    is_default = is_batched and collate_fn is torch.utils.data.default_collate
    return collate(samples) if is_default else collate_fn(samples)


def collate(samples: Sequence[Any]) -> Any:
    """What the codec delivers as `default_collate(samples)`."""
    kinds = set(map(type, samples))
    kind = kinds.pop() if len(kinds) == 1 and default_collate_fn_map == _TORCHS_RULES else None
    if kind is dict:
        return {key: collate([sample[key] for sample in samples]) for key in samples[0]}
    if kind in (tuple, list) and len(set(map(len, samples))) == 1:
        return [collate(column) for column in zip(*samples)]
    if kind in (np.ndarray, torch.Tensor) and all(map(_is_large_and_own, samples)):
        tensors = list(map(torch.as_tensor, samples))
        is_alike = len({(tensor.shape, tensor.dtype) for tensor in tensors}) == 1
        if is_alike and all(map(is_flat, tensors)):
            return Stack(tensors)
    return torch.utils.data.default_collate(samples)


def _is_large_and_own(sample: Any) -> bool:
    """Borrowed memory may be a mapped file, and reading it would count as the network's time."""
    if isinstance(sample, np.ndarray):
        is_own = sample.flags.owndata and sample.dtype.kind in "biufc"
    else:
        is_own = _HAS_RESIZABLE and is_plain(sample) and sample.untyped_storage().resizable()
    return is_own and sample.nbytes >= _LARGE_BYTES
